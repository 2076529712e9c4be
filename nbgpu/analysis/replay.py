"""Replays what happened to some pools: which line made each block, and how long it lived."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, TypeAlias

from nbgpu.analysis.ledger import Key
from nbgpu.frameworks.arrays import Description
from nbgpu.frameworks.landmarks import BACKWARD
from nbgpu.frameworks.pools import Held
from nbgpu.record.source import AtLine, Line
from nbgpu.record.stacks import Place

_MOST_POINTS = 100  # few, so that a brief peak is wide enough to see
_SMALLEST_BLOCK = 512


class Change(NamedTuple):
    """An allocation, or a free: its size is negative, or 0 for that of the block that is there."""

    key: Key
    address: int
    size: int
    level: int | None = None  # the allocator's own total after it
    only_old: bool = False  # this free is of a block that a census found


class Reading(NamedTuple):
    """A pool's level, and the most that it is known to have held since the last one."""

    key: Key
    level: int | None  # None if it is not known
    high: int = 0


class Census(NamedTuple):
    """The arrays that a pool's library has, by address. With a `level` these are all of them."""

    key: Key
    held: Mapping[int, Held]
    level: int | None = None


class Context(NamedTuple):
    """Where the run was. Without `detail` only its outermost line is known."""

    place: Place = Place()
    step: int = 0  # how many had ended
    detail: bool = True
    time: float = 0.0
    operator: str = ""
    layers: tuple[str, ...] = ()  # in a backward pass too

    @property
    def line(self) -> Line | None:
        return self.place.lines[-1] if self.place.lines else None

    @property
    def layer(self) -> str | None:
        return self.layers[-1] if self.layers else None


Fact: TypeAlias = tuple[Context, Change | Reading | Census | None]  # None: the line has changed


@dataclass(slots=True, eq=False)
class Block:
    """An allocation, or a rise between two readings, whose address is a negative number."""

    address: int
    size: int
    made: Context | None  # None if that was before the run, or is not known
    born: int  # an index of `Replay.levels`, as is `died`
    died: int | None = None
    freed: Context | None = None
    description: Description | None = None
    old: bool = False  # a census found it

    @property
    def line(self) -> Line | None:
        return self.made and self.made.line

    def holds(self, size: int) -> bool:
        """Return whether this could be the block of an array of that size, as pools round up."""
        return 0 < size <= self.size <= max(2 * size, _SMALLEST_BLOCK)

    def alive_at(self, index: int) -> bool:
        return self.born <= index and (self.died is None or index < self.died)


class Point(NamedTuple):
    """A stretch of the curve: the least and the most in use, and the line at the most."""

    low: int
    high: int
    line: Line | None


@dataclass(frozen=True)
class LineMemory(AtLine):
    """One line over all its runs, in bytes. It includes the functions that the line calls."""

    hits: int
    delta: int
    peak: int  # with what was there before
    process_delta: int | None = None  # of the resident set, where the host is measured


