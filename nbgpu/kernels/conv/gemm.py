"""im2col and a matrix product: fast where BLAS is, at the price of a copy of x for each tap.

A device with no BLAS on its stream multiplies with the tiled kernels.
"""

from nbgpu.kernels.conv import steps, tiled
from nbgpu.kernels.conv.geometry import Geometry, scratch
from nbgpu.kernels.device import Array
from nbgpu.kernels.plan import Plan


def _im2col(plan: Plan, g: Geometry, x: Array) -> Array:
    return steps.unfold(plan, g, x, g.window, g.out, g.flip).reshape(g.batch, g.taps, g.pixels)


def forward(plan: Plan, g: Geometry, x: Array, w: Array) -> Array:
    columns = _im2col(plan, g, x)
    if not plan.device.has_blas:
        return tiled.forward(plan, g.as_matrix_product(), columns, w).reshape(g.y_shape)
    y = plan.empty((g.batch, g.filters, g.pixels))
    plan.then(plan.device.matmul, w.reshape(g.filters, g.taps), columns, y)
    return y.reshape(g.y_shape)


def grad_input(plan: Plan, g: Geometry, dy: Array, w: Array) -> Array:
    return forward(plan, g.transposed(), dy, steps.swap_filters_and_channels(plan, w))


def grad_weight(plan: Plan, g: Geometry, dy: Array, x: Array) -> Array:
    columns = _im2col(plan, g, x)
    if not plan.device.has_blas:
        return tiled.grad_weight(plan, g.as_matrix_product(), dy, columns).reshape(g.w_shape)
    # CuPy would copy a transposed operand, so transpose dy and the result, and not the columns.
    by_pixel = plan.contiguous(dy.reshape(g.batch, g.filters, g.pixels).transpose(0, 2, 1))
    by_image = scratch(plan, (g.batch, g.taps, g.filters))
    plan.then(plan.device.matmul, columns, by_pixel, by_image)
    return plan.contiguous(steps.add_up(plan, by_image).T).reshape(g.w_shape)
