import dataclasses
import functools
import itertools
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from nbgpu import kernels
from nbgpu.errors import UnavailableError, UsageError
from nbgpu.hardware import host
from nbgpu.kernels import conv2d, conv2d_grad_input, conv2d_grad_weight, plan, to_device

signal = pytest.importorskip("scipy.signal")

OURS = ["direct", "gemm", "tiled", "winograd"]
METHODS = [*OURS, "auto", pytest.param("torch", marks=pytest.mark.needs("torch"))]
TOLERANCE = 1e-5
# The width of vectors does not touch `direct`, and reaches `gemm` through the kernels of `tiled`.
on_each_plan = pytest.mark.parametrize(
    ("device", "method"),
    [
        *itertools.product(["cpu", "gpu-plan"], OURS),
        *itertools.product(["narrow-cpu"], ["tiled", "winograd"]),
        *(pytest.param("gpu", m, marks=[pytest.mark.gpu, pytest.mark.needs("cupy")]) for m in OURS),
    ],
    indirect=["device"],
)


def scipy_conv(x, w, mode="valid", stride=(1, 1), flip=False):
    slide = signal.convolve2d if flip else signal.correlate2d
    x, w = x.astype(np.float64), w.astype(np.float64)
    y = [[sum(slide(*pair, mode) for pair in zip(i, f, strict=True)) for f in w] for i in x]
    return np.array(y)[:, :, :: stride[0], :: stride[1]]


