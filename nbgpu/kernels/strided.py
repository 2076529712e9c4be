"""Launches kernels over arrays of any layout, as cuda/strided.cuh walks them."""

from typing import Any

import numpy as np

from nbgpu.kernels.device import Array
from nbgpu.kernels.plan import Plan, ceil_div
from nbgpu.kernels.program import shipped

AXES = 4
SEGMENT = 4096  # elements of one row that a line of threads takes


def pieces(array: Array) -> list[tuple[Any, ...]]:
    """Return the indices that cut an array into views of at most AXES axes."""
    return [(*index, ...) for index in np.ndindex(*array.shape[:-AXES])]


def launch(plan: Plan, name: str, view: Array, result: Array, **defines: int | str) -> None:
    missing = AXES - view.ndim
    shape, strides = (1,) * missing + view.shape, (0,) * missing + view.strides
    segments = shape[0] * shape[1] * shape[2] * ceil_div(shape[3], SEGMENT)
    block = plan.tuning.row_block  # a line of threads for each segment
    program = shipped(name, exact=False, ROW_THREADS=block[0], SEGMENT=SEGMENT, **defines)
    plan.launch(program, ceil_div(segments, block[1]), block, view, result, *shape, *strides)
