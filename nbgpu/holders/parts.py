"""The parts of one variable, by attribute and key, and the role of each part's memory."""

import ast
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from itertools import islice

from nbgpu import frameworks
from nbgpu.errors import UsageError
from nbgpu.frameworks.arrays import GRADIENTS, WEIGHTS, Searchable
from nbgpu.frameworks.heap import collector_paused
from nbgpu.holders import objects
from nbgpu.holders.results import MemoryHolders
from nbgpu.holders.roots import Roots
from nbgpu.holders.tally import Search, Tally, largest_first, run, searches_of, walk_shared
from nbgpu.holders.walk import Arrays, Budget, Walker, never_entered
from nbgpu.monitor.usage import memory_usage

_MOST_PARTS = 1000  # further ones are added up
MOST_LEVELS = 8  # that are opened in turn, while one part holds everything
_SPELLING = 'Write a variable or a part of one, such as model.encoder or cache["k"].'


def _members(value: object, stored: Mapping[str, object]) -> Mapping[str, object] | None:
    shown = frameworks.ask(frameworks.loaded(Searchable), lambda each: each.members(value, stored))
    return next((members for members in shown.values() if members is not None), None)


def _steps(value: object) -> Iterator[tuple[str, object]]:
    """Yield each part of an object with the step that leads to it, such as `.bias` or `[0]`."""
    stored = objects.attributes(value)
    for name, child in (_members(value, stored) or stored).items():
        # The layers of a Sequential are attributes, which users reach by their position.
        key = name if name.isdecimal() else repr(name)
        yield f".{name}" if name.isidentifier() else f"[{key}]", child
    for position, (index, child) in enumerate(objects.items(value)):
        plain = objects.is_plain(index)
        yield f"[{index!r}]" if plain else f"[<{objects.type_name(index)} {position}>]", child


def children(name: str, value: object) -> Iterator[tuple[str, object]]:
    return ((name + step, child) for step, child in islice(_steps(value), _MOST_PARTS))


def _attribute(value: object, name: str, owner: str) -> object:
    stored = objects.attributes(value)
    stored = {**stored, **(_members(value, stored) or {})}
    if name in stored:
        return stored[name]
    near = get_close_matches(name, list(stored), n=1)
    advice = f"Did you mean `{owner}.{near[0]}`?" if near else "A property would run your code."
    raise UsageError(f"`{owner}` stores no attribute {name!r}. {advice}")


def _item(value: object, key: object, owner: str) -> object:
    wanted = {f"[{key!r}]", f".{key}"}  # a ModuleDict's keys are attributes
    if type(key) is int and key < 0 and not objects.is_a(value, dict):
        wanted = {f"[{key + sum(step[0] == '[' for step, _ in _steps(value))}]"}
    for step, child in _steps(value):
        if step in wanted:
            return child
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


class _Opened:
    """One object's parts, searched."""

    def __init__(
        self, name: str, value: object, arrays: Arrays, budget: Budget, opaque: set[int]
    ) -> None:
        walker = Walker(arrays, budget, opaque)
        self.whole = whole = Search(name, objects.type_name(value), [value])
        named: dict[object, tuple[str, object]] = {}
        for label, child in children(name, value):
            # An object is listed once, and as `model` rather than `model_wrapped`.
            key = label if type(value) is list else id(child)
            if key not in named or named[key][0].startswith(label):
                named[key] = label, child
        self.parts = searches_of(named.values(), walker)
        # The weights are the model's and the state is the optimizer's, whoever else holds them.
        ranks = walker.is_array, lambda part: _members(part, {}) is not None, walker.is_noted
        self.parts.sort(key=lambda part: [not rank(part.root) for rank in ranks])
        # A part's reference back to the whole must not lead to all the other parts.
        opaque.add(id(value))
        run(self.parts, walker, 0.7)
        self.sharing_complete = walk_shared(self.parts, walker)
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
    time, arrays, opaque = Budget(budget), Arrays(labels), never_entered(roots.opaque)
    opaque.update(map(id, path[:-1]))
    opaque.discard(id(path[-1]))
    name = ast.unparse(ast.parse(name.strip()))
    opened = _Opened(name, path[-1], arrays, time, opaque)
    owners = [*path, *opened.tally.noted]
    for _ in range(MOST_LEVELS):
        part = opened.only_part()
        if not part or time.spent or arrays.adapter_for(type(part.root)):
            break
        inner = _Opened(part.name, part.root, arrays, time, opaque | set(map(id, path)))
        if inner.whole in inner.tally.owners.values() or not inner.tally.owners:
            break
        opened = inner
        path.append(part.root)

    tally = opened.tally
    tally.find_roles(budget / 4, owners)
    # A loss's graph reaches the weights, but they are no part of the loss.
    in_graphs = (block for search in opened.searches for block in tally.own[search.graphs])
    reached = {block for block in in_graphs if tally.roles.get(block) in (WEIGHTS, GRADIENTS)}
    tally.leave_out(reached)
    holders = [
        holder
        for search in opened.searches
        if (holder := tally.holder(search, labels)).size
        or (holder.shared and search is not opened.whole)
    ]
    return MemoryHolders(
        largest_first(holders),
        unfinished=tuple(search.name for search in opened.searches if not search.complete),
        sharing_complete=opened.sharing_complete,
        failures=tuple(arrays.failures.items()),
        name=name,
        weights_reached=tally.blocks.size(reached),
    )
