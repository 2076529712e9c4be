"""What can truthfully be said about a peak, from each allocator's evidence."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from nbgpu.frameworks.pools import PeakWatch, PoolStats


class Levels(NamedTuple):
    """Bytes in use over a block of code. Unless `exact`, the peak is a lower bound."""

    start: int
    end: int
    peak: int
    exact: bool


def resident_record() -> int:
    """Return the most host memory that this process ever held, or 0 where nothing counts it."""
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _ceiling(before: PoolStats | None, after: PoolStats) -> int | None:
    """Return what would be in use had nothing been freed, which no peak can exceed."""
    if before is None or before.allocated_ever is None or after.allocated_ever is None:
        return None
    return before.in_use + after.allocated_ever - before.allocated_ever


def pool_levels(
    before: PoolStats | None, after: PoolStats, watch: PeakWatch | None, polled: int
) -> Levels:
    start = before.in_use if before else 0
    least = max(start, after.in_use, polled)
    if watch is not None:
        least = max(least, watch.peaks.get(after.device, 0))
        return Levels(start, after.in_use, least, watch.exact)
    if after.peak is None:
        return Levels(start, after.in_use, least, exact=False)
    mark = before.peak or 0 if before else 0
    if after.peak == mark:  # a record from earlier, which hides anything lower
        exact = least >= mark or least == _ceiling(before, after)
        return Levels(start, after.in_use, least, exact)
    # A record that fell, or lies below a sample, was reset by the user and may have been higher.
    exact = after.peak > mark and after.peak >= least
    return Levels(start, after.in_use, max(least, after.peak), exact)


def combine(by_pool: Sequence[Levels]) -> Levels:
    """Add up the pools of one device. Their peaks need not coincide, so they do not add."""
    start, end = sum(levels.start for levels in by_pool), sum(levels.end for levels in by_pool)
    moved = [levels for levels in by_pool if not levels.start == levels.end == levels.peak]
    still = start - sum(levels.start for levels in moved)
    peak = max(start, end, *(still + levels.peak for levels in moved))
    return Levels(start, end, peak, len(moved) <= 1 and all(levels.exact for levels in by_pool))
