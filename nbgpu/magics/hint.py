"""The hint that follows the traceback of an out-of-memory error."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from IPython.display import display

from nbgpu import log
from nbgpu.frameworks.heap import collector_paused
from nbgpu.magics.base import Magic


def _explain(shell: Any, error: BaseException | None) -> object:
    from nbgpu.frameworks.out_of_memory import ran_out

    if not isinstance(error, Exception) or not ran_out(error):
        return None
    from nbgpu.holders.shortage import shortage
    from nbgpu.shell import roots_of

    return shortage(error, roots_of(shell.user_ns, shell))


def install_hint(magic: Magic, wanted: Callable[[], bool]) -> None:
    """Look before each traceback is shown, for which IPython has no event.

    Showing one destroys two common causes: it collects garbage, and drops the previous traceback.
    """
    shell: Any = magic.shell
    show = shell.showtraceback

    @wraps(show)
    def show_with_hint(*arguments: Any, **options: Any) -> None:
        hint = None
        try:
            # It must not add an error to the user's own.
            with log.suppressed("the hint"), collector_paused():
                hint = _explain(shell, sys.exc_info()[1]) if wanted() else None
        finally:
            show(*arguments, **options)
        if hint is not None:
            with log.suppressed("showing the hint"):
                display(hint)

    shell.showtraceback = show_with_hint
    magic.undo.callback(setattr, shell, "showtraceback", show)
