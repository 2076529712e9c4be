"""Dataclasses as JSON's values, and back.

A file names no class: the annotations of the one that the caller asks for decide what is built.
Renaming a field, or adding one without a default, therefore changes the format.
"""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from importlib import import_module
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from nbgpu.record.recording import Cover, Events, Numbers, Recording, Times

# The events stand apart, as Perfetto reads them. The others serve only while memory is analysed.
_LEFT_OUT = {Recording: ("events", "clock", "allocations", "tensors")}


@cache
def _fields(kind: Any) -> dict[str, Any]:
    """Return the type of each field, or nothing if this is no dataclass or named tuple."""
    if not (is_dataclass(kind) or hasattr(kind, "_fields")):
        return {}
    # A result names another by its public name, which it imports only for the type checker.
    nbgpu = import_module("nbgpu")
    hints = get_type_hints(kind, localns={"Trace": nbgpu.Trace, "MemoryChange": nbgpu.MemoryChange})
    names = [each.name for each in fields(kind)] if is_dataclass(kind) else kind._fields
    return {name: hints[name] for name in names}


def encode(value: Any) -> Any:
    match value:
        case np.ndarray() | np.generic():
            return value.tolist()
        case None | str() | int() | float():
            return value
        case Cover():
            return encode((value.starts, value.ends))
        case range():
            return [value.start, value.stop]
        case Mapping():  # as pairs, since a layer may have the name of one of an event's keys
            return encode(list(value.items()))
    kind: Any = type(value)
    if names := _fields(kind):
        return {n: encode(getattr(value, n)) for n in names if n not in _LEFT_OUT.get(kind, ())}
    return list(map(encode, value))


def _expect(plain: Any, *kinds: type) -> Any:
    if not isinstance(plain, kinds) or (isinstance(plain, float) and not math.isfinite(plain)):
        raise ValueError(f"expected {kinds[0].__name__}, found {plain!r:.40}")
    return plain


def _build(kind: Any, plain: dict[str, Any], events: Events) -> Any:
    found = {}
    for name, hint in _fields(kind).items():
        try:
            if hint is Events or name in plain:
                found[name] = events if hint is Events else decode(hint, plain[name], events)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return kind(**found)


def decode(kind: Any, plain: Any, events: Events) -> Any:
    """Return a value of a type. Raises ValueError or TypeError if `plain` does not fit it."""
    if kind is str:
        return _expect(plain, str)
    if kind in (float, int, bool):
        return kind(_expect(plain, kind, int, float))
    origin, inside = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        (other,) = set(inside) - {NoneType}
        return None if plain is None else decode(other, plain, events)
    if origin is Literal:
        return inside[inside.index(plain)]
    if _fields(kind):
        return _build(kind, _expect(plain, dict), events)
    items = _expect(plain, list)
    if kind in (Times, Numbers):
        return np.array([_expect(n, float, int) for n in items], float if kind == Times else int)
    if kind is Cover:
        return Cover(*decode(tuple[Times, Times], items, events))
    if kind is range:
        return range(*decode(tuple[int, int], items, events))
    if origin is Mapping:
        return dict(decode(tuple[inside], each, events) for each in items)  # type: ignore[valid-type]
    kinds = inside if len(inside) > 1 and ... not in inside else inside[:1] * len(items)
    return tuple(decode(*pair, events) for pair in zip(kinds, items, strict=True))
