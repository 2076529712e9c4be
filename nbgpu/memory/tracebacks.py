"""The last error, whose traceback keeps every local of every failed call alive."""

import gc
import inspect
import sys
import traceback
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType

_LAST = ("last_exc", "last_value", "last_traceback", "last_type")
_RESUMABLE = (GeneratorType, CoroutineType, AsyncGeneratorType)


def last_errors() -> list[BaseException]:
    kept = (getattr(sys, name, None) for name in _LAST)
    return [error for error in kept if isinstance(error, BaseException)]


def chain(errors: Iterable[BaseException]) -> Iterator[BaseException]:
    """Yield the errors, their causes and contexts, and the members of any group."""
    pending, seen = list(errors), set()
    while pending:
        error = pending.pop()
        if id(error) not in seen:
            seen.add(id(error))
            yield error
            members = getattr(error, "exceptions", ())
            linked = (
                error.__cause__,
                error.__context__,
                *(members if type(members) is tuple else ()),
            )
            pending += [other for other in linked if isinstance(other, BaseException)]


def forget_last() -> None:
    for name in _LAST:
        vars(sys).pop(name, None)


def clear_frames(errors: Iterable[BaseException], spare: Container[int]) -> None:
    """Empty the failed calls, except for frames whose id is in `spare`.

    Dropping the error is not enough: libraries keep references to such frames by accident.
    """
    frames = [
        frame
        for error in chain(errors)
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if id(frame) not in spare and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    ]
    # Clearing the frame of a generator that is only suspended would end it.
    alive = [owner for owner in gc.get_referrers(*frames) if type(owner) in _RESUMABLE]
    suspended = {id(held) for held in gc.get_referents(*alive) if type(held) is FrameType}
    for frame in frames:
        if id(frame) not in suspended:
            with suppress(RuntimeError):  # it is still running
                frame.clear()
                frame.f_locals  # noqa: B018 (before Python 3.13, reading this updates a stale copy)