class Float64:
    """The plain sums, a tap at a time. Padding is left out of them, so it spreads no NaN."""

    def __init__(
        self, x, w, mode="valid", stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1,
        flip=False,
    ):  # fmt: skip
        self.x = x.astype(np.float64).reshape(len(x), groups, -1, *x.shape[2:])
        self.w = w.astype(np.float64).reshape(groups, -1, *w.shape[1:])
        self.shapes, self.out, axes = (x.shape, w.shape), [], []
        sizes = zip(x.shape[2:], w.shape[2:], stride, padding, dilation, strict=True)
        for size, window, step, pad, gap in sizes:
            reach = (window - 1) * gap
            pad, count = {
                "valid": (pad, size + 2 * pad - reach),
                "full": (reach, size + reach),
                "same": ((reach + flip) // 2, size),
            }[mode]
            starts, taps = np.arange(0, count, step) - pad, []
            for tap in range(window):
                read = starts + (window - 1 - tap if flip else tap) * gap
                inside = (read >= 0) & (read < size)
                taps.append((tap, read[inside], np.flatnonzero(inside)))
            self.out.append(len(starts))
            axes.append(taps)
        self.taps = [
            ((..., i, j), (..., *np.ix_(rows, columns)), (..., *np.ix_(out_rows, out_columns)))
            for (i, rows, out_rows), (j, columns, out_columns) in itertools.product(*axes)
        ]

    @np.errstate(invalid="ignore")
    def forward(self):
        y = np.zeros((len(self.x), *self.w.shape[:2], *self.out))
        for tap, pixels, outputs in self.taps:
            y[outputs] += np.einsum("ngcij,gfc->ngfij", self.x[pixels], self.w[tap])
        return y.reshape(len(y), -1, *self.out)

    @np.errstate(invalid="ignore")
    def gradients(self, dy):
        dy = dy.astype(np.float64).reshape(len(dy), *self.w.shape[:2], *self.out)
        dx, dw = np.zeros_like(self.x), np.zeros_like(self.w)
        for tap, pixels, outputs in self.taps:
            dx[pixels] += np.einsum("ngfij,gfc->ngcij", dy[outputs], self.w[tap])
            dw[tap] = np.einsum("ngfij,ngcij->gfc", dy[outputs], self.x[pixels])
        return dx.reshape(self.shapes[0]), dw.reshape(self.shapes[1])


def all_three(x, w, dy, **options):
    x, w, dy = map(to_device, (x, w, dy))
    return (
        conv2d(x, w, **options),
        conv2d_grad_input(dy, w, x.shape, **options),
        conv2d_grad_weight(dy, x, w.shape, **options),
    )


def assert_close(array, expected, case=None, tolerance=TOLERANCE):
    assert (array.shape, array.dtype) == (expected.shape, np.float32), case
    assert abs(array.get() - expected).max() <= tolerance * abs(expected).max(), case


class Case:
    def __init__(self, seed, x_shape, w_shape, centred=True, **options):
        rng = np.random.default_rng(seed)
        draw = rng.standard_normal if centred else rng.random
        self.label, self.options = (x_shape, w_shape, options), options
        self.x, self.w = draw(x_shape, np.float32), draw(w_shape, np.float32)
        exact = Float64(self.x, self.w, **options)
        self.y = exact.forward()
        self.dy = draw(self.y.shape, np.float32)
        self.dx, self.dw = exact.gradients(self.dy)

    def weight_tolerance(self, method):
        """On some CPUs PyTorch keeps one float32 running sum, whose error grows with its length."""
        if method != "torch":
            return TOLERANCE
        terms = self.dy[:, 0].size
        return max(TOLERANCE, np.finfo(np.float32).eps * terms**0.5)

    def check(self, method):
        y, dx, dw = all_three(self.x, self.w, self.dy, method=method, **self.options)
        tolerance = self.weight_tolerance(method)
        assert_close(y, self.y, self.label)
        assert_close(dx, self.dx, self.label)
        assert_close(dw, self.dw, self.label, tolerance)
        # The adjoint identity: <y, dy> = <x, dx> = <w, dw>.
        pairs = (y, self.dy), (dx, self.x), (dw, self.w)
        terms = [array.get().astype(np.float64) * other for array, other in pairs]
        scale = max(np.linalg.norm(terms[0]), abs(terms[0].sum()))
        assert np.ptp([each.sum() for each in terms]) <= tolerance * scale, self.label


@pytest.fixture(scope="module")
def small_cases():
    axes = ["valid", "full"], [1, 5], [2, 5], [2, 8], [1, 2], [1, 2], [(1, 1), (1, 2), (2, 2)]
    return [
        Case(i, (n, 4, h, w), (3, 4, kh, kw), mode=mode, stride=stride, flip=i % 2 > 0)
        for i, (mode, n, h, w, kh, kw, stride) in enumerate(itertools.product(*axes))
    ]


@pytest.fixture(scope="module")
def awkward_cases():
    rng, cases = np.random.default_rng(6), []
    for seed in range(90):
        mode = ["valid", "full", "same"][seed % 3]
        batch, channels, filters = (int(rng.choice(c)) for c in ([1, 3], [1, 2, 7], [1, 3, 5, 19]))
        image = rng.choice([1, 2, 3, 7, 15, 16, 17, 33], 2).tolist()
        window = [int(rng.integers(1, 1 + min(7, n if mode == "valid" else 7))) for n in image]
        stride = tuple(rng.choice([1, 1, 1, 2, 3, 9], 2).tolist())
        shapes = (batch, channels, *image), (filters, channels, *window)
        cases.append(Case(seed, *shapes, mode=mode, stride=stride, flip=bool(rng.integers(2))))
    return cases


@pytest.fixture(scope="module")
def large_cases():
    """Several tiles, stages of shared memory and parts of a sum; and terms that do not cancel."""
    return [
        Case(0, (5, 31, 33, 35), (18, 31, 3, 3), centred=False),
        Case(1, (1, 1, 300, 301), (2, 1, 13, 12), centred=False, mode="same"),
        Case(2, (2, 1, 1, 70_001), (1, 1, 1, 9), centred=False, mode="full", stride=(1, 2)),
    ]


@pytest.fixture(scope="module")
def network_cases():
    """Padding, dilation and groups in every mixture. Every third case is one for Winograd."""
    rng, cases = np.random.default_rng(7), []

    def pair(*choices):
        return tuple(rng.choice(choices, 2).tolist())

    for seed in range(150):
        batch, groups = (int(rng.choice(each)) for each in ([1, 3], [1, 1, 2, 5]))
        channels, filters = (int(rng.choice(each)) for each in ([1, 1, 2, 7], [1, 1, 3, 19]))
        window, stride, dilation = pair(1, 2, 3, 3, 5), pair(1, 1, 2, 2, 3, 4), pair(1, 1, 2, 3)
        if seed % 3 == 0:
            window, stride, dilation = (3, 3), (1, 1), (1, 1)
        elif seed % 10 == 1:
            window = 1, 1
        options = {"stride": stride, "dilation": dilation, "groups": groups, "flip": seed % 2 > 0}
        image = pair(1, 2, 5, 14, 16, 17, 33, 48)
        if seed % 4 == 3:
            options["mode"] = str(rng.choice(["same", "full"]))
        else:
            options["padding"] = pair(0, 0, 1, 1, 2, 7)
            least = (np.array(window) - 1) * dilation + 1 - 2 * np.array(options["padding"])
            image = np.maximum(image, least).tolist()
        shapes = (batch, groups * channels, *image), (groups * filters, channels, *window)
        cases.append(Case(seed, *shapes, **options))
    return cases


CASES = ["small_cases", "awkward_cases", "large_cases", "network_cases"]


def test_the_reference_is_scipys(small_cases, awkward_cases):
    for case in (*small_cases, *awkward_cases):
        np.testing.assert_allclose(case.y, scipy_conv(case.x, case.w, **case.options), atol=1e-9)


@pytest.mark.parametrize("cases", CASES)
@on_each_plan
def test_matches_float64_and_its_own_adjoint(device, method, cases, request):
    for case in request.getfixturevalue(cases):
        if method != "winograd" or case.w.shape[2:] == (3, 3):
            case.check(method)


@pytest.mark.parametrize("cases", CASES)
@pytest.mark.parametrize("method", METHODS[len(OURS) :])
def test_so_do_auto_and_torch(shipped_device, method, cases, request):
    for case in request.getfixturevalue(cases):
        case.check(method)


def test_known_values(cpu):
    x, w = to_device([[[[1, 2, 3, 4, 5]]]], dtype="f4"), to_device([[[[1, 10]]]], dtype="f4")

    def row(**options):
        return conv2d(x, w, **options).get().ravel().tolist()

    assert row() == [21, 32, 43, 54]
    assert row(flip=True) == [12, 23, 34, 45]
    assert row(mode="full") == [10, 21, 32, 43, 54, 5]
    assert row(mode="same") == [21, 32, 43, 54, 5]
    assert row(mode="same", flip=True) == [1, 12, 23, 34, 45]
    assert row(stride=2) == [21, 43]
    assert row(stride=10**30) == [21]


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options", "kernel"),
    [
        ((1, 1, 8, 8), (1, 1, 3, 3), {}, "conv_direct"),
        ((1, 4, 64, 64), (8, 4, 3, 3), {}, "conv_tiled"),
        (
            (1, 4, 64, 64),
            (8, 4, 3, 3),
            {"padding": 10**5, "dilation": 10**5},
            "conv_direct_general",
        ),
        ((4, 32, 18, 18), (32, 32, 3, 3), {}, "winograd_multiply"),
        ((4, 32, 18, 18), (32, 32, 3, 3), {"stride": 2}, "conv_tiled"),
        ((4, 32, 18, 18), (32, 32, 5, 5), {"method": "winograd"}, "conv_tiled"),
    ],
)
def test_the_choice_of_method(cpu, x_shape, w_shape, options, kernel):
    x, w = kernels.zeros(x_shape), kernels.zeros(w_shape)
    before = len(cpu.launched)
    conv2d(x, w, **options)
    launched = cpu.launched[before:]
    assert kernel in launched and (len(launched) == 1) == kernel.startswith("conv_direct")


