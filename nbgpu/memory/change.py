"""The result of tracking a block of code."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nbgpu.analysis.leaks import Leak
from nbgpu.analysis.parts import OUTSIDE, LayerMemory, LiveMemory
from nbgpu.analysis.replay import LineMemory, Point
from nbgpu.record.source import AtLine, Line
from nbgpu.result import Measurement


@dataclass(frozen=True)
class DeviceChange:
    """Bytes on one device: those in use by `libraries` or, with none, the whole process's."""

    uuid: str
    label: str
    start: int
    delta: int
    peak: int  # the most at any moment, `start` included
    exact: bool  # if not, the peak is a lower bound
    libraries: tuple[str, ...]
    process_delta: int | None  # with caches, contexts and what no library counts
    reserved: int | None = None  # the most that the pools were seen to hold, with their caches


@dataclass(frozen=True)
class FailedRequest(AtLine):
    """The allocation for which memory ran out. `size` is None if the error does not give it."""

    size: int | None


@dataclass(frozen=True)
class MemoryChange(Measurement):
    """`delta` and `peak` are of all the devices together, or None if nothing could be measured."""

    _view = "changes"

    devices: tuple[DeviceChange, ...]
    delta: int | None = None
    peak: int | None = None
    exact: bool = False  # if not, the peak is a lower bound
    notes: tuple[str, ...] = ()  # on what could not be measured

    # The rest needs `lines=True`.
    lines: tuple[LineMemory, ...] = ()
    at_peak: tuple[LiveMemory, ...] = ()  # largest first
    roles: Mapping[str, int] = field(default_factory=dict)
    layers: tuple[LayerMemory, ...] = ()  # largest first
    step: int | None = None  # of the peak, from 1
    phase: str | None = None
    line: Line | None = None
    steps: int | None = None
    trains: bool = False  # whether a backward pass ran
    growth: int | None = None  # bytes kept for each steady step; None without steps
    leak: Leak | None = None
    fragments: int = 0  # memory that the pools took and could not use, as it lay in pieces
    failed: FailedRequest | None = None
    detailed: tuple[int, ...] | None = None  # the steps in detail, unless that covers the whole run
    floors: tuple[tuple[int, int], ...] = field(default=(), repr=False)  # steps, and use after each
    curve: tuple[Point, ...] = field(default=(), repr=False)

    @property
    def kept(self) -> int:
        """About how much all the steps kept."""
        kept, sizes = (self.growth or 0) * (self.steps or 0), [size for _, size in self.floors]
        if self.leak and self.leak.concatenates and sizes:  # each prompt starts anew
            return min(kept, max(sizes) - min(sizes))
        return kept

    @property
    def outside(self) -> int:
        """The part of the peak that came outside the detail."""
        return sum(each.size for each in self.at_peak if each.source == OUTSIDE)
