"""CuPy. Nearly every query starts CUDA, so each one waits until the driver has a context."""

from types import ModuleType

from nbgpu.frameworks.base import Framework
from nbgpu.hardware.cuda import current_context


class Adapter(Framework):
    name = "CuPy"

    def __init__(self, cupy: ModuleType) -> None:
        self._cupy = cupy

    def current_stream(self) -> int | None:
        return int(self._cupy.cuda.get_current_stream().ptr)

    def switch(self, ordinal: int) -> bool:
        self._cupy.cuda.Device(ordinal).use()
        return True

    def limit(self, ordinal: int, size: int | None) -> bool:
        pool, runtime = self._cupy.get_default_memory_pool(), self._cupy.cuda.runtime
        if self._cupy.cuda.get_allocator() != pool.malloc:
            return False
        with current_context(ordinal):
            if runtime.getDevice() != ordinal:
                return False
            pool.set_limit(size=size or 0)
        return True