@pytest.mark.parametrize("centred", [True, False])
def test_winograd_keeps_the_error_bound_over_many_channels_and_tiles(shipped_device, centred):
    Case(0, (2, 520, 12, 12), (20, 520, 3, 3), centred, padding=(1, 1)).check("winograd")
    Case(1, (2, 20, 12, 12), (520, 20, 3, 3), centred).check("winograd")
    Case(2, (5, 17, 150, 130), (9, 17, 3, 3), centred, padding=(1, 1)).check("winograd")


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", ["cpu", "narrow-cpu"])
def test_winograd_in_one_kernel_and_in_batches(use, monkeypatch, network_cases, name, fused):
    device = use(name)
    changes = {"fused_blocks": 0 if fused else 2**31, "winograd_bytes": 2**16}
    monkeypatch.setattr(device, "tuning", dataclasses.replace(device.tuning, **changes))
    before = len(device.launched)
    for case in (*network_cases[::3], Case(0, (2, 128, 9, 40), (11, 128, 3, 3))):
        case.check("winograd")
    launched = set(device.launched[before:]) & {"winograd_fused", "winograd_multiply"}
    assert launched == {"winograd_fused" if fused else "winograd_multiply"}


@pytest.mark.parametrize("window", [(3, 3), (2, 5)])
def test_depthwise(device, window):
    for seed, (image, options) in enumerate(
        [
            ((70, 37), {"padding": (1, 1)}),
            ((2, 3), {"padding": (6, 9), "flip": True}),
            ((15, 16), {"mode": "same", "flip": True}),
            ((9, 68), {}),
        ]
    ):
        case = Case(seed, (2, 3, *image), (3, 1, *window), groups=3, **options)
        case.check("tiled")
        case.w[1, 0, 0, 0] = np.inf
        exact = Float64(case.x, case.w, **case.options)
        y, dx, _ = all_three(case.x, case.w, case.dy, method="tiled", **case.options)
        np.testing.assert_allclose(y.get(), exact.forward(), 0, 1e-4)
        np.testing.assert_allclose(dx.get(), exact.gradients(case.dy)[0], 0, 1e-4)


