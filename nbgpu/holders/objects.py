"""Looks at the user's objects without running any of their code.

No property, `__getattr__`, `__iter__` or `repr` may run, nor a metaclass's `__eq__` or
`__hash__`. So objects and types are told apart by `id` and `type`, never by `isinstance`.
"""

import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from nbgpu import log

is_subtype = type.__subclasscheck__  # (base, kind)
class_namespace = vars(type)["__dict__"].__get__
module_namespace = vars(types.ModuleType)["__dict__"].__get__
_bases_of = vars(type)["__mro__"].__get__
_name_of = vars(type)["__name__"].__get__
_PLAIN_KEYS = set(map(id, (str, int, bool, float, bytes, type(None))))


def is_a(value: object, base: type) -> bool:
    return is_subtype(base, type(value))


def type_name(value: object) -> str:
    return str(_name_of(type(value)))


def module_name(kind: type) -> str | None:
    name = class_namespace(kind).get("__module__")
    return name if type(name) is str else None


def _class_attributes(value: object) -> Iterator[tuple[object, Any]]:
    return (item for base in _bases_of(type(value)) for item in list(class_namespace(base).items()))


def attributes(value: Any) -> Mapping[str, object]:
    """Return what an object stores by name: in slots, a named tuple's fields and its `__dict__`."""
    found: dict[Any, object] = {}
    stored = dict(class_namespace(value)) if is_a(value, type) else None
    for name, member in _class_attributes(value) if stored is None else ():
        if type(name) is not str:
            continue
        slot = type(member) is types.MemberDescriptorType
        if name == "__dict__" and (slot or type(member) is types.GetSetDescriptorType):
            stored = member.__get__(value) if stored is None else stored
        elif slot and not name.startswith("__"):
            with log.suppressed("reading an empty slot", AttributeError):
                found[name] = member.__get__(value)
        elif name == "_fields" and type(member) is tuple and is_a(value, tuple):
            fields = zip(member, tuple.__iter__(value), strict=False)
            found.update(field for field in fields if type(field[0]) is str)
    if stored is not None and is_a(stored, dict):
        found.update(item for item in list(dict.items(stored)) if type(item[0]) is str)
    return found


def is_plain(key: Any) -> bool:
    """Return whether a key can be compared and shown, and typed in again."""
    return id(type(key)) in _PLAIN_KEYS or (type(key) is tuple and all(map(is_plain, key)))


def items(value: Any) -> Iterator[tuple[object, object]]:
    """Return the keys and values of a dict, or the positions and values of a sequence."""
    if is_a(value, dict):
        return iter(dict.items(value))
    sequences: tuple[Any, ...] = list, tuple, deque
    return next((enumerate(s.__iter__(value)) for s in sequences if is_a(value, s)), iter(()))
