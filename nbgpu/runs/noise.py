"""Whether two times can be told apart."""

from collections.abc import Sequence
from typing import NamedTuple

from nbgpu.timing.notes import FEWEST_FOR_SPREAD
from nbgpu.timing.values import quartiles

SMALLEST_DIFFERENCE = 0.02  # separate runs differ by this much, however tight their samples


class Time(NamedTuple):
    """The time of a step or of a run, and the samples that it was taken from, in order."""

    median: float
    samples: Sequence[float]
    floor: float = 0.0  # what the measurement reads for no work at all

    @property
    def iqr(self) -> float | None:
        lower, upper = quartiles(self.samples or [self.median])
        return upper - lower if len(self.samples) > 1 else None


def within_noise(one: Time, other: Time) -> bool | None:
    """Return whether two times cannot be told apart, or None with too few samples to say."""
    fast, slow = sorted((one, other), key=lambda time: time.median)
    if slow.median - fast.median <= max(SMALLEST_DIFFERENCE * fast.median, one.floor, other.floor):
        return True
    if min(len(one.samples), len(other.samples)) < FEWEST_FOR_SPREAD:
        return None
    return quartiles(slow.samples)[0] <= quartiles(fast.samples)[1]
