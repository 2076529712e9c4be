"""Follows the calling thread exactly, from line to line of the user's code and layer to layer.

That slows it, so it is on only in a window of detail. It uses `sys.settrace`, which has one slot:
each event is passed on to the debugger or coverage tool that had it.
"""

import math
import sys
import weakref
from array import array
from functools import partial
from itertools import pairwise
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import Any, Protocol

from nbgpu.frameworks import LIBRARIES
from nbgpu.frameworks.landmarks import BACKWARD, COMPILED, IMPORTING, MODULE, PROFILER, batch_of
from nbgpu.record.layers import Layers
from nbgpu.record.source import SourceFile
from nbgpu.record.stacks import (
    NOWHERE,
    RESUMABLE,
    UNFOLLOWED,
    UNKNOWN,
    Code,
    Places,
    Reader,
    drop_copied_locals,
    frames,
)

TRIVIAL_S = 2.5e-6  # a quicker line has called no operator and launched nothing
HOT_LINES = 200  # trivial ones in a row, after which a loop is left alone
# A profiler does not say how many events it holds. These are rough numbers for each thing seen.
_PER_MODULE, _PER_LINE, _PER_TRIVIAL_LINE, _PER_ARRAY_CALL, _PER_CALL = 40, 6, 0.25, 0.5, 0.1
_UNTIMED_S = 0.4e-6  # what Python takes to call back, or to call back and be told no
# It is native, so that torch.compile finds no frame of ours to compile, and it does nothing.
_IGNORE: Any = partial(sys.audit, "nbgpu.unfollowed")


class Listener(Protocol):
    def moved(self) -> None: ...
    def full(self) -> None: ...
    def give_way(self) -> None: ...
    def entering_compiled(self) -> None: ...


class _Frame:
    """The tracer of a frame that is the user's, or a landmark."""

    __slots__ = ("code", "follower", "inner", "others", "outer", "run", "seen", "window")

    def __init__(self, follower: "Follower", code: Code, inner: int, others: Any) -> None:
        self.follower, self.window, self.code, self.others = follower, follower.window, code, others
        self.outer, self.inner = follower.current, inner
        self.seen: set[int] = set()  # numbers of lines, in the `run` of trivial ones
        self.run = 0

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        follower = self.follower
        if self.window is follower.window:
            if event == "line" and not follower.reach(self, frame):
                return _Return(follower, self.outer)
            if event == "return":
                follower.leave(self)
        if self.others and (follower.other or sys.gettrace()):
            self.others = follower.pass_on(self.others, frame, event, argument) or self.others
        return frame.f_trace  # which is another, if a new window has opened meanwhile


class _Return:
    """Stands in a frame that is left alone, and is freed when that returns: following goes on."""

    def __init__(self, follower: "Follower", place: int) -> None:
        self._follower, self._window, self._place = follower, follower.window, place
        self._thread = get_ident()

    def __call__(self, *_: object) -> None:
        pass

    def __del__(self) -> None:
        if self._window is self._follower.window and self._thread == get_ident():
            self._follower.resume(self._place)


