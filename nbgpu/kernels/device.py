"""The interface that a GPU and the CPU device implement. All code above it serves both."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nbgpu.kernels.program import Program
from nbgpu.kernels.tuning import Tuning

Array: TypeAlias = Any  # a cupy.ndarray or a CpuArray
Shape: TypeAlias = tuple[int, ...]
USUAL_SHARED = 48 * 1024  # bytes of shared memory that every GPU gives a block
NULL = np.uint64(0)  # a null pointer, as a launch takes it
MAX_SHARED = 227 * 1024  # on the GPUs that have most


def axes_by_stride(array: Array) -> list[int]:
    """Return the axes in the order in which they lie in memory, the outermost first."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


class Launcher(ABC):
    """A compiled kernel."""

    @abstractmethod
    def __call__(
        self, grid: Shape, block: Shape, arguments: Sequence[Any], shared_mem: int = 0
    ) -> None:
        """Queue it. An argument is a device array, a NumPy scalar, or the bytes of a struct."""

    @abstractmethod
    def fill(self, name: str, data: bytes) -> None:
        """Give a `__constant__` variable this value for later launches. The data must fit."""


class Backend(ABC):
    tuning: Tuning
    has_blas: bool  # whether it implements `matmul`

    @abstractmethod
    def owns(self, array: object) -> bool: ...

    @abstractmethod
    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array: ...

    @abstractmethod
    def upload(self, host: NDArray[Any]) -> Array:
        """Return a contiguous copy of a host array."""

    @abstractmethod
    def clear(self, array: Array) -> None:
        """Queue the zeroing of a contiguous array."""

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None:
        """Queue a copy into a contiguous array of the same shape."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for the queued work, and raise if some of it failed."""

    @abstractmethod
    def compile(self, program: Program) -> Launcher:
        """Compile a program, or raise CompileError."""

    @abstractmethod
    def borrow(self, foreign: Any) -> Array | None:
        """Return a view of another library's array, or None if that is not on this device."""

    @abstractmethod
    def give_back(self, foreign: Sequence[Any]) -> None:
        """Make sure that the libraries of borrowed arrays see the queued work's results."""

    @abstractmethod
    def array_at(self, address: int) -> Array | None:
        """Return the bytes of the array that has this address, or None if no array has it."""

    def matmul(self, left: Array, right: Array, out: Array) -> None:
        """Queue a product of contiguous stacks of matrices, as numpy.matmul defines it."""
        raise NotImplementedError

    @abstractmethod
    def check_torch(self, torch: Any, shape: Shape) -> None:
        """Raise unless PyTorch can be asked for a float32 result of this shape here."""

    @abstractmethod
    def lend_to_torch(self, torch: Any, *arrays: Array) -> AbstractContextManager[list[Any]]:
        """Yield the arrays as tensors. PyTorch's work in the block keeps the device's order."""

    @abstractmethod
    def take_from_torch(self, tensor: Any) -> Array:
        """Return a contiguous tensor, made within `lend_to_torch`, as an array."""
