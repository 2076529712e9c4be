"""JAX. Asking it for devices or arrays starts its backends, so each query checks first."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from nbgpu.errors import UnavailableError
from nbgpu.frameworks.arrays import Address, Searchable, Storage
from nbgpu.frameworks.base import CPU, Exhausted, is_from
from nbgpu.frameworks.binding import Bindable, Cap
from nbgpu.frameworks.capture import Capture
from nbgpu.frameworks.jax import queue
from nbgpu.frameworks.ordinals import uuid_of
from nbgpu.frameworks.pools import Pooled, PoolStats
from nbgpu.frameworks.timing import Timed, Waiter

_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def _identify(device: Any) -> str:
    return CPU if device.platform == "cpu" else uuid_of(device.local_hardware_id)


class Adapter(Timed, Pooled, Searchable, Bindable):
    name = "JAX"
    module = "jax"
    returns_memory = False
    allocates_later = True
    # Or it takes three quarters of a GPU at first use.
    no_preallocation: ClassVar[Mapping[str, str]] = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def private_names(self) -> Sequence[str]:
        return (
            "jax._src.xla_bridge:backends",
            "jax._src.xla_bridge:backends_are_initialized",
            "jax._src.array:ArrayImpl._arrays",
            "jax._src.profiler:_profile_state.profile_session",
            "jax._src.profiler:_profiler.ProfilerSession",
        )

    def use_gpu(self) -> object:
        if (backend := self.library.default_backend().upper()) in ("CPU", "TPU"):
            raise UnavailableError(f"it finds only the {backend}; its CUDA plugin may be missing")
        return self.library.device_put(0.0)

    def profiler_rank(self) -> int:
        return 2 if "gpu" in queue.platforms(self.library) else 0

    def record(self, *, device: bool, memory: bool) -> AbstractContextManager[Capture | None]:
        from nbgpu.frameworks.jax import profiler

        return profiler.record(self.library) if device else nullcontext()

    def compilations(self) -> int:
        return queue.compilations(self.library)

    def settings(self) -> dict[str, object]:
        names = ("jax_enable_x64", "jax_default_matmul_precision", "jax_disable_jit")
        return {name: getattr(self.library.config, name) for name in names}

    def waiter(self) -> Waiter | None:
        return queue.waiter(self.library)

    def pools(self) -> list[PoolStats]:
        if not queue.started(self.library):
            return []
        return [
            self._pool(_identify(device), stats)
            for device in self.library.local_devices()
            if device.platform == "gpu" and (stats := device.memory_stats())
        ]

    def _pool(self, uuid: str, stats: dict[str, int]) -> PoolStats:
        in_use, reserved = stats["bytes_in_use"], stats.get("pool_bytes")
        return PoolStats(self.name, uuid, in_use, reserved, stats.get("peak_bytes_in_use"))

    def limit(self, device: str) -> int | None:
        gpus = [each for each in self.library.local_devices() if each.platform == "gpu"]
        stats = next(each.memory_stats() for each in gpus if _identify(each) == device)
        limit: int | None = stats.get("bytes_limit")
        return limit

    def can_poll(self) -> bool:
        return True

    def array_types(self) -> tuple[type, ...]:
        return (self.library._src.array.ArrayImpl,)  # jax.Array also covers tracers

    def storages(self, array: Any) -> Iterable[Storage]:
        if array.is_deleted():
            return ()
        # The public addressable_shards caches a cycle on the array, which would outlive `del`.
        return [
            Storage(Address(shard.unsafe_buffer_pointer()), _identify(device), shard.nbytes)
            for shard in array._arrays
            for device in shard.devices()
        ]

    def ran_out(self, error: BaseException) -> Exhausted | None:
        could_be = isinstance(error, RuntimeError) or is_from(error, "jax", "jaxlib")
        said = could_be and "resource_exhausted: out of memory" in str(error).lower()
        return "device" if said else None

    def has_preallocated(self) -> bool:
        return self.library is not None and queue.started(self.library)

    def cap(self, cap: Cap) -> str | None:
        if own := next((name for name in _FRACTIONS if cap.env.get(name)), None):
            return f"your own {own} stands"
        if cap.fraction is None:
            return "the GPU's size is unknown"
        # The older name, which every release reads. Setting both is an error.
        cap.variables[_FRACTIONS[1]] = cap.fraction
        if cap.env.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform":
            return "its platform allocator has no pool"
        return "it has already started" if self.has_preallocated() else None
