"""Finds the arrays that objects keep alive, by the references that the garbage collector sees.

A walker enters each object once, however many walks lead to it. It works on small batches and
never copies a container, so that a budget bounds both its time and its memory.
"""

import gc
import sys
import types
from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain, islice
from time import thread_time
from typing import Any

from nbgpu import frameworks, log
from nbgpu.frameworks.arrays import Searchable, Storage, Unsized
from nbgpu.frameworks.host_arrays import HostArrays
from nbgpu.holders.objects import is_subtype, module_name, module_namespace

_FIRST_BATCH, _BATCH = 50, 1000  # objects between two looks at the clock
_GRACE = 50  # objects that each walk gets even when time is up
_MOST_REMEMBERED, _REMEMBERED_PER_S = 500_000, 1_000_000  # objects, at about 80 bytes each
_ADDING_UP = 0.7  # what an array will cost later, as a part of what it took to size it
_LEAVES = (
    *(bool, int, float, complex, str, bytes, bytearray, range, type(None)),
    *(types.ModuleType, types.CodeType, types.BuiltinFunctionType),
)
_COLLECTIONS: tuple[Any, ...] = (list, tuple, set, frozenset, deque)


def _references(batch: list[object]) -> list[int]:
    return list(map(sys.getrefcount, batch))


# An object with one reference cannot be met twice, so it need not be remembered.
_parent = [object()]
(_ONE_REFERENCE,) = _references(list(_parent))


class _Kind(Enum):
    LEAF = auto()
    COLLECTION = auto()
    DICT = auto()
    CLASS = auto()
    NOTED = auto()
    OTHER = auto()


class Budget:
    """Processor seconds of this thread. Waiting for a core does not count."""

    def __init__(self, seconds: float) -> None:
        self.most_remembered = max(_MOST_REMEMBERED, seconds * _REMEMBERED_PER_S)
        self._end, self._reserved = thread_time() + seconds, 0.0

    def now(self) -> float:
        return thread_time() + self._reserved

    def reserve(self, seconds: float) -> None:
        """Count work that has yet to be done."""
        self._reserved += seconds

    def deadline(self, share: float = 1) -> float:
        """Return the moment at which this share of the remaining time is over."""
        now = self.now()
        return now + share * (self._end - now)

    @property
    def spent(self) -> bool:
        return self.now() >= self._end


def _batches(values: Iterable[object]) -> Iterator[list[object]]:
    source, size = iter(values), _FIRST_BATCH
    while batch := list(islice(source, size)):
        yield batch
        size = min(2 * size, _BATCH)


def _drained(values: list[object]) -> Iterator[list[object]]:
    """As `_batches`, for a list of our own, whose references must not count."""
    while values:
        batch = values[-_BATCH:]
        del values[-_BATCH:]
        yield batch


class Walk:
    """What has been found from some roots so far, and what is left to visit."""

    def __init__(self, roots: Iterable[object] = ()) -> None:
        self.pending = deque([_batches(roots)])
        self.storages: list[Storage] = []
        self.nodes: dict[Searchable, list[object]] = {}  # of autograd graphs
        self.noted: list[object] = []  # optimizers and the like, and what is `Unsized`
        # The walks that got to some object first. By id: a cycle would keep the user's data alive.
        self.met: set[int] = set()
        self.visited = 0
        self.broken = False  # another thread changed a container meanwhile

    @property
    def complete(self) -> bool:
        return not self.pending and not self.broken

    def take_graphs(self, other: "Walk") -> None:
        """Go on into the autograd graphs behind the arrays that another walk has found."""
        while other.nodes:
            adapter, nodes = other.nodes.popitem()
            self.pending.append(_batches(chain.from_iterable(adapter.saved_in(nodes))))


class Arrays:
    """The libraries' arrays on some devices. Each is sized once, for all walkers."""

    def __init__(self, devices: Container[str]) -> None:
        self.adapters, self._devices = [*frameworks.loaded(Searchable), HostArrays()], devices
        self.failures: dict[str, str] = {}
        kinds = frameworks.ask(self.adapters, lambda each: each.array_types(), self.failures)
        self._types = [(kind, adapter) for adapter in kinds for kind in kinds[adapter]]
        self.types = [kind for kind, _ in self._types]
        owners = frameworks.ask(self.adapters, lambda each: each.role_types()).values()
        self.noted_types = [Unsized, *chain(*owners)]
        self._sized: dict[int, list[Storage]] = {}
        self._bare: set[int] = set()  # those that keep nothing else alive
        self.seen: list[tuple[Any, Searchable]] = []  # also keeps their ids from being reused
        self.storages: dict[Searchable, list[Storage]] = {adapter: [] for adapter in kinds}

    def adapter_for(self, kind: type) -> Searchable | None:
        return next((adapter for base, adapter in self._types if is_subtype(base, kind)), None)

    def open(self, array: object, adapter: Searchable, walk: Walk) -> Iterable[object]:
        """Add an array to a walk, and return what else it keeps alive."""
        key = id(array)
        if key not in self._sized:
            self._size(array, adapter)
        walk.storages += self._sized[key]
        if key in self._bare:
            return ()
        try:
            node, attached = adapter.graph(array), adapter.attachments(array)
        except Exception:
            log.debug("reading what an array holds failed")
            node, attached = None, ()
        if node is not None:
            walk.nodes.setdefault(adapter, []).append(node)
        elif not attached:
            self._bare.add(key)
        return attached

    def _size(self, array: object, adapter: Searchable) -> None:
        self.seen.append((array, adapter))
        try:
            found = [each for each in adapter.storages(array) if each.device in self._devices]
        except AttributeError as error:  # a private name has moved
            frameworks.record_failure(adapter, error, self.failures)
            found = []
        except Exception:  # it has no memory of its own, as a fake tensor has none
            log.debug("sizing an array failed")
            found = []
        self._sized[id(array)] = found
        self.storages[adapter] += found


