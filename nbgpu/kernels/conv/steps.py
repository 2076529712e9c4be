"""Launches that the gemm and tiled methods share."""

from nbgpu.kernels.conv.geometry import Geometry, Pair, scratch
from nbgpu.kernels.device import Array
from nbgpu.kernels.plan import Plan
from nbgpu.kernels.program import shipped


def unfold(plan: Plan, g: Geometry, x: Array, shifts: Pair, plane: Pair, flip: bool) -> Array:
    """Return (batch, channels, *shifts, *plane): a padded, strided copy of x for each shift."""
    planes = scratch(plan, (g.batch, g.channels, *shifts, *plane))
    rows = planes.size // plane[1]
    program = shipped("im2col", ROW_THREADS=plan.tuning.row_block[0])
    sizes = *g.image, *shifts, *plane, *g.stride, *g.pad, *g.spread
    plan.launch_rows(program, rows, x, planes, rows, *sizes, flip)
    return planes


def add_up(plan: Plan, g: Geometry, parts: Array) -> Array:
    """Return the weights' gradient, as the sum of parts of (count, filters, taps)."""
    dw = plan.empty(g.w_shape)
    plan.launch_each(shipped("sum_parts"), dw.size, parts, dw, len(parts), dw.size)
    return dw


def swap_filters_and_channels(plan: Plan, w: Array) -> Array:
    return plan.contiguous(w.transpose(1, 0, 2, 3))
