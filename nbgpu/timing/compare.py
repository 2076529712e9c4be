"""Named timings side by side."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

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
    failed: tuple[tuple[str, str], ...] = ()  # each name whose last timing failed, and the error

    @property
    def speedups(self) -> tuple[float, ...]:
        # A coarse clock can read 0 for a very short run.
        totals = [max(timing.total, 1e-9) for timing in self.timings]
        return tuple(totals[0] / total for total in totals)

    @property
    def within_noise(self) -> tuple[bool | None, ...]:
        return tuple(within_noise(self.timings[0], timing) for timing in self.timings)

    def to_records(self) -> list[dict[str, Any]]:
        """Return a flat row for each name, for `pandas.DataFrame`. A failed one has an `error`."""
        columns = ["name", "total", "iqr", "returned", "first", "loops", "runs", "cold", "device"]
        columns += ["bytes_per_second", "flops_per_second"]
        rows = [
            {column: getattr(timing, column) for column in columns}
            | {"samples": len(timing.samples), "speedup": speedup, "within_noise": same}
            | {"notes": ", ".join(note.id for note in timing.notes), "error": None}
            for timing, speedup, same in zip(
                self.timings, self.speedups, self.within_noise, strict=True
            )
        ]
        return rows + [dict.fromkeys(rows[0]) | {"name": n, "error": e} for n, e in self.failed]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plot, black on white, in the format that the name ends in, such as .pdf.

        Raises UsageError if the format is unknown or the file cannot be written.
        """
        import_module("nbgpu.report.comparison_plot").save(self, path)
