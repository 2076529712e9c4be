"""Tells a starved GPU, and memory that keeps rising, from the ordinary course of a cell."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from nbgpu.units import MIB

BUSY_PERCENT = 50
LOAD_WINDOWS_S = (60, 30, 10)  # a longer one is more exact, and spans slower steps
FLOOR_S = 4
FLOOR_WINDOWS = (5, 15, 75, 450, 2700)  # in floors: from 20 s to 3 h, for ever slower leaks
_LOAD_PARTS, _FLOOR_PARTS = 3, 5
_LEAST_RISE, _MOST_UNEVEN = 16 * MIB, 3


class Load(NamedTuple):
    time: float
    percent: int


class Floor(NamedTuple):
    """The least and the most memory in FLOOR_S seconds."""

    time: float
    least: int
    most: int


def starvation(loads: Sequence[Load]) -> tuple[float, float] | None:
    """Return since when the GPU has worked but mostly waited, and its mean load since.

    That must hold in every part of a window. A download or a pause leaves a part with no work,
    and the end of a warm-up leaves one that is busy.
    """
    for seconds in LOAD_WINDOWS_S:
        if not loads or loads[0].time > (start := loads[-1].time - seconds):
            continue
        parts: list[list[int]] = [[] for _ in range(_LOAD_PARTS)]
        for time, percent in loads:
            if time > start:
                index = int(_LOAD_PARTS * (time - start) / seconds)
                parts[min(index, _LOAD_PARTS - 1)].append(percent)
        if all(part and 0 < fmean(part) < BUSY_PERCENT for part in parts):
            return start, fmean([percent for part in parts for percent in part])
    return None


def rise(floors: Sequence[Floor]) -> float | None:
    """Return the bytes a second at which the floor keeps rising.

    It must rise about evenly through a window. A pool that warms up levels off, and a new model
    is one step.
    """
    for count in FLOOR_WINDOWS:
        if len(floors) < count:
            break
        window, each = floors[-count:], count // _FLOOR_PARTS
        lows = [min(floor.least for floor in window[i : i + each]) for i in range(0, count, each)]
        rises = [after - before for before, after in pairwise(lows)]
        if sum(rises) >= _LEAST_RISE and max(rises) <= _MOST_UNEVEN * min(rises):
            return sum(rises) / (window[-each].time - window[0].time)
    return None