def test_a_strided_input_gradient_multiplies_no_inserted_zeros(cpu, monkeypatch):
    launches = {}
    compiled = plan.launcher

    def launcher(device, program):
        def launch(grid, block, arguments):
            launches[program.name] = arguments
            compiled(device, program)(grid, block, arguments)

        return launch

    monkeypatch.setattr(plan, "launcher", launcher)
    dy, w = kernels.zeros((1, 5, 20, 20)), kernels.zeros((5, 8, 3, 3))
    conv2d_grad_input(dy, w, (1, 8, 40, 40), padding=1, stride=2, method="tiled")
    taps_of_each_phase = launches["conv_tiled"][2].get()[:, 0]
    assert sorted(taps_of_each_phase) == [5, 10, 10, 20]  # 9 for each filter, and not 36


@pytest.mark.parametrize("method", METHODS)
def test_one_image_needs_no_batch_axis(shipped_device, method):
    case = Case(0, (1, 4, 9, 8), (6, 2, 3, 3), padding=(1, 2), groups=2)
    y, dx, dw = all_three(case.x[0], case.w, case.dy[0], method=method, **case.options)
    assert_close(y, case.y[0])
    assert_close(dx, case.dx[0])
    assert_close(dw, case.dw)


@pytest.mark.parametrize("method", METHODS)
def test_float16_is_summed_in_float32(shipped_device, method):
    # A sum in float16 would stop growing at 2048.
    ones = [np.ones(shape, np.float16) for shape in ((1, 456, 3, 3), (1, 456, 3, 3), (1, 1, 1, 1))]
    assert all_three(*ones, method=method)[0].tolist() == [[[[4104]]]]
    case = Case(0, (3, 8, 21, 20), (6, 4, 3, 3), padding=(1, 1), groups=2)
    x, w, dy = (each.astype(np.float16) for each in (case.x, case.w, case.dy))
    exact = Float64(x, w, **case.options)
    results = all_three(x, w, dy, method=method, **case.options)
    for result, expected in zip(results, (exact.forward(), *exact.gradients(dy)), strict=True):
        assert result.dtype == np.float16
        slack = TOLERANCE * abs(expected).max()
        np.testing.assert_allclose(result.get(), expected, rtol=2**-11, atol=slack)


