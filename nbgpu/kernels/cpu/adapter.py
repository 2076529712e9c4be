"""Shows the CPU device to timing and memory as one more array library."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from nbgpu.frameworks.arrays import Searchable, Storage
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.capture import Capture
from nbgpu.frameworks.pools import PeakWatch, Pooled, PoolStats
from nbgpu.frameworks.timing import Timed, Waiter
from nbgpu.kernels.cpu.array import CpuArray
from nbgpu.kernels.cpu.device import CpuDevice


class Adapter(Timed, Pooled, Searchable):
    name = "nbgpu.kernels"

    def __init__(self, device: CpuDevice) -> None:
        self._device = device

    def waiter(self) -> Waiter:
        device = self._device
        return Waiter(device.stream.wait, f"CPU ({self.name})", device.compile_seconds)

    def record(self, *, device: bool, memory: bool) -> AbstractContextManager[Capture | None]:
        return self._device.stream.record() if device else nullcontext()

    def pools(self) -> list[PoolStats]:
        pool = self._device.pool
        with pool.lock:
            return [PoolStats(self.name, CPU, pool.in_use, pool.reserved, pool.peak)]

    def release_cache(self) -> None:
        self._device.pool.release()

    def array_types(self) -> tuple[type, ...]:
        return (CpuArray,)

    def storages(self, array: CpuArray) -> Iterable[Storage]:
        if array._allocation is None:
            return ()
        block = array._allocation.block
        return [Storage((self.name, block.address), CPU, block.size)]

    @contextmanager
    def watch_peak(self) -> Iterator[PeakWatch]:
        pool = self._device.pool
        with pool.lock:
            watch = PeakWatch()
            pool.watches = [*pool.watches, watch]
        try:
            yield watch
        finally:
            with pool.lock:
                pool.watches = [other for other in pool.watches if other is not watch]
