"""The measurement itself: spans of the host's clock, each from an idle device to an idle one."""

import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat
from threading import get_ident
from time import perf_counter, sleep
from typing import Any, NamedTuple

from nbgpu import frameworks, quiet
from nbgpu.errors import DeviceError
from nbgpu.frameworks.timing import Timed, Waiter
from nbgpu.record.clock import THREAD
from nbgpu.record.setup import read_setup
from nbgpu.record.wait import BEFORE, DURING, OPEN_CAPTURE, Waited, wait
from nbgpu.timing import extras
from nbgpu.timing.conditions import Conditions, Gauges
from nbgpu.timing.notes import FLOOR_FACTOR, Evidence
from nbgpu.timing.options import Options
from nbgpu.timing.values import Timing

_FLOOR_TRIES = 3
_THREAD_LOOKS, _THREAD_PAUSE_S = 10, 0.002  # for work that arrives after the timing


class Span(NamedTuple):
    total: float
    returned: float
    event_interval: float | None = None


class Measured(NamedTuple):
    """A timing without its notes, the evidence for them, and the timed code's last value."""

    timing: Timing
    evidence: Evidence
    value: Any


def _nothing() -> None:
    pass


def _compile_seconds(waited: Waited) -> float:
    return math.fsum(waiter.compile_seconds for waiter in waited.waiters.values())


def _compilations() -> dict[Timed, int]:
    return frameworks.ask(frameworks.loaded(Timed), lambda adapter: adapter.compilations())


def _device_words(gpus: list[Conditions], waiters: dict[Timed, Waiter]) -> str:
    words = [f"{gpu.label} ({gpu.model})" if gpu.model else gpu.label for gpu in gpus]
    if len(gpus) > 1:
        words = [gpu.label for gpu in gpus]
    words += [waiter.device or adapter.name for adapter, waiter in waiters.items()]
    return ", ".join(words) or "CPU"


def _never_ran(value: object) -> str | None:
    if inspect.iscoroutine(value) and inspect.getcoroutinestate(value) == inspect.CORO_CREATED:
        return "coroutine"
    if inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
        return "generator"
    frame = value.ag_frame if inspect.isasyncgen(value) else None
    return "generator" if frame and frame.f_lineno <= frame.f_code.co_firstlineno else None


def _runs_users_code_elsewhere() -> bool:
    """Return whether another thread is inside a function of the notebook or script."""
    frames = sys._current_frames()
    del frames[get_ident()]
    stacks = map(traceback.walk_stack, frames.values())
    return any(f.f_globals.get("__name__") == "__main__" for stack in stacks for f, _ in stack)


