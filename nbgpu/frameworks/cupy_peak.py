"""The peak of CuPy's pools, which keep no such counter, from their allocation hooks."""

from collections import Counter
from collections.abc import Collection
from typing import Any

Holdings = dict[int, tuple[int, int]]  # (in use, reserved) by ordinal


class Ledger:
    """Hooks see one thread only, so this also keeps books that show if another one allocated."""

    def __init__(self, pools: Collection[Any], start: Holdings) -> None:
        self._pools = pools
        self._in_use = Counter({ordinal: in_use for ordinal, (in_use, _) in start.items()})
        self._reserved = Counter({ordinal: reserved for ordinal, (_, reserved) in start.items()})
        self._balanced = True
        self.peaks = Counter(self._in_use)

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
        actual = sum([pool.used_bytes() for pool in self._pools])
        self._balanced &= actual == self._in_use[device_id]
        if actual > self.peaks[device_id]:
            self.peaks[device_id] = actual

    def _returned(self, device_id: int, mem_size: int, **_: int) -> None:
        self._in_use[device_id] -= mem_size

    def explains(self, end: Holdings) -> bool:
        """Return whether the allocations that were seen account for what the pools hold now."""
        return self._balanced and all(
            in_use == self._in_use[ordinal] and reserved <= self._reserved[ordinal]
            for ordinal, (in_use, reserved) in end.items()
        )
