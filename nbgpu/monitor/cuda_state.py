"""What only CUDA and the libraries can tell. The sampler's threads never ask this."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache

from nbgpu import frameworks, log
from nbgpu.errors import DriverError
from nbgpu.frameworks.pools import Pooled, PoolStats
from nbgpu.hardware import claim, cuda, discovery


@dataclass(frozen=True)
class CudaState:
    visible: tuple[str, ...] | None  # the GPUs that CUDA offers this process; None for all
    contexts: frozenset[str]  # those on which it has a context
    pools: tuple[PoolStats, ...]
    failures: dict[str, str] = field(default_factory=dict)  # by library: why its pools are missing

    def wanted(self) -> tuple[str, ...] | None:
        """Return the GPUs to show under the current binding, or None for all."""
        bound = claim.bound()
        if bound is None:
            return self.visible
        return *bound, *sorted(self.contexts.difference(bound))

    def pools_on(self, device: str) -> list[PoolStats]:
        """Return the pools that hold anything there."""
        return [p for p in self.pools if p.device == device and (p.in_use or p.reserved)]


def read_pools(
    only: Callable[[Pooled], bool] = lambda _: True, failures: dict[str, str] | None = None
) -> tuple[PoolStats, ...]:
    """Return the libraries' pools. A library that fails is left out and named in `failures`."""
    answers = frameworks.ask(
        frameworks.loaded(Pooled), lambda a: a.pools() if only(a) else [], failures
    )
    return tuple(pool for pools in answers.values() for pool in pools)


def in_use(pools: Iterable[PoolStats]) -> int:
    return sum(pool.in_use for pool in pools)


def cached(pools: Iterable[PoolStats]) -> int | None:
    """Return None if no pool says what it has reserved."""
    known = [max(0, pool.reserved - pool.in_use) for pool in pools if pool.reserved is not None]
    return sum(known) if known else None


@cache
def _behind_mask(mask: str | None, _order: str | None) -> tuple[str, ...] | None:
    if not mask:
        return None if mask is None else ()
    try:
        return tuple(gpu.uuid for gpu in discovery.offered(os.environ) if gpu.uuid)
    except DriverError:
        log.debug("resolving CUDA_VISIBLE_DEVICES failed, so every GPU is shown")
        return None


def _visible() -> tuple[str, ...] | None:
    mask, order = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")
    started = cuda.visible_uuids()
    if started is not None or claim.bound() is not None:
        return started
    return _behind_mask(mask, order)


def read_cuda_state() -> CudaState:
    visible, contexts = None, frozenset[str]()
    with log.suppressed("asking CUDA for its contexts", DriverError):
        visible, contexts = _visible(), frozenset(cuda.active_devices().values())
    failures: dict[str, str] = {}
    return CudaState(visible, contexts, read_pools(failures=failures), failures)
