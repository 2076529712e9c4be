"""PyTorch, on CUDA and on the accelerators that the CUDA driver cannot see."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

from nbgpu.frameworks.base import Framework


class Adapter(Framework):
    name = "PyTorch"

    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch

    def waiter(self) -> Callable[[], None] | None:
        torch = self._torch
        # ROCm uses the torch.cuda names.
        backends = [torch.cuda if torch.version.hip else None, getattr(torch, "xpu", None)]
        waits = [
            partial(backend.synchronize, index)
            for backend in backends
            if hasattr(backend, "memory_reserved") and backend and backend.is_initialized()
            for index in range(backend.device_count())
            if backend.memory_reserved(index)  # waiting on an unused device would start it
        ]
        if torch.backends.mps.is_built() and torch.backends.mps.is_available():
            waits.append(torch.mps.synchronize)

        def wait_for_all() -> None:
            for wait in waits:
                wait()

        return wait_for_all if waits else None

    def current_stream(self) -> int | None:
        cuda = self._torch.cuda
        return int(cuda.current_stream().cuda_stream) if cuda.is_initialized() else None

    def forget_devices(self) -> None:
        # Up to 2.3 the count is cached even before CUDA starts.
        getattr(self._torch.cuda.device_count, "cache_clear", lambda: None)()

    def switch(self, ordinal: int) -> bool:
        if not self._torch.version.cuda:
            return False
        self._torch.cuda.set_device(ordinal)
        return True

    def limit(self, ordinal: int, size: int | None) -> bool:
        cuda = self._torch.cuda
        if not self._torch.version.cuda:
            return False
        total = cuda.get_device_properties(ordinal).total_memory
        cuda.set_per_process_memory_fraction(min(1.0, (size or total) / total), ordinal)
        return True
