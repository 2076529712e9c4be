"""Turns what a user passes to a kernel into what its parameters take, or says why it cannot."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbgpu.errors import UsageError
from nbgpu.kernels import checks
from nbgpu.kernels.device import MAX_SHARED, NULL, Array, Backend, Shape, axes_by_stride
from nbgpu.kernels.errors import gist
from nbgpu.kernels.plan import MAX_INT, Plan
from nbgpu.kernels.program.signature import Parameter

# CUDA's limits. They hold on the CPU too, so that what runs there will launch on a GPU.
_MAX_GRID = (MAX_INT, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024


def _dimensions(name: str, value: Any, low: int, limits: Shape) -> Shape:
    lengths = value if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(lengths) <= len(limits):
        raise UsageError(f"{name} must have one, two or three dimensions, not {value!r}.")
    return tuple(
        checks.integer(f"{name}.{axis}", length, low, limit)
        for axis, length, limit in zip("xyz", lengths, limits, strict=False)
    )


def configuration(grid: Any, block: Any, shared_mem: Any) -> tuple[Shape, Shape, int]:
    blocks = _dimensions("grid", grid, 0, _MAX_GRID)
    threads = _dimensions("block", block, 1, _MAX_BLOCK)
    if math.prod(threads) > _MAX_THREADS:
        raise UsageError(f"A block has at most {_MAX_THREADS} threads, not {block}.")
    dynamic = 0 if shared_mem is None else checks.integer("shared_mem", shared_mem, 0, MAX_SHARED)
    return blocks, threads, dynamic


def _borrow(device: Backend, parameter: Parameter, value: Any) -> Array | None:
    """Return a view of another library's array, or None if it is no array on this device."""
    try:
        # PyTorch refuses to lend a tensor that needs a gradient. Detaching copies nothing.
        view = device.borrow(value.detach() if hasattr(value, "requires_grad") else value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{parameter.name} cannot be given to a kernel: {gist(error)}.") from None
    if view is not None and parameter.writable and type(value).__module__.startswith("jax"):
        raise UsageError(f"JAX's arrays are immutable, so declare `{parameter.name}` const.")
    return view


def _needs_copy(parameter: Parameter, array: Array, order: str | None) -> bool:
    """Return whether the kernel must get a copy in C order, and not the array as it lies."""
    if array.flags.c_contiguous:
        return False
    name, axes = parameter.name, axes_by_stride(array)
    spanned = [axis for axis in axes if array.shape[axis] > 1 and array.strides[axis]]
    if order is None and spanned != sorted(spanned):
        raise UsageError(
            f"{name} is in Fortran order or transposed, and a kernel sees only a pointer. Say "
            'what it expects: `Kernel(..., order="C")` gives a const pointer a copy in C order, '
            'and `order="K"` passes the array as it lies.'
        )
    if order == "K":
        if array.transpose(axes).flags.c_contiguous:
            return False
        raise UsageError(
            f'{name} has gaps or runs backwards, so order="K" cannot pass it as it lies. '
            "Pass a `.copy()`."
        )
    if parameter.writable:
        raise UsageError(
            f"`{parameter.declaration}` may be written to, so it needs a contiguous array. "
            "Pass a `.copy()`, or declare it const."
        )
    return True


def numbers(name: str, values: Any, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Return numbers in a dtype. They may be rounded to a float, but not to an integer."""
    try:
        given = np.asarray(values)
    except (TypeError, ValueError):
        given = np.asarray(None)
    if given.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            converted = given.astype(dtype)
        if dtype.kind == "f" or (converted == given).all():
            return converted
    raise UsageError(f"{name} takes {dtype} numbers, not {values!r}.")


def _by_value(parameter: Parameter, value: Any) -> np.generic | bytes:
    """Return a number as a NumPy scalar, and a vector or a struct as its bytes."""
    if parameter.dtype is not None:
        return parameter.scalar(value)
    name = f"`{parameter.declaration}`"
    is_struct = isinstance(value, np.void | np.ndarray) and value.dtype.names
    if parameter.vector is not None and not is_struct:
        value = numbers(name, value, parameter.vector.base)
        if value.size != parameter.vector.shape[0]:
            raise UsageError(f"{name} takes {parameter.vector.shape[0]} numbers, not {value.size}.")
    elif not (is_struct or isinstance(value, np.number | np.bool_)):
        raise UsageError(f"{name} takes a NumPy scalar of its type, not {value!r}.")
    if parameter.size not in (None, value.nbytes):
        raise UsageError(
            f"{name} has {parameter.size} bytes, and its argument has {value.nbytes}. "
            "For a struct, make the dtype with `numpy.dtype([...], align=True)`."
        )
    return bytes(value.tobytes())


def convert(
    plan: Plan, parameters: Sequence[Parameter], args: Sequence[Any], order: str | None
) -> tuple[list[Any], list[Any]]:
    """Return the values to launch with, and the arguments that are other libraries' arrays."""
    values, borrowed, device = [], [], plan.device
    for parameter, value in zip(parameters, args, strict=True):
        if not parameter.pointer:
            values.append(_by_value(parameter, value))
            continue
        if value is None:
            values.append(NULL)
            continue
        if not device.owns(value) and (view := _borrow(device, parameter, value)) is not None:
            borrowed.append(value)
            value = view
        checks.array(device, parameter.name, value, parameter.dtypes or checks.STORABLE)
        values.append(plan.contiguous(value) if _needs_copy(parameter, value, order) else value)
    return values, borrowed
