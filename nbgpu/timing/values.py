"""What a measurement gives back. All times are in seconds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import TYPE_CHECKING, Any

from nbgpu.result import Measurement

if TYPE_CHECKING:
    from nbgpu.analysis.trace import Trace
    from nbgpu.memory.change import MemoryChange


def quartiles(values: Sequence[float]) -> tuple[float, float]:
    if len(values) < 2:
        return values[0], values[0]
    lower, _, upper = statistics.quantiles(values, n=4, method="inclusive")
    return lower, upper


@dataclass(frozen=True)
class Note:
    """Something that shaped a timing. `id` is stable, and names a section of docs/timing.md."""

    id: str
    text: str

    def __str__(self) -> str:
        return f"{self.id}: {self.text}"


@dataclass(frozen=True)
class Line:
    """One top-level statement of a cell."""

    number: int
    source: str
    naive: float  # until Python moved on
    true: float  # between two waits


@dataclass(frozen=True, kw_only=True)
class Timing(Measurement):
    """How long some work took. Where it was repeated, times are medians for one loop."""

    _view = "timing"

    total: float  # until every device had finished
    returned: float  # until Python returned, which is what %%time reports
    backlog: float  # waiting for earlier work, which the total leaves out
    device: str  # what was waited for, in words
    waited: bool = True  # False if there was no device, or none could be waited for
    floor: float = 0.0  # what the same measurement reads for no work at all
    notes: tuple[Note, ...] = ()
    name: str | None = None
    source: str = ""
    samples: tuple[float, ...] = field(default=(), repr=False)  # in order; none for a single run
    loops: int = 1  # runs in each sample
    runs: int = 1  # in all, with the first and the warm-up
    first: float | None = None  # the very first run, which is in no sample
    lines: tuple[Line, ...] = ()
    trace: "Trace | None" = None  # where the time went, if that was asked for
    memory: "MemoryChange | None" = None  # if `%%gpumem` was stacked on the magic
    cold: bool = False  # whether L2 was flushed before each run
    event_interval: float | None = None  # between two CUDA events, idle gaps included
    bytes: float | None = None  # moved by one run, by the user's count
    flops: float | None = None  # operations in one run, likewise

    @property
    def gpus(self) -> tuple[str, ...]:
        return self.setup.gpus

    @property
    def versions(self) -> tuple[tuple[str, str], ...]:
        return self.setup.versions

    def to_dict(self) -> dict[str, Any]:
        """Return its figures and rates as plain values for JSON, with the versions and the CPU."""

        def plain(value: Any) -> Any:
            if isinstance(value, tuple):
                return list(map(plain, value))
            return dict(vars(value)) if is_dataclass(value) else value

        names = [
            *(each.name for each in fields(self) if each.name not in ("setup", "memory")),
            "gpus",
            "iqr",
            "bytes_per_second",
            "flops_per_second",
        ]
        return {name: plain(getattr(self, name)) for name in names} | {
            "trace": self.trace and self.trace.to_dict(),
            "versions": dict(self.versions),
            "settings": dict(self.setup.settings),
            "cpu": self.setup.cpu,
        }

    @property
    def iqr(self) -> float | None:
        """The interquartile range of the samples, or None with fewer than two."""
        if len(self.samples) < 2:
            return None
        lower, upper = quartiles(self.samples)
        return upper - lower

    @property
    def bytes_per_second(self) -> float | None:
        return self.bytes / self.total if self.bytes and self.total else None

    @property
    def flops_per_second(self) -> float | None:
        return self.flops / self.total if self.flops and self.total else None