@pytest.mark.parametrize("method", METHODS)
def test_views_as_inputs(shipped_device, method):
    rng = np.random.default_rng(0)
    x, w, dy = (rng.random(s, np.float32) for s in [(3, 9, 20, 4), (3, 3, 4, 5), (2, 5, 7, 16)])
    cuts = [
        lambda x: x.transpose(0, 3, 1, 2)[1:, :, ::-1, ::2],
        lambda w: w.T,
        lambda dy: dy[..., ::2],
    ]
    views = [cut(to_device(array)) for cut, array in zip(cuts, (x, w, dy), strict=True)]
    x, w, dy = (cut(array) for cut, array in zip(cuts, (x, w, dy), strict=True))
    dx, dw = Float64(x, w).gradients(dy)
    assert_close(conv2d(views[0], views[1], method=method), scipy_conv(x, w))
    assert_close(conv2d_grad_input(views[2], views[1], x.shape, method=method), dx)
    assert_close(conv2d_grad_weight(views[2], views[0], w.shape, method=method), dw)


@pytest.mark.parametrize("method", METHODS)
def test_a_reversed_axis_of_one_is_contiguous_and_works(shipped_device, method):
    x, w = to_device([[[[1, 2]]]], dtype="f4"), to_device([[[[3]]]], dtype="f4")
    assert conv2d(x[::-1], w[..., ::-1, ::-1], method=method).tolist() == [[[[3, 6]]]]


@on_each_plan
def test_a_nan_or_an_infinity_reaches_only_the_sums_that_hold_it(device, method, network_cases):
    rng = np.random.default_rng(8)
    for index, case in enumerate(network_cases[:54]):
        if method == "winograd" and index % 3:
            continue
        for spoilt in range(3):
            arrays = [case.x.copy(), case.w.copy(), case.dy.copy()]
            places = rng.choice([0, -1, *rng.integers(arrays[spoilt].size, size=3)], 2)
            arrays[spoilt].flat[places] = rng.choice([np.nan, np.inf, -np.inf], 2)
            exact = Float64(*arrays[:2], **case.options)
            wanted = exact.forward(), *exact.gradients(arrays[2])
            results = all_three(*arrays, method=method, **case.options)
            for result, expected in zip(results, wanted, strict=True):
                np.testing.assert_allclose(result.get(), expected, 0, 1e-2, err_msg=str(case.label))


@pytest.mark.parametrize("method", [*OURS, "auto"])
def test_one_nan_pixel_spoils_only_the_weights_that_meet_it(shipped_device, method):
    for pixel, stride, spoilt in [((20, 0), 1, 3), ((20, 39), 2, 0)]:
        x, side = np.ones((1, 1, 40, 40), np.float32), 37 // stride + 1
        x[0, 0][pixel] = np.nan
        dy = to_device(np.ones((1, 1, side, side), np.float32))
        dw = conv2d_grad_weight(dy, to_device(x), (1, 1, 3, 3), stride=stride, method=method)
        assert np.isnan(dw.get()).sum() == spoilt


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "mode", "y_shape"),
    [
        ((0, 2, 5, 5), (3, 2, 2, 2), "valid", (0, 3, 4, 4)),
        ((1, 0, 5, 5), (3, 0, 2, 2), "valid", (1, 3, 4, 4)),
        ((1, 2, 5, 5), (0, 2, 2, 2), "valid", (1, 0, 4, 4)),
        ((1, 2, 0, 5), (3, 2, 2, 2), "same", (1, 3, 0, 5)),
        ((1, 2, 0, 5), (3, 2, 2, 2), "full", (1, 3, 1, 6)),
    ],
)
def test_empty_inputs_give_zeros(shipped_device, method, x_shape, w_shape, mode, y_shape):
    x, w, dy = (to_device(np.ones(shape, np.float32)) for shape in (x_shape, w_shape, y_shape))
    results = {
        y_shape: conv2d(x, w, mode=mode, method=method),
        x_shape: conv2d_grad_input(dy, w, x_shape, mode=mode, method=method),
        w_shape: conv2d_grad_weight(dy, x, w_shape, mode=mode, method=method),
    }
    for shape, result in results.items():
        assert result.shape == shape and not result.get().any()


