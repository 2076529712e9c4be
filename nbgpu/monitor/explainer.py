"""Explains a running cell from the readings and from samples of its stack. It hooks nothing."""

import math
import random
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import NamedTuple

from nbgpu import quiet
from nbgpu.frameworks import LIBRARIES
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.landmarks import COMPILING, IMPORTING
from nbgpu.monitor import symptoms
from nbgpu.monitor.history import HISTORY
from nbgpu.monitor.sources import Reading
from nbgpu.monitor.symptoms import Floor, Load
from nbgpu.record import stacks
from nbgpu.record.source import Line
from nbgpu.units import MIB

_STACK_S, _STACK_SHARE, _LONGEST_STACK_S = 0.12, 0.001, 1.0  # between samples; of a core
_JUDGE_S, _HOLD_S = 2, 7  # a symptom stays through a few misses, so that it does not flicker
_SETTLE_S = 1.5  # the driver's load lags behind the end of a cell
_OTHER_PROCESS = 64 * MIB  # less than this is nobody's context
_MOST_SET_UP = 0.2  # of a window
_CELLS_KEPT = 3
# Fetching, placing and tuning a model, which touches the GPU lightly and fills it steadily.
_SET_UP = {
    ("torch", "_apply"),
    ("torch", "load_state_dict"),
    ("torch", "autotune_to_one_config"),
    ("triton", "do_bench"),
    ("transformers", "from_pretrained"),
    ("diffusers", "from_pretrained"),
    ("huggingface_hub", "hf_hub_download"),
    ("huggingface_hub", "snapshot_download"),
}
_jitter = random.Random().uniform  # the module's own generator is the user's


class Starved(NamedTuple):
    uuid: str
    load: float  # percent
    line: Line | None = None  # the user's own
    share: float = 0  # of the cell's time, in that line
    callee: Line | None = None  # the installed function that takes most of that, if one does


class Rising(NamedTuple):
    uuid: str
    rate: float  # bytes a second
    full_in: float  # seconds
    ours: bool  # or else the driver does not say whose memory it is


class Explanation(NamedTuple):
    cell: int | None
    symptom: Starved | Rising
    running: bool = True


class StackSample(NamedTuple):
    time: float
    seconds: float  # since the one before
    line: Line | None  # the innermost of the user's own
    callee: Line | None = None  # stands for the innermost function of an installed package
    set_up: bool = False


class _Gpu:
    """One GPU's record during one cell."""

    def __init__(self) -> None:
        self.loads: list[Load] = []
        self.floors: list[Floor] = []  # the last is still open
        self.ours = True

    def add(self, reading: Reading) -> None:
        now, size = reading.time, reading.own or reading.used
        if self.ours != bool(reading.own):
            self.floors, self.ours = [], bool(reading.own)
        if reading.activity.load is not None:
            self.loads.append(Load(now, reading.activity.load))
        while self.loads[1:] and self.loads[1].time < now - max(symptoms.LOAD_WINDOWS_S):
            del self.loads[0]
        if self.floors and now < (last := self.floors[-1]).time + symptoms.FLOOR_S:
            self.floors[-1] = Floor(last.time, min(last.least, size), max(last.most, size))
        else:
            self.floors.append(Floor(now, size, size))
            del self.floors[: -max(symptoms.FLOOR_WINDOWS) - 1]


def _others(reading: Reading) -> int | None:
    return None if reading.own is None else reading.used - reading.own


def _longest(samples: Sequence[StackSample], field: str) -> tuple[Line | None, float]:
    """Return the field's value that took the most time, and its share."""
    seconds: defaultdict[Line | None, float] = defaultdict(float)
    for sample in samples:
        seconds[getattr(sample, field)] += sample.seconds
    line = max(seconds, key=seconds.__getitem__, default=None)
    return line, seconds[line] / (sum(seconds.values()) or 1)


