"""PyTorch's allocators."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any

from nbgpu import log
from nbgpu.frameworks import heap
from nbgpu.frameworks.arrays import ACTIVATIONS
from nbgpu.frameworks.ordinals import ordinal_of
from nbgpu.frameworks.pools import Held, PeakWatch, Pooled, PoolStats, Segment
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
            allocated_ever=in_use["allocated"] if self.can_poll() else None,
            padding=in_use["current"] - requested,
            stuck=stats["inactive_split_bytes"]["all"]["current"],
            reserved_ever=stats["reserved_bytes"]["all"]["allocated"],
            blocks=stats["allocation"]["all"]["current"],
        )

    def limit(self, device: str) -> int | None:
        cuda, ordinal = self.library.cuda, ordinal_of(device)
        fraction = cuda.get_per_process_memory_fraction(ordinal)
        total = cuda.get_device_properties(ordinal).total_memory
        return int(fraction * total) if fraction < 1 else None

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

    def held(self, owners: Iterable[Any] | None = None) -> dict[int, Held]:
        torch = self.library
        if owners is None:
            values = heap.instances(heap.with_subclasses(torch.Tensor, torch.optim.Optimizer))
        else:
            values = list(owners)
            models = [each for each in values if isinstance(each, torch.nn.Module)]
            values += [weight for each in models for weight in torch.nn.Module.parameters(each)]

        def tensors(found: Iterable[Any]) -> list[Any]:
            return [each for each in found if issubclass(type(each), torch.Tensor)]

        saved = tensors(chain(*self.saved_in(map(self.graph, tensors(values)))))
        graphs = {at: each._replace(role=ACTIVATIONS) for at, each in self.describe(saved).items()}
        # An input that a graph has saved stays what it is, such as weights or data.
        computed = {id(each): each for each in tensors(values) if self.graph(each) is not None}
        given = [each for each in values if id(each) not in computed]
        described = self.describe(list(computed.values())) | graphs | self.describe(given)
        held = {}
        for tensor in tensors(
            [*values, *saved, *(each for v in values for _, each in self.roles(v))]
        ):
            with log.suppressed("sizing a tensor"):
                for storage in self._untyped_storages(tensor):
                    if storage.device.type in ("cpu", "cuda") and (at := storage.data_ptr()):
                        place, size = self._device(storage.device), storage.nbytes()
                        held[at] = Held(place, size, described.get(at), weakref.ref(storage))
        return held

    @contextmanager
    def check_indices(self) -> Iterator[None]:
        torch = self.library

        def check(module: Any, arguments: Sequence[Any]) -> None:
            lookup = type(module).forward is torch.nn.Embedding.forward
            if lookup and arguments and not torch.compiler.is_compiling():
                indices, rows = arguments[0], len(module.weight)
                # Positions count up from 0, 1 or 2. Other lookups are spared the wait.
                long = indices.is_cuda and indices.ndim and indices.shape[-1] + 2 > rows
                if long and indices.numel() and indices.max() >= rows:
                    raise IndexError(f"an index is past the {rows:,} rows of an Embedding")

        with torch.nn.modules.module.register_module_forward_pre_hook(check):
            yield

    def watch_peak(self) -> AbstractContextManager[PeakWatch | None]:
        from nbgpu.frameworks.torch import peak

        return peak.watch(self.library)
