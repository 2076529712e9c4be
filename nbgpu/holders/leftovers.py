"""What outlives an error: its traceback keeps every local of every failed call alive."""

import gc
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable
from traceback import walk_stack, walk_tb
from types import FrameType

from nbgpu import log
from nbgpu.frameworks import heap
from nbgpu.frameworks.out_of_memory import chain
from nbgpu.record.stacks import RESUMABLE

OUTPUTS, LAST, EARLIER = "the output cache", "the last traceback", "earlier tracebacks"

_LAST = ("last_exc", "last_value", "last_traceback", "last_type")


def last_errors() -> list[BaseException]:
    kept = (getattr(sys, name, None) for name in _LAST)
    return [error for error in kept if isinstance(error, BaseException)]


def forget_last_error() -> None:
    for name in _LAST:
        vars(sys).pop(name, None)


def calls(error: BaseException | None) -> list[tuple[FrameType, int]]:
    """Return each frame and line from the outermost call to where the error's cause began."""
    return [call for each in chain(error) for call in walk_tb(each.__traceback__)]


def _running() -> set[int]:
    # No local may hold this call's own frame: that cycle would keep its callers' locals alive.
    return {id(f) for top in sys._current_frames().values() for f, _ in walk_stack(top)}


def ended(frames: Iterable[FrameType]) -> list[FrameType]:
    """Return those of the frames that belong to functions whose calls have surely ended."""
    # Before Python 3.11, a suspended generator's frame looks like that of one which has ended.
    if sys.version_info >= (3, 11):
        frames = filter(gc.is_tracked, frames)
    else:
        frames = (frame for frame in frames if not frame.f_code.co_flags & RESUMABLE)
    running = _running()
    return [f for f in frames if id(f) not in running and f.f_code.co_flags & inspect.CO_OPTIMIZED]


def ended_calls() -> list[FrameType]:
    """Leave out those with a caller that still runs, as its locals cannot be searched."""
    callees, callers = defaultdict(list), list(_running())
    for frame in heap.instances([FrameType]):
        callees[id(frame.f_back)].append(frame)
    while callers:
        callers += map(id, callees.pop(callers.pop(), ()))
    return ended(frame for frames in callees.values() for frame in frames)


def clear(frames: Iterable[FrameType]) -> None:
    for frame in frames:
        with log.suppressed("clearing a frame", RuntimeError):  # it is running, on a greenlet
            frame.clear()
            frame.f_locals  # noqa: B018 (before Python 3.13, reading this updates a stale copy)
