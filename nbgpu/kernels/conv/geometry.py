"""The sizes of one convolution, checked."""

import math
from typing import Any, NamedTuple

import numpy as np

from nbgpu.errors import UsageError
from nbgpu.kernels import checks
from nbgpu.kernels.device import Array, Shape
from nbgpu.kernels.plan import MAX_INT, Plan

MODES = ("valid", "full", "same")
IMAGE_AXES = "batch, channels, height, width"
FILTER_AXES = "filters, channels, height, width"
_MAX_SIDE = 2**30  # with its padding, so that a position plus a stride still fits an int

Pair = tuple[int, int]  # (along the height, along the width)


class Geometry(NamedTuple):
    """Tap (i, j) of output (r, c) reads the input at (r, c) * stride + (i, j) - pad."""

    batch: int
    channels: int
    filters: int
    image: Pair
    window: Pair
    out: Pair
    stride: Pair = (1, 1)
    pad: Pair = (0, 0)  # zeros before the first row and column
    flip: bool = False
    spread: Pair = (1, 1)  # the input's pixels count as this far apart, with zeros between

    @property
    def x_shape(self) -> Shape:
        return (self.batch, self.channels, *self.image)

    @property
    def w_shape(self) -> Shape:
        return (self.filters, self.channels, *self.window)

    @property
    def y_shape(self) -> Shape:
        return (self.batch, self.filters, *self.out)

    @property
    def taps(self) -> int:
        """The products that make one output."""
        return self.channels * self.window[0] * self.window[1]

    @property
    def pixels(self) -> int:
        return self.out[0] * self.out[1]

    def transposed(self) -> "Geometry":
        """Return the convolution that takes the output's gradient to the input's."""
        pad = self.window[0] - 1 - self.pad[0], self.window[1] - 1 - self.pad[1]
        sizes = self.batch, self.filters, self.channels, self.out, self.window, self.image
        return Geometry(*sizes, pad=pad, flip=not self.flip, spread=self.stride)

    def as_matrix_product(self) -> "Geometry":
        """Return the 1×1 convolution that multiplies the weights by im2col's matrix."""
        row = (1, self.pixels)
        return Geometry(self.batch, self.taps, self.filters, row, (1, 1), row)


def check_indexable(what: str, shape: Shape, advice: str = "Split the batch.") -> None:
    if math.prod(shape) > MAX_INT:
        raise UsageError(
            f"{what} would have the shape {shape}, past the {MAX_INT} elements that a "
            f"convolution can index. {advice}"
        )


def scratch(plan: Plan, shape: Shape) -> Array:
    check_indexable("This method's working array", shape, "Split the batch, or change method.")
    return plan.empty(shape)


def _strides(stride: Any) -> list[int]:
    pair = checks.items(stride, 2) if np.iterable(stride) else [stride] * 2
    if len(pair) != 2:
        raise UsageError(f"stride must be a whole number or a pair of them, not {stride!r}.")
    return [checks.integer("stride", step, 1) for step in pair]


def _axis(image: int, window: int, stride: int, mode: str, flip: bool) -> tuple[int, int, int]:
    """Return the output's length, the stride and the leading padding along one axis."""
    pad, positions = {
        "valid": (0, image - window + 1),
        "full": (window - 1, image + window - 1),
        # An even filter has no centre. This is where SciPy's 2-D functions and PyTorch put it.
        "same": (window // 2 if flip else (window - 1) // 2, image),
    }[mode]
    # All strides that leave one position are alike, and this one is sure to fit an int.
    stride = min(stride, max(positions, 1))
    return -(-positions // stride), stride, pad


def measure(x_shape: Shape, w_shape: Shape, mode: str, stride: Any, flip: Any) -> Geometry:
    checks.choice("mode", mode, MODES)
    if not isinstance(flip, bool | np.bool_):
        raise UsageError(f"flip must be True or False, not {flip!r}.")
    (batch, channels, height, width), (filters, depth, rows, columns) = x_shape, w_shape
    if channels != depth:
        raise UsageError(f"The channels differ: {channels} in x {x_shape}, {depth} in w {w_shape}.")
    if not (rows and columns):
        raise UsageError(f"A filter must be at least 1×1, not {rows}×{columns}.")
    if mode == "valid" and (rows > height or columns > width):
        raise UsageError(
            f"The filter ({rows}×{columns}) is larger than the image ({height}×{width}), "
            "so mode='valid' has no output. Use mode='same' or mode='full'."
        )
    if max(height + 2 * rows, width + 2 * columns) > _MAX_SIDE:
        raise UsageError(f"A side of a padded image is past the index range, {_MAX_SIDE}.")
    down, across = _strides(stride)
    axes = (
        _axis(height, rows, down, mode, bool(flip)),
        _axis(width, columns, across, mode, bool(flip)),
    )
    out, steps, pad = zip(*axes, strict=True)
    geometry = Geometry(
        batch, channels, filters, (height, width), (rows, columns), out, steps, pad, bool(flip)
    )
    check_indexable("x", x_shape)
    check_indexable("w", w_shape, "Split the filters.")
    check_indexable("The output", geometry.y_shape)
    return geometry
