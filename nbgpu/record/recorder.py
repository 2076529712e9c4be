"""Records a run: samples and steps for all of it, and detail for a few windows.

Detail costs time and memory for each event. So a window covers the start, for as long as that is
cheap, and then one covers a few steady steps. Most cells end within the first.
"""

import math
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from statistics import median
from threading import Lock, get_ident
from time import perf_counter
from types import FrameType
from typing import Any

from nbgpu import frameworks
from nbgpu.frameworks.capture import Remark
from nbgpu.frameworks.landmarks import FORWARD
from nbgpu.frameworks.timing import StepWatch, Timed
from nbgpu.hardware import host
from nbgpu.record.assembly import assemble
from nbgpu.record.clock import THREAD, pause
from nbgpu.record.follower import Follower
from nbgpu.record.recording import Recording
from nbgpu.record.sampler import Sampler
from nbgpu.record.source import Line
from nbgpu.record.stacks import Places, Reader
from nbgpu.record.steps import Steps
from nbgpu.record.wait import DURING, wait
from nbgpu.record.window import Window, sources

EVENTS = 20_000  # for the start, and again for the steady steps; each takes 30 µs and 2 KB
MOST_EVENTS = 6 * EVENTS  # for one large step, or for the steps that the user chose
_FOLLOWING_S = 0.3  # what following may cost before the start's detail ends
_MOST_WINDOWS = 12
_STEADY_STEPS = 3  # enough in detail
_SECOND_LOOK = 30  # the step at which detail is taken again, if it was taken in a slow start
_MARGIN_S = 8e-6  # between two lines, so that an allocation's time tells its line


class Subscriber:
    """Is told of these on the run's thread. Its own time counts as the cost of following."""

    def opened(self) -> None:
        """A window of detail has opened."""

    def closed(self) -> None:
        """It is about to close."""

    def moved(self) -> None:
        """A line that was not trivial has ended in a window, or a cell's statement outside one."""

    def stepped(self) -> None:
        """A step has ended, in a window or not."""


@dataclass(eq=False)
class Run:
    """One measurement. Those that nest share the recorder, and each gets its own part."""

    recorder: "Recorder"
    base: FrameType | None  # the outermost frame that counts; a cell's is known once it runs
    time: bool
    memory: bool
    wanted: range | None  # the steps to detail, counted from 1
    subscribers: list[Subscriber] = field(default_factory=list)
    began: float = math.nan
    returned: float | None = None  # when Python had run the last line
    statement: Line | None = None  # the running one, at the top level of a magic's cell
    recording: Recording = field(init=False)  # once it has ended

    def subscribe(self, subscriber: Subscriber) -> None:
        self.subscribers.append(subscriber)

    def start(self, base: FrameType) -> None:
        """Start to follow a `with` block. A magic's cell starts by itself."""
        self.base = base
        self.recorder.follower.skipped = base.f_code.co_filename, base.f_lineno
        self.recorder.reader.follow.add(base.f_code.co_filename)
        self.recorder.begin()

    def stop_following(self) -> None:
        """Say that the user's code has returned. The devices may still be working."""
        self.returned = perf_counter()  # first, or a sample of the stopping would count
        self.recorder.stop_following()

    @property
    def seen(self) -> list[Any]:
        """The models and optimizers that have run so far, and are still alive."""
        return list({**self.recorder.follower.layers.models, **self.recorder.steps.seen}.values())

    @property
    def listing(self) -> list[Timed]:
        """The libraries whose allocations the latest window records."""
        return self.recorder.windows[-1].listing


