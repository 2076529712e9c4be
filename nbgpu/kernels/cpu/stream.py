"""Python's end of the queue in stream.cpp."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_uint64, c_void_p
from typing import Any

from nbgpu.errors import DeviceError
from nbgpu.hardware import host
from nbgpu.kernels.cpu import compiler
from nbgpu.kernels.device import Shape

MAX_ARGUMENTS = 64  # as in launch.h
_HEADER = struct.Struct("Q6I")


class Stream:
    def __init__(self) -> None:
        library = compiler.build_stream()

        def quick(name: str, *types: Any) -> Any:
            # These keep the GIL: giving it up could cost a launch another thread's whole turn.
            return ctypes.PYFUNCTYPE(*types)((name, library))

        self._start = quick("stream_start", c_void_p, c_int)
        self._submit = quick("stream_submit", c_uint64, c_void_p, c_char_p, c_int)
        self._unfinished = quick("stream_unfinished", c_uint64, c_void_p)
        self._take_crash = quick("stream_take_crash", c_void_p, c_void_p)
        self._wait = ctypes.CFUNCTYPE(c_bool, c_void_p, c_uint64)(("stream_wait", library))
        self._handle: int | None = None  # the workers start at the first launch
        self._names: dict[int, str] = {}
        self.lanes = int(library.vector_lanes())

    def add_kernel(self, name: str, library: ctypes.CDLL) -> int:
        """Return the address to launch. ctypes never unloads a library, so it stays valid."""
        address = ctypes.cast(library.nbgpu_run, c_void_p).value
        assert address is not None
        self._names[address] = name
        return address

    def submit(self, kernel: int, grid: Shape, block: Shape, arguments: Sequence[bytes]) -> None:
        if self._handle is None:
            started = self._start(host.usable_cores())
            if not started:
                raise DeviceError("The CPU device cannot start a thread. Check `ulimit -u`.")
            self._handle = self._handle or started  # another thread may have been first
        header = _HEADER.pack(kernel, *(*grid, 1, 1)[:3], *(*block, 1, 1)[:3])
        launch = header + b"".join(arguments)
        while oldest := self._submit(self._handle, launch, len(launch)):
            self._wait(self._handle, oldest)

    def unfinished(self) -> int:
        """Return the number of the newest launch, or 0 if the stream is idle."""
        return int(self._unfinished(self._handle)) if self._handle else 0

    def drain(self) -> None:
        """Wait for all launches so far. Ctrl-C ends the wait, and the work goes on."""
        if newest := self.unfinished():
            while not self._wait(self._handle, newest):
                pass

    def wait(self) -> None:
        """Drain the stream, and report a kernel that crashed since the last wait."""
        self.drain()
        if self._handle and (kernel := self._take_crash(self._handle)):
            raise DeviceError(
                f"The kernel {self._names[kernel]} crashed, by an illegal memory access or an "
                "integer division by zero, so its results are wrong. Check its indices, and "
                "restart Python if other values look wrong too."
            )

    def forget_workers(self) -> None:
        """A forked child has none of its parent's threads, and starts its own."""
        self._handle = None