class Stopwatch:
    """Waits for earlier GPU work when created, so that this work is not timed.

    What it opens is closed with `stack`.
    """

    def __init__(self, stack: ExitStack, options: Options) -> None:
        self._options = options
        stack.enter_context(quiet.measurement())
        self._before = self._after = before = wait(BEFORE)
        self._compiled_before = _compile_seconds(before)
        self._compilations = _compilations()
        self._capturing = before.capturing
        if options.cold or options.events:
            self.refuse_open_capture()
        self._gauges = Gauges()
        if before.gpus:
            self._gauges.open()
        self._flushers = extras.l2_flushers(stack, before.gpus) if options.cold else []
        self._interval = extras.StreamInterval(stack, before.gpus) if options.events else None
        self.value: Any = None
        self.floor = self.measure_floor()  # last, as it also warms the code that ends a span
        self._uses_before, self._created = self._after.uses(), perf_counter()

    def refuse_open_capture(self) -> None:
        if self._capturing:
            raise DeviceError(f"{OPEN_CAPTURE} End the capture first, or time it with no options.")

    def measure_floor(self, loops: int = 1) -> float:
        """Return what one loop of no work reads."""
        value = self.value
        floor = min(self.time(_nothing, loops).total for _ in range(_FLOOR_TRIES))
        self.value = value
        return floor / loops

    def flush(self) -> None:
        if self._flushers:
            for flush in self._flushers:
                flush()
            wait(BEFORE)

    def start(self) -> float:
        if self._interval:
            self._interval.start()
        self._paused = THREAD.paused
        return perf_counter()

    def stop(self, began: float, returned: float) -> Span:
        if self._interval:
            self._interval.stop()
        self._after = after = wait(DURING)
        self._capturing |= after.capturing
        interval = self._interval.seconds() if self._interval and not after.capturing else None
        began += THREAD.paused - self._paused
        return Span((after.ended or returned) - began, returned - began, interval)

    def time(self, function: Callable[[], Any], loops: int = 1) -> Span:
        """Time some calls in a row, and keep the last one's result in `value`."""
        self.value = None  # the previous one may be large
        all_but_last = repeat(None, loops - 1)
        began = self.start()
        for _ in all_but_last:
            function()
        self.value = function()
        return self.stop(began, perf_counter())

    def run(self, function: Callable[[], Any], loops: int = 1) -> Span:
        """As `time`, after flushing the caches if that was asked for."""
        self.flush()
        return self.time(function, loops)

    def newly_compiled(self) -> list[str]:
        """Return the names of the libraries that have compiled since this was last asked."""
        before, self._compilations = self._compilations, _compilations()
        return [each.name for each, now in self._compilations.items() if now > before.get(each, 0)]

    def _work_keeps_arriving(self) -> bool:
        """Return whether another thread queues work while this one does nothing."""
        if not ((self._after.gpus or self._after.waiters) and _runs_users_code_elsewhere()):
            return False
        uses, seen = self._after.uses(), 0
        for _ in range(_THREAD_LOOKS):
            sleep(_THREAD_PAUSE_S)
            waited = wait(DURING)
            # Even an idle GPU takes a moment to pass an event, so only a long wait counts.
            long = (waited.ended or 0) - waited.began > FLOOR_FACTOR * self.floor
            before, uses = uses, waited.uses()
            seen += (any(waited.found) and long) or uses != before
            if seen > 1:
                return True
        return False

    def conclude(self, span: Span) -> Measured:
        before, after, options = self._before, self._after, self._options
        seconds, uses = perf_counter() - self._created, after.uses()
        gpus = self._gauges.read(after.gpus, seconds)
        idle = {
            adapter for adapter, count in uses.items() if count == self._uses_before.get(adapter)
        }
        used = {adapter: waiter for adapter, waiter in after.waiters.items() if adapter not in idle}
        timing = Timing(
            total=span.total,
            returned=span.returned,
            backlog=before.ended - before.began if before.ended else 0.0,
            device=_device_words(gpus, used),
            waited=bool(gpus or used),
            name=options.name,
            cold=bool(self._flushers),
            event_interval=span.event_interval,
            bytes=options.bytes,
            flops=options.flops,
            floor=self.floor,
            setup=read_setup(gpu.model or gpu.label for gpu in gpus),
        )
        started = [
            f"CUDA on {gpu.label}"
            for ordinal, gpu in zip(after.gpus, gpus, strict=True)
            if ordinal not in before.gpus and not before.capturing
        ]
        evidence = Evidence(
            wait_cost=self.floor,
            gpus=gpus,
            seconds=seconds,
            never_ran=_never_ran(self.value),
            other_thread=not self._capturing and self._work_keeps_arriving(),
            started=started + [new.name for new in after.waiters if new not in before.waiters],
            compile_seconds=_compile_seconds(after) - self._compiled_before,
            compiled=self.newly_compiled(),
            launch_blocking=bool(gpus) and os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
            followed=THREAD.recorder is not None,
            capturing=self._capturing,
            failures=before.failures | after.failures,
            why_not_cold=extras.NO_CONTEXT if options.cold and not self._flushers else None,
            why_no_events=self._interval.why_not if self._interval else None,
        )
        return Measured(timing, evidence, self.value)


@contextmanager
def stopwatch(options: Options) -> Iterator[Stopwatch]:
    with ExitStack() as stack:
        yield Stopwatch(stack, options)
