"""CuPy. Nearly every query starts CUDA, so each one waits until the driver has a context."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from nbgpu.frameworks.arrays import Address, Searchable, Storage
from nbgpu.frameworks.base import Exhausted, is_from
from nbgpu.frameworks.binding import Bindable, Cap
from nbgpu.frameworks.capture import Capture
from nbgpu.frameworks.cupy import stalls
from nbgpu.frameworks.cupy.peak import HookWatch
from nbgpu.frameworks.ordinals import ordinal_of, uuid_of
from nbgpu.frameworks.pools import PeakWatch, Pooled, PoolStats, Segment
from nbgpu.frameworks.timing import Timed
from nbgpu.hardware.cuda import active_devices, current_context, started


class Adapter(Timed, Pooled, Searchable, Bindable):
    name = "CuPy"
    module = "cupy"
    splits_segments = True

    def use_gpu(self) -> object:
        return self.library.ones(1)  # a kernel: it may allocate on a GPU that it cannot run on

    def current_stream(self) -> int | None:
        return int(self.library.cuda.get_current_stream().ptr)

    def record(self, *, device: bool, memory: bool) -> AbstractContextManager[Capture | None]:
        return stalls.record(self.library) if device else nullcontext()

    def _current_pool(self) -> Any:
        return getattr(self.library.cuda.get_allocator(), "__self__", None)

    def _memory_pools(self) -> set[Any]:
        """Return the default pool, and the one that the user put in its place."""
        cuda, current = self.library.cuda, self._current_pool()
        known = isinstance(current, cuda.MemoryPool | cuda.MemoryAsyncPool)
        return {self.library.get_default_memory_pool(), *([current] if known else [])}

    def _holdings(self) -> dict[int, tuple[int, int]]:
        """Return (in use, reserved) by ordinal. A pool answers for the current device only."""
        found, pools = {}, self._memory_pools()
        for ordinal in active_devices():
            with current_context(ordinal):
                in_use = sum(pool.used_bytes() for pool in pools)
                found[ordinal] = in_use, sum(pool.total_bytes() for pool in pools)
        return found

    def pools(self) -> list[PoolStats]:
        return [PoolStats(self.name, uuid_of(i), *sizes) for i, sizes in self._holdings().items()]

    def limit(self, device: str) -> int | None:
        with current_context(ordinal_of(device)):
            return min(filter(None, (p.get_limit() for p in self._memory_pools())), default=None)

    def release_cache(self) -> None:
        for ordinal in active_devices():
            with current_context(ordinal):
                for pool in self._memory_pools():
                    pool.free_all_blocks()

    def segments(self, pool: PoolStats, known: dict[int, int], most: float) -> list[Segment] | None:
        # CuPy does not list its blocks, but the driver knows the segment around an address.
        driver, found, end = started(), list[Segment](), 0
        if driver is None or not isinstance(self._current_pool(), self.library.cuda.MemoryPool):
            return None
        with current_context(ordinal_of(pool.device)):
            for address in sorted(known):
                if address >= end:
                    if len(found) > most:
                        return None
                    base, size = driver.address_range(address)
                    found.append(Segment(size, {}))
                    end = base + size
                found[-1].in_use[address] = known[address]
        return found

    def array_types(self) -> tuple[type, ...]:
        return self.library.ndarray, self.library.cuda.MemoryPointer

    def storages(self, array: Any) -> Iterable[Storage]:
        # Through the base classes' descriptors, which a user's subclass cannot override.
        cupy = self.library
        if issubclass(type(array), cupy.ndarray):
            array = cupy.ndarray.data.__get__(array)
        memory = array.mem
        if not memory.ptr or memory.device_id < 0:
            return ()
        borrowed = type(memory) is cupy.cuda.UnownedMemory
        return (Storage(Address(memory.ptr), uuid_of(memory.device_id), memory.size, borrowed),)

    @contextmanager
    def watch_peak(self) -> Iterator[PeakWatch | None]:
        if not isinstance(self._current_pool(), self.library.cuda.MemoryPool):
            yield None  # only this kind of pool calls hooks
            return
        watch = HookWatch(self._memory_pools(), self._holdings())
        with watch.hook(self.library.cuda.MemoryHook):
            yield watch
        watch.finish(self._holdings())

    def ran_out(self, error: BaseException) -> Exhausted | None:
        return "device" if is_from(error, "cupy", named="OutOfMemoryError") else None

    def cap(self, cap: Cap) -> str | None:
        if "CUPY_GPU_MEMORY_LIMIT" in cap.env:
            return "your own CUPY_GPU_MEMORY_LIMIT stands"
        cap.variables["CUPY_GPU_MEMORY_LIMIT"] = str(cap.size)
        return self._set_limit(cap.ordinals, cap.size)

    def lift_cap(self, ordinals: Sequence[int]) -> None:
        self._set_limit(ordinals, 0)

    def _set_limit(self, ordinals: Sequence[int], size: int) -> str | None:
        cupy, driver = self.library, started()
        if cupy is None:
            return None
        pool = cupy.get_default_memory_pool()
        if cupy.cuda.get_allocator() != pool.malloc:
            return "it does not use its default pool"
        for ordinal in ordinals if driver else ():
            active = driver is not None and driver.has_context(ordinal)
            with current_context(ordinal) if active else nullcontext():
                if cupy.cuda.runtime.getDevice() != ordinal:
                    return f"run this line again once cuda:{ordinal} is in use"
                pool.set_limit(size=size)
        return None

    def switch(self, ordinal: int) -> bool:
        self.library.cuda.Device(ordinal).use()
        return True
