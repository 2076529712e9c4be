"""Waiting for JAX, which has no call that waits for all of its work."""

from collections.abc import Callable
from types import ModuleType


def started(jax: ModuleType) -> bool:
    return bool(jax._src.xla_bridge.backends_are_initialized())


def waiter(jax: ModuleType) -> Callable[[], None] | None:
    if not started(jax):
        return None

    def wait() -> None:
        jax.block_until_ready(jax.live_arrays())

    return wait
