"""The latest timings of this process."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from nbgpu.errors import UsageError
from nbgpu.timing.values import Timing

LIMIT = 200
_TRACES_KEPT = 5  # one can take tens of megabytes

_recent: deque[Timing] = deque(maxlen=LIMIT)
_named: dict[str, Timing] = {}  # apart, so that a loop of unnamed timings cannot push them out
_failed: dict[str, str] = {}  # the names whose last timing failed, with the error's type


def remember(timing: Timing) -> None:
    _recent.append(timing)
    if timing.trace:
        traced = [index for index, each in enumerate(_recent) if each.trace]
        for index in traced[:-_TRACES_KEPT]:
            _recent[index] = replace(_recent[index], trace=None)
    if timing.name is not None:
        _named[timing.name] = timing
        _failed.pop(timing.name, None)
        if len(_named) > LIMIT:
            del _named[next(iter(_named))]


def amend_latest(timing: Timing) -> None:
    _recent.pop()
    remember(timing)


def remember_failure(name: str | None, error: BaseException) -> None:
    """Mark a name, so that its earlier timing does not pass for that of the new code."""
    if name is not None and not isinstance(error, UsageError):  # which is raised before any run
        _failed[name] = type(error).__name__
        if len(_failed) > LIMIT:
            del _failed[next(iter(_failed))]


@contextmanager
def noting_failure(name: str | None) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        remember_failure(name, error)
        raise


def history() -> list[Timing]:
    """Return the latest results of the magic, and of calls with a name, oldest first."""
    return list(_recent)


def named() -> dict[str, Timing | str]:
    """Return each name's latest timing, or its error's type, in the order of first use."""
    return {**_named, **_failed}
