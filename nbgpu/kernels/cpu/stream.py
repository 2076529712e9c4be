"""Python's end of the queue in runtime/stream.cpp, and the time stamps of its work."""

import ctypes
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from nbgpu.errors import DeviceError
from nbgpu.frameworks.capture import CPU_DEVICE, HOST, KERNEL, WAIT, Capture
from nbgpu.hardware import host
from nbgpu.kernels.cpu import runtime
from nbgpu.kernels.device import Shape

MAX_STAMPS = 1_000_000  # launches in one recording, and as many other events
_LAUNCH = struct.Struct("3Q6I")  # up to its arguments, as in runtime/launch.h
_MAX_MESSAGE = 512  # likewise
_ROW = "stream 0"


def address_of(function: Any) -> int:
    """ctypes never unloads a library, so the address stays valid."""
    return ctypes.cast(function, c_void_p).value or 0


class Entry(NamedTuple):
    """What a launch calls: a function that runs blocks, or one that starts a single thread."""

    name: str
    run: int = 0
    start: int = 0
    kind: str = KERNEL  # in a recording


def pack(entry: Entry, grid: Shape, block: Shape, arguments: bytes, times: int = 0) -> bytes:
    shape = *(*grid, 1, 1)[:3], *(*block, 1, 1)[:3]
    return _LAUNCH.pack(entry.run, entry.start, times, *shape) + arguments


class _Stamps:
    """The workers write each launch's start and end into `times`, on their own clock."""

    def __init__(self) -> None:
        self.capture = Capture("the CPU device's time stamps", device=CPU_DEVICE)
        self.times = runtime.map_memory(16 * MAX_STAMPS).view(np.float64).reshape(-1, 2)
        self.address = self.times.ctypes.data
        self.launches: list[tuple[Entry, float]] = []
        self.lock = threading.Lock()
        self.other_events = 0
        clock, now = runtime.library().stream_clock, time.perf_counter
        trials = [(now(), clock(), now()) for _ in range(5)]
        before, theirs, after = min(trials, key=lambda trial: trial[2] - trial[0])
        self.offset: float = (before + after) / 2 - theirs

    def place_for(self, entry: Entry) -> int:
        with self.lock:
            if len(self.launches) >= MAX_STAMPS:
                return 0
            self.launches.append((entry, time.perf_counter()))
            return self.address + 16 * (len(self.launches) - 1)

    def finish(self) -> None:
        times = self.times[: len(self.launches)].tolist()
        for (entry, queued), (start, end) in zip(self.launches, times, strict=False):
            if end:  # it has finished
                start, end = max(start + self.offset, queued), max(end + self.offset, queued)
                self.capture.add(entry.kind, entry.name, _ROW, start, end, queued)


class Stream:
    def __init__(self, workers: int | None = None) -> None:
        library = runtime.library()

        def quick(name: str, *types: Any) -> Any:
            # These keep the GIL: giving it up could cost a launch another thread's whole turn.
            return ctypes.PYFUNCTYPE(*types)((name, library))

        self._start = quick("stream_start", c_void_p, c_int)
        self._submit = quick("stream_submit", c_uint64, c_void_p, c_char_p, c_int)
        self._unfinished = quick("stream_unfinished", c_uint64, c_void_p)
        self._take_crash = quick("stream_take_crash", c_void_p, c_void_p, c_char_p)
        self._wait = ctypes.CFUNCTYPE(c_bool, c_void_p, c_uint64)(("stream_wait", library))
        self._handle: int | None = None  # the workers start at the first launch
        self._workers = workers
        self._names: dict[int, str] = {}
        self._message = ctypes.create_string_buffer(_MAX_MESSAGE)
        self._stamps: _Stamps | None = None
        self._old_stamps: list[_Stamps] = []  # which unfinished launches may yet write to
        self.lanes = int(library.vector_lanes())

    def submit(self, entry: Entry, grid: Shape, block: Shape, arguments: bytes) -> None:
        if self._handle is None:
            started = self._start(self._workers or host.usable_cores())
            if not started:
                raise DeviceError("The CPU device cannot start a thread. Check `ulimit -u`.")
            self._handle = self._handle or started  # another thread may have been first
        self._names[entry.run or entry.start] = entry.name
        stamps = self._stamps
        times = stamps.place_for(entry) if stamps else 0
        launch = pack(entry, grid, block, arguments, times)
        while oldest := self._submit(self._handle, launch, len(launch)):
            start = time.perf_counter()
            self._wait(self._handle, oldest)
            self.note(WAIT, "full launch queue", start)

    def unfinished(self) -> int:
        """Return the number of the newest launch, or 0 if the stream is idle."""
        return int(self._unfinished(self._handle)) if self._handle else 0

    def drain(self) -> None:
        """Wait for all launches so far. Ctrl-C ends the wait, and the work goes on."""
        start = time.perf_counter()
        if newest := self.unfinished():
            while not self._wait(self._handle, newest):
                pass
        self.note(WAIT, "synchronize", start)

    def wait(self) -> None:
        """Drain the stream, and report a kernel that failed since the last wait."""
        self.drain()
        if self._handle and (kernel := self._take_crash(self._handle, self._message)):
            name = self._names[kernel]
            if cause := self._message.value.decode(errors="replace"):
                raise DeviceError(f"The kernel {name} {cause}, so its results are incomplete.")
            raise DeviceError(
                f"The kernel {name} crashed, so its results are wrong. It used an illegal or "
                "misaligned address, overflowed its stack, divided an integer by zero or called "
                "`__trap()`.\n`kernel.check(grid, block, args)` looks for the line."
            )

    def note(self, kind: str, name: str, start: float) -> None:
        """While recording, add something that the calling thread has done since `start`."""
        stamps = self._stamps
        if stamps and stamps.other_events < MAX_STAMPS:
            stamps.other_events += 1
            if kind in (HOST, WAIT):
                stamps.capture.add(kind, name, "host", start, time.perf_counter())
            else:
                stamps.capture.add(kind, name, _ROW, start, time.perf_counter(), start)

    @contextmanager
    def record(self) -> Iterator[Capture | None]:
        """Yield a recording that is filled on exit, or None if one is open already."""
        if self._stamps:
            yield None
            return
        stamps = self._stamps = _Stamps()
        try:
            yield stamps.capture
        finally:
            self._stamps = None
            self._old_stamps = [*self._old_stamps, stamps] if self.unfinished() else []
            stamps.finish()

    def forget_workers(self) -> None:
        """A forked child has none of its parent's threads, and starts its own."""
        self._handle = self._stamps = None
