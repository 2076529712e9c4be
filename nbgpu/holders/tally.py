"""Searches from several named roots, and counts each block for the first that holds it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from nbgpu import frameworks
from nbgpu.frameworks.arrays import Searchable, Storage
from nbgpu.holders.blocks import Block, Blocks
from nbgpu.holders.host_arrays import HostArrays
from nbgpu.holders.objects import type_name
from nbgpu.holders.results import Holder
from nbgpu.holders.walk import Arrays, Budget, Walk, Walker


def arrays_on(devices: Container[str]) -> Arrays:
    return Arrays([*frameworks.loaded(Searchable), HostArrays()], devices)


@dataclass(eq=False)
class Search:
    """One holder's two walks: through references, then through autograd graphs."""

    name: str
    type: str | None
    roots: Collection[object]
    in_module: bool = False
    direct: Walk = field(init=False)
    graphs: Walk = field(default_factory=Walk)

    def __post_init__(self) -> None:
        self.direct = Walk(self.roots)

    @property
    def root(self) -> object:
        return next(iter(self.roots))

    @property
    def complete(self) -> bool:
        return self.direct.complete and self.graphs.complete

    @property
    def storages(self) -> list[Storage]:
        return self.direct.storages + self.graphs.storages

    @property
    def size(self) -> int:
        """Its bytes, with views counted twice."""
        return sum(each.size for each in self.storages)


def searches_of(named: Iterable[tuple[str, object]], walker: Walker) -> list[Search]:
    held = [(name, value) for name, value in named if walker.can_hold(value)]
    # An array's own name says more than that of a container which holds it too.
    held.sort(key=lambda item: not walker.is_array(item[1]))
    return [Search(str(name), type_name(value), [value]) for name, value in held]


def run(searches: Sequence[Search], walker: Walker, share: float) -> None:
    """Walk from each root, in at most this share of the time that remains."""
    walker.finish([search.direct for search in searches], share * 0.8)
    for search in searches:
        search.graphs.take_graphs(search.direct)
    walker.finish([search.graphs for search in searches], share * 0.8)


def _lead_to_arrays(searches: Iterable[Search]) -> set[int]:
    """Return the ids of the walks that found memory, or met one that leads to some."""
    met_by: defaultdict[int, list[int]] = defaultdict(list)
    pending = []
    for search in searches:
        met_by[id(search.graphs)].append(id(search.direct))
        for walk in (search.direct, search.graphs):
            pending += [id(walk)] if walk.storages else []
            for other in walk.met:
                met_by[other].append(id(walk))
    found = set(pending)
    while pending:
        fresh = set(met_by[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found


class _Skipped:
    """The ids that need no second visit: the opaque, and all that leads to no array."""

    def __init__(self, opaque: Container[int], owners: Mapping[int, Walk], useful: set[int]):
        self._opaque, self._owners, self._useful = opaque, owners, useful

    def __contains__(self, key: object) -> bool:
        owner = self._owners.get(key)  # type: ignore[call-overload]
        return key in self._opaque or (owner is not None and id(owner) not in self._useful)


def walk_shared(
    searches: Sequence[Search], first: Walker, arrays: Arrays, budget: Budget, opaque: set[int]
) -> bool:
    """Walk again from the roots that ran into another's objects. Return whether time sufficed.

    The sizes are known by now. This only adds what each holder shares, and costs far more.
    """
    useful = _lead_to_arrays(searches)
    skipped, deadline, complete = _Skipped(opaque, first.owners, useful), budget.deadline(0.6), True
    for search in searches:
        met = (search.direct.met | search.graphs.met) - {id(search.direct), id(search.graphs)}
        if not met & useful:
            continue
        if budget.now() >= deadline:
            return False
        again = Search(search.name, search.type, search.roots)
        run([again], Walker(arrays, budget, skipped), 0.6)
        search.direct.storages += again.direct.storages
        search.graphs.storages += again.graphs.storages
        complete &= again.complete or not search.complete
    return complete


class Tally:
    """A block is counted for the first group that holds it, and in that for the first search.

    Within a group, references come before graphs: a loss's graph reaches the weights, but they
    are the model's.
    """

    def __init__(self, arrays: Arrays, *groups: Sequence[Search]) -> None:
        self.blocks = Blocks(arrays.storages)
        self.owners: dict[Block, Search] = {}
        self._held: dict[Walk, set[Block]] = {}
        self.own: defaultdict[Walk, set[Block]] = defaultdict(set)
        for group in groups:
            walks = [(s, s.direct) for s in group] + [(s, s.graphs) for s in group]
            for search, walk in walks:
                if walk.storages:
                    self._held[walk] = held = self.blocks.of(walk.storages)
                    self.own[walk] = held.difference(self.owners)
                    self.owners.update(dict.fromkeys(self.own[walk], search))

    def leave_out(self, blocks: set[Block]) -> None:
        for each in (*self._held.values(), *self.own.values()):
            each -= blocks

    def holder(self, search: Search, labels: Mapping[str, str]) -> Holder:
        direct = self._held.get(search.direct, set())
        held = direct | self._held.get(search.graphs, set())
        own = self.own[search.direct] | self.own[search.graphs]
        shared: Counter[Search] = Counter()
        for block in held - own:
            shared[self.owners[block]] += self.blocks.sizes[block]
        devices = {self.blocks.firsts[block].device for block in held}
        return Holder(
            search.name,
            self.blocks.size(own),
            search.type,
            devices=tuple(sorted(labels[device] for device in devices)),
            allocations=len(direct),
            shared=shared.total(),
            shared_with=tuple(other.name for other, _ in shared.most_common()),
            in_graph=self.blocks.size(self.own[search.graphs]),
            in_module=search.in_module,
        )


def largest_first(holders: Iterable[Holder]) -> tuple[Holder, ...]:
    return tuple(sorted(holders, key=lambda holder: (-holder.size, -holder.shared)))
