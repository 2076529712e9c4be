"""What may be asked of an array library's allocator."""

import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, ClassVar, NamedTuple

from nbgpu.frameworks.arrays import Description
from nbgpu.frameworks.base import Framework

MOST_LISTED = 200_000


@dataclass(frozen=True)
class PoolStats:
    """One allocator's holdings on one device, in bytes."""

    framework: str
    device: str
    in_use: int
    reserved: int | None  # in use plus cached
    peak: int | None = None  # the allocator's own high-water mark, which nbgpu never resets
    allocated_ever: int | None = None  # the sum of all allocations, freed ones included
    padding: int = 0  # the part of `in_use` that rounds allocations up
    stuck: int = 0  # the part of the cache that is known not to go back to the device
    reserved_ever: int = 0  # the sum of all that it took from the device, where that is known
    blocks: int | None = None  # how many allocations are in use

    @property
    def key(self) -> tuple[str, str]:
        return self.framework, self.device


class Segment(NamedTuple):
    """What a pool took from the device in one piece. It can go back only when none is in use."""

    size: int
    in_use: dict[int, int]  # the size of each block, by address
    private: bool = False  # it stays even then, as a CUDA graph's does


class Held(NamedTuple):
    """The memory of one array."""

    device: str
    size: int
    description: Description | None
    storage: "weakref.ref[Any]"


class Allocation(NamedTuple):
    """Or a free, whose size is negative."""

    time: float  # by perf_counter
    device: str
    address: int
    size: int


@dataclass(eq=False)
class PeakWatch:
    """The most bytes in use on each device on which something was allocated during the watch."""

    peaks: Counter[str] = field(default_factory=Counter)
    times: dict[str, float] = field(default_factory=dict)  # of the peaks, by perf_counter, if known
    exact: bool = True  # False if some allocations went unseen, so that these are lower bounds
    listed: list[Allocation] | None = None  # a caller that wants each allocation sets this
    lists: ClassVar[bool] = True  # whether it can

    def note(self, device: str, address: int, size: int) -> None:
        if self.listed is not None and len(self.listed) < MOST_LISTED:
            self.listed.append(Allocation(perf_counter(), device, address, size))

    def keep_up(self) -> None:
        """Read the library's own buffer before it overflows. Another thread calls this often."""


class Pooled(Framework):
    allocates_later: ClassVar[bool] = False  # when queued work runs, not when it is queued
    returns_memory: ClassVar[bool] = True  # whether its pool ever gives memory back
    splits_segments: ClassVar[bool] = False  # whether it can cut several arrays from one segment

    def pools(self) -> list[PoolStats]:
        return []

    def can_poll(self) -> bool:
        """Return whether another thread may call `pools` while the user's code runs."""
        return False

    def limit(self, device: str) -> int | None:
        """Return the most that the pool may take from a device that it uses, if it has a cap."""
        return None

    def release_cache(self) -> None:
        """Give cached, unused memory back to the device."""

    def segments(self, pool: PoolStats, known: dict[int, int], most: float) -> list[Segment] | None:
        """Return the pool's segments, or None if that means listing more than `most` blocks.

        A pool that cannot list its blocks answers for the `known` ones: sizes by address.
        """
        return None

    def held(self, owners: Iterable[Any] | None = None) -> dict[int, Held]:
        """Return by address the arrays of some models and optimizers, or all that can be found."""
        return {}

    def check_indices(self) -> AbstractContextManager[object]:
        """Have an embedding raise IndexError, where a kernel's fault would end the use of CUDA."""
        return nullcontext()

    def watch_peak(self) -> AbstractContextManager[PeakWatch | None]:
        """Follow the exact peak, or yield None if that would disturb the user's counters."""
        return nullcontext()