class Follower:
    """`stays` has three entries for each stay: its start, its place, and what following took.

    They are in one array so that an exception from a signal's handler cannot part them.
    """

    def __init__(self, reader: Reader, places: Places, listener: Listener) -> None:
        self._reader, self._places, self._listener = reader, places, listener
        self.layers = Layers()
        self.stays = array("d", (-math.inf, UNKNOWN, 0))
        self.arrivals = array("i")  # the stays with which a line started
        self.window: object | None = None
        self.other: Any = None
        self.current, self.margin = NOWHERE, 0.0
        self.events = self.limit = 0.0  # the profiler's, as estimated
        self.skipped: tuple[str, int] | None = None  # the `with` statement, which runs again last
        self._calls, self._since, self._forward = 0, 0.0, 0.0
        self._tracer = self._on_call
        self._lines: dict[tuple[int, int, int], int] = {}
        self._ranges: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stale: weakref.WeakSet[Any] = weakref.WeakSet()

    def start(self, frame: FrameType, base: FrameType, limit: float) -> None:
        """Follow from this frame on, with its callers up to `base`."""
        self.window, self.other, self.current = object(), sys.gettrace(), NOWHERE
        self.events, self._forward, self.limit = 0, 0, limit
        for each in frames(frame, base):
            code = self._code(each)
            if code.own is not None or code.mark:
                theirs = each.f_trace.others if isinstance(each.f_trace, _Frame) else each.f_trace
                each.f_trace = tracer = _Frame(self, code, self._inside(code, each), theirs)
                each.f_trace_lines = code.own is not None or bool(theirs)
                self.current = self._at_line(tracer, each) if code.own is not None else tracer.inner
        self._note(perf_counter(), self.current)
        sys.settrace(self._tracer)

    def stop(self) -> bool:
        """Return False if the slot was taken, or emptied by an exception in a callback."""
        if self.window is None:
            return True
        self.window, holder = None, sys.gettrace()
        unseen = self._places[self.current].activity in (COMPILED, UNFOLLOWED)
        kept = holder in (self._tracer, _IGNORE) or unseen
        if kept or not holder:
            sys.settrace(self.other)
        if sys.version_info < (3, 11) and not self.other:
            for caller, called in pairwise(frames(sys._getframe())):
                if caller.f_trace and called.f_globals is not globals():
                    drop_copied_locals(caller)
        self._stale |= self._ranges
        self._note(perf_counter() if kept else self._since, UNKNOWN)
        return kept

    @property
    def can_pause(self) -> bool:
        return self.window is None or self._places[self.current].can_pause

    def pass_on(self, tracer: Any, frame: FrameType, event: str, argument: object) -> Any:
        holder = sys.gettrace()
        result = tracer(frame, event, argument)
        # coverage.py puts itself back at every call, and pdb takes itself out at `continue`.
        if self.window and sys.gettrace() is not holder:
            self.other = sys.gettrace()
            sys.settrace(holder)
        return result

    def count_lines_of(self, frame: FrameType) -> None:
        """Have a library's loop that calls no Python count toward the limit. Any thread may ask."""
        if frame.f_trace is None and self.window and not self._places[self.current].activity:
            frame.f_trace, frame.f_trace_lines = self._on_library_line, True

    def _on_library_line(self, *_: object) -> None:
        if self.window:
            self._count(_PER_LINE / 2)

    def _count(self, events: float) -> None:
        self.events += events
        if self.events > self.limit and self.can_pause:
            self._listener.full()

    def _code(self, frame: FrameType) -> Code:
        return self._reader.code(frame.f_code, frame.f_globals.get("__name__"))

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        others = self.other and self.pass_on(self.other, frame, event, argument)
        code = self._reader.codes.get(id(frame.f_code))
        if code and code.own is None and not code.mark:
            self._calls += 1
            self.events += _PER_ARRAY_CALL if code.package in LIBRARIES else _PER_CALL
            if self.events > self.limit:
                self._count(0)
            return others
        return self._enter(frame, others)

    def _enter(self, frame: FrameType, others: Any) -> Any:
        now, code = perf_counter(), self._code(frame)
        if code.mark == PROFILER:
            self._profiler_called(frame)
            return others
        tracer = _Frame(self, code, self._inside(code, frame), others)
        if code.own is None:
            frame.f_trace_lines = bool(others)
        if code.mark == MODULE:
            self.events += _PER_MODULE
        elif code.mark == BACKWARD:  # which has twice the events of the forward pass before it
            self.events += 2 * (self.events - self._forward)
            self._forward = self.events
        self._move(now, tracer.inner)
        if code.mark == COMPILED and not self._places[self.current].layers:
            self._listener.entering_compiled()
        if code.mark in (COMPILED, IMPORTING) and self.window:
            sys.settrace(self.other or _IGNORE)
        return tracer if code.own is not None or code.mark else others

    def _profiler_called(self, frame: FrameType) -> None:
        """A library has room for one profiler, and the user's comes first."""
        owner = frame.f_locals.get("self")
        if type(owner).__name__ != "record_function":
            self._listener.give_way()
        elif frame.f_code.co_name == "__enter__":
            self._ranges.add(owner)
            self._stale.discard(owner)
        elif owner in self._stale:  # its end would be written into an earlier session's memory
            self._listener.give_way()
        else:
            self._ranges.discard(owner)

    def _inside(self, code: Code, frame: FrameType) -> int:
        if not code.mark:
            return self.current
        place = self._places[self.current].inside(code.mark, batch_of(frame))
        if code.mark == MODULE and (name := self.layers.name(frame, outermost=not place.layers)):
            place = place._replace(layers=(*place.layers, name))
        return self._places.number(place)

    def _at_line(self, tracer: _Frame, frame: FrameType) -> int:
        key = tracer.inner, id(frame.f_code), frame.f_lineno
        if (number := self._lines.get(key)) is None:
            assert tracer.code.own is not None
            line, place = tracer.code.own[frame.f_lineno or 0], self._places[tracer.inner]
            number = self._places.number(place if line[:2] == self.skipped else place.at(line))
            self._lines[key] = number
        return number

    def reach(self, tracer: _Frame, frame: FrameType) -> bool:
        """Return False to leave the rest of this call alone."""
        now, source = perf_counter(), tracer.code.own
        if source is None:
            return True
        trivial, place = now - self._since < TRIVIAL_S, self._at_line(tracer, frame)
        tracer.run = tracer.run + 1 if trivial else 0
        if trivial:
            tracer.seen.add(source[frame.f_lineno or 0].number)
        elif tracer.seen:
            tracer.seen.clear()
        if tracer.run % HOT_LINES == HOT_LINES - 1 and self._is_all_hot(tracer.seen, source, frame):
            # The samples give its lines' times. Even to be called back slows Python fivefold.
            hot = self._places[tracer.inner]._replace(activity=UNFOLLOWED)
            self._move(now, self._places.number(hot))
            sys.settrace(None)
            return False
        if place != self.current:
            self.arrivals.append(len(self.stays) // 3)
        self._move(now, place)
        self._count(_PER_TRIVIAL_LINE if trivial else _PER_LINE)
        return True

    def _is_all_hot(self, seen: set[int], source: SourceFile, frame: FrameType) -> bool:
        """Return whether all that the call has left to do is trivial, or a few operators."""
        ahead = {source[number].number for *_, number in frame.f_code.co_lines() if number}
        later = {number for number in ahead & source.calling if number > min(seen)}
        returns = not frame.f_code.co_flags & RESUMABLE
        return returns and not self.other and seen >= later | ahead & source.looped

    def resume(self, place: int) -> None:
        self._move(perf_counter(), place)
        if not sys.gettrace():
            sys.settrace(self._tracer)

    def leave(self, tracer: _Frame) -> None:
        if tracer.code.mark in (COMPILED, IMPORTING) and sys.gettrace() in (self.other, _IGNORE):
            sys.settrace(self._tracer)
        self._move(perf_counter(), tracer.outer)

    def _move(self, now: float, place: int) -> None:
        if place == self.current:
            self.stays[-1] += _UNTIMED_S
            self._since = perf_counter()
            return
        if now - self._since > TRIVIAL_S:
            self._listener.moved()
        self._note(now, place)

    def _note(self, now: float, place: int) -> None:
        """The change falls in the middle of the margin, which allows for a profiler's clock."""
        while (ended := perf_counter()) < now + self.margin:
            pass
        change = ended - min(self.margin, ended - now) / 2
        self.stays[-1] += change - now + _UNTIMED_S * (self._calls + 1)
        self.stays.extend((change, place, ended - change))
        self.current, self._calls = max(place, NOWHERE), 0
        self._since = perf_counter()
