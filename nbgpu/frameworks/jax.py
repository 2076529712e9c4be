"""JAX. Asking it for devices or arrays starts its backends, so each query checks first."""

from collections.abc import Callable
from types import ModuleType

from nbgpu.frameworks import jax_queue
from nbgpu.frameworks.base import Framework


class Adapter(Framework):
    name = "JAX"

    def __init__(self, jax: ModuleType) -> None:
        self._jax = jax

    def waiter(self) -> Callable[[], None] | None:
        return jax_queue.waiter(self._jax)
