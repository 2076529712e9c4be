"""Two-dimensional convolution of float32 batches, and its gradients.

Each method is a module with `forward`, `grad_input` and `grad_weight`. They take a plan, a
geometry and two contiguous arrays with something in them, and return the planned result.
"""

from collections.abc import Sequence

from nbgpu.errors import UsageError
from nbgpu.kernels import checks, selection
from nbgpu.kernels.conv import direct, gemm, library, tiled
from nbgpu.kernels.conv.geometry import FILTER_AXES, IMAGE_AXES, Geometry, measure
from nbgpu.kernels.device import Array, Shape
from nbgpu.kernels.plan import Plan

_METHODS = {"direct": direct, "gemm": gemm, "tiled": tiled, "torch": library}
_FLOAT32 = checks.FLOATS[:1]
_GRADIENT_AXES = "batch, filters, height, width"
_TINY = 10_000  # multiplications, up to which one launch beats the tiled method's several


def _compute(
    plan: Plan, g: Geometry, method: str, task: str, shape: Shape, first: Array, second: Array
) -> Array:
    if checks.choice("method", method, ["auto", *_METHODS]) == "auto":
        method = "direct" if g.batch * g.filters * g.pixels * g.taps <= _TINY else "tiled"
    if first.size and second.size and all(shape):
        compute = getattr(_METHODS[method], task)
        result = compute(plan, g, plan.contiguous(first), plan.contiguous(second))
    else:
        result = plan.zeros(shape)
    plan.run()
    return result


def _check_gradient(g: Geometry, dy: Array) -> None:
    if dy.shape != g.y_shape:
        raise UsageError(
            f"dy must have the shape of the convolution's output, {g.y_shape}, not {dy.shape}. "
            "Give the same mode and stride as to conv2d."
        )


def conv2d(
    x: Array,
    w: Array,
    *,
    mode: str = "valid",
    stride: int | Sequence[int] = (1, 1),
    flip: bool = False,
    method: str = "auto",
) -> Array:
    """Slide filters over images, summing over channels. Returns (batch, filters, height, width).

    x: (batch, channels, height, width), float32.
    w: (filters, channels, height, width), float32.
    mode: "valid" (no padding), "full" (every overlap) or "same" (the image's size).
    stride: keep every so many rows and columns of that result.
    flip: False correlates, as neural networks do. True flips the filters: true convolution.
    method: "direct", "gemm", "tiled", "torch" or "auto".
    """
    plan = Plan(selection.current())
    checks.array(plan.device, "x", x, _FLOAT32, IMAGE_AXES)
    checks.array(plan.device, "w", w, _FLOAT32, FILTER_AXES)
    g = measure(x.shape, w.shape, mode, stride, flip)
    return _compute(plan, g, method, "forward", g.y_shape, x, w)


def conv2d_grad_input(
    dy: Array,
    w: Array,
    x_shape: Sequence[int],
    *,
    mode: str = "valid",
    stride: int | Sequence[int] = (1, 1),
    flip: bool = False,
    method: str = "auto",
) -> Array:
    """Return the gradient for `x`, given `dy` for the output of conv2d with the same options."""
    plan, shape = Plan(selection.current()), checks.shape("x_shape", x_shape)
    checks.array(plan.device, "dy", dy, _FLOAT32, _GRADIENT_AXES)
    checks.array(plan.device, "w", w, _FLOAT32, FILTER_AXES)
    checks.rank("x", shape, IMAGE_AXES)
    g = measure(shape, w.shape, mode, stride, flip)
    _check_gradient(g, dy)
    return _compute(plan, g, method, "grad_input", shape, dy, w)


def conv2d_grad_weight(
    dy: Array,
    x: Array,
    w_shape: Sequence[int],
    *,
    mode: str = "valid",
    stride: int | Sequence[int] = (1, 1),
    flip: bool = False,
    method: str = "auto",
) -> Array:
    """Return the gradient for `w`, given `dy` for the output of conv2d with the same options."""
    plan, shape = Plan(selection.current()), checks.shape("w_shape", w_shape)
    checks.array(plan.device, "dy", dy, _FLOAT32, _GRADIENT_AXES)
    checks.array(plan.device, "x", x, _FLOAT32, IMAGE_AXES)
    checks.rank("w", shape, FILTER_AXES)
    g = measure(x.shape, shape, mode, stride, flip)
    _check_gradient(g, dy)
    return _compute(plan, g, method, "grad_weight", shape, dy, x)
