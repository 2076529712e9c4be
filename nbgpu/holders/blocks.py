"""Counts each block of memory once, and works out what freeing would give back."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, NamedTuple

from nbgpu import frameworks
from nbgpu.frameworks.arrays import Address, Searchable, Storage
from nbgpu.frameworks.pools import Pooled, PoolStats, Segment
from nbgpu.units import MIB

_USUAL_PADDING = 512  # of one allocation, in a pool that does not count its own

Block = int  # its position in the lists of `Blocks`


class Blocks:
    """Storages that overlap, as when one library borrows from another, make up one block."""

    def __init__(self, storages: Mapping[Searchable, Sequence[Storage]]) -> None:
        self.sizes: list[int] = []
        self.firsts: list[Storage] = []  # the storage with which each block starts
        self._storages = storages
        self._block_of: dict[int, Block] = {}  # by a storage's id, which is quicker to hash
        ranges: defaultdict[str, list[Any]] = defaultdict(list)
        keyed: dict[Storage, Block] = {}
        for storage in chain.from_iterable(storages.values()):
            if type(storage.key) is Address:
                ranges[storage.device].append(storage)
                continue
            if storage not in keyed:
                keyed[storage] = len(self.sizes)
                self.sizes.append(storage.size)
                self.firsts.append(storage)
            self._block_of[id(storage)] = keyed[storage]
        for found in ranges.values():
            self._merge(sorted(found, key=itemgetter(0)))

    def _merge(self, in_order: Iterable[Any]) -> None:
        sizes, end = self.sizes, 0
        for storage in in_order:
            address, _, size, _ = storage
            if address >= end:
                end = address + size
                sizes.append(size)
                self.firsts.append(storage)
            elif address + size > end:
                sizes[-1] += address + size - end
                end = address + size
            self._block_of[id(storage)] = len(sizes) - 1

    def of(self, storages: Iterable[Storage]) -> set[Block]:
        """Return the blocks of these storages, leaving out any that were found since."""
        return set(map(self._block_of.get, map(id, storages), repeat(-1))) - {-1}

    def size(self, blocks: Iterable[Block]) -> int:
        return sum(map(self.sizes.__getitem__, blocks))

    def in_pool(self, pool: PoolStats) -> set[Block]:
        return self.of(in_pool(pool, self._storages))


def in_pool(pool: PoolStats, storages: Mapping[Searchable, Sequence[Storage]]) -> list[Storage]:
    found = next((each for by, each in storages.items() if by.name == pool.framework), ())
    return [each for each in found if each.device == pool.device and not each.borrowed]


def untraced(pool: PoolStats, sizes: Sequence[int]) -> int:
    """Return the bytes in use in a pool, beyond blocks of these sizes."""
    return max(0, pool.in_use - sum(sizes) - (pool.padding or _USUAL_PADDING * len(sizes)))


class Pin(NamedTuple):
    """A holder whose arrays lie in larger segments of a pool, which then cannot go back."""

    name: str | None  # None for memory that no holder was seen to reach
    size: int  # of those arrays
    stuck: int  # the rest of those segments


class Forecast:
    """What would stay in the pools, of their caches and of the `dropped` blocks."""

    def __init__(self, blocks: Blocks, owners: Mapping[Block, str], dropped: set[Block]) -> None:
        self._blocks, self._owners, self._dropped = blocks, owners, dropped
        self._pinning: Counter[str | None] = Counter()
        self._pinned: Counter[str | None] = Counter()
        self.stuck = self.elsewhere = 0
        self.certain = True

    def add(self, pool: PoolStats, most_blocks: float) -> None:
        blocks, found = self._blocks, self._blocks.in_pool(pool)
        self.elsewhere += untraced(pool, [blocks.sizes[block] for block in found])
        cached = max(0, (pool.reserved or 0) - pool.in_use)
        unneeded = cached + blocks.size(self._dropped & found)
        adapters = [each for each in frameworks.loaded(Pooled) if each.name == pool.framework]
        if not all(adapter.returns_memory for adapter in adapters):
            self.stuck += unneeded
        elif unneeded >= MIB and any(adapter.splits_segments for adapter in adapters):
            at: dict[Any, Block] = {blocks.firsts[block].key: block for block in found}
            sizes = {address: blocks.sizes[block] for address, block in at.items()}
            answers = frameworks.ask(adapters, lambda a: a.segments(pool, sizes, most_blocks))
            segments = next(iter(answers.values()), None)
            seen = sum(sum(segment.in_use.values()) for segment in segments or ())
            self.certain &= seen >= pool.in_use
            stuck = pool.stuck if segments is None else self._add_segments(segments, at)
            self.stuck += min(unneeded, stuck)

    def _add_segments(self, segments: Iterable[Segment], at: Mapping[int, Block]) -> int:
        total = 0
        for segment in segments:
            kept: defaultdict[str | None, int] = defaultdict(int)
            for address, size in segment.in_use.items():
                if (block := at.get(address, -1)) not in self._dropped:
                    kept[self._owners.get(block)] += size
            if not kept and not segment.private:
                continue
            stuck = segment.size - sum(kept.values())
            total += stuck
            if kept and not segment.private:
                name = max(kept, key=kept.__getitem__)
                self._pinning[name] += kept[name]
                self._pinned[name] += stuck
        return total

    @property
    def pins(self) -> tuple[Pin, ...]:
        ranked = self._pinned.most_common()
        return tuple(Pin(name, self._pinning[name], stuck) for name, stuck in ranked if stuck)
