"""What may be asked of an array library's allocator."""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

if TYPE_CHECKING:
    pass

from nbgpu.frameworks.base import Framework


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


class Segment(NamedTuple):
    """What a pool took from the device in one piece. It can go back only when none is in use."""

    size: int
    in_use: dict[int, int]  # the size of each block, by address
    private: bool = False  # it stays even then, as a CUDA graph's does


@dataclass(eq=False)
class PeakWatch:
    """The most bytes in use on each device while the watch was open.

    To measure by line, the caller sets `changes` and calls `mark` before each line. Each
    allocation is then listed as (step, device, address, size), and each free with its size negated.
    """

    peaks: dict[str, int] = field(default_factory=dict)
    exact: bool = True  # False if some allocations went unseen, so that these are lower bounds
    changes: deque[tuple[int, str, int, int]] | None = None
    step: int = 0

    def note(self, device: str, address: int, size: int) -> None:
        if self.changes is not None:
            self.changes.append((self.step, device, address, size))

    def mark(self, step: int) -> None:
        self.step = step

    def collect(self) -> None:
        """Bring `changes` up to date, if the library keeps them in a buffer of its own."""

    def can_collect(self) -> bool:
        return True

    def keep_up(self) -> None:
        """Empty such a buffer before it overflows. Another thread calls this often."""


class Pooled(Framework):
    allocates_later: ClassVar[bool] = False  # when queued work runs, not when it is queued
    returns_memory: ClassVar[bool] = True  # whether its pool ever gives memory back
    splits_segments: ClassVar[bool] = False  # whether it can cut several arrays from one segment

    def pools(self) -> list[PoolStats]:
        return []

    def can_poll(self) -> bool:
        """Return whether another thread may call `pools` while the user's code runs."""
        return False

    def release_cache(self) -> None:
        """Give cached, unused memory back to the device."""

    def segments(self, pool: PoolStats, known: dict[int, int], most: float) -> list[Segment] | None:
        """Return the pool's segments, or None if that means listing more than `most` blocks.

        A pool that cannot list its blocks answers for the `known` ones: sizes by address.
        """
        return None

    def watch_peak(self) -> AbstractContextManager[PeakWatch | None]:
        """Follow the exact peak, or yield None if that would disturb the user's counters."""
        return nullcontext()

    def watch_host(self) -> AbstractContextManager[PeakWatch | None]:
        """List changes on the host, where the library has no pool, starting with what exists.

        The watch is not exact if it needs the library's profiler, and another one has that.
        """
        return nullcontext()
