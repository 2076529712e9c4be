"""From samples to the segments that every drawing of the timeline shares. Peaks always survive."""

import math
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter, sub
from typing import Any, NamedTuple

from nbgpu.monitor.history import LONGEST_HOLD_S, CellRun, Sample, Track, mean_load
from nbgpu.report.blocks import GREEN, GREY, PINK
from nbgpu.units import MIB

_HEADROOM = 1.05
_SMALLEST_SCALE = 64 * MIB
_time, _without_time = itemgetter(0), itemgetter(slice(1, None))


class Segment(NamedTuple):
    """The readings from column `left` up to `right`: the mean load, and the peaks of the rest."""

    left: int
    right: int
    used: int
    own: int | None
    others: int | None
    load: int | None = None
    power: float | None = None
    temperature: int | None = None


class Mark(NamedTuple):
    """One cell's run, or several that are too close to tell apart."""

    left: int
    right: int
    first: int | None
    last: int | None
    failed: bool

    @property
    def label(self) -> str:
        numbers = dict.fromkeys(str(n) for n in (self.first, self.last) if n is not None)
        return f"[{'–'.join(numbers) or '*'}]"


@dataclass(frozen=True)
class Window:
    start: float
    seconds: float
    columns: int

    @classmethod
    def ending(cls, end: float, seconds: float, columns: int) -> "Window":
        """Align it to whole columns, so that old segments keep their shape as they scroll."""
        width = seconds / columns
        return cls((math.floor(end / width) + 1) * width - seconds, seconds, columns)

    def column(self, moment: float) -> int:
        return math.floor((moment - self.start) * self.columns / self.seconds)

    def moment(self, column: float) -> float:
        return self.start + column * self.seconds / self.columns


def clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def date_and_clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def span(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:g} h"
    return f"{seconds / 60:g} min" if seconds >= 60 else f"{seconds:g} s"


_Figures = tuple[int, int | None, int | None, int | None, float | None, int | None]


def _highest(values: Iterable[Any]) -> Any:
    return max(set(values) - {None}, default=None)


def _figures(samples: Sequence[Sample]) -> _Figures:
    """Return a segment's fields from `used` on."""
    if len(samples) == 1 or len(set(map(_without_time, samples))) == 1:
        _, _, size, mine, load, watts, degrees = samples[0]
        return size, mine, None if mine is None else max(0, size - mine), load, watts, degrees
    _, _, used, own, _, power, temperature = zip(*samples, strict=True)
    mine, others = (None, None) if None in own else (max(own), max(0, *map(sub, used, own)))
    return max(used), mine, others, mean_load(samples), _highest(power), _highest(temperature)


def segments(track: Track, window: Window) -> list[Segment]:
    """Return what to draw, left to right. A reading stands until the next one, or until a gap."""
    samples, columns = track.samples, window.columns
    if not samples:
        return []
    stops = _stops(track, window)
    runs: list[tuple[int, int, _Figures]] = []

    def extend(left: int, right: int, figures: _Figures) -> None:
        if runs and runs[-1][1:] == (left, figures):
            left = runs.pop()[0]
        runs.append((left, right, figures))

    first, left = 0, window.column(samples[0].time)
    while left < columns:
        end = bisect_left(samples, window.moment(left + 1), first + 1, key=_time)
        following = columns
        if end < len(samples):
            following = max(left + 1, window.column(samples[end].time))
        if left >= 0:
            extend(left, left + 1, _figures(samples[first:end]))
        if (right := min(following, stops.get(end, columns), columns)) > max(left + 1, 0):
            extend(max(left + 1, 0), right, _figures(samples[end - 1 : end]))
        first, left = end, following
    return [Segment(left, right, *figures) for left, right, figures in runs]


def _stops(track: Track, window: Window) -> dict[int, int]:
    """Return the column at which each gap begins, by the number of samples before it.

    The sample at which a gap began may have been thinned away.
    """
    samples, stops = track.samples, dict[int, int]()
    for start, end in track.gaps:
        if window.column(end) > (stop := window.column(start) + 1):
            stops.setdefault(bisect_right(samples, start, key=_time), stop)
    if window.moment(window.columns - 1) - samples[-1].time > LONGEST_HOLD_S:
        stops.setdefault(len(samples), window.column(samples[-1].time) + 1)
    return stops


def gaps(found: Sequence[Segment], window: Window) -> list[tuple[int, int]]:
    """Return the ranges of columns that have no reading."""
    edges = [(0, 0), *(segment[:2] for segment in found), (window.columns, 0)]
    return [(before[1], after[0]) for before, after in pairwise(edges) if before[1] < after[0]]


def scale(found: Iterable[Segment], total: int) -> int:
    """Return the size at the top of a chart: a round one above the peak, or else the total."""
    needed = max(_SMALLEST_SCALE, _HEADROOM * max((segment.used for segment in found), default=0))
    power = 1 << math.ceil(math.log2(needed))
    return min(total, power * 3 // 4 if needed <= power * 3 // 4 else power)


def marks(cells: Iterable[CellRun], window: Window, most: int) -> list[Mark]:
    """Return about `most` marks at most, by joining cells that begin close together."""
    found: list[Mark] = []
    for number, start, end, failed in cells:
        left = window.column(start)
        right = window.columns if end is None else min(window.column(end) + 1, window.columns)
        if right <= max(left, 0):
            continue
        left = max(left, 0)
        if found and left - found[-1].left < window.columns / most:
            last = found[-1]
            found[-1] = Mark(last.left, right, last.first, number, last.failed or failed)
        else:
            found.append(Mark(left, right, number, number, failed))
    return found


class Step(NamedTuple):
    left: int
    right: int
    height: int


class Layer(NamedTuple):
    name: str
    colour: str
    opacity: float
    dashes: tuple[int, ...] = ()  # of its edge, so that layers differ in more than hue


OTHERS = Layer("others", GREY, 0.22, (3, 2))
UNOWNED = Layer("used, by whom is unknown", PINK, 0.3, (1, 3))
OWN = Layer("this kernel", "#1a80c4", 0.55)
LOAD = Layer("load", GREEN, 0.3)


def layers(found: Sequence[Segment]) -> dict[Layer, list[Step]]:
    """Return what to paint, back to front. Others' memory stands on this kernel's."""
    steps = {
        OTHERS: [Step(s.left, s.right, s.used) for s in found if s.others],
        UNOWNED: [Step(s.left, s.right, s.used) for s in found if s.own is None],
        OWN: [Step(s.left, s.right, s.own) for s in found if s.own],
        LOAD: [Step(s.left, s.right, s.load) for s in found if s.load is not None],
    }
    return {layer: own for layer, own in steps.items() if own}
