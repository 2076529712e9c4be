"""The only source of a peak. It is told levels that some moment had, and knows if one is missing.

A reading, an allocator's record, a watch and a replay of allocations each give a lower bound. The
peak is the highest of them, and is exact if an upper bound meets it.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from nbgpu.frameworks.pools import PeakWatch, PoolStats
from nbgpu.units import MIB

PROCESS = ""  # stands for a library, where the figure is all that the process holds

# A pool takes little more from its device than its peak: 1.01 to 1.14 times as much in training.
_MOST_TAKEN_PER_PEAK, _MOST_TAKEN_BESIDES = 1.15, 32 * MIB

Key: TypeAlias = tuple[str, str]  # library and device


class Levels(NamedTuple):
    """Bytes in use over a block of code. Unless `exact`, the peak is a lower bound."""

    start: int
    end: int
    peak: int
    exact: bool


class Moment(NamedTuple):
    total: int
    levels: Mapping[Key, int]


@dataclass
class _Account:
    """One pool."""

    first: PoolStats
    last: PoolStats
    peak: int
    reserved: int | None  # the most
    watch: PeakWatch | None = None
    was_reset: bool = False

    def read(self, pool: PoolStats) -> None:
        self.was_reset |= (pool.peak or 0) < (self.last.peak or 0)
        moved_record = (pool.peak or 0) if pool.peak != self.first.peak else 0
        self.peak, self.last = max(self.peak, pool.in_use, moved_record), pool
        if pool.reserved is not None:
            self.reserved = max(self.reserved or 0, pool.reserved)

    @property
    def allocated(self) -> int | None:
        """The sum of the block's allocations."""
        before, after = self.first.allocated_ever, self.last.allocated_ever
        return None if before is None or after is None or after < before else after - before

    @property
    def least(self) -> int:
        """A level that the pool never fell below."""
        if self.watch and self.watch.exact and self.last.device not in self.watch.peaks:
            return self.last.in_use
        return 0 if self.allocated is None else max(0, self.last.in_use - self.allocated)

    @property
    def exact(self) -> bool:
        if self.last.framework == PROCESS:
            return False
        if self.watch and self.watch.exact:
            return True
        if self.allocated is not None and self.peak == self.first.in_use + self.allocated:
            return True  # as if nothing had been freed
        if self.was_reset or self.last.peak != self.peak:
            return False
        # With no watch, only the memory that the pool took gives away a reset between readings.
        taken = self.last.reserved_ever - self.first.reserved_ever
        return bool(self.watch) or taken <= self.peak * _MOST_TAKEN_PER_PEAK + _MOST_TAKEN_BESIDES


class Ledger:
    """`pools` are those at the start. One that appears later began empty."""

    def __init__(self, pools: Collection[PoolStats]) -> None:
        self._accounts: dict[Key, _Account] = {}
        self._highest: dict[str | None, Moment] = {}  # of each device, and of all together
        self._replayed: set[Key] = set()
        for pool in pools:
            self.open(pool)
        self.read(pools)

    def __contains__(self, key: Key) -> bool:
        return key in self._accounts

    def open(self, pool: PoolStats) -> None:
        """Take what a pool held at the start."""
        self._accounts[pool.key] = _Account(pool, pool, pool.in_use, pool.reserved)

    def _account(self, key: Key) -> _Account:
        empty = PoolStats(*key, in_use=0, reserved=None, peak=0, allocated_ever=0)
        return self._accounts.setdefault(key, _Account(empty, empty, 0, None))

    def read(self, pools: Iterable[PoolStats]) -> None:
        """Take a reading of some pools."""
        levels = {}
        for pool in pools:
            self._account(pool.key).read(pool)
            levels[pool.key] = pool.in_use
        self.reach(levels)

    def reach(self, levels: Mapping[Key, int]) -> None:
        """Take the levels that some pools had at one moment."""
        totals: Counter[str | None] = Counter()
        for key, level in levels.items():
            account, (library, device) = self._account(key), key
            account.peak = max(account.peak, level)
            if library != PROCESS:
                totals.update({device: level, None: level})
        for scope, total in totals.items():
            if scope not in self._highest or total > self._highest[scope].total:
                self._highest[scope] = Moment(total, levels)

    def watched(self, library: str, watch: PeakWatch) -> None:
        """Take what a watch saw, once it has closed and the last reading has been taken."""
        for device, peak in watch.peaks.items():
            self.reach({(library, device): peak})
        for key, account in self._accounts.items():
            if key[0] == library:
                account.watch = watch

    def replayed(self, keys: Iterable[Key]) -> None:
        """Note that every change of these pools was seen, and their highest moments told."""
        self._replayed.update(keys)

    def libraries(self, device: str) -> list[str]:
        """Return those whose pools held anything on a device."""
        return [
            library
            for (library, where), account in self._accounts.items()
            if where == device and library != PROCESS and (account.peak or account.reserved)
        ]

    def reserved(self, keys: Collection[Key]) -> int | None:
        """Return the most that these pools were seen to hold with their caches."""
        sizes = [self._accounts[key].reserved for key in keys]
        return None if None in sizes else sum(filter(None, sizes))

    def fragments(self, keys: Collection[Key]) -> int:
        """Return how much more these pools took from their devices than their peaks explain."""
        return sum(
            max(0, (each.reserved or 0) - max(each.peak, each.first.reserved or 0))
            for each in map(self._accounts.__getitem__, keys)
        )

    def splinters(self, keys: Collection[Key]) -> int:
        """Return the cached memory that lies between blocks in use, at the last reading."""
        accounts = map(self._accounts.__getitem__, keys)
        return sum(max(each.last.stuck, (each.last.reserved or 0) - each.peak) for each in accounts)

    def levels(self, keys: Collection[Key]) -> Levels:
        """Add up some pools. Their peaks need not coincide, so those do not add."""
        accounts = {key: self._accounts[key] for key in keys}
        start = sum(account.first.in_use for account in accounts.values())
        end = sum(account.last.in_use for account in accounts.values())
        moments = [moment.levels for moment in self._highest.values()]
        moments += [{key: account.peak} for key, account in accounts.items()]
        sums = [
            sum(levels.get(key, account.least) for key, account in accounts.items())
            for levels in moments
        ]
        peak = max(start, end, *sums)
        bounded = all(account.exact for account in accounts.values())
        met = bounded and peak == sum(account.peak for account in accounts.values())
        return Levels(start, end, peak, met or self._replayed.issuperset(keys))
