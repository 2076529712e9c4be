"""The parts of one variable, by attribute and key, and the role of each part's memory."""

import ast
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import chain, islice

from nbgpu import frameworks, log
from nbgpu.errors import UsageError
from nbgpu.frameworks.arrays import (
    ACTIVATIONS,
    GRADIENTS,
    OPTIMIZER_STATE,
    OTHER,
    ROLES,
    WEIGHTS,
    Searchable,
)
from nbgpu.frameworks.heap import collector_paused
from nbgpu.holders import objects
from nbgpu.holders.blocks import Block
from nbgpu.holders.results import MemoryHolders
from nbgpu.holders.roots import Roots
from nbgpu.holders.tally import Search, Tally, arrays_on, largest_first, run, walk_shared
from nbgpu.holders.walk import Arrays, Budget, Walk, Walker, never_entered
from nbgpu.monitor.usage import memory_usage

_MOST_PARTS = 1000  # further ones are added up
MOST_LEVELS = 8  # that are opened in turn, while one part holds everything
_SPELLING = 'Write a variable or a part of one, such as model.encoder or cache["k"].'


def _attributes(value: object) -> Mapping[str, object]:
    stored = objects.attributes(value)
    shown = frameworks.ask(
        frameworks.loaded(Searchable), lambda adapter: adapter.members(value, stored)
    )
    return next(filter(None, shown.values()), stored)


def _is_model(value: object) -> bool:
    shown = frameworks.ask(
        frameworks.loaded(Searchable), lambda adapter: adapter.members(value, {})
    )
    return any(members is not None for members in shown.values())


def _is_position(name: str) -> bool:
    """Return whether an attribute is reached by index, as the layers of a Sequential are."""
    return name.isascii() and name.isdecimal()


def _attribute(value: object, name: str, owner: str) -> object:
    stored = {**objects.attributes(value), **_attributes(value)}
    if name in stored:
        return stored[name]
    near = get_close_matches(name, list(stored), n=1)
    advice = f"Did you mean `{owner}.{near[0]}`?" if near else "A property would run your code."
    raise UsageError(f"`{owner}` stores no attribute {name!r}. {advice}")


def _item(value: object, key: object, owner: str) -> object:
    stored = _attributes(value)
    entries = objects.items(value)
    if type(key) is int and not objects.is_a(value, dict):
        layers = ((int(name), each) for name, each in stored.items() if _is_position(name))
        entries = chain(entries, layers)
        if key < 0:
            *_, (last, _) = chain([(-1, None)], entries)
            index = last + 1 + key  # type: ignore[operator]
            if index >= 0:
                return _item(value, index, owner)
    for each, item in chain(entries, stored.items()):
        if objects.is_plain(each) and each == key:
            return item
    raise UsageError(f"`{owner}` stores no item {key!r}.")


def _follow(node: ast.expr, variables: Mapping[str, object]) -> list[object]:
    """Return each object on the way to the one that an expression names."""
    if isinstance(node, ast.Name):
        if node.id not in variables:
            near = get_close_matches(node.id, list(map(str, variables)), n=1)
            advice = f"Did you mean `{near[0]}`?" if near else "`%gpumem vars` lists them."
            raise UsageError(f"There is no variable called {node.id!r}. {advice}")
        return [variables[node.id]]
    if not isinstance(node, ast.Attribute | ast.Subscript):
        raise UsageError(f"`{ast.unparse(node)}` would run code. {_SPELLING}")
    path, owner = _follow(node.value, variables), ast.unparse(node.value)
    if isinstance(node, ast.Attribute):
        return [*path, _attribute(path[-1], node.attr, owner)]
    try:
        named = isinstance(node.slice, ast.Name)
        key = _follow(node.slice, variables)[0] if named else ast.literal_eval(node.slice)
    except (ValueError, TypeError):
        key = node
    if not objects.is_plain(key):
        raise UsageError(f"The key in `{ast.unparse(node)}` must be a number or a string.")
    return [*path, _item(path[-1], key, owner)]


