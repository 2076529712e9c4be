"""Finds the arrays that an object keeps alive.

It follows the references that the garbage collector sees, so no property, `__getattr__`,
`__iter__` or `repr` of the user's runs. For the same reason objects and their types are told
apart by `id` and `type`, never by `isinstance` or a hash.
"""

import gc
import sys
import time
import types
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbgpu.frameworks.base import Framework, Storage

_CHUNK = 2000  # objects between two looks at the clock
_GRACE = 10_000  # objects that each root gets even when time is up, so that one cannot starve all
_LEAVES = (
    *(bool, int, float, complex, str, bytes, bytearray, range, type(None)),
    *(types.ModuleType, types.CodeType, types.BuiltinFunctionType),
)

_is_subtype = type.__subclasscheck__
_module_of = vars(type)["__module__"].__get__
_name_of = vars(type)["__name__"].__get__
_namespace_of = vars(types.ModuleType)["__dict__"].__get__


def type_name(value: object) -> str:
    return str(_name_of(type(value)))


@dataclass
class Found:
    storages: list[tuple[Storage, str]] = field(default_factory=list)  # each with its library
    complete: bool = True
    seen: set[int] = field(default_factory=set)


class Walker:
    """All walks share one budget of processor seconds. None enters `opaque` or a module."""

    def __init__(self, adapters: Iterable[Framework], opaque: Iterable[object], budget: float):
        self._deadline = time.thread_time() + budget
        self._leaves = set(map(id, _LEAVES))
        self._adapters: dict[int, Framework | None] = {}
        self._array_types = [(kind, a) for a in adapters for kind in _array_types(a)]
        modules = [m for m in list(sys.modules.values()) if _is_subtype(types.ModuleType, type(m))]
        namespaces = map(_namespace_of, modules)
        self._barren = set(map(id, (*opaque, sys.modules, *modules, *namespaces)))

    def adapter_for(self, value: object) -> Framework | None:
        kind = type(value)
        if id(kind) not in self._adapters:
            matches = (a for array_type, a in self._array_types if _is_subtype(array_type, kind))
            self._adapters[id(kind)] = next(matches, None)
        return self._adapters[id(kind)]

    def walk(self, roots: Sequence[object]) -> Found:
        found, visited = Found(), 0
        pending = deque([list(roots)])
        arrays: list[object] = []  # an adapter may make these on demand, and their ids must last
        while pending:
            batch = pending.popleft()
            for start in range(0, len(batch), _CHUNK):
                if visited > _GRACE and time.thread_time() > self._deadline:
                    found.complete = False
                    return found
                chunk = batch[start : start + _CHUNK]
                visited += len(chunk)
                if children := self._visit(chunk, found, arrays):
                    pending.append(children)
        if not found.storages and not arrays:
            self._barren |= found.seen  # many variables lead into the same figure or logger
        return found

    def _visit(self, chunk: list[Any], found: Found, arrays: list[object]) -> list[object]:
        """Return what the chunk refers to. This is the hot path, so it works on whole lists."""
        leaves, seen, barren = self._leaves, found.seen, self._barren
        chunk = [value for value in chunk if id(type(value)) not in leaves]
        fresh = dict(zip(map(id, chunk), chunk, strict=True))
        for key in seen.intersection(fresh) | barren.intersection(fresh):
            del fresh[key]
        seen.update(fresh)
        chunk = list(fresh.values())
        examples = dict(zip(map(id, map(type, chunk)), chunk, strict=True)).values()
        if not any(self.adapter_for(value) or _is_class(value) for value in examples):
            return gc.get_referents(*chunk)

        began, containers, attached = time.thread_time(), [], list[object]()
        for value in chunk:
            if adapter := self.adapter_for(value):
                arrays.append(value)
                attached += _open(adapter, value, found)
            elif not _is_class(value) or _is_users_class(value):
                containers.append(value)
        self._deadline -= time.thread_time() - began  # adding arrays up takes as long again
        return gc.get_referents(*containers) + attached


def _is_class(value: object) -> bool:
    return _is_subtype(type, type(value))


def _array_types(adapter: Framework) -> tuple[type, ...]:
    try:
        return adapter.array_types()
    except Exception:
        return ()


def _is_users_class(kind: type) -> bool:
    try:
        module = _module_of(kind)
    except AttributeError:
        return False
    return type(module) is str and module == "__main__"


def _open(adapter: Framework, array: object, found: Found) -> Iterable[object]:
    try:  # noqa: SIM105 (this runs for every array, and `suppress` is slow)
        found.storages += [(storage, adapter.name) for storage in adapter.storages(array)]
    except Exception:  # an exotic or half-built array costs its own size only
        pass
    try:
        return adapter.attachments(array)
    except Exception:
        return ()
