"""From samples to the steps that every drawing of the timeline shares. Peaks always survive."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import sub
from typing import NamedTuple

from nbgpu.memory.history import CellRun, Sample

# A sample stands until the next, unless the gap is too long for thinning to explain it.
_HOLD_S = 5.0
_HOLD_PER_AGE = 1 / 8


class Step(NamedTuple):
    """The highest readings from column `left` up to `right`."""

    left: int
    right: int
    used: int
    own: int | None
    others: int | None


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
        """Align it to whole columns, so that old steps keep their shape as they scroll."""
        width = seconds / columns
        return cls((math.floor(end / width) + 1) * width - seconds, seconds, columns)

    def column(self, moment: float) -> int:
        return math.floor((moment - self.start) * self.columns / self.seconds)

    def moment(self, column: float) -> float:
        return self.start + column * self.seconds / self.columns


def clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def span(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:g} h"
    return f"{seconds / 60:g} min" if seconds >= 60 else f"{seconds:g} s"


def _highest(a: Step, b: Step) -> Step:
    used = max(a.used, b.used)
    if a.own is None or a.others is None or b.own is None or b.others is None:
        return Step(a.left, b.right, used, None, None)
    return Step(a.left, b.right, used, max(a.own, b.own), max(a.others, b.others))


def _append(steps: list[Step], step: Step) -> None:
    """Add a step, sharing at most the last column with those before it."""
    if steps and steps[-1].right > step.left:
        last = steps.pop()
        if last.left < step.left:
            steps.append(last._replace(right=step.left))
        _append(steps, _highest(last, step)._replace(left=step.left, right=step.left + 1))
        step = step._replace(left=step.left + 1)
    if step.left >= step.right:
        return
    if steps and steps[-1].right == step.left and steps[-1][2:] == step[2:]:
        steps[-1] = steps[-1]._replace(right=step.right)
    else:
        steps.append(step)


def _plateaus(samples: Sequence[Sample], end: float) -> Iterable[tuple[Sample, float, float]]:
    """Yield each run of equal samples: the first, the last one's time, and the run's end."""
    if not samples:
        return
    first = previous = samples[0]
    for sample in samples:
        gap = sample.time - previous.time
        broken = gap > _HOLD_S and gap > (end - previous.time) * _HOLD_PER_AGE
        if broken or sample.used != first.used or sample.own != first.own:
            yield first, previous.time, previous.time if broken else sample.time
            first = sample
        previous = sample
    yield first, previous.time, end if end - previous.time <= _HOLD_S else previous.time


def _peak(samples: Sequence[Sample], left: int, right: int) -> Step:
    _, _, used, own = zip(*samples, strict=True)
    if None in own:
        return Step(left, right, max(used), None, None)
    return Step(left, right, max(used), max(own), max(0, *map(sub, used, own)))


def steps(samples: Sequence[Sample], window: Window) -> list[Step]:
    found: list[Step] = []
    plateaus = _plateaus(samples, window.moment(window.columns))
    for left, group in groupby(plateaus, lambda plateau: window.column(plateau[0].time)):
        begun, lasts, ends = zip(*group, strict=True)
        right = min(max(window.column(ends[-1]), window.column(lasts[-1]) + 1), window.columns)
        if 0 <= left < right:
            _append(found, _peak(begun, left, left + 1))
        if right > (rest := max(left + 1, 0)):
            _append(found, _peak(begun[-1:], rest, right))
    return found


def coarsen(fine: Sequence[Step], factor: int) -> list[Step]:
    """Return the steps with every edge on a multiple of `factor` columns."""
    found: list[Step] = []
    for step in fine:
        _append(found, step._replace(left=step.left // factor, right=-(-step.right // factor)))
    return [step._replace(left=step.left * factor, right=step.right * factor) for step in found]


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
            found[-1] = last._replace(right=right, last=number, failed=last.failed or failed)
        else:
            found.append(Mark(left, right, number, number, failed))
    return found


def outlines(found: Iterable[Step], field: str, total: int) -> tuple[str, str]:
    """Return SVG paths for a field's area and its upper edge, with y from 0 (full) to 200."""
    area, edge, right, height = [], [], None, 0
    for step in found:
        value = getattr(step, field)
        if not value:
            continue
        y = 200 - max(1, min(200, round(200 * value / total)))
        if step.left != right:
            area.append(f"{'' if right is None else 'V200'}M{step.left} 200V{y}")
            edge.append(f"M{step.left} {y}")
        elif y == height:
            del area[-1], edge[-1]
        else:
            area.append(f"V{y}")
            edge.append(f"V{y}")
        area.append(f"H{step.right}")
        edge.append(f"H{step.right}")
        right, height = step.right, y
    return "".join(area) + "V200" * bool(area), "".join(edge)


def layers(found: Sequence[Step], total: int) -> dict[str, tuple[str, str]]:
    """Return the outlines to paint, back to front. Others' memory stands on this kernel's."""
    split = [step for step in found if step.others]
    unsplit = [step for step in found if step.own is None]
    drawn = {
        "others": outlines(split, "used", total),
        "unknown": outlines(unsplit, "used", total),
        "own": outlines(found, "own", total),
    }
    return {name: paths for name, paths in drawn.items() if paths[0]}
