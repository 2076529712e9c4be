"""The log of every fallback: `logging.getLogger("nbgpu")`, which NBGPU_DEBUG=1 prints."""

import os
import sys

from nbgpu.errors import from_signal_handler

if os.environ.get("NBGPU_DEBUG", "0") not in ("", "0"):
    import logging

    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("nbgpu %(process)d %(module)s: %(message)s"))
    logging.getLogger("nbgpu").addHandler(_handler)
    logging.getLogger("nbgpu").setLevel(logging.DEBUG)


def debug(message: str, *arguments: object, stacklevel: int = 1) -> None:
    """Log a fallback, with the traceback of the exception that is being handled, if any."""
    # Importing logging would slow a script's start, and until it is imported nobody listens.
    module = sys.modules.get("logging")
    logger = module.getLogger("nbgpu") if module else None
    if module and logger and logger.isEnabledFor(module.DEBUG):
        import traceback

        # As text: a handler that keeps records would keep the failed frames' arrays alive.
        cause = f"\n{traceback.format_exc().rstrip()}" if sys.exc_info()[0] else ""
        text = message % arguments if arguments else message
        logger.debug("%s%s", text, cause, stacklevel=stacklevel + 1)


class suppressed:
    """As `contextlib.suppress`, but log that `what` failed. The default kind is Exception."""

    # Not a generator: from Python 3.12 the exception would then be in a cycle, which keeps the
    # locals of every caller alive until the next collection.

    def __init__(self, what: str, *kinds: type[BaseException]) -> None:
        self._what, self._kinds = what, kinds or (Exception,)

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, self._kinds) or from_signal_handler(error):
            return False
        debug("%s failed", self._what, stacklevel=2)
        return True
