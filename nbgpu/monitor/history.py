"""Readings over time, in fixed space: older ones are thinned, and their peaks kept."""

import math
import os
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from nbgpu.monitor.sources import Reading, Source

SAMPLES_KEPT = 1600  # for each device
LONGEST_HOLD_S = 5.0  # a reading stands until the next, if that comes within this time
_GROUP = 8
_CELLS_KEPT = _GAPS_KEPT = 1000
_time = attrgetter("time")


class Sample(NamedTuple):
    time: float
    total: int
    used: int
    own: int | None
    load: int | None = None
    power: float | None = None
    temperature: int | None = None


class Gap(NamedTuple):
    """The time between two readings, during which nothing is known."""

    start: float
    end: float


class Track(NamedTuple):
    label: str
    name: str | None
    samples: list[Sample]
    gaps: list[Gap]


class CellRun(NamedTuple):
    number: int | None
    start: float
    end: float | None = None  # None while it runs
    failed: bool = False


def mean_load(samples: Iterable[Sample]) -> int | None:
    known = [sample.load for sample in samples if sample.load is not None]
    return round(sum(known) / len(known)) if known else None


def _thin(group: list[Sample]) -> list[Sample]:
    """Keep two: the device's peak, and this process's peak or else the last."""
    fullest = max(group, key=lambda sample: (sample.used, sample.own or 0))
    mine = max(group, key=lambda sample: (sample.own or 0, sample is fullest))
    kept = sorted({fullest, group[-1] if mine is fullest else mine}, key=_time)
    load = mean_load(group)  # the load at the peaks of memory would hide a starved GPU
    return [sample._replace(load=load) for sample in kept]


class Series:
    """One device's samples. The sizes that are kept are real readings, never averages."""

    def __init__(self, source: Source) -> None:
        self.label, self.name = source.label, source.name
        self.interrupted = False  # a reading was skipped since the last one
        self._gaps: list[Gap] = []  # noted as they happen, since thinned samples are far apart too
        # Each level is older than the one before it, and four times as coarse.
        self._levels: list[list[Sample]] = [[]]

    def add(self, sample: Sample) -> None:
        newest = self._levels[0]
        if newest and sample.time < newest[-1].time:  # a slow answer, or the clock was set back
            sample = sample._replace(time=newest[-1].time)
        if newest and (self.interrupted or sample.time - newest[-1].time > LONGEST_HOLD_S):
            self._gaps.append(Gap(newest[-1].time, sample.time))
            if len(self._gaps) > _GAPS_KEPT:
                self._gaps.remove(min(self._gaps, key=lambda gap: gap.end - gap.start))
        self.interrupted = False
        newest.append(sample)
        sizes = list(map(len, self._levels))
        if sum(sizes) > SAMPLES_KEPT:
            # The longest level makes room, so that all come to share the space equally.
            index = sizes.index(max(sizes))
            if index == len(self._levels) - 1:
                self._levels.append([])
            self._levels[index + 1] += _thin(self._levels[index][:_GROUP])
            del self._levels[index][:_GROUP]

    def disown(self, start: float) -> None:
        for level in self._levels:
            for index in range(bisect_left(level, start, key=_time), len(level)):
                level[index] = level[index]._replace(own=level[index].own or 0)

    def since(self, start: float) -> Track:
        """Return the samples from `start` on, after the one that was current then."""
        found: list[Sample] = []
        for level in self._levels:
            first = bisect_left(level, start, key=_time)
            found[:0] = level[max(0, first - 1) :]
            if first:
                break
        gaps = self._gaps[bisect_left(self._gaps, start, key=attrgetter("end")) :]
        return Track(self.label, self.name, found, gaps)


class History:
    def __init__(self) -> None:
        self.began = math.inf  # the time of the first sample
        self._lock = threading.Lock()
        self._series: dict[str, Series] = {}
        self._cells: deque[CellRun] = deque(maxlen=_CELLS_KEPT)

    def add(self, source: Source, reading: Reading) -> None:
        with self._lock:
            if source.uuid not in self._series:
                self._series[source.uuid] = Series(source)
                self.began = min(self.began, reading.time)
            sample = Sample(
                reading.time, reading.total, reading.used, reading.own, *reading.activity
            )
            self._series[source.uuid].add(sample)

    def interrupt(self) -> None:
        """Record that sampling was held up, so that the time until the next reading is a gap."""
        with self._lock:
            for series in self._series.values():
                series.interrupted = True

    def disown(self, uuid: str, start: float) -> None:
        """Record that memory whose owner was unknown since `start` proved to be others'."""
        with self._lock:
            if uuid in self._series:
                self._series[uuid].disown(start)

    def begin_cell(self, number: int | None, now: float) -> None:
        self.end_cell(now)
        with self._lock:
            self._cells.append(CellRun(number, now))

    def end_cell(self, now: float, *, failed: bool = False) -> None:
        with self._lock:
            if self._cells and self._cells[-1].end is None:
                self._cells[-1] = self._cells[-1]._replace(end=now, failed=failed)

    def running_cell(self) -> int | None:
        with self._lock:
            return self._cells[-1].number if self._cells else None

    def tracks(self, start: float = 0) -> dict[str, Track]:
        with self._lock:
            return {uuid: series.since(start) for uuid, series in self._series.items()}

    def cells(self, start: float = 0) -> list[CellRun]:
        with self._lock:
            return [cell for cell in self._cells if cell.end is None or cell.end >= start]


HISTORY = History()
if hasattr(os, "register_at_fork"):  # the thread that held the lock does not exist in the child
    os.register_at_fork(after_in_child=lambda: setattr(HISTORY, "_lock", threading.Lock()))


def _cell_at(cells: list[CellRun], moment: float) -> int | None:
    following = bisect_left(cells, moment, key=attrgetter("start"))
    cell = cells[following - 1] if following else None
    return cell.number if cell and (cell.end is None or moment <= cell.end) else None


def memory_history() -> list[dict[str, Any]]:
    """Return the readings so far, oldest first, as plain records for `pandas.DataFrame`.

    The live panel, `track_memory` and `memory_usage` add to them. Each has `time` (seconds
    since the epoch), `uuid`, `label`, `cell`, and `total`, `used`, `own` and `others` in bytes.
    `load` (percent), `power` (watts) and `temperature` (°C) are the whole device's. A figure that
    is not known is None.
    """
    cells = HISTORY.cells()
    records = [
        {
            "time": time,
            "uuid": uuid,
            "label": track.label,
            "cell": _cell_at(cells, time),
            "total": total,
            "used": used,
            "own": own,
            "others": None if own is None else max(0, used - own),
            "load": load,
            "power": power,
            "temperature": temperature,
        }
        for uuid, track in HISTORY.tracks().items()
        for time, total, used, own, load, power, temperature in track.samples
    ]
    return sorted(records, key=lambda record: record["time"] or 0)
