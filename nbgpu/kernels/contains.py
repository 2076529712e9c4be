"""Whether an array holds an infinity or a NaN, without a mask the size of the array."""

import numpy as np

from nbgpu.kernels import checks, selection, strided
from nbgpu.kernels.device import Array
from nbgpu.kernels.plan import Plan
from nbgpu.kernels.signature import C_TYPES

_INFINITY, _NAN = 1, 2  # the flags of cuda/contains.cu


def _in_memory_order(x: Array) -> Array:
    """Order does not matter to a search, and most views are then one long row."""
    x = x.transpose(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))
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
    """Return whether any element is +inf or -inf. The answer waits for the device."""
    return bool(_flags(x) & _INFINITY)


def contains_nan(x: Array) -> bool:
    """Return whether any element is NaN. The answer waits for the device."""
    return bool(_flags(x) & _NAN)