class Recorder:
    def __init__(self, stack: ExitStack) -> None:
        self.runs: list[Run] = []
        self.reader, self.places, self.steps = Reader(), Places(), Steps()
        self.follower = Follower(self.reader, self.places, self)
        self.sampler = Sampler(self.reader, self.follower)
        self.windows: list[Window] = []
        self.pauses: list[tuple[float, float]] = []
        self.remarks: list[tuple[float, Remark]] = []
        self._window: Window | None = None
        self._busy = False  # with a change, or with a subscriber
        self._thread, self._lock = get_ident(), Lock()
        self._watches: dict[Timed, StepWatch | None] = {}
        self._reset()
        stack.callback(self._unwatch)
        self._watch_steps()
        self.sampler.start(stack, self._watch_steps)  # as the run may import a library

    def _reset(self) -> None:
        self._first_window = len(self.windows)
        self._first_stay = len(self.follower.stays)
        self._detailed: list[int] = []  # whole steps, by number
        self._opened_at, self._not_before, self._looks = -1, 2, 0

    def _watch_steps(self) -> None:
        with self._lock:
            if new := [each for each in frameworks.loaded(Timed) if each not in self._watches]:
                self._watches |= dict.fromkeys(new)
                ask = frameworks.ask
                self._watches |= ask(new, lambda each: each.watch_steps(self._thread, self.ended))

    def _unwatch(self) -> None:
        for watch in filter(None, self._watches.values()):
            watch.close()

    def _tell(self, event: str) -> None:
        busy, self._busy = self._busy, True
        try:
            for run in self.runs:
                for subscriber in run.subscribers:
                    getattr(subscriber, event)()
        finally:
            self._busy = busy

    # Opening and closing

    def _settle(self) -> bool:
        """Let the devices finish, so that a window has whole work. Return False if they cannot."""
        if not any(run.time for run in self.runs):
            return True
        busy, self._busy, began = self._busy, True, perf_counter()
        try:
            settled = not wait(DURING).capturing
        finally:
            self._busy = busy
        if settled and self._window:
            self._window.settling = began
        return settled

    def _open(self, limit: float) -> None:
        base, timed = self.runs[-1].base, any(run.time for run in self.runs)
        memory = any(run.memory for run in self.runs)
        if base is None or self._window:
            return
        with pause(self.pauses):
            self._window = window = Window(device=timed, memory=memory)
            self.windows.append(window)
            if timed:
                window.wait_after_lines()
            self._tell("opened")
            self.follower.margin, window.start = _MARGIN_S * memory, perf_counter()
        self.follower.start(sys._getframe(), base, limit)

    def stop_following(self) -> None:
        if not self.follower.stop():
            taken = "debugger" if sys.gettrace() is not self.follower.other else "signal"
            self.remarks.append((perf_counter(), Remark(taken)))

    def close(self) -> None:
        self.stop_following()
        if window := self._window:
            with pause(self.pauses):
                self._window = None
                try:
                    self._tell("closed")
                finally:
                    window.close()
            self._opened_at, self._not_before = -1, max(2, len(self.steps.ends) + 2)

    def _open_at_start(self, patience: float) -> None:
        """The estimate of events can be far too high, so go on while the true count allows."""
        windows = self.windows[self._first_window :]
        left = EVENTS - sum(len(each) for window in windows for each in window.captures)
        cost = sum(self.follower.stays[self._first_stay + 2 :: 3])
        affordable = left > EVENTS / 2 and cost < patience and len(windows) < _MOST_WINDOWS
        if affordable and not any(run.wanted and run.wanted[0] > 1 for run in self.runs):
            self._open(MOST_EVENTS if self._wanted else left)

    @property
    def _wanted(self) -> range | None:
        return next((run.wanted for run in self.runs if run.wanted), None)

    @property
    def _awaits_peak(self) -> bool:
        """A model's first step may be the only one, and its memory peaks late in it."""
        first = self.follower.layers.types and len(self.steps.ends) <= (self.steps.kind == FORWARD)
        memory = any(run.memory for run in self.runs)
        return bool(first and memory and self.follower.events < MOST_EVENTS)

    def begin(self) -> None:
        """Start the innermost run, and any around it that waited for it."""
        self.sampler.base = self.runs[-1].base
        self._settle()
        self.close()
        self._reset()
        self._open_at_start(math.inf)
        for run in self.runs:
            run.began = perf_counter() if math.isnan(run.began) else run.began

    def resume(self) -> None:
        """Go on with the run around one that has ended."""
        self.sampler.base = base = self.runs[-1].base if self.runs else None
        if base:
            self._reset()
            self._open_at_start(math.inf)

    def statement(self, frame: FrameType, file: str, number: int) -> None:
        """A cell, which runs in this frame, is about to run one of its top-level statements."""
        if self.runs[-1].base is None:
            self.runs[-1].base = frame
            self.begin()
        elif self.runs[-1].base is frame:
            if not self.follower.window:
                self._tell("moved")
            if (not self._window or self._window.sources != sources()) and self._settle():
                self.close()
                self._open_at_start(2 * _FOLLOWING_S)
        for run in self.runs:
            if run.base in (frame, None):
                run.statement = self.reader.source(file)[number]

    # What the follower and the steps' hooks report

    def moved(self) -> None:
        if not self._busy:
            if self._window and self._window.waits:
                self._window.waits.after_line(self.follower.stays[-3])
            self._tell("moved")

    def full(self) -> None:
        if self._busy:
            return
        if self._awaits_peak or not self._settle():
            self.follower.limit += EVENTS / 10
            return
        self.close()
        if not self.steps.ends:
            self._open_at_start(_FOLLOWING_S)

    def give_way(self) -> None:
        if self._window and any(run.time for run in self.runs):
            self._settle()
        self.remarks.append((perf_counter(), Remark("gave-way")))
        self.close()

    def entering_compiled(self) -> None:
        for watch in filter(None, self._watches.values()):
            watch.leave_calls()  # or its hook would be compiled into the function

    def ended(self, kind: str, source: object) -> None:
        if THREAD.recorder is not self or self._busy or not self.runs or not self.runs[-1].base:
            return
        self._busy = True  # the follower counts our own calls, and would close the window midway
        try:
            self._end_step(kind, source)
        finally:
            self._busy = False

    def _end_step(self, kind: str, source: object) -> None:
        before = self.steps.kind
        if not self.steps.add(kind, source):
            return
        number = len(self.steps.ends)
        if kind != before:
            self._detailed, self._looks, self._not_before = [], 0, 2
            self._opened_at = min(self._opened_at, 0)
        self._tell("stepped")
        if self._window and self.follower.can_pause:
            self._detailed.append(number)
            if self._is_enough(number) and self._settle():
                self.steps.ends[-1] = perf_counter()
                self.close()
                self._not_before = max(2, number + 1)
        elif not self._window and self._needs_detail(number) and self._can_open():
            self.steps.ends[-1] = perf_counter()
            self._looks += 1
            self._open(MOST_EVENTS)
            self._opened_at = number

    def _can_open(self) -> bool:
        place = self.reader.place(sys._getframe(), self.runs[-1].base)
        return place.can_pause and self._settle()

    def _is_enough(self, number: int) -> bool:
        assert self._window
        if number < _SECOND_LOOK and self._window.sources != sources():
            self._detailed = []
            return True
        if self._wanted:
            return number >= self._wanted[-1]
        if self._awaits_peak:
            return False
        # Whether another step of the same size would go past the budget.
        steps = number - max(self._opened_at, 0)
        limit = EVENTS if self._opened_at >= 0 else self.follower.limit
        return self.follower.events * (steps + 1) / steps > limit or not self.follower.window

    def _needs_detail(self, number: int) -> bool:
        if self._wanted:
            return number + 1 == self._wanted[0]
        if self._looks and number != _SECOND_LOOK:
            return False
        steady = [each for each in self._detailed[-_SECOND_LOOK:] if each > 2]
        if number == _SECOND_LOOK and steady:
            ends = self.steps.ends
            early = min(ends[each - 1] - ends[each - 2] for each in steady)
            return early > 4 * median(b - a for a, b in zip(ends[-9:-1], ends[-8:], strict=True))
        return not self._looks and len(steady) < _STEADY_STEPS and number >= self._not_before


