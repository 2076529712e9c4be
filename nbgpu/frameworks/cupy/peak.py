"""The peak of CuPy's pools, which keep no such counter, from their allocation hooks."""

from collections import Counter
from collections.abc import Collection
from time import perf_counter
from typing import Any

from nbgpu.frameworks.ordinals import uuid_of
from nbgpu.frameworks.pools import PeakWatch

Holdings = dict[int, tuple[int, int]]  # (in use, reserved) by ordinal


class HookWatch(PeakWatch):
    """Hooks see one thread only, so this also checks whether another one has allocated."""

    def __init__(self, pools: Collection[Any], start: Holdings) -> None:
        super().__init__()
        self._pools = pools
        self._in_use = Counter({ordinal: in_use for ordinal, (in_use, _) in start.items()})
        self._reserved = Counter({ordinal: reserved for ordinal, (_, reserved) in start.items()})
        self._peaks: Counter[int] = Counter()
        self._times: dict[int, float] = {}

    def hook(self, base: type) -> Any:
        """Return a `MemoryHook` that reports here. Its name is unique, so that watches nest."""
        members = {
            "name": f"nbgpu-{id(self)}",
            "alloc_postprocess": self._acquired,
            "malloc_postprocess": self._taken,
            "free_postprocess": self._returned,
        }
        return type("PeakHook", (base,), members)()

    def _acquired(self, device_id: int, mem_size: int, mem_ptr: int, **_: int) -> None:
        if mem_ptr:
            self._reserved[device_id] += mem_size

    def _taken(self, device_id: int, mem_size: int, mem_ptr: int, **_: int) -> None:
        if not mem_ptr:  # the allocation failed
            return
        self._in_use[device_id] += mem_size
        actual = 0
        for pool in self._pools:
            actual += pool.used_bytes()
        if actual != self._in_use[device_id]:
            self.exact = False
        if actual > self._peaks[device_id]:
            self._peaks[device_id], self._times[device_id] = actual, perf_counter()
        if self.listed is not None:
            self.note(uuid_of(device_id), mem_ptr, mem_size)

    def _returned(self, device_id: int, mem_size: int, mem_ptr: int, **_: int) -> None:
        self._in_use[device_id] -= mem_size
        if self.listed is not None:
            self.note(uuid_of(device_id), mem_ptr, -mem_size)

    def finish(self, end: Holdings) -> None:
        """The peak is exact if the allocations that were seen explain what the pools hold now."""
        self.peaks = Counter({uuid_of(ordinal): peak for ordinal, peak in self._peaks.items()})
        self.times = {uuid_of(ordinal): time for ordinal, time in self._times.items()}
        self.exact &= all(
            in_use == self._in_use[ordinal] and reserved <= self._reserved[ordinal]
            for ordinal, (in_use, reserved) in end.items()
        )
