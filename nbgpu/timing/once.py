"""Timing one run: of a function, of a `with` block, or of a cell statement by statement."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from time import perf_counter
from types import FrameType
from typing import Any, Protocol

from nbgpu.timing import recent
from nbgpu.timing.notes import annotate
from nbgpu.timing.options import Options
from nbgpu.timing.stopwatch import Measured, Span, Stopwatch, stopwatch
from nbgpu.timing.values import Line, Timing

_SILENT = nullcontext()


class Statement(Protocol):
    @property
    def number(self) -> int: ...
    @property
    def source(self) -> str: ...
    @property
    def run(self) -> Callable[[], Any]: ...


def time_statements(statements: Sequence[Statement], options: Options) -> Measured:
    """Run each statement once, between two waits."""
    with stopwatch(options) as watch:
        watch.refuse_open_capture()
        watch.flush()
        spans = [watch.time(statement.run) for statement in statements]
        lines = tuple(
            Line(statement.number, statement.source, span.returned, span.total)
            for statement, span in zip(statements, spans, strict=True)
        )
        intervals = [span.event_interval for span in spans if span.event_interval is not None]
        totals = sum(line.true for line in lines), sum(line.naive for line in lines)
        measured = watch.conclude(Span(*totals, sum(intervals) if intervals else None))
        return measured._replace(timing=replace(measured.timing, lines=lines))


class OneRun:
    """Starts when it is created. A trace follows the frame `base`, or else a magic's cell."""

    def __init__(self, stack: ExitStack, options: Options, base: FrameType | None = None) -> None:
        self._watch, self._run = Stopwatch(stack, options), None
        self._recording = stack.enter_context(ExitStack())
        if options.trace:
            from nbgpu.record.recorder import recording

            self._watch.refuse_open_capture()
            wanted = recording(time=True, follow=options.follow, steps=options.steps)
            self._run = self._recording.enter_context(wanted)
        self._watch.flush()
        if self._run and base:
            self._run.start(base)
        self._began = self._watch.start()

    def finish(
        self, returned: float, value: Any = None, reading: AbstractContextManager[None] = _SILENT
    ) -> Measured:
        """`reading` is entered for the time that a trace takes to read."""
        if self._run:
            self._run.stop_following()
        self._watch.value = value
        span = self._watch.stop(self._began, returned)
        with reading:
            self._recording.close()
            return self._conclude(span)

    def _conclude(self, span: Span) -> Measured:
        timing, evidence, value = self._watch.conclude(span)
        if self._run:
            from nbgpu.analysis.trace import analyse
            from nbgpu.frameworks.capture import Remark

            loads = [gpu.load for gpu in evidence.gpus if gpu.load is not None]
            recorded = replace(
                self._run.recording,
                compiling=evidence.compile_seconds,
                started=bool(evidence.started),
                load=max(loads, default=None),
            )
            if self._run.wanted and not recorded.windows.total:
                recorded = replace(recorded, remarks=[Remark("early", str(self._run.wanted[0]))])
            timing = replace(timing, trace=replace(analyse(recorded), setup=timing.setup))
        return Measured(timing, evidence, value)


class Timer(Timing):
    """A context manager, which is the Timing of its block once that has ended."""

    def __init__(self, options: Options) -> None:
        self._options, self._stack = options, ExitStack()

    def __enter__(self) -> Timing:
        from nbgpu.record.stacks import users_frame

        with ExitStack() as stack:
            self._run = OneRun(stack, self._options, users_frame())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        returned, name = perf_counter(), self._options.name
        run, stack = vars(self).pop("_run"), vars(self).pop("_stack")
        if failure[0]:
            stack.__exit__(*failure)
            recent.remember_failure(name, failure[1])
            return
        with stack, recent.noting_failure(name):
            result = annotate(*run.finish(returned)[:2])
        Timing.__init__(self, **vars(result))
        if name:
            recent.remember(result)

    def __getattr__(self, name: str) -> Any:
        until = "" if "total" in vars(self) else " until its block has ended without error"
        raise AttributeError(f"A timing has no {name!r}{until}.")

    def __repr__(self) -> str:
        return super().__repr__() if "total" in vars(self) else "<unfinished Timing>"


def timer(
    *,
    cold: bool = False,
    events: bool = False,
    bytes: float | None = None,
    flops: float | None = None,
    name: str | None = None,
    trace: bool = False,
    steps: range | str | None = None,
    follow: Sequence[str] | str = (),
) -> AbstractContextManager[Timing]:
    """Time a block between two waits for every device in use.

        with nbgpu.timer() as t:
            y = model(x)
        print(t.total, t.returned)

    `cold` flushes the GPU's L2 cache first, and `events` adds the interval between two CUDA
    events on the current stream. `bytes` and `flops` count the block's work, to give rates.
    A timing with a `name` is kept for `%gputime --compare`. With `trace`, the timing's `trace`
    says where the time went, with detail for the given `steps` and in the packages to `follow`.

    The value is a Timing, whose figures exist once the block has ended. Raises UsageError for a
    bad argument, and DeviceError if work on a device fails.
    """
    return Timer(Options(cold, events, bytes, flops, name, trace, steps, follow))
