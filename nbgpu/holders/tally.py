"""Searches from several named roots, and counts each block for the first that holds it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from nbgpu import log
from nbgpu.frameworks.arrays import (
    ACTIVATIONS,
    GRADIENTS,
    OPTIMIZER_STATE,
    OTHER,
    ROLES,
    WEIGHTS,
    Storage,
    Unsized,
)
from nbgpu.holders.blocks import Block, Blocks
from nbgpu.holders.objects import type_name
from nbgpu.holders.results import Holder, Kind
from nbgpu.holders.walk import Arrays, Budget, Walk, Walker, never_entered


@dataclass(eq=False)
class Search:
    """One holder's two walks: through references, then through autograd graphs."""

    name: str
    type: str | None
    roots: Collection[object]
    kind: Kind = Kind.VARIABLE
    function: str = ""  # of which it is a local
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
    def met(self) -> set[int]:
        return (self.direct.met | self.graphs.met) - {id(self.direct), id(self.graphs)}

    @property
    def size(self) -> int:
        """Its bytes, with views counted twice."""
        return sum(each.size for each in self.storages)


def searches_of(
    named: Iterable[tuple[str, object]], walker: Walker, kind: Kind = Kind.VARIABLE
) -> list[Search]:
    held = [(name, value) for name, value in named if walker.can_hold(value)]
    # An array's own name says more than that of a container which holds it too.
    held.sort(key=lambda item: not walker.is_array(item[1]))
    return [Search(str(name), type_name(value), [value], kind) for name, value in held]


def run(searches: Sequence[Search], walker: Walker, share: float) -> None:
    """Walk from each root, in at most this share of the time that remains."""
    walker.finish([search.direct for search in searches], share * 0.8)
    for search in searches:
        search.graphs.take_graphs(search.direct)
    walker.finish([search.graphs for search in searches], share * 0.8)


def _lead_to_arrays(searches: Sequence[Search]) -> set[int]:
    """Return the ids of the walks of those that found memory, or met one that leads to some."""
    found: set[int] = set()
    fresh = [search for search in searches if search.storages]
    while fresh:
        found.update(id(walk) for search in fresh for walk in (search.direct, search.graphs))
        fresh = [s for s in searches if id(s.direct) not in found and s.met & found]
    return found


def walk_shared(searches: Sequence[Search], first: Walker) -> bool:
    """Walk again from the roots that ran into another's objects. Return whether time sufficed.

    The sizes are known by now. This only adds what each holder shares, and costs far more.
    """
    useful, budget = _lead_to_arrays(searches), first.budget
    sharing = [search for search in searches if search.met & useful]
    barren = (key for key, walk in first.owners.items() if id(walk) not in useful)
    skipped = first.skipped.union(barren if sharing else ())
    deadline, complete = budget.deadline(0.6), True
    for search in sharing:
        if budget.now() >= deadline:
            return False
        again = Search(search.name, search.type, search.roots)
        run([again], Walker(first.arrays, budget, skipped), 0.6)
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
        self.blocks, self._arrays = Blocks(arrays.storages), arrays
        self.roles: dict[Block, str] = {}
        self.noted = [each for group in groups for s in group for each in s.direct.noted]
        self.owners: dict[Block, Search] = {}
        self._held: defaultdict[Walk, set[Block]] = defaultdict(set)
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

    def find_roles(self, budget: float, owners: Iterable[object] = ()) -> None:
        """Ask the libraries about the arrays and optimizers that were seen, and about `owners`."""
        arrays = self._arrays
        asked = [*arrays.seen, *product((*owners, *self.noted), arrays.adapters)]
        # A weight leads to its gradient, so gradients come first.
        members = {role: list[object]() for role in (GRADIENTS, WEIGHTS, OPTIMIZER_STATE)}
        for value, adapter in asked:
            with log.suppressed("reading an array's role"):
                for role, member in adapter.roles(value):
                    members[role].append(member)
        walker = Walker(arrays, Budget(budget), never_entered(()))
        for role, held in members.items():
            # A quantised weight, say, keeps its memory in further arrays.
            storages = walker.advance(Walk(held)).storages
            self.roles = dict.fromkeys(self.blocks.of(storages), role) | self.roles

    def holder(
        self, search: Search, labels: Mapping[str, str], parts: Sequence[Search] = ()
    ) -> Holder:
        """`parts` are further searches to count as this one, such as a traceback's locals."""
        searches, none = {search, *parts}, set[Block]()
        direct = none.union(*(self._held[each.direct] for each in searches))
        held = direct.union(*(self._held[each.graphs] for each in searches))
        shared: Counter[Search] = Counter()
        sizes: Counter[str] = Counter()
        own = none.union(*(self.own[each.direct] for each in searches))
        for block in held:
            owner, size = self.owners[block], self.blocks.sizes[block]
            if owner in searches:
                sizes[self.roles.get(block, OTHER if block in own else ACTIVATIONS)] += size
            else:
                shared[owner] += size
        devices = {self.blocks.firsts[block].device for block in held}
        return Holder(
            search.name,
            sizes.total(),
            search.type,
            devices=tuple(sorted(labels[device] for device in devices)),
            allocations=len(direct),
            shared=shared.total(),
            shared_with=tuple(other.name for other, _ in shared.most_common()),
            kind=search.kind,
            roles=tuple((role, sizes[role]) for role in ROLES if sizes[role]),
            unsized=sum(type(each) is Unsized for s in searches for each in s.graphs.noted),
            function=search.function,
        )


def largest_first(holders: Iterable[Holder]) -> tuple[Holder, ...]:
    return tuple(sorted(holders, key=lambda holder: (-holder.size, -holder.shared)))
