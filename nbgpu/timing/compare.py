"""Named timings side by side."""

from dataclasses import dataclass

from nbgpu.result import Result
from nbgpu.timing.notes import FEWEST_FOR_SPREAD
from nbgpu.timing.values import Timing, quartiles

SMALLEST_DIFFERENCE = 0.02  # separate runs differ by this much, however tight their samples


def within_noise(one: Timing, other: Timing) -> bool | None:
    """Return whether two timings cannot be told apart, or None with too few samples to say."""
    fast, slow = sorted((one, other), key=lambda timing: timing.total)
    if slow.total - fast.total <= max(SMALLEST_DIFFERENCE * fast.total, one.floor, other.floor):
        return True
    if min(len(one.samples), len(other.samples)) < FEWEST_FOR_SPREAD:
        return None
    return quartiles(slow.samples)[0] <= quartiles(fast.samples)[1]


@dataclass(frozen=True)
class Comparison(Result):
    """Timings, each set against the first."""

    _view = "comparison"

    timings: tuple[Timing, ...]

    @property
    def speedups(self) -> tuple[float, ...]:
        # A coarse clock can read 0 for a very short run.
        totals = [max(timing.total, 1e-9) for timing in self.timings]
        return tuple(totals[0] / total for total in totals)

    @property
    def within_noise(self) -> tuple[bool | None, ...]:
        return tuple(within_noise(self.timings[0], timing) for timing in self.timings)