class Replay:
    """`start` has the pools' levels before the run. The facts about other pools are left out."""

    def __init__(self, start: Mapping[Key, int], facts: Iterable[Fact]) -> None:
        self.pools = Counter(start)
        self.levels, self.contexts = [self.pools.total()], [Context()]  # after each change
        self.highest = dict(start)  # the pools at the highest level
        self.blocks: list[Block] = []
        self.used: set[Key] = set()
        self.estimated: set[Key] = set()  # the pools that moved with no allocation to show for it
        self.counted: set[Key] = set()  # those of which a census has listed all the arrays
        self.deltas: Counter[Line] = Counter()
        self.peaks: Counter[Line] = Counter()
        self._start, self._peak = start, self.levels[0]
        self._alive: defaultdict[Key, dict[int, Block]] = defaultdict(dict)
        self._nameless = count(-1, -1)
        for context, fact in facts:
            if fact is not None and fact.key not in start:
                continue
            first = len(self.levels) - 1
            match fact:
                case Change():
                    self._change(context, fact)
                case Reading():
                    level = self.pools[fact.key] if fact.level is None else fact.level
                    self._read(context, fact.key, max(fact.high, level))
                    self._read(context, fact.key, level)
                case Census():
                    self._count(context, fact)
            delta, peak = self.levels[-1] - self.levels[first], max(self.levels[first:])
            for line in context.place.lines:
                self.deltas[line] += delta
                self.peaks[line] = max(self.peaks[line], peak)
        self.trains = any(each.place.phase == BACKWARD for each in self.contexts)

    def _move(self, context: Context, key: Key, level: int) -> None:
        self.levels.append(self.levels[-1] + level - self.pools[key])
        self.contexts.append(context)
        if level != self.pools[key]:
            self.used.add(key)
        self.pools[key] = level
        if self.levels[-1] > self._peak:
            self._peak, self.highest = self.levels[-1], dict(self.pools)

    def _add(self, key: Key, address: int, size: int, made: Context | None) -> Block:
        self._alive[key][address] = block = Block(address, size, made, len(self.levels) - 1)
        self.blocks.append(block)
        return block

    def _remove(self, context: Context, key: Key, address: int) -> Block:
        block = self._alive[key].pop(address)
        block.died, block.freed = len(self.levels), context
        return block

    def _change(self, context: Context, change: Change) -> None:
        key, address, size, total, only_old = change
        block = self._alive[key].get(address)
        if not size and (block is None or (only_old and not block.old)):
            return
        # Before an allocation there is a block only if another thread has freed it, unseen.
        freed = self._remove(context, key, address).size if block else 0
        level = self.pools[key] + (size if size < 0 else size - freed)
        self._move(context, key, level if total is None else total)
        if size > 0:
            self._add(key, address, size, context)

    def _read(self, context: Context, key: Key, level: int) -> None:
        """With no address to go by, take it that the newest memory is freed first."""
        rise, alive = level - self.pools[key], self._alive[key]
        if not rise:
            return
        self.estimated.add(key)
        made: Context | None = context
        while rise < 0 and alive:
            newest = self._remove(context, key, next(reversed(alive)))
            rise, made = rise + newest.size, newest.made
        self._move(context, key, level)
        if rise > 0:
            self._add(key, next(self._nameless), rise, made)

    def _count(self, context: Context, census: Census) -> None:
        """Arrays that are new to it were made by the one line that allocated unseen, if one did."""
        key, alive = census.key, self._alive[census.key]
        if census.level is not None:
            sizes = {address: each.size for address, each in census.held.items()}
            unseen = [each for each in alive.values() if not each.holds(sizes.get(each.address, 0))]
            makers = {block.line: block.made for block in unseen if block.address < 0}
            are_new = key in self.counted or not self._start[key]  # or they may predate the run
            made = makers.popitem()[1] if are_new and len(makers) == 1 else None
            self.counted.add(key)
            for block in unseen:
                self._remove(context, key, block.address)
            self._move(context, key, census.level)
            for address in census.held.keys() - alive.keys():
                self._add(key, address, census.held[address].size, made).old = True
        for address in census.held.keys() & alive.keys():
            known = alive[address].description
            if not (known and known.role):  # after the detail, the address may be another array's
                alive[address].description = census.held[address].description

    def peak_index(self, *, in_detail: bool) -> int:
        """Return the first of the highest levels. One that has a line is preferred."""
        indices = (i for i, each in enumerate(self.contexts) if each.detail or not in_detail)
        return max(indices, key=lambda i: (self.levels[i], bool(self.contexts[i].line)))

    def curve(self) -> tuple[Point, ...]:
        levels, points = self.levels, []
        width = -(-len(levels) // _MOST_POINTS)
        for start in range(0, len(levels), width):
            part = levels[start : start + width]
            line = self.contexts[start + part.index(max(part))].line
            points.append(Point(min(part), max(part), line))
        return tuple(points)