def never_entered(opaque: Iterable[object]) -> set[int]:
    """Return the ids of these objects, and of every module's globals."""
    modules = [m for m in list(sys.modules.values()) if is_subtype(types.ModuleType, type(m))]
    return set(map(id, (*opaque, sys.modules, *map(module_namespace, modules))))


class Walker:
    """Advances walks. An object belongs to the first walk that reaches it.

    `skipped` has the ids of objects to leave alone. Of classes, only the notebook's are entered.
    """

    def __init__(self, arrays: Arrays, budget: Budget, skipped: set[int]) -> None:
        self.arrays, self.budget, self.skipped = arrays, budget, skipped
        self._kinds: dict[int, _Kind | Searchable] = dict.fromkeys(map(id, _LEAVES), _Kind.LEAF)
        self._kinds |= dict.fromkeys(map(id, _COLLECTIONS), _Kind.COLLECTION)
        self._kinds[id(dict)] = _Kind.DICT
        self.owners: dict[int, Walk] = {}

    def kind_of(self, value: object) -> _Kind | Searchable:
        kind = type(value)
        if id(kind) not in self._kinds:
            self._kinds[id(kind)] = self.arrays.adapter_for(kind) or self._classify(kind)
        return self._kinds[id(kind)]

    def _classify(self, kind: type) -> _Kind:
        if is_subtype(types.ModuleType, kind):
            return _Kind.LEAF
        if any(is_subtype(base, kind) for base in self.arrays.noted_types):
            return _Kind.NOTED
        return _Kind.CLASS if is_subtype(type, kind) else _Kind.OTHER

    def can_hold(self, value: object) -> bool:
        return self.kind_of(value) is not _Kind.LEAF

    def is_array(self, value: object) -> bool:
        return type(self.kind_of(value)) is not _Kind

    def is_noted(self, value: object) -> bool:
        return self.kind_of(value) is _Kind.NOTED

    def advance(self, walk: Walk, share: float = 1) -> Walk:
        """Go on with a walk, for at most this share of the time that remains."""
        budget, pending = self.budget, walk.pending
        deadline = budget.deadline(share)
        while pending:
            full = len(self.owners) > budget.most_remembered
            if walk.visited >= _GRACE and (full or budget.now() >= deadline):
                break
            try:
                batch = next(pending[0], None)
            except Exception:
                log.debug("reading a container or a graph failed")
                batch, walk.broken = None, True
            if batch is None:
                pending.popleft()
            else:
                pending.rotate(-1)  # so that a huge container does not hide its neighbours
                walk.visited += len(batch)
                self._visit(batch, walk)
        return walk

    def finish(self, walks: Sequence[Walk], share: float = 1) -> None:
        """Give each walk a first turn in order, then divide the time among the unfinished."""
        deadline = self.budget.deadline(share)
        for walk in walks:
            self.advance(walk, share / 3)
        unfinished = [walk for walk in walks if walk.pending]
        for index, walk in enumerate(unfinished):
            now, end = self.budget.now(), self.budget.deadline()
            if now < deadline < float("inf"):
                self.advance(walk, (deadline - now) / (end - now) / (len(unfinished) - index))

    def _visit(self, batch: list[Any], walk: Walk) -> None:
        """This is the hot path. It avoids calls, and leaves what it can to C."""
        owners, skipped, kinds = self.owners, self.skipped, self._kinds
        met = set(map(owners.get, map(id, batch)))
        walk.met.update(map(id, met))
        if None not in met:
            return
        leaf, other, collection, mapping = _Kind.LEAF, _Kind.OTHER, _Kind.COLLECTION, _Kind.DICT
        others, collections, arrays = list[object](), list[Iterable[object]](), []
        for references, value in zip(_references(batch), batch, strict=True):
            kind = kinds.get(id(type(value))) or self.kind_of(value)
            if kind is leaf:
                continue
            if references > _ONE_REFERENCE:
                if (key := id(value)) in owners or key in skipped:
                    continue
                owners[key] = walk
            if kind is other:
                others.append(value)
            elif kind is collection or kind is mapping:
                parts = (value, value.values()) if kind is mapping else (value,)
                if len(value) > _BATCH:
                    walk.pending.append(_batches(chain(*parts)))
                else:
                    collections += parts
            elif kind is _Kind.CLASS:
                others += [value] if module_name(value) == "__main__" else []
            elif kind is _Kind.NOTED:
                walk.noted.append(value)
                others.append(value)
            else:
                owners[id(value)] = walk
                arrays.append((value, kind))
        if arrays:
            collections += self._open(arrays, walk)
        if collections:
            walk.pending.append(_batches(chain.from_iterable(collections)))
        if others:
            walk.pending.append(_drained(gc.get_referents(*others)))

    def _open(self, arrays: list[tuple[object, Any]], walk: Walk) -> list[Iterable[object]]:
        began = thread_time()
        attached = [held for each in arrays if (held := self.arrays.open(*each, walk))]
        self.budget.reserve(_ADDING_UP * (thread_time() - began))
        return attached
