"""PyTorch's allocators."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from nbgpu import log
from nbgpu.frameworks.ordinals import ordinal_of
from nbgpu.frameworks.pools import PeakWatch, Pooled, PoolStats, Segment
from nbgpu.frameworks.torch.arrays import TorchArrays
from nbgpu.hardware.cuda import active_devices


def _segments(segment: dict[str, Any]) -> list[Segment]:
    """Read one segment of the allocator's snapshot."""
    in_use, address = {}, segment["address"]
    for block in segment["blocks"]:
        if block["state"] == "active_allocated":
            in_use[address] = block["size"]
        address += block["size"]
    private = any(segment.get("segment_pool_id", ()))
    if segment.get("is_expandable") and not private:  # its free pages go back one by one
        return [Segment(size, {address: size}) for address, size in in_use.items()]
    return [Segment(segment["total_size"], in_use, private)]


class TorchPools(Pooled, TorchArrays):
    splits_segments = True

    def pools(self) -> list[PoolStats]:
        if not self.library.cuda.is_initialized():
            return []
        return [self._pool(ordinal, uuid) for ordinal, uuid in active_devices().items()]

    def _pool(self, ordinal: int, uuid: str) -> PoolStats:
        stats = self.library.cuda.memory_stats_as_nested_dict(ordinal)
        in_use = stats["allocated_bytes"]["all"]
        # The cudaMallocAsync backend leaves all but the current and peak figures at 0.
        requested = stats["requested_bytes"]["all"]["current"] or in_use["current"]
        return PoolStats(
            self.name,
            uuid,
            in_use["current"],
            stats["reserved_bytes"]["all"]["current"],
            in_use["peak"],
            allocated_ever=in_use["allocated"] or None,
            padding=in_use["current"] - requested,
            stuck=stats["inactive_split_bytes"]["all"]["current"],
        )

    def can_poll(self) -> bool:
        # The other backend's statistics change the calling thread's device.
        cuda = self.library.cuda
        return bool(cuda.is_initialized() and cuda.get_allocator_backend() == "native")

    def release_cache(self) -> None:
        self.library.cuda.empty_cache()  # does nothing until PyTorch has started CUDA

    def segments(self, pool: PoolStats, known: dict[int, int], most: float) -> list[Segment] | None:
        from nbgpu.frameworks.torch import peak

        ordinal = ordinal_of(pool.device)
        counts = self.library.cuda.memory_stats_as_nested_dict(ordinal)["allocation"]["all"]
        if not self.can_poll() or counts["current"] > most:
            return None
        listed = peak.segments(self.library)
        return [part for each in listed if each["device"] == ordinal for part in _segments(each)]

    def watch_peak(self) -> AbstractContextManager[PeakWatch | None]:
        # Until CUDA has started the counter is at 0, and so tells the peak by itself.
        if not self.can_poll():
            return nullcontext()
        from nbgpu.frameworks.torch import peak

        return peak.watch(self.library)

    def watch_host(self) -> AbstractContextManager[PeakWatch | None]:
        from nbgpu.frameworks.torch import host, profiler

        if profiler._in_use(self.library):
            return nullcontext(PeakWatch(exact=False))
        return host.watch(self.library, self._on_host(host.live_tensors(self.library)))

    def _on_host(self, tensors: list[Any]) -> Iterator[Any]:
        """Yield the storages on the host of these tensors, their gradients and their graphs."""
        nodes = [node for node in map(self.graph, tensors) if node is not None]
        held = [each for tensor in tensors for each in self.attachments(tensor)]
        held += [each for saved in self.saved_in(nodes) for each in saved]
        tensors += [each for each in held if issubclass(type(each), self.library.Tensor)]
        while tensors:  # emptied, so that the list keeps nothing alive
            with log.suppressed("sizing a tensor"):
                for storage in self._untyped_storages(tensors.pop()):
                    if storage.device.type == "cpu" and storage.data_ptr():
                        yield storage
