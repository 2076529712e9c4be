"""What outlives an error: its traceback keeps every local of every failed call alive."""

import gc
import inspect
import operator
import sys
from collections.abc import Iterable
from itertools import compress, repeat
from traceback import walk_stack
from types import FrameType

from nbgpu import log

OUTPUTS, LAST, EARLIER = "the output cache", "the last traceback", "earlier tracebacks"

_LAST = ("last_exc", "last_value", "last_traceback", "last_type")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_SCANNED = 4_000_000  # allocations of Python's; PyTorch's modules are over a million


def last_errors() -> list[BaseException]:
    kept = (getattr(sys, name, None) for name in _LAST)
    return [error for error in kept if isinstance(error, BaseException)]


def forget_last_error() -> None:
    for name in _LAST:
        vars(sys).pop(name, None)


def _ended(frames: Iterable[FrameType]) -> list[FrameType]:
    # No local may hold this call's own frame: that cycle would keep its callers' locals alive.
    running = {id(f) for top in sys._current_frames().values() for f, _ in walk_stack(top)}
    return [
        frame
        for frame in frames
        if id(frame) not in running
        and frame.f_code.co_flags & inspect.CO_OPTIMIZED  # a function's, not a module's
    ]


def clearable(frames: Iterable[FrameType]) -> list[FrameType]:
    """Return those of the frames whose calls have surely ended."""
    # Before Python 3.11, a suspended generator's frame looks like that of one which has ended.
    if sys.version_info >= (3, 11):
        return _ended(filter(gc.is_tracked, frames))
    return _ended(frame for frame in frames if not frame.f_code.co_flags & _RESUMABLE)


def ended_calls() -> list[FrameType] | None:
    """Return all frames that outlive their calls, or None if the heap is too large to list."""
    if sys.getallocatedblocks() > _MOST_SCANNED:
        return None
    try:
        objects = gc.get_objects()
    except MemoryError:
        log.debug("listing the heap failed")
        return None
    is_frame = map(operator.is_, map(type, objects), repeat(FrameType))
    frames = list(compress(objects, is_frame))
    del objects, is_frame  # the list may hold this call's own frame
    return clearable(frames)


def clear(frames: Iterable[FrameType]) -> None:
    for frame in frames:
        with log.suppressed("clearing a frame", RuntimeError):  # it is running, on a greenlet
            frame.clear()
            frame.f_locals  # noqa: B018 (before Python 3.13, reading this updates a stale copy)
