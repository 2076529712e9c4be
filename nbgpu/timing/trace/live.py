"""Tracing a run: the running line, each library's own events, and waits for what none sees."""

import linecache
import math
import re
from array import array
from contextlib import ExitStack
from time import perf_counter
from types import FrameType
from typing import Any

import numpy as np

from nbgpu import frameworks, log
from nbgpu.frameworks.recording import KERNEL, Recording
from nbgpu.frameworks.timing import Timed
from nbgpu.lines import LineFollower, SourceLine
from nbgpu.record.wait import BEFORE, DURING, Waited, wait
from nbgpu.timing.notes import Evidence
from nbgpu.timing.trace.analysis import analyse
from nbgpu.timing.trace.events import NO_LINE, Context, LineLog, combine
from nbgpu.timing.trace.values import Trace
from nbgpu.units import format_duration as duration

MOST_LINE_RUNS = 400_000  # that are kept apart; totals by line are exact for any number
_MOST_CALLERS = 32  # of a line; only recursion goes deeper
_SHORTEST_LAUNCH_S = 2e-6  # a quicker line has queued nothing, and needs no wait
_SHORTEST_START_S = 5e-3  # a quicker line has not started a device
_WORK_FACTOR = 3  # a wait that is this many times as long as an idle one has found work
_COLD_SHARE, _LONGEST_COLD_S = 0.01, 2e-3  # after a long line, caches are cold and threads asleep

_WAITS = (
    "The waits removed the overlap of host and device. They cannot tell kernels from copies or "
    "show stalls, and work that ends within its own line counts as host time."
)
_SHARED = (
    "Host times include the cost of `%%gpumem --lines` or of another trace. "
    "Trace the cell alone before you trust them or the verdict."
)


def _in_function(line: SourceLine) -> SourceLine:
    """Name the function that ran at the top level of another cell.

    It is a lambda or a generator, or one that `torch.compile` has reduced to its first line.
    """
    if line.function:
        return line
    below = linecache.getlines(line.file)[line.number - 1 :]
    defined = re.match(r"(?:\s*@.*?)?\s*(?:async )?def (\w+)", "".join(below), re.DOTALL)
    return line._replace(function=defined[1] if defined else "lambda")