def test_bad_arguments_are_refused_before_any_launch(refused):
    x, w = kernels.empty((2, 3, 8, 16))[..., ::2], kernels.empty((4, 3, 3, 3))
    dy, double = kernels.empty((2, 4, 6, 6)), kernels.empty(x.shape, "f8")
    for pattern, call in {
        r"x must have the shape \(batch, channels, height, width\)": lambda: conv2d(x[0, 0], w),
        r"w must have the shape \(filters": lambda: conv2d(x, w[0, 0]),
        "x must be float32 or float16, not float64": lambda: conv2d(double, w),
        r"numpy.ndarray.*to_device\(w\)": lambda: conv2d(x, np.ones((4, 3, 3, 3), "f4")),
        "x is a NoneType": lambda: conv2d(None, w),
        "3 in x .* 2 in w": lambda: conv2d(x, w[:, :2]),
        r"filter \(3×3\) is larger than the image \(2×8\)": lambda: conv2d(x[:, :, :2], w),
        "at least 1×1": lambda: conv2d(x, w[:, :, :0]),
        "'valid', 'full' or 'same'": lambda: conv2d(x, w, mode="half"),
        "method must be": lambda: conv2d(x, w, method=["fft"]),
        "at least 1, not 0": lambda: conv2d(x, w, stride=(1, 0)),
        "not 1.5": lambda: conv2d(x, w, stride=1.5),
        "pair": lambda: conv2d(x, w, stride=(1, 1, 1)),
        "must be alike": lambda: conv2d(x, kernels.empty(w.shape, "f2")),
        "mode='full' and padding=1 both": lambda: conv2d(x, w, mode="full", padding=1),
        "mode='full' and padding='same'": lambda: conv2d(x, w, mode="full", padding="same"),
        "stride=2 would reduce": lambda: conv2d(x, w, padding="same", stride=2),
        "padding must be 'valid' or 'same'": lambda: conv2d(x, w, padding="full"),
        "padding must be .* at least 0, not -1": lambda: conv2d(x, w, padding=(0, -1)),
        "dilation must be .* at least 1, not 0": lambda: conv2d(x, w, dilation=0),
        r"dilated filter \(9×9\) is larger": lambda: conv2d(x, w, dilation=4),
        "groups=3 must divide .* 4 filters": lambda: conv2d(x, w, groups=3),
        "for each of 3 groups": lambda: conv2d(x, w[:3], groups=3),
        "groups must be": lambda: conv2d(x, w, groups=0),
        "index range": lambda: conv2d(x, w, padding=10**30),
        "True or False": lambda: conv2d(x, w, flip="no"),
        r"output, \(2, 4, 3, 3\)": lambda: conv2d_grad_input(dy, w, x.shape, stride=2),
        r"output, \(2, 5, 6, 6\)": lambda: conv2d_grad_weight(dy, x, (5, 3, 3, 3)),
        "x must have the shape": lambda: conv2d_grad_input(dy, w, (8, 8)),
        "none negative": lambda: conv2d_grad_weight(dy, x, (4, 3, -3, 3)),
    }.items():
        refused(UsageError, pattern, call)


