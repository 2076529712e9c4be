"""Numba. It works in the primary contexts and keeps no pool, but it puts off freeing."""

import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

from nbgpu.frameworks.arrays import Address, Searchable, Storage
from nbgpu.frameworks.binding import Bindable
from nbgpu.frameworks.numba import compiler
from nbgpu.frameworks.ordinals import uuid_of
from nbgpu.frameworks.pools import Pooled, PoolStats
from nbgpu.frameworks.timing import Timed
from nbgpu.hardware.cuda import current_context

_PACKAGE = "numba.cuda.cudadrv"


def _managers() -> dict[int, Any]:
    """Return Numba's own memory manager by ordinal. A plugin's memory is its library's to count."""
    module: Any = sys.modules.get(f"{_PACKAGE}.driver")
    if module is None:
        return {}
    contexts = {int(device.id): device.primary_context for device in module.driver.devices.values()}
    return {
        ordinal: context.memory_manager
        for ordinal, context in contexts.items()
        if context and isinstance(context.memory_manager, module.NumbaCUDAMemoryManager)
    }


class Adapter(Timed, Pooled, Searchable, Bindable):
    name = "Numba"
    module = "numba"
    has_pool = False

    def private_names(self) -> Sequence[str]:
        managers = ("NumbaCUDAMemoryManager", "MemoryPointer", "driver")
        arrays = ("DeviceNDArray", "DeviceRecord", "ManagedNDArray")
        return [f"{_PACKAGE}.driver:{name}" for name in managers] + [
            f"{_PACKAGE}.devicearray:{name}" for name in arrays
        ]

    def use_gpu(self) -> object:
        return import_module("numba.cuda").device_array(1)

    def compilations(self) -> int:
        return compiler.compilations()

    def pools(self) -> list[PoolStats]:
        on_host, found = getattr(sys.modules.get(f"{_PACKAGE}.driver"), "MappedMemory", ()), []
        for ordinal, manager in _managers().items():
            blocks = list(manager.allocations.values())
            in_use = sum(block.size for block in blocks if not isinstance(block, on_host))
            pending = manager.deallocations._size
            found.append(PoolStats(self.name, uuid_of(ordinal), in_use, in_use + pending))
        return found

    def release_cache(self) -> None:
        for ordinal, manager in _managers().items():
            with current_context(ordinal):
                manager.deallocations.clear()

    def array_types(self) -> tuple[type, ...]:
        arrays = sys.modules.get(f"{_PACKAGE}.devicearray")
        return (arrays.DeviceNDArray, arrays.DeviceRecord, arrays.ManagedNDArray) if arrays else ()

    def storages(self, array: Any) -> Iterable[Storage]:
        memory = array.gpu_data
        if isinstance(memory.owner, sys.modules[f"{_PACKAGE}.driver"].MemoryPointer):
            memory = memory.owner  # a slice keeps the whole allocation alive
        if not memory.device_pointer_value:
            return ()
        device = uuid_of(int(memory.context.device.id))
        return (Storage(Address(memory.device_pointer_value), device, memory.size),)

    def attachments(self, array: Any) -> Iterable[object]:
        # The array that `as_cuda_array` borrowed from.
        owner = array.gpu_data.owner
        own = isinstance(owner, sys.modules[f"{_PACKAGE}.driver"].MemoryPointer)
        return () if own else (owner,)
