"""The fast method: a matrix product that reads x in place, through a table of offsets.

With rows `pitch` apart, output (r, c) is at position r * pitch + c, and each tap reads x at a
fixed offset from that. Padding and strides would break this rule, so for those x is first
copied: padded, and dealt into one plane for each phase of the stride.
"""

from typing import NamedTuple

import numpy as np

from nbgpu.kernels.conv import steps
from nbgpu.kernels.conv.geometry import Geometry, Pair, scratch
from nbgpu.kernels.device import Array
from nbgpu.kernels.plan import Plan, ceil_div
from nbgpu.kernels.program import shipped


class _Layout(NamedTuple):
    x: Array
    offsets: Array
    pitch: int
    span: int  # positions that every tap may read


def _lay_out(plan: Plan, g: Geometry, x: Array, *, whole_vectors: bool) -> _Layout:
    lanes = plan.tuning.lanes
    phases: Pair = min(g.stride[0], g.window[0]), min(g.stride[1], g.window[1])
    height = g.out[0] + (g.window[0] - 1) // g.stride[0]
    pitch = g.out[1] + (g.window[1] - 1) // g.stride[1]
    needed = (g.out[0] - 1) * pitch + g.out[1]
    span = ceil_div(needed, lanes) * lanes if whole_vectors else max(needed, lanes)
    plane = height + ceil_div(span - needed, pitch), pitch
    if (plane, g.stride, g.spread, g.pad) != (g.image, (1, 1), (1, 1), (0, 0)) or span > needed:
        x = steps.unfold(plan, g, x, phases, plane, flip=False)
    offsets = plan.empty((g.taps,), np.int32)
    sizes = g.taps, *g.window, *g.stride, *phases, *plane
    plan.launch_each(shipped("conv_offsets"), g.taps, offsets, *sizes, g.flip)
    return _Layout(x, offsets, pitch, span)


def _filters_in_a_tile(filters: int, most: int) -> int:
    """Few filters get a narrow tile. Each width is compiled anew, so there are few widths."""
    return next((width for width in (1, 4) if filters <= width < most), most)


def forward(plan: Plan, g: Geometry, x: Array, w: Array) -> Array:
    tuning, y = plan.tuning, plan.empty(g.y_shape)
    x, offsets, pitch, span = _lay_out(plan, g, x, whole_vectors=False)
    filters, pixels = _filters_in_a_tile(g.filters, tuning.output_tile[0]), tuning.output_tile[1]
    groups = ceil_div(g.filters, filters)
    packed = scratch(plan, (groups, g.taps, filters))
    plan.launch_each(
        shipped("conv_pack", FILTERS=filters), groups * g.taps, w, packed, g.filters, g.taps
    )
    program = shipped(
        "conv_tiled",
        THREADS=tuning.tile_threads,
        LANES=tuning.lanes,
        FILTERS=filters,
        PIXELS=pixels,
        STAGED=tuning.staged_taps,
    )
    tiles = ceil_div(g.batch * ceil_div(span, tuning.lanes), tuning.tile_threads * pixels)
    sizes = g.batch, x.size // g.batch, g.filters, g.taps, pitch, span, *g.out
    plan.launch(program, tiles * groups, tuning.tile_threads, x, packed, offsets, y, *sizes)
    return y


def grad_input(plan: Plan, g: Geometry, dy: Array, w: Array) -> Array:
    return forward(plan, g.transposed(), dy, steps.swap_filters_and_channels(plan, w))


def grad_weight(plan: Plan, g: Geometry, dy: Array, x: Array) -> Array:
    tuning = plan.tuning
    x, offsets, pitch, span = _lay_out(plan, g, x, whole_vectors=True)
    plane = ceil_div(span, pitch), pitch
    if plane != g.out:  # give dy the same pitch, with zeros at the positions that are no output
        same = Geometry(g.batch, g.filters, g.filters, g.out, (1, 1), g.out)
        dy = steps.unfold(plan, same, dy, (1, 1), plane, flip=False)
    vectors = span // tuning.lanes
    parts = scratch(plan, (ceil_div(g.batch * vectors, tuning.weight_run), g.filters, g.taps))
    filters, taps = _filters_in_a_tile(g.filters, tuning.weight_tile[0]), tuning.weight_tile[1]
    program = shipped(
        "conv_tiled_grad_weight",
        THREADS=tuning.tile_threads,
        LANES=tuning.lanes,
        FILTERS=filters,
        TAPS=taps,
        RUN=tuning.weight_run,
    )
    blocks = len(parts) * ceil_div(g.filters, filters) * ceil_div(g.taps, taps)
    sizes = g.batch, x.size // g.batch, plane[0] * pitch, g.filters, g.taps, vectors
    plan.launch(program, blocks, tuning.tile_threads, dy, x, offsets, parts, *sizes)
    return steps.add_up(plan, parts).reshape(g.w_shape)
