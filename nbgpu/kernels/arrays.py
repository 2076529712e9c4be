"""Making arrays on the current device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbgpu.errors import UsageError
from nbgpu.kernels import checks, selection
from nbgpu.kernels.device import Array
from nbgpu.kernels.plan import Plan


def to_host(array: Any) -> np.ndarray[Any, Any]:
    on_a_device = hasattr(array, "get") and hasattr(array, "strides")
    try:
        return np.asarray(array.get() if on_a_device else array)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot make an array of this {type(array).__name__}: {error}") from None


def to_device(array: Any, *, dtype: DTypeLike | None = None) -> Array:
    """Copy an array, or nested lists, to the current device. `.get()` copies it back.

    An array that is already there, with the wanted dtype, is returned as it is.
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
    return device.upload(host.astype(wanted, copy=False))


def empty(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
    """Allocate an array on the current device. It holds whatever its memory held before."""
    return Plan(selection.current()).empty(checks.shape("shape", shape), checks.dtype(dtype))


def zeros(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Array:
    """Allocate an array of zeros on the current device."""
    plan = Plan(selection.current())
    array = plan.zeros(checks.shape("shape", shape), checks.dtype(dtype))
    plan.run()
    return array
