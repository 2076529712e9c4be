"""The CPU as a device: a compiler, a stream and a pool."""

import atexit
import ctypes
import math
import os
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbgpu.frameworks.capture import COPY, FILL, HOST, KERNEL
from nbgpu.kernels import strided, tuning
from nbgpu.kernels.cpu import compiler, ir
from nbgpu.kernels.cpu.array import CpuArray
from nbgpu.kernels.cpu.pool import MemoryPool
from nbgpu.kernels.cpu.stream import Entry, Stream, address_of
from nbgpu.kernels.device import Backend, Launcher, Shape
from nbgpu.kernels.plan import Plan, ceil_div
from nbgpu.kernels.program import Program, shipped
from nbgpu.kernels.program.signature import C_TYPES

_CLEARED_BY_A_BLOCK = 1 << 16  # bytes
_DLPACK_CPU = 1
_POINTER = struct.Struct("Q").pack
_SCALARS = {
    np.dtype(code).type: struct.Struct(f"{code}{8 - struct.calcsize(code)}x").pack
    for code in "?bBhHiIlLqQfd"
}
_KINDS = {"clear": FILL, "copy": COPY}  # of shipped kernels, in a recording


def as_words(argument: Any) -> bytes:
    """Return an argument as a launch holds it, in whole words of 8 bytes."""
    if isinstance(argument, CpuArray):
        return _POINTER(argument._pointer())
    if pack := _SCALARS.get(type(argument)):
        return pack(argument)
    data: bytes = argument if isinstance(argument, bytes) else argument.tobytes()
    return data + bytes(-len(data) % 8)


class _CpuLauncher(Launcher):
    def __init__(self, device: "CpuDevice", program: Program) -> None:
        self._stream = device.stream
        library = compiler.build_kernel(program, ["-Xclang", "-disable-llvm-passes"], ir.for_launch)
        run, start = (address_of(getattr(library, f"nbgpu_{f}", None)) for f in ("run", "start"))
        kind = _KINDS.get(program.name, KERNEL) if program.defines else KERNEL
        self._entry = Entry(program.name, run, start, kind)
        self._variables: list[ir.Variable] = ir.description(library)["variables"]

    def __call__(
        self, grid: Shape, block: Shape, arguments: Sequence[Any], shared_mem: int = 0
    ) -> None:
        self._stream.submit(self._entry, grid, block, b"".join(map(as_words, arguments)))

    def fill(self, name: str, data: bytes) -> None:
        [address] = (each.address for each in self._variables if each.symbol == f"@{name}")
        self._stream.wait()
        ctypes.memmove(address, data, len(data))


class CpuDevice(Backend):
    has_blas = False  # NumPy's runs outside the stream

    def __init__(self) -> None:
        self.stream = Stream()
        self.pool = MemoryPool(self.stream.drain)
        self.tuning = tuning.for_cpu(self.stream.lanes)
        self.compile_seconds = 0.0
        self._still_borrowed: list[Any] = []
        # Exit neither waits for the queue nor unmaps memory that the workers are still using.
        atexit.register(ctypes.pythonapi.Py_IncRef, ctypes.py_object(self))
        self._busy_at_fork = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before_fork, after_in_child=self._in_child)

    def _before_fork(self) -> None:
        self._busy_at_fork = bool(self.stream.unfinished())

    def _in_child(self) -> None:
        self.stream.forget_workers()
        self.pool.lock = threading.RLock()
        if self._busy_at_fork:
            self.pool.stale = True
            self.pool = MemoryPool(self.stream.drain)

    def owns(self, array: object) -> bool:
        return isinstance(array, CpuArray) and array._device is self

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> CpuArray:
        allocation = self.pool.allocate(math.prod(shape) * dtype.itemsize)
        view: NDArray[Any] = np.ndarray(shape, dtype, allocation.block.memory)
        return CpuArray(self, allocation, view, allocation.block.address)

    def upload(self, host: NDArray[Any]) -> CpuArray:
        array = self.empty(host.shape, host.dtype)
        memory = array._finished()
        start = time.perf_counter()
        np.copyto(memory, host)
        self.stream.note(COPY, "host to device", start)
        return array

    def borrow(self, foreign: Any) -> CpuArray | None:
        # NumPy's arrays stand for the host's, as they will once the notebook meets a GPU.
        if isinstance(foreign, np.ndarray) or not hasattr(foreign, "__dlpack_device__"):
            return None
        if foreign.__dlpack_device__()[0] != _DLPACK_CPU:
            return None
        view = np.from_dlpack(foreign)
        return CpuArray(self, None, view, view.ctypes.data)

    def give_back(self, foreign: Sequence[Any]) -> None:
        try:
            self.wait()
        except KeyboardInterrupt:
            self._still_borrowed.extend(foreign)  # the work goes on, and must not outlive them
            raise
        self._still_borrowed.clear()

    def array_at(self, address: int) -> CpuArray | None:
        if (block := self.pool.block_at(address)) is None:
            return None
        return CpuArray(self, None, block.memory[: block.wanted], block.address)

    def clear(self, array: CpuArray) -> None:
        plan, blocks = Plan(self), ceil_div(array.nbytes, _CLEARED_BY_A_BLOCK)
        plan.launch(shipped("clear", SEGMENT=_CLEARED_BY_A_BLOCK), blocks, 1, array, array.nbytes)
        plan.run()

    def copy(self, target: CpuArray, source: CpuArray) -> None:
        if source.dtype == target.dtype:
            types = (C_TYPES[np.dtype(f"u{source.itemsize}")],) * 2
        else:
            types = C_TYPES[source.dtype], C_TYPES[target.dtype]
        if source.flags.c_contiguous:
            target, source = target.ravel(), source.ravel()
        plan = Plan(self)
        for piece in strided.pieces(source):
            strided.launch(plan, "copy", source[piece], target[piece], FROM=types[0], TO=types[1])
        plan.run()

    def wait(self) -> None:
        self.stream.wait()

    def compile(self, program: Program) -> Launcher:
        start = time.perf_counter()
        launcher = _CpuLauncher(self, program)
        self.compile_seconds += time.perf_counter() - start
        self.stream.note(HOST, f"compile {program.name}", start)
        return launcher

    def check_torch(self, torch: Any, shape: Shape) -> None:
        # PyTorch would not notice a lack of memory, and be killed. The block serves the result.
        self.empty(shape, np.dtype(np.float32))

    @contextmanager
    def lend_to_torch(self, torch: Any, *arrays: CpuArray) -> Iterator[list[Any]]:
        # PyTorch computes on the calling thread, so this is the one method that waits.
        yield [torch.from_numpy(array._finished()) for array in arrays]

    def take_from_torch(self, tensor: Any) -> CpuArray:
        return self.upload(tensor.numpy())
