"""Making arrays on the current device, and searching them for infinities and NaNs."""

import copyreg
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbgpu.errors import UsageError
from nbgpu.kernels import checks, selection, strided
from nbgpu.kernels.cpu.array import CpuArray
from nbgpu.kernels.device import Array, axes_by_stride
from nbgpu.kernels.plan import Plan
from nbgpu.kernels.program.signature import C_TYPES

_INFINITY, _NAN = 1, 2  # the flags of cuda/contains.cu


def to_host(array: Any) -> np.ndarray[Any, Any]:
    on_a_device = hasattr(array, "get") and hasattr(array, "strides")
    if on_a_device and array.flags.fnc:  # Fortran order, which `get` would lose
        return to_host(array.T).T
    try:
        return np.asarray(array.get() if on_a_device else array)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot make an array of this {type(array).__name__}: {error}") from None


def to_device(array: Any, *, dtype: DTypeLike | None = None) -> Array:
    """Copy an array, or nested lists, to the current device. `.get()` copies it back.

    Args:
        array: an array of booleans, integers or floats, on any device.
        dtype: the type to convert to. By default the array keeps its own.

    Returns:
        A device array, in Fortran order if `array` is and otherwise in C order, as by
        cupy.asarray. One that is already there, with that dtype, is returned as it is.

    Raises:
        UsageError: the values are not such numbers.
        OutOfMemoryError: the device has no room.
    """
    device = selection.current()
    wanted = None if dtype is None else checks.dtype(dtype)
    if device.owns(array):
        return array if wanted is None else array.astype(wanted, copy=False)
    host = to_host(array)
    if host.dtype.kind not in "biuf":
        raise UsageError(f"A device holds booleans, integers and floats, not {host.dtype}.")
    if wanted is None:
        wanted = checks.dtype(host.dtype.newbyteorder("="))
    converted = host.astype(wanted, copy=False)
    return device.upload(converted.T).T if host.flags.fnc else device.upload(converted)


# A pickled array is loaded onto whichever device is current by then.
copyreg.pickle(CpuArray, lambda array: (to_device, (to_host(array),)))


def empty(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
    """Return an array of this shape and dtype on the current device, with arbitrary contents.

    Raises UsageError for a bad shape or dtype, and OutOfMemoryError if the device has no room.
    """
    return Plan(selection.current()).empty(checks.shape("shape", shape), checks.dtype(dtype))


def zeros(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
    """Return an array of zeros on the current device. Arguments and errors are as for `empty`."""
    plan = Plan(selection.current())
    array = plan.zeros(checks.shape("shape", shape), checks.dtype(dtype))
    plan.run()
    return array


def _in_memory_order(x: Array) -> Array:
    """Order does not matter to a search, and most views are then one long row."""
    x = x.transpose(axes_by_stride(x))
    return x.reshape(-1) if x.flags.c_contiguous else x


def _flags(x: Array) -> int:
    plan = Plan(selection.current())
    checks.array(plan.device, "x", x, checks.STORABLE)
    if x.dtype.kind != "f" or not x.size:
        return 0
    x, bits = _in_memory_order(x), np.dtype(f"u{x.itemsize}")
    infinity = f"{np.array(np.inf, x.dtype).view(bits):#x}u"
    found = plan.zeros((1,), np.uint32)
    for piece in strided.pieces(x):
        strided.launch(plan, "contains", x[piece], found, BITS=C_TYPES[bits], INFINITE=infinity)
    plan.run()
    return int(found.get()[0])


def contains_inf(x: Array) -> bool:
    """Return whether any element is +inf or -inf. Waits for the device.

    Raises UsageError unless `x` is an array on the current device.
    """
    return bool(_flags(x) & _INFINITY)


def contains_nan(x: Array) -> bool:
    """Return whether any element is NaN. Waits for the device.

    Raises UsageError unless `x` is an array on the current device.
    """
    return bool(_flags(x) & _NAN)