class Tracer:
    """Starts the libraries' recorders when created. They are stopped with `stack` at the latest."""

    def __init__(self, stack: ExitStack, where: dict[str, Any] | FrameType) -> None:
        self._remarks: list[str] = []
        self._recorders: dict[Timed, tuple[Recording, ExitStack]] = {}
        for adapter in frameworks.loaded(Timed):
            # CUPTI serves one profiler, and that one sees the kernels of every library.
            if not (self._sees_cuda() and hasattr(adapter, "module")):
                self._record(adapter, stack.enter_context(ExitStack()))
        self._seen = [each for each, (found, _) in self._recorders.items() if found.device]
        self._seen += (
            [e for e in frameworks.libraries() if isinstance(e, Timed)] if self._sees_cuda() else []
        )
        self._skips_cuda = self._sees_cuda()

        self._waits = Recording("a wait after each line")
        self._idle_wait, self._uses = math.inf, dict[Timed, int]()
        self._look_for_unseen(BEFORE)

        self._entries: dict[tuple[SourceLine, tuple[SourceLine, ...]], int] = {}  # with its callers
        self._own = isinstance(where, FrameType) and (where.f_code.co_filename, where.f_lineno)
        self._hits, self._host = [0], [0.0]  # the last entry takes NO_LINE's share
        self._times, self._running = array("d"), array("i")
        self._line, self._since, self._merged_below = NO_LINE, 0.0, 0.0
        self.follower = LineFollower(self._on_line, where)

    def _sees_cuda(self) -> bool:
        return any(recording.sees_cuda for recording, _ in self._recorders.values())

    def _record(self, adapter: Timed, stack: ExitStack) -> None:
        try:
            if recording := stack.enter_context(adapter.record()):
                self._recorders[adapter] = recording, stack
        except Exception as error:
            self._failed(adapter, error)

    def _failed(self, adapter: Timed, error: Exception) -> None:
        log.debug("%s could not record", adapter.name)
        self._remarks.append(f"{adapter.name} could not record ({type(error).__name__}: {error}).")

    def _wait(self, where: str) -> Waited:
        return wait(where, skip=self._seen, skip_cuda=self._skips_cuda)

    def _look_for_unseen(self, where: str) -> Waited:
        """Start to wait after each line if a device is in use that no recorder sees."""
        waited = self._wait(where)
        if waited.gpus or waited.waiters:
            self._waits.device = "GPU" if waited.gpus else "device"
            for _ in range(5):
                began = perf_counter()
                ended = self._wait(where).ended or began
                self._idle_wait = min(self._idle_wait, ended - began)
            self._uses = waited.uses()
        return waited

    def _wait_after_line(self, began: float, ended: float) -> None:
        self._times.append(ended)
        self._running.append(NO_LINE)
        before = self._uses
        waited = self._wait(DURING) if self._waits.device else self._look_for_unseen(DURING)
        # A busy host can make any wait long, so every other sign of an idle device counts too.
        self._uses = waited.uses()
        unused = self._uses == before and len(before) == len(waited.waiters)
        idle = unused and all(found is False for found in waited.found)
        done = waited.ended or ended
        cold = min(_COLD_SHARE * (ended - began), _LONGEST_COLD_S)
        if not idle and done - ended > _WORK_FACTOR * self._idle_wait + cold:
            end, queued = done - self._idle_wait, (began + ended) / 2
            self._waits.add(KERNEL, "queued work", "all streams", ended, end, queued)

    def _entry(self, line: SourceLine) -> int:
        if (line.file, line.number) == self._own:
            return NO_LINE  # the `with` statement, on its way out
        callers = tuple(filter(None, self.follower.callers[:_MOST_CALLERS]))
        key = line, tuple(dict.fromkeys(callers)) if len(callers) > 1 else callers
        number = self._entries.get(key)
        if number is None:
            number = self._entries[key] = len(self._entries)
            self._hits.insert(-1, 0)
            self._host.insert(-1, 0.0)
        return number

    def _on_line(self, line: SourceLine | None, starts: bool) -> None:
        now, previous = perf_counter(), self._line
        elapsed = now - self._since
        self._host[previous] += elapsed
        shortest = _SHORTEST_LAUNCH_S if self._waits.device else _SHORTEST_START_S
        if elapsed > shortest and previous != NO_LINE:
            self._wait_after_line(self._since, now)
            now = perf_counter()
        number = self._entry(line) if line else NO_LINE
        self._hits[number] += starts
        self._line = number
        if len(self._times) >= MOST_LINE_RUNS:
            self._merge_shortest(now)
            now = perf_counter()
        self._times.append(now)
        self._running.append(number)
        self._since = perf_counter()

    def _merge_shortest(self, now: float) -> None:
        """Join the shorter half of the runs to those before them. Launches are in the longer."""
        times, running = np.array(self._times), np.array(self._running)
        lengths = np.diff(times, append=now)
        limit = float(np.median(lengths))
        kept = lengths > limit
        self._merged_below = max(self._merged_below, limit)
        self._times = array("d", times[kept].tobytes())
        self._running = array("i", running[kept].tobytes())

    def _stop_recorders(self) -> list[Recording]:
        recordings = []
        for adapter, (recording, stack) in self._recorders.items():
            try:
                stack.close()
                recordings.append(recording)
            except Exception as error:
                self._failed(adapter, error)
                recording.device, recording.sees_cuda = None, False
        return recordings + [self._waits] * bool(self._waits.device)

    def finish(self, began: float, returned: float, total: float, evidence: Evidence) -> Trace:
        """Return the trace of a run that has been waited for. The last two are its lengths."""
        expected = {each: found.device for each, (found, _) in self._recorders.items()}
        recordings = self._stop_recorders()
        lost = [was for each, was in expected.items() if was != self._recorders[each][0].device]
        devices = lost or [each.device for each in recordings if each.device]
        remarks = self._remarks + [remark for each in recordings for remark in each.remarks]
        span = total
        until = min((each.until for each in recordings if each.device), default=math.inf) - began
        if until < returned:
            span = max(until, 0.0)
            remarks.append(f"Device times cover the first {duration(span)}, and host times all.")
        elif (
            ended := min((each.until for each in recordings), default=math.inf)
        ) - began < returned:
            remarks.append(f"Operations cover only the first {duration(max(ended - began, 0))}.")
        if self._waits.device:
            remarks.append(_WAITS)
        if self._merged_below:
            remarks.append(
                f"Runs of a line that took under {duration(self._merged_below)} were merged with "
                "the one before, in the timeline and for device time. Hits and host time are exact."
            )
        if self.follower.shared:
            remarks.append(_SHARED)
        if not self.follower.complete:
            remarks.append("A debugger started during the run, so later lines are missing.")
        context = Context(
            span,
            " and ".join(each.source for each in recordings if each.source) or "Python's lines",
            "GPU" if "GPU" in devices else next(iter(devices), None),
            returned,
            blind=bool(lost),
            estimated=bool(self._waits.device),
            compiling=evidence.compile_seconds,
            started=bool(evidence.started),
            partial=until < returned,
            load=max((gpu.load for gpu in evidence.gpus if gpu.load is not None), default=None),
            remarks=tuple(remarks),
        )
        ran = [line for line, _ in self._entries]
        named = {line: line if line.file == ran[0].file else _in_function(line) for line in ran}
        lines = LineLog(
            [named[line] for line in ran],
            [[named[each] for each in callers if each in named] for _, callers in self._entries],
            self._hits[:-1],
            self._host[:-1],
            np.append(0.0, np.maximum(np.asarray(self._times) - began, 0)),
            np.append(NO_LINE, self._running).astype(int),
        )
        return analyse(combine(recordings, began, context, lines))
