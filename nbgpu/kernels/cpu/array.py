"""An array on the CPU device, with a small part of cupy.ndarray's interface."""

import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nbgpu.errors import DeviceError, UsageError
from nbgpu.frameworks.capture import COPY
from nbgpu.kernels import checks
from nbgpu.kernels.cpu.pool import Allocation
from nbgpu.kernels.device import axes_by_stride

if TYPE_CHECKING:
    from nbgpu.kernels.cpu.device import CpuDevice


def _of_view(name: str) -> Any:
    return property(lambda self: getattr(self._view, name))


class CpuArray:
    """Taking a view or reading the shape does not wait for the device. Reading a value does."""

    __slots__ = ("__weakref__", "_address", "_allocation", "_device", "_view")
    __array_ufunc__ = None  # so that NumPy's operators refuse it, as they refuse CuPy's arrays

    def __init__(
        self, device: "CpuDevice", allocation: Allocation | None, view: NDArray[Any], address: int
    ) -> None:
        self._device, self._allocation = device, allocation  # None: another library's memory
        self._view, self._address = view, address

    shape, dtype, ndim, size = map(_of_view, ("shape", "dtype", "ndim", "size"))
    itemsize, nbytes, strides, flags = map(_of_view, ("itemsize", "nbytes", "strides", "flags"))

    def _pointer(self) -> int:
        if self._allocation and self._allocation.pool.stale:
            raise DeviceError(
                "This process was forked while the device was busy, so the arrays that it "
                "inherited are unfinished. Call `nbgpu.synchronize()` before forking."
            )
        return self._address

    @property
    def data(self) -> SimpleNamespace:
        """Its `ptr` is the address of the first element, for a pointer in a struct."""
        return SimpleNamespace(ptr=self._pointer())

    def _finished(self) -> NDArray[Any]:
        """Wait, and return the memory itself. It is valid only while this array lives."""
        self._pointer()
        self._device.wait()
        return self._view

    def _viewed_as(self, view: NDArray[Any]) -> "CpuArray":
        return CpuArray(self._device, self._allocation, view, view.ctypes.data)

    def get(self) -> NDArray[Any]:
        """Wait for the device, and return a copy as a NumPy array."""
        memory, start = self._finished(), time.perf_counter()
        host = memory.copy()
        self._device.stream.note(COPY, "device to host", start)
        return host

    def item(self) -> Any:
        return self.get().item()

    def tolist(self) -> Any:
        return self.get().tolist()

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> "CpuArray":
        if not copy and self.dtype == dtype:
            return self
        axes = axes_by_stride(self)  # CuPy's keeps their order too
        return self.transpose(axes)._copy_as(checks.dtype(dtype)).transpose(np.argsort(axes))

    def _copy_as(self, dtype: np.dtype[Any]) -> "CpuArray":
        result = self._device.empty(self.shape, dtype)
        self._device.copy(result, self)
        return result

    def copy(self) -> "CpuArray":
        return self._copy_as(self.dtype)

    def reshape(self, *shape: Any) -> "CpuArray":
        whole = self if self.flags.c_contiguous else self.copy()
        return whole._viewed_as(whole._view.reshape(*shape))

    def ravel(self) -> "CpuArray":
        return self.reshape(-1)

    def transpose(self, *axes: Any) -> "CpuArray":
        return self._viewed_as(self._view.transpose(*axes))

    T = property(transpose)

    def __getitem__(self, index: Any) -> "CpuArray":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(_is_basic(part) for part in parts):
            raise UsageError(
                "The CPU device indexes with integers and slices only. Use `.get()` first."
            )
        # With an ellipsis NumPy gives even one element as a view, and reads nothing.
        return self._viewed_as(self._view[parts if ... in parts else (*parts, ...)])

    def __len__(self) -> int:
        return len(self._view)

    def __iter__(self) -> Iterator["CpuArray"]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._finished())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __repr__(self) -> str:
        return repr(self._finished())

    def __str__(self) -> str:
        return str(self._finished())

    def __format__(self, spec: str) -> str:
        return format(self._finished(), spec)

    def __array__(self, *args: Any, **kwargs: Any) -> NDArray[Any]:
        raise TypeError("A device array does not turn into a NumPy array by itself. Use `.get()`.")

    def __getattr__(self, name: str) -> Any:
        numpy_has_it = hasattr(np.ndarray, name) and not name.startswith("_")
        advice = f" Use `.get().{name}`." if numpy_has_it else ""
        raise AttributeError(f"An array on the CPU device has no attribute {name!r}.{advice}")

    def _no_arithmetic(self, *others: Any) -> Any:
        raise UsageError(
            "Arrays on the CPU device have no arithmetic, comparison or assignment. "
            "Use `.get()` for a NumPy array, or write a `kernels.Kernel`."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _no_arithmetic
    __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __rmatmul__ = __abs__ = _no_arithmetic
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __setitem__ = _no_arithmetic


def _is_basic(part: object) -> bool:
    basic = isinstance(part, int | np.integer | slice) or part is None or part is ...
    return basic and not isinstance(part, bool)