@contextmanager
def recording(
    *,
    time: bool = False,
    memory: bool = False,
    follow: Collection[str] = (),
    steps: range | None = None,
) -> Iterator[Run]:
    """Record the devices' `time`, the allocations of `memory`, or both.

    Nothing is followed until `Run.start`, or until a magic's cell runs. The run has its `recording`
    once the block has ended, also by an error.
    """
    with ExitStack() as stack:
        if (recorder := THREAD.recorder) is None:
            stack.callback(setattr, THREAD, "recorder", None)
            THREAD.recorder = recorder = Recorder(stack)
        recorder.reader.follow.update(follow)
        recorder.runs.append(run := Run(recorder, None, time, memory, steps))
        try:
            yield run
        finally:
            ended = perf_counter()
            try:
                if THREAD.recorder is recorder:  # and this is no forked child
                    recorder.close()
            finally:
                recorder.runs.remove(run)
                run.base = recorder.sampler.base = None  # it would keep variables alive
            with pause(recorder.pauses):
                run.recording = assemble(recorder, run.began, run.returned, ended)
                if len(run.recording.events.kind) > EVENTS / 10:
                    host.trim_heap()  # of what the profiler held
            recorder.resume()


def _detach_in_child() -> None:
    """A DataLoader's worker runs the user's code, and may not touch the parent's devices."""
    if recorder := THREAD.recorder:
        recorder.follower.stop()
    THREAD.recorder = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_in_child)