def test_sizes_past_the_index_range_are_refused(refused):
    images, filters = kernels.empty((1, 1, 1024, 1024)), kernels.empty((2048, 1, 1, 1))
    wide, one = kernels.empty((1, 1, 100, 100)), kernels.empty((1, 1, 1, 1))
    for pattern, call in {
        "The output would have": lambda: conv2d(images, filters),
        "working array": lambda: conv2d(images, wide, method="gemm"),
        "x would have": lambda: conv2d_grad_input(one, one, (1, 1, 2**16, 2**16), stride=2**16),
        "index range": lambda: conv2d(kernels.empty((0, 1, 2**31, 1)), one),
    }.items():
        refused(UsageError, pattern, call)


@pytest.mark.parametrize("method", METHODS)
def test_a_result_that_cannot_fit_is_refused(refused, method, monkeypatch):
    x, w = kernels.empty((1, 1, 1024, 1024)).T.transpose(3, 2, 0, 1), kernels.empty((256, 1, 1, 1))
    monkeypatch.setattr(host, "memory", lambda: host.HostMemory(2**30, 2**29, 0, limited=True))
    refused(MemoryError, "no room for 1.0 GiB", lambda: conv2d(x, w, method=method))


def test_torch_says_why_it_is_unavailable(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    x = kernels.empty((1, 1, 2, 2))
    refused(UnavailableError, "pip install torch", lambda: conv2d(x, x, method="torch"))


@pytest.mark.needs("torch")
def test_torch_keeps_float32_and_the_users_settings(shipped_device):
    import torch

    case, before = Case(0, (2, 8, 9, 9), (8, 8, 3, 3)), torch.backends.cudnn.allow_tf32
    with torch.autocast("cpu"):
        case.check("torch")
        assert torch.is_autocast_enabled("cpu")
    assert torch.backends.cudnn.allow_tf32 == before


@pytest.mark.needs("torch")
def test_torchs_precision_settings_still_inherit_afterwards(script):
    script(
        """
        import torch
        from nbgpu import kernels

        x, backends = kernels.zeros((1, 1, 3, 3)), torch.backends
        levels = backends, backends.cudnn, backends.cudnn.conv

        def readings():
            before, seen = backends.fp32_precision, []
            for backends.fp32_precision in ("none", "ieee", "tf32", before):
                seen.append([level.fp32_precision for level in levels])
            return seen

        for level in (None, *levels):
            if level is not None:
                level.fp32_precision = "tf32"
            expected = readings()
            kernels.conv2d(x, x, method="torch")
            assert readings() == expected, level
        """
    )


def pytorchs_own_samples(torch):
    """Run just that function of PyTorch's tests, as their module needs packages that we lack."""
    path = Path(torch.__file__).parent / "testing/_internal/common_methods_invocations.py"
    [source] = re.findall(r"^def sample_inputs_conv2d\(.*?(?=^\S)", path.read_text(), re.M | re.S)
    names = {
        "partial": functools.partial,
        "make_tensor": torch.testing.make_tensor,
        "SampleInput": lambda x, args, kwargs: (x, args[0], kwargs),
    }
    exec(source, names)
    torch.manual_seed(0)
    return list(names["sample_inputs_conv2d"](None, "cpu", torch.float64, requires_grad=True))


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("method", METHODS)
def test_every_sample_of_pytorchs_own_tests(shipped_device, method):
    import torch

    samples = pytorchs_own_samples(torch)
    assert len(samples) >= 30
    for x, w, options in samples:
        y = torch.nn.functional.conv2d(x, w, **options)
        dy = torch.randn_like(y)
        arrays = (each.detach().float().numpy() for each in (x, w, dy))
        results = all_three(*arrays, method=method, **options)
        for result, expected in zip(results, (y, *torch.autograd.grad(y, (x, w), dy)), strict=True):
            assert_close(result, expected.detach().numpy(), (x.shape, w.shape, options))
