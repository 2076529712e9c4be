"""A window of detail: every source of events, from when they start until they stop."""

import math
from contextlib import ExitStack
from time import perf_counter

from nbgpu import frameworks, log
from nbgpu.frameworks.capture import Capture, Remark
from nbgpu.frameworks.timing import Timed
from nbgpu.hardware import cuda
from nbgpu.record.line_waits import LineWaits


def sources() -> object:
    """Return a value that changes when a new window could see more."""
    return frameworks.loaded(Timed), cuda.active_devices(), bool(cuda.started())


class Window:
    """With `device`, it records the devices' work, and with `memory` the allocations."""

    def __init__(self, *, device: bool, memory: bool) -> None:
        self.sources = sources()
        self.captures: list[Capture] = []
        self.remarks: list[Remark] = []
        self._stops: list[tuple[Timed, Capture, ExitStack]] = []
        # CUPTI serves one profiler, which sees the kernels of every library.
        adapters = sorted(frameworks.loaded(Timed), key=lambda each: -each.profiler_rank())
        libraries = [each for each in adapters if each in list[object](frameworks.libraries())]
        for adapter in adapters:
            if not (self._sees_cuda and adapter in libraries):
                self._record(adapter, device, memory)
        seen = [adapter for adapter, capture, _ in self._stops if capture.device]
        self._seen = seen + libraries * self._sees_cuda
        self.waits: LineWaits | None = None
        self.start = self.end = perf_counter()
        self.settling = math.inf  # when nbgpu began its own wait before the end, which is no stall

    @property
    def _sees_cuda(self) -> bool:
        return any(capture.sees_cuda for _, capture, _ in self._stops)

    @property
    def listing(self) -> list[Timed]:
        return [each for each, capture, _ in self._stops if capture.allocations is not None]

    def wait_after_lines(self) -> None:
        self.waits = LineWaits(self._seen, sees_cuda=self._sees_cuda)

    def _record(self, adapter: Timed, device: bool, memory: bool) -> None:
        stack = ExitStack()
        try:
            capture = stack.enter_context(adapter.record(device=device, memory=memory))
        except Exception as error:
            self._failed(adapter, error)
        else:
            if capture is not None:
                self._stops.append((adapter, capture, stack))

    def _failed(self, adapter: Timed, error: Exception) -> None:
        log.debug("%s could not record", adapter.name)
        self.remarks.append(Remark("failed", f"{adapter.name} ({type(error).__name__}: {error})"))

    def close(self) -> None:
        self.end = perf_counter()
        while self._stops:
            adapter, capture, stack = self._stops.pop()
            try:
                stack.close()
            except Exception as error:
                self._failed(adapter, error)
                capture = Capture(capture.source, capture.device)
                capture.blind = bool(capture.device)
            self.captures.insert(0, capture)
        if self.waits and self.waits.capture.device:
            self.captures.append(self.waits.capture)