class Run:
    """What is known of the running cell. `background` is each GPU's load between cells."""

    def __init__(self, before: Mapping[str, Reading], background: Mapping[str, deque[int]]) -> None:
        self._before, self._background = before, background
        self.gpus: defaultdict[str, _Gpu] = defaultdict(_Gpu)
        self.stacks: deque[StackSample] = deque(maxlen=1000)
        self.calls_library = False  # one that can drive a GPU
        self._judged_at = 0.0
        self._found: dict[type, tuple[float, Explanation]] = {}  # the latest, and when
        self._balance: Counter[type] = Counter()  # judgements with a symptom, less later good ones

    def add(self, readings: Mapping[str, Reading], now: float) -> None:
        mine = {uuid: each for uuid, each in readings.items() if uuid != CPU and each.own != 0}
        for uuid, reading in mine.items():
            self.gpus[uuid].add(reading)
        if mine and now >= self._judged_at + _JUDGE_S:
            self._judge(mine, now)
            self._judged_at = now

    def _judge(self, mine: Mapping[str, Reading], now: float) -> None:
        if self._is_setting_up(self._judged_at):
            self.gpus.update({uuid: _Gpu() for uuid in self.gpus})
        loads = {u: [x.percent for x in self.gpus[u].loads if x.time > now - 10] for u in mine}
        mean = {uuid: fmean(found or [0]) for uuid, found in loads.items()}
        busiest = max(mine, key=mean.__getitem__)
        starved = self._starved(busiest, mine[busiest])
        self._note(Starved, starved, now, well=mean[busiest] >= symptoms.BUSY_PERCENT)
        rising = filter(None, (self._rising(*each) for each in mine.items()))
        self._note(Rising, min(rising, key=lambda r: r.full_in, default=None), now, well=True)

    def _is_setting_up(self, since: float) -> bool:
        recent = [sample.set_up for sample in list(self.stacks) if sample.time > since]
        return sum(recent) > _MOST_SET_UP * len(recent)

    def _starved(self, uuid: str, reading: Reading) -> Starved | None:
        if not (found := symptoms.starvation(self.gpus[uuid].loads)):
            return None
        since, load = found
        if self._may_be_others(uuid, reading, load):
            return None
        samples = [sample for sample in list(self.stacks) if sample.time > since]
        line, share = _longest(samples, "line")
        if share <= load / 100:  # then that line may only be waiting for the GPU
            return Starved(uuid, load)
        callee, part = _longest([sample for sample in samples if sample.line == line], "callee")
        return Starved(uuid, load, line, share, callee if part > 0.5 else None)

    def _may_be_others(self, uuid: str, reading: Reading, load: float) -> bool:
        """The driver's load is that of all processes, and of all of this one's threads."""
        as_before = load <= 2 * fmean(self._background.get(uuid) or [0])
        others, before = _others(reading), self._before.get(uuid, reading)
        if others is None:
            return as_before
        seen_using_it = self.calls_library or reading.own != before.own
        if others < _OTHER_PROCESS:
            return as_before and not seen_using_it
        earlier = _others(before)
        arrived = earlier is not None and others > earlier + _OTHER_PROCESS
        return as_before or arrived or not seen_using_it

    def _rising(self, uuid: str, reading: Reading) -> Rising | None:
        gpu = self.gpus[uuid]
        if not (rate := symptoms.rise(gpu.floors[:-1])):
            return None
        spike = max(floor.most for floor in gpu.floors[-3:]) - (reading.own or reading.used)
        return Rising(uuid, rate, max(0, reading.free - spike) / rate, gpu.ours)

    def _note(self, kind: type, symptom: Starved | Rising | None, now: float, well: bool) -> None:
        if symptom:
            self._found[kind] = now, Explanation(HISTORY.running_cell(), symptom)
        self._balance[kind] = max(0, self._balance[kind] + (1 if symptom else -well))

    def explanations(self, *, ended: bool = False) -> list[Explanation]:
        """After the cell an earlier symptom counts too, unless all went well for longer since."""
        return [
            found._replace(running=not ended)
            for kind, (seen, found) in list(self._found.items())
            if seen > self._judged_at - _HOLD_S or (ended and self._balance[kind])
        ]


class Explainer:
    """Its thread samples only while a cell runs and this process holds memory on a GPU."""

    def __init__(self, threads: ExitStack) -> None:
        self._run: Run | None = None
        self._past: dict[str, list[Explanation]] = {}  # by cell, newest first
        self._background: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=8))
        self._ended_at = self._sampled_at = 0.0
        self._loop = quiet.repeat(threads, "nbgpu-stack", self._sample_stack, self._pause)

    def _pause(self, cost: float) -> float:
        if not (self._run and self._run.gpus):
            return math.inf
        # At a fixed pace it could fall in step with the cell's loop.
        return min(max(_STACK_S, cost / _STACK_SHARE), _LONGEST_STACK_S) * _jitter(0.5, 1.5)

    def _sample_stack(self) -> None:
        if run := self._run:
            # No frame is kept in a variable, where it would keep its arrays alive.
            calls = {
                (str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_name)
                for frame in stacks.frames(sys._current_frames().get(self._thread))
            }
            place, now = self._reader.place(sys._current_frames().get(self._thread)), time.time()
            set_up = place.activity in (COMPILING, IMPORTING) or bool(calls & _SET_UP)
            run.calls_library |= not set_up and any(package in LIBRARIES for package, _ in calls)
            line = place.lines[-1] if place.lines else None
            callee = place.library and place.library._replace(number=0, source="")
            # A call that holds the GIL puts the sample off, and is charged for that time.
            seconds, self._sampled_at = min(now - self._sampled_at, _LONGEST_STACK_S), now
            run.stacks.append(StackSample(now, seconds, line, callee, set_up))

    def observe(self, readings: Mapping[str, Reading], now: float) -> None:
        if run := self._run:
            sampling = bool(run.gpus)
            run.add(readings, now)
            if run.gpus and not sampling:
                self._sampled_at = now
                self._loop.reschedule()
        elif now > self._ended_at + _SETTLE_S:
            for uuid, reading in readings.items():
                self._background[uuid].append(reading.activity.load or 0)

    def cell_began(self, cell: str, readings: Mapping[str, Reading]) -> None:
        """Call this on the cell's thread. Running a cell again clears what was said of it."""
        self._cell, self._past = cell, {k: v for k, v in self._past.items() if k != cell}
        self._thread, self._reader = threading.get_ident(), stacks.Reader()
        self._run = Run(readings, self._background)

    def cell_ended(self, now: float) -> None:
        run, self._run = self._run, None
        if run:
            self._ended_at = now
            if found := run.explanations(ended=True):
                self._past = dict([(self._cell, found), *self._past.items()][:_CELLS_KEPT])

    def explanations(self) -> tuple[Explanation, ...]:
        """Return those of the running cell, and then of the latest cells that had any."""
        run = self._run
        cells = [run.explanations() if run else [], *self._past.values()]
        return tuple(each for cell in cells for each in cell)
