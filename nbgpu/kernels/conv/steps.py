"""Launches that the gemm and tiled methods share."""

import math

from nbgpu.kernels.conv.geometry import Geometry, Pair, scratch
from nbgpu.kernels.device import Array
from nbgpu.kernels.plan import Plan, ceil_div
from nbgpu.kernels.program import shipped


def unfold(plan: Plan, g: Geometry, x: Array, shifts: Pair, plane: Pair, flip: bool) -> Array:
    """Return (batch, channels, *shifts, *plane): a padded, strided copy of x for each shift."""
    planes = scratch(plan, (g.batch, g.channels, *shifts, *plane))
    along, rows = plan.tuning.row_block[0], plan.tuning.band_rows
    bands = math.prod(planes.shape[:4]) * ceil_div(plane[0], rows)
    sizes = *g.image, *shifts, *plane, *g.stride, *g.pad, *g.spread
    program = shipped("im2col", ROW_THREADS=along, ROWS=rows)
    plan.launch_rows(program, bands, x, planes, bands, *sizes, flip)
    return planes


def add_up(plan: Plan, parts: Array) -> Array:
    """Return the sum over the first axis."""
    total = plan.empty(parts.shape[1:])
    plan.launch_each(shipped("sum_parts"), total.size, parts, total, len(parts), total.size)
    return total


def swap_filters_and_channels(plan: Plan, w: Array) -> Array:
    return plan.contiguous(w.transpose(1, 0, 2, 3))
