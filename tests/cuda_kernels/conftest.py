"""The devices that the numeric tests run on.

Besides the CPU as it ships, the CPU also runs the GPU's launch plan, and that of a processor
with narrower vectors.
"""

import ctypes
import functools
import math
import mmap

import numpy as np
import pytest
from cuda_kernels.nvrtc import compile_for_gpu

from nbgpu.kernels import CompileError, selection, tuning
from nbgpu.kernels.cpu import compiler
from nbgpu.kernels.cpu.array import CpuArray
from nbgpu.kernels.cpu.device import CpuDevice
from nbgpu.kernels.gpu import GpuDevice
from nbgpu.kernels.program import SOURCES
from standin import setup_cupy


class StrictDevice(CpuDevice):
    """New arrays hold NaNs and end at a forbidden page, so that no stray access goes unseen."""

    def __init__(self, plan=None):
        super().__init__()
        self.tuning = plan or self.tuning
        self.has_blas = plan is tuning.GPU
        self.launched = []
        submit = self.stream.submit

        def recorded(entry, *launch):
            self.launched.append(entry.name)
            submit(entry, *launch)

        self.stream.submit = recorded

    def empty(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        room = size + -size % mmap.PAGESIZE
        allocation = self.pool.allocate(room)
        block = allocation.block
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.address + room), 1, 0) == 0
        self.stream.wait()
        ctypes.memset(block.address, 0xFF, room)
        view = np.ndarray(shape, dtype, block.memory, room - size)
        return CpuArray(self, allocation, view, block.address + room - size)

    def matmul(self, left, right, out):
        assert left.flags.c_contiguous and right.flags.c_contiguous, "CuPy would copy it"
        with np.errstate(invalid="ignore"):
            np.matmul(left._finished(), right._finished(), out=out._finished())


DEVICES = {
    "plain": CpuDevice,
    "cpu": StrictDevice,
    "narrow-cpu": lambda: StrictDevice(tuning.for_cpu(4)),
    "gpu-plan": lambda: StrictDevice(tuning.GPU),
    "gpu": GpuDevice,
}
_REAL_GPU = pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.needs("cupy")])


@functools.cache
def _device(name):
    return DEVICES[name]()


_compiled_for_gpu = set()


def _build_for_both(program, *options, build=compiler.build_kernel):
    """Whatever a test compiles for the CPU must compile with NVRTC too."""
    library = build(program, *options)
    is_shipped = (SOURCES / f"{program.name}.cu").exists()  # test_gpu_path.py has those
    if not is_shipped and program.source not in _compiled_for_gpu:
        try:
            compile_for_gpu(program)
        except CompileError as error:  # which a test might take for the CPU's
            pytest.fail(str(error))
        _compiled_for_gpu.add(program.source)
    return library


@pytest.fixture
def use(monkeypatch):
    """use("gpu-plan") makes that the device of nbgpu.kernels, and returns it."""
    if setup_cupy.is_set_up():
        monkeypatch.setattr(compiler, "build_kernel", _build_for_both)

    def select(name):
        if name != "gpu":
            pytest.importorskip("ziglang")
        monkeypatch.setattr(selection, "current", lambda: _device(name))
        return _device(name)

    return select


@pytest.fixture(params=["cpu", "narrow-cpu", "gpu-plan", _REAL_GPU])
def device(request, use):
    return use(request.param)


@pytest.fixture(params=["cpu", _REAL_GPU])
def shipped_device(request, use):
    """For tests that no launch plan can affect."""
    return use(request.param)


@pytest.fixture
def cpu(use):
    return use("cpu")


@pytest.fixture
def refused(cpu):
    """refused(error, pattern, call) checks the error, and that the call launched nothing."""

    def check(error, pattern, call):
        before = len(cpu.launched)
        with pytest.raises(error, match=pattern):
            call()
        assert cpu.launched[before:] == []

    return check
