"""Checks of arguments, with messages that name the argument and the fix."""

import math
import numbers
import operator
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from nbgpu.errors import UsageError
from nbgpu.kernels.device import Array, Backend, Shape
from nbgpu.kernels.program.signature import C_TYPES

MAX_AXES = 32
FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
STORABLE = tuple(C_TYPES)


def listed(choices: Collection[object], word: str = "or") -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} {word} {last}" if others else last


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be {listed([repr(c) for c in choices])}, not {value!r}.")
    return value


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    if isinstance(value, int | np.integer) and low <= value and (high is None or value <= high):
        return int(value)
    limits = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise UsageError(f"{name} must be a whole number {limits}, not {value!r}.")


def number(name: str, value: Any, dtype: np.dtype[Any]) -> Any:
    """Return a finite number as a scalar of a floating-point dtype."""
    if isinstance(value, numbers.Real):
        with suppress(OverflowError):
            if math.fabs(value) <= float(np.finfo(dtype).max):
                return dtype.type(value)
    raise UsageError(f"{name} must be a finite {dtype} number, not {value!r}.")


def items(value: Any, most: int) -> list[Any]:
    """Return up to one item too many, so that a huge iterable is refused without being read."""
    return list(islice(value, most + 1))


def shape(name: str, value: Any) -> Shape:
    with suppress(TypeError):
        lengths = tuple(
            map(operator.index, items(value, MAX_AXES) if np.iterable(value) else [value])
        )
        if min(lengths, default=0) >= 0 and len(lengths) <= MAX_AXES:
            return lengths
    raise UsageError(
        f"{name} must be a whole number or a tuple of up to {MAX_AXES}, none negative, "
        f"not {value!r}."
    )


def dtype(value: Any, allowed: Collection[np.dtype[Any]] = STORABLE) -> np.dtype[Any]:
    with suppress(TypeError, ValueError):
        value = np.dtype(value)
        if value in allowed:
            return value  # type: ignore[no-any-return]
    raise UsageError(f"dtype must be {listed(allowed)}, not {value}.")


def array(
    device: Backend, name: str, value: Array, dtypes: Collection[np.dtype[Any]], axes: str = ""
) -> None:
    """Check an array's place and dtype, and its rank if `axes` names them, between commas."""
    # Copying it here would hide a transfer and a wait in what looks like a launch.
    if not device.owns(value):
        kind = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
        raise UsageError(
            f"{name} is a {kind.removeprefix('builtins.')}, not an array on the current device. "
            f"Move it there with `kernels.to_device({name})`."
        )
    if value.dtype not in dtypes:
        raise UsageError(
            f"{name} must be {listed(dtypes)}, not {value.dtype}. "
            f"Convert it with `{name}.astype('{next(iter(dtypes))}')`."
        )
    if axes:
        rank(name, value.shape, axes)


def rank(name: str, lengths: Shape, axes: str) -> None:
    if len(lengths) != axes.count(",") + 1:
        raise UsageError(f"{name} must have the shape ({axes}), not {lengths}.")
