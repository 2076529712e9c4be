"""Predicts a peak at any size from runs at a few.

A line through the runs' peaks fails, because the peak moves as the size grows: from the optimizer
to the activations, say. So the bytes in use after each allocation get a curve of their own, and
the peak is the highest of those.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbgpu.analysis.replay import Replay

LARGEST = 2**40
_MOST_OF_PEAK = 0.995
_ROUNDING = 2**17  # a smaller rise is too coarse to show a cube


class Run(NamedTuple):
    peak: int
    levels: Mapping[Hashable, int]  # after each allocation, by a name that it has in other runs too


class Curve(NamedTuple):
    """Attention's cost is the square of a sequence's length, and a grid's the cube of its side."""

    fixed: float
    linear: float = 0
    square: float = 0
    cube: float = 0

    def at(self, size: int) -> float:
        return self.fixed + size * (self.linear + size * (self.square + size * self.cube))


def named_levels(replay: Replay) -> dict[Hashable, int]:
    """An operator may allocate more often at another size, so positions would not do as names."""
    levels: dict[Hashable, int] = {}
    seen: Counter[Hashable] = Counter()
    for block in replay.blocks:
        if (made := block.made) and made.detail and not block.old:
            name = made.step, made.line, made.layers, made.place.phase, made.operator
            levels[name, seen[name]] = replay.levels[block.born]
            seen[name] += 1
    return levels


def _through(sizes: Sequence[int], levels: Sequence[int]) -> Curve:
    """Return a curve through the outer two of up to three points. It never falls or flattens.

    It blends the two powers between whose own curves the middle point lies.
    """
    first, last, rise = sizes[0], sizes[-1], levels[-1] - levels[0]
    if rise <= 0:
        return Curve(levels[-1])
    degree = 1.0
    if len(sizes) > 2:
        earlier = levels[1] - levels[0]
        powers = (3, 2, 1) if earlier > _ROUNDING else (2, 1)
        pure = [(sizes[1] ** p - first**p) / (last**p - first**p) for p in powers]
        degree = float(np.interp(earlier / rise, pure, powers))
    terms = [rise * max(0, 1 - abs(degree - p)) / (last**p - first**p) for p in (1, 2, 3)]
    return Curve(levels[0] - Curve(0, *terms).at(first), *terms)


def curves(runs: Mapping[int, Run]) -> tuple[Curve, ...]:
    """Return the curves that are the highest at some size.

    They go through the outer runs and the one nearest the middle: blocks are rounded up, and only
    runs that lie far apart tell growth from rounding.
    """
    first, last = min(runs), max(runs)
    middle = min(runs, key=lambda size: (size - first) * (size - last))
    sizes = sorted({first, middle, last})
    shared = set.intersection(*(set(runs[size].levels) for size in sizes))
    every = {_through(sizes, [runs[size].levels[name] for size in sizes]) for name in shared}

    def unexplained(run: Run) -> bool:
        return max((run.levels[name] for name in shared), default=0) < _MOST_OF_PEAK * run.peak

    # Some run lacks the highest allocation, or its detail has ended before that.
    if unexplained(runs[sizes[0]]):
        every.add(Curve(runs[sizes[0]].peak))
    if unexplained(runs[sizes[-1]]):
        every.add(_through(sizes[-2:], [runs[size].peak for size in sizes[-2:]]))
    grid = {*runs, *(round(2 ** (step / 4)) for step in range(4 * LARGEST.bit_length()))}
    table = np.array(sorted(every))
    highest = np.argmax(table @ np.vander(np.array([*grid], float), 4, increasing=True).T, axis=0)
    return tuple(Curve(*row) for row in table[np.unique(highest)].tolist())


def predict(found: Sequence[Curve], size: int) -> int:
    return round(max(curve.at(size) for curve in found))


def largest_within(found: Sequence[Curve], room: float) -> int:
    """Return the largest size whose peak is at most `room`: from 0 for none, up to LARGEST."""
    return bisect_right(range(1, LARGEST + 1), room, key=lambda size: predict(found, size))


def next_size(tried: Sequence[int], goal: int) -> int:
    """Return the size to run next on the way up to `goal`, which is only as good as the runs."""
    top = max(tried)
    if goal <= 16 * top:
        return goal
    return math.isqrt(top * goal) if len(tried) < 3 else goal // 4