def resolve(name: str, variables: Mapping[str, object]) -> list[object]:
    try:
        expression = ast.parse(name.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise UsageError(f"{name!r} is not a name. {_SPELLING}") from None
    return _follow(expression, variables)


def children(name: str, value: object) -> Iterator[tuple[str, object]]:
    for key, child in islice(_attributes(value).items(), _MOST_PARTS):
        if key.isidentifier():
            yield f"{name}.{key}", child
        else:
            yield f"{name}[{key if _is_position(key) else repr(key)}]", child
    for position, (index, child) in enumerate(islice(objects.items(value), _MOST_PARTS)):
        shown = (
            repr(index) if objects.is_plain(index) else f"<{objects.type_name(index)} {position}>"
        )
        yield f"{name}[{shown}]", child


def _roles(
    owners: Sequence[object], arrays: Arrays, tally: Tally, walker: Walker
) -> dict[Block, str]:
    """Return the role of each block that a library names one for."""
    asked = [*arrays.seen, *((owner, each) for owner in owners for each in arrays.adapters)]
    members: dict[str, list[object]] = {
        role: []
        for role in (GRADIENTS, WEIGHTS, OPTIMIZER_STATE)  # a weight leads to its gradient
    }
    for value, adapter in asked:
        with log.suppressed("reading an array's role"):
            for role, member in adapter.roles(value):
                members[role].append(member)
    found: dict[Block, str] = {}
    for role, held in members.items():
        # A quantised weight, say, keeps its memory in further arrays.
        storages = walker.advance(Walk(held)).storages
        found = dict.fromkeys(tally.blocks.of(storages), role) | found
    return found


class _Opened:
    """One object's parts, searched."""

    def __init__(
        self, name: str, value: object, arrays: Arrays, budget: Budget, opaque: set[int]
    ) -> None:
        kinds = frameworks.ask(arrays.adapters, lambda adapter: adapter.role_types()).values()
        noted = [kind for each in kinds for kind in each]
        walker = Walker(arrays, budget, opaque, noted)
        self.whole = whole = Search(name, objects.type_name(value), [value])
        self.parts: list[Search] = []
        listed = set()  # a named tuple has each part twice
        for label, child in children(name, value):
            if walker.can_hold(child) and not (type(value) is not list and id(child) in listed):
                self.parts.append(Search(label, objects.type_name(child), [child]))
                listed.add(id(child))
        # An optimizer holds the weights too, but they are the model's.
        self.parts.sort(key=lambda part: (not walker.is_array(part.root), not _is_model(part.root)))
        # A part's reference back to the whole must not lead to all the other parts.
        opaque.add(id(value))
        run(self.parts, walker, 0.7)
        self.sharing_complete = walk_shared(self.parts, walker, arrays, budget, opaque)
        opaque.discard(id(value))
        run([whole], walker, 0.7)
        if self.parts and not walker.is_array(value):
            whole.name = f"the rest of {name}"
        self.searches = [*self.parts, whole]
        self.tally = Tally(arrays, self.searches)

    def only_part(self) -> Search | None:
        owners = set(self.tally.owners.values())
        complete = all(search.complete for search in self.searches)
        return owners.pop() if len(owners) == 1 and complete and owners <= {*self.parts} else None


@collector_paused()
def find_parts(name: str, roots: Roots, budget: float) -> MemoryHolders:
    """Count all that one variable holds, whatever other variables share it."""
    path = resolve(name, roots.variables)
    labels = {device.uuid: device.label for device in memory_usage()}
    time, arrays, opaque = Budget(budget), arrays_on(labels), never_entered(roots.opaque)
    opaque.update(map(id, path[:-1]))
    opaque.discard(id(path[-1]))
    name = ast.unparse(ast.parse(name.strip()))
    opened = _Opened(name, path[-1], arrays, time, opaque)
    owners = [*path, *(each for search in opened.searches for each in search.direct.noted)]
    for _ in range(MOST_LEVELS):
        part = opened.only_part()
        if not part or time.spent or arrays.adapter_for(type(part.root)):
            break
        inner = _Opened(part.name, part.root, arrays, time, opaque | set(map(id, path)))
        in_parts = {
            block for block, owner in inner.tally.owners.items() if owner is not inner.whole
        }
        if in_parts != opened.tally.owners.keys():
            break
        opened = inner
        path.append(part.root)

    tally, holders = opened.tally, []
    roles = _roles(owners, arrays, tally, Walker(arrays, Budget(budget / 4), never_entered(())))
    # A loss's graph reaches the weights, but they are no part of the loss.
    in_graphs = (block for search in opened.searches for block in tally.own[search.graphs])
    reached = {block for block in in_graphs if roles.get(block) in (WEIGHTS, GRADIENTS)}
    tally.leave_out(reached)
    for search in opened.searches:
        sizes: Counter[str] = Counter()
        for walk, default in ((search.direct, OTHER), (search.graphs, ACTIVATIONS)):
            for block in tally.own[walk]:
                sizes[roles.get(block, default)] += tally.blocks.sizes[block]
        holder = tally.holder(search, labels)
        if holder.size or (holder.shared and search in opened.parts):
            by_role = tuple((role, sizes[role]) for role in ROLES if sizes[role])
            holders.append(replace(holder, roles=by_role))
    return MemoryHolders(
        largest_first(holders),
        unfinished=tuple(search.name for search in opened.searches if not search.complete),
        sharing_complete=opened.sharing_complete,
        failures=tuple(arrays.failures.items()),
        name=name,
        weights_reached=tally.blocks.size(reached),
    )
