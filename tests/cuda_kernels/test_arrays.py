import pickle

import numpy as np
import pytest

from nbgpu import kernels
from nbgpu.errors import NbgpuError, UsageError
from nbgpu.frameworks.base import CPU
from nbgpu.kernels import contains_inf, contains_nan, to_device
from nbgpu.kernels.cpu.adapter import Adapter

VIEWS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[1],
    lambda a: a[1, 2, 3],
    lambda a: a[::-1, None, 1:, ::2],
    lambda a: a[..., 5:5],
    lambda a: a.transpose(1, 0, 2).reshape(-1, 5),
    lambda a: a.reshape(2, 3, 2, 2, 5, 2).transpose(5, 3, 1, 0, 2, 4)[..., ::2],
    lambda a: a[:, 1].ravel(),
]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "int32", "float64"])
def test_views_and_copies_are_numpys(shipped_device, dtype):
    host = (np.arange(240).reshape(4, 6, 10) % 101).astype(dtype)
    array = to_device(host)
    for view in VIEWS:
        expected = view(host)
        for result in (view(array), view(array).copy(), to_device(expected)):
            facts = result.shape, result.dtype, result.ndim, result.size, result.nbytes
            assert facts == (expected.shape, dtype, expected.ndim, expected.size, expected.nbytes)
            assert (result.get() == expected).all()
        assert (view(array).astype("float32").get() == expected.astype("float32")).all()


def test_transfers_copy(shipped_device):
    host = np.arange(3.0)
    array = to_device(host)
    host[0] = array.get()[1] = 9
    assert array.tolist() == pickle.loads(pickle.dumps(array)).tolist() == [0, 1, 2]
    assert to_device(array) is array
    assert to_device(array, dtype="float32").dtype == np.float32
    assert to_device(np.arange(3, dtype=">i4")).tolist() == [0, 1, 2]
    assert (float(array[2]), f"{array[1]:.1f}", len(array)) == (2, "1.0", 3)


def test_a_fortran_layout_survives_a_pickle_and_a_change_of_device(use):
    use("cpu")
    array = to_device(np.arange(6).reshape(2, 3).T)
    use("gpu-plan")
    for moved in (to_device(array), pickle.loads(pickle.dumps(array))):
        assert moved.strides == array.strides == (8, 24) and moved.tolist() == array.tolist()


def test_zeros_clears_reused_memory(shipped_device):
    to_device(np.ones(100_003, np.float32))
    zeros = kernels.zeros(100_003)
    assert zeros.dtype == np.float32 and not zeros.get().any()


def test_what_a_cpu_array_cannot_do_is_said(cpu):
    array = kernels.zeros(3)
    for call in (lambda: array + 1, lambda: np.ones(3) * array, lambda: array == 0):
        with pytest.raises(UsageError, match="no arithmetic"):
            call()
    with pytest.raises(UsageError, match="integers and slices"):
        array[[0, 1]]
    with pytest.raises(AttributeError, match=r"Use `.get\(\).sum`"):
        array.sum()
    with pytest.raises(TypeError, match=r"Use `.get\(\)`"):
        np.asarray(array)


def test_bad_allocations(refused):
    for pattern, call in {
        "shape must be": lambda: kernels.empty((2, -1)),
        "not range": lambda: kernels.empty(range(10**12)),
        "not 'big'": lambda: kernels.empty("big"),
        "dtype must be .* not object": lambda: kernels.zeros(1, object),
        "dtype must be .* not nonsense": lambda: kernels.zeros(1, "nonsense"),
        "not <U1": lambda: to_device(["a"]),
        "not complex128": lambda: to_device([1j]),
        "Cannot make an array": lambda: to_device([[1], [1, 2]]),
    }.items():
        refused(UsageError, pattern, call)
    for shape in (2**45, 2**64, (10**200,) * 2, (0, 2**40, 2**40)):
        refused(kernels.OutOfMemoryError, "%gpumem vars", lambda shape=shape: kernels.zeros(shape))
    assert issubclass(kernels.OutOfMemoryError, MemoryError)
    assert issubclass(kernels.OutOfMemoryError, NbgpuError)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_contains_finds_one_value_anywhere(device, dtype):
    limits = np.finfo(dtype)
    host = np.resize(np.array([limits.max, limits.min, limits.tiny, -0.0], dtype), 20_001)
    assert (contains_inf(to_device(host)), contains_nan(to_device(host))) == (False, False)
    for place in (0, 31, 4095, 4096, 12_345, 20_000):
        for value in (np.inf, -np.inf, np.nan, -np.nan):
            spoilt = host.copy()
            spoilt[place] = value
            array = to_device(spoilt)
            assert contains_inf(array) is bool(np.isinf(value))
            assert contains_nan(array) is bool(np.isnan(value))


def test_contains_sees_a_view_and_nothing_beside_it(device):
    for place in range(0, 240, 7):
        host = np.zeros((4, 6, 10), np.float32)
        host.flat[place] = np.nan
        for view in VIEWS:
            assert contains_nan(view(to_device(host))) == np.isnan(view(host)).any()
    assert not contains_inf(to_device([1, 2]))


def test_contains_makes_no_temporary(cpu):
    array = kernels.zeros((1000, 1000))
    before = cpu.pool.in_use
    with Adapter(cpu).watch_peak() as watch:
        assert not any(map(contains_nan, (array, array.T, array[::2, ::-3])))
    assert 0 < watch.peaks[CPU] - before <= 16384
