"""The work of one call. Whatever can fail (checks, memory, compiling) precedes the first launch."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbgpu.errors import UsageError
from nbgpu.kernels.device import Array, Backend, Launcher, Shape
from nbgpu.kernels.errors import out_of_memory
from nbgpu.kernels.program import Program

MAX_INT = 2**31 - 1  # also the most blocks along a grid's x


def ceil_div(count: int, group: int) -> int:
    return -(-count // group)


def launcher(device: Backend, program: Program) -> Launcher:
    """Return the compiled program, compiling it at first use."""
    if device not in program.launchers:
        program.launchers[device] = device.compile(program)
    return program.launchers[device]  # type: ignore[no-any-return]


def checked_launch(
    program: Program, grid: int | Shape, block: int | Shape, arguments: Sequence[Any]
) -> tuple[Shape, Shape, list[Any]]:
    """Return the grid and the block as tuples, and the numbers in their parameters' types."""
    grid, block = (part if isinstance(part, tuple) else (part,) for part in (grid, block))
    if grid[0] > MAX_INT:
        raise UsageError(f"{program.name} would need {grid[0]} blocks. Split the work.")
    assert program.signature is not None
    pairs = zip(program.signature.parameters, arguments, strict=True)
    return grid, block, [value if each.pointer else each.scalar(value) for each, value in pairs]


class Plan:
    def __init__(self, device: Backend) -> None:
        self.device, self.tuning = device, device.tuning
        self._steps: list[Callable[[], object]] = []

    def empty(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        dtype = np.dtype(dtype)
        # An empty array's other axes still enter its strides.
        size = math.prod(filter(None, shape)) * dtype.itemsize
        if size > sys.maxsize // 2:
            raise out_of_memory(min(size, 2**100), "any device")
        return self.device.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        array = self.empty(shape, dtype)
        self.then(self.device.clear, array)
        return array

    def contiguous(self, array: Array, dtype: DTypeLike | None = None) -> Array:
        """Return the array, or a copy if it is not contiguous or has another dtype."""
        if array.flags.c_contiguous and (dtype is None or array.dtype == dtype):
            return array
        copy = self.empty(array.shape, array.dtype if dtype is None else dtype)
        self.then(self.device.copy, copy, array)
        return copy

    def then(self, step: Callable[..., object], *arguments: Any) -> None:
        self._steps.append(partial(step, *arguments))

    def launch(
        self, program: Program, grid: int | Shape, block: int | Shape, *arguments: Any
    ) -> None:
        grid, block, exact = checked_launch(program, grid, block, arguments)
        if all(grid):
            self.then(launcher(self.device, program), grid, block, exact)

    def run(self) -> None:
        steps, self._steps = self._steps, []
        for step in steps:
            step()
