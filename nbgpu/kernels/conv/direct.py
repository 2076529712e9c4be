"""The plain method: a thread for each element of the result."""

from nbgpu.kernels.conv.geometry import Geometry
from nbgpu.kernels.device import Array, Shape
from nbgpu.kernels.plan import Plan
from nbgpu.kernels.program import shipped


def _launch(plan: Plan, g: Geometry, name: str, first: Array, second: Array, shape: Shape) -> Array:
    result = plan.empty(shape)
    sizes = g.batch, g.channels, g.filters, *g.image, *g.window, *g.out, *g.stride, *g.pad
    plan.launch_each(shipped(name), result.size, first, second, result, *sizes, g.flip)
    return result


def forward(plan: Plan, g: Geometry, x: Array, w: Array) -> Array:
    return _launch(plan, g, "conv_direct", x, w, g.y_shape)


def grad_input(plan: Plan, g: Geometry, dy: Array, w: Array) -> Array:
    return _launch(plan, g, "conv_direct_grad_input", dy, w, g.x_shape)


def grad_weight(plan: Plan, g: Geometry, dy: Array, x: Array) -> Array:
    return _launch(plan, g, "conv_direct_grad_weight", dy, x, g.w_shape)
