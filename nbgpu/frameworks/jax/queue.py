"""Waiting for JAX, which has no call that waits for all of its work.

`effects_barrier` covers only side effects, and `live_arrays` misses discarded results. But each
device runs its computations in order, so a trivial one that is queued last ends last.
"""

import weakref
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

from nbgpu.frameworks.timing import Waiter
from nbgpu.hardware.interruptible import on_helper_thread

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_NEWEST_ARRAYS = 32


def started(jax: ModuleType) -> bool:
    return bool(jax._src.xla_bridge.backends_are_initialized())


def _in_use(device: Any) -> bool:
    # The first allocation on a GPU makes JAX reserve most of its memory.
    stats = device.memory_stats()
    return not stats or bool(stats.get("peak_bytes_in_use", True))


class _Queues:
    """Keeps a compiled marker for each device in use, and counts the user's compile time."""

    def __init__(self, jax: ModuleType) -> None:
        self._jax = jax
        self._backends: list[Any] = []
        self._unused: list[Any] = []
        self._markers: dict[Any, Callable[[], Any]] = {}
        self.compile_seconds, self.compilations = 0.0, 0
        self._uses = 0
        self._newest: Callable[[], Any] | None = None
        jax.monitoring.register_event_duration_secs_listener(self._count_compile)

    def _count_compile(self, event: str, seconds: float, **_details: object) -> None:
        if event == _COMPILE_EVENT:
            self.compile_seconds += seconds
            self.compilations += 1

    def _compile_marker(self, device: Any) -> None:
        jax, users_share = self._jax, (self.compile_seconds, self.compilations)
        on_device = jax.sharding.SingleDeviceSharding(device)
        with jax.disable_jit(False):
            self._markers[device] = jax.jit(lambda: 0, out_shardings=on_device).lower().compile()
            self._markers[device]()  # the first call is slow
        self.compile_seconds, self.compilations = users_share

    def prepare(self) -> None:
        """Compile a marker for each device that has come into use."""
        backends = list(self._jax._src.xla_bridge.backends().values())
        if backends != self._backends:
            self._backends, self._markers = backends, {}
            self._unused = [device for backend in backends for device in backend.local_devices()]
        for device in list(filter(_in_use, self._unused)):
            # A mesh that the user has set belongs to their thread, and would forbid the sharding.
            on_helper_thread(partial(self._compile_marker, device))
            self._unused.remove(device)

    @property
    def platforms(self) -> set[str]:
        return {device.platform for device in self._markers}

    @property
    def device(self) -> str:
        platforms = set(map(str.upper, self.platforms))
        return f"{' and '.join(sorted(platforms - {'CPU'})) or 'CPU'} (JAX)"

    def wait(self) -> None:
        # Transfers are not in that order. Their arrays are among the newest, which come first.
        newest = self._jax.live_arrays()[:_NEWEST_ARRAYS]
        with self._jax.disable_jit(False):  # or a compiled function refuses to run
            markers = [marker() for marker in self._markers.values()]
        if pending := [array for array in (*newest, *markers) if not array.is_ready()]:
            # Polling would take a core from a CPU backend, and blocking here would delay Ctrl-C.
            on_helper_thread(partial(_block_on, pending))
        _block_on(markers)
        is_new = newest and not (self._newest and self._newest() is newest[0])
        self._uses += bool(pending or is_new)
        self._newest = weakref.ref(newest[0]) if newest else None

    def uses(self) -> int:
        """JAX counts nothing itself. Signs of use are unfinished work, an array or a compile."""
        return self._uses + self.compilations


def _block_on(arrays: list[Any]) -> None:
    for array in arrays:
        array.block_until_ready()


_queues = cache(_Queues)


def platforms(jax: ModuleType) -> set[str]:
    """Return the kinds of device in use, such as "gpu", as of the last wait."""
    return _queues(jax).platforms if started(jax) else set()


def compilations(jax: ModuleType) -> int:
    return _queues(jax).compilations


def waiter(jax: ModuleType) -> Waiter | None:
    if not started(jax):
        return None
    queues = _queues(jax)
    queues.prepare()
    # Elsewhere than on the CPU, the marker itself is always unfinished work.
    uses = queues.uses if queues.platforms == {"cpu"} else None
    return Waiter(queues.wait, queues.device, queues.compile_seconds, uses=uses)
