"""How full each device is now, and whose memory that is."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.pools import PoolStats
from nbgpu.monitor import history
from nbgpu.monitor.cuda_state import CudaState, cached, in_use, read_cuda_state
from nbgpu.monitor.sources import Reading, Source, choose, discover, own_share
from nbgpu.result import Result


@dataclass(frozen=True)
class DeviceMemory:
    """One GPU, or the host. Sizes are in bytes, and None where they are not known."""

    uuid: str  # "cpu" for the host
    label: str  # as `%gpu` shows it
    name: str | None = None
    total: int | None = None
    used: int | None = None
    free: int | None = None
    own: int | None = None  # everything this process holds: arrays, caches and its context
    in_use: int | None = None  # by the arrays of the libraries that keep a pool
    cached: int | None = None  # by those pools, for reuse
    # "gpu"; "shared" for a GPU that uses the host's memory; "host"; "limited" for a host
    # whose total is a container's or a job's limit.
    kind: str = "gpu"
    error: str | None = None  # why there is no reading

    @property
    def others(self) -> int | None:
        return None if self.used is None or self.own is None else max(0, self.used - self.own)


@dataclass(frozen=True)
class MemoryUsage(Result):
    """A reading of each device. Iterate over it, or index it, to get them."""

    _view = "memory"

    devices: tuple[DeviceMemory, ...]
    label: str | None = None
    note: str | None = None  # what is wrong with the driver, or with a library

    def __iter__(self) -> Iterator[DeviceMemory]:
        return iter(self.devices)

    def __len__(self) -> int:
        return len(self.devices)

    def __getitem__(self, index: int) -> DeviceMemory:
        return self.devices[index]


def describe(source: Source, reading: Reading | None, pools: Sequence[PoolStats]) -> DeviceMemory:
    """Join the driver's reading, whose `own` is settled already, with the libraries' figures."""
    total, used, free, own = reading[1:5] if reading else (None,) * 4
    return DeviceMemory(
        source.uuid,
        source.label,
        source.name,
        total,
        used,
        free,
        own,
        in_use(pools) if pools else None,
        cached(pools),
        reading.kind if reading else "host" if source.uuid == CPU else "gpu",
        None if reading else source.error or "it does not answer",
    )


@lru_cache(maxsize=1)
def _discover_once(_pid: int, _second: int) -> tuple[list[Source], str | None]:
    return discover()


def discover_if_wanted(seen: CudaState) -> tuple[list[Source], str | None]:
    """As `discover`, at most once a second: tracking would pay for it in every cell."""
    return ([], None) if seen.wanted() == () else _discover_once(os.getpid(), int(time.monotonic()))


def explain(trouble: str | None, seen: CudaState) -> str | None:
    """Return the driver's trouble, and a sentence for each library whose pools are unreadable."""
    failed = [f"{name}'s pools could not be read ({why})." for name, why in seen.failures.items()]
    return " ".join(filter(None, [trouble, *failed])) or None


def measure(sources: Sequence[Source], seen: CudaState) -> tuple[DeviceMemory, ...]:
    devices = []
    for source in sources:
        if reading := source.read():
            reading = reading._replace(own=own_share(reading, source.uuid in seen.contexts))
            history.HISTORY.add(source, reading)
        devices.append(describe(source, reading, seen.pools_on(source.uuid)))
    return tuple(devices)


def memory_usage(*, label: str | None = None) -> MemoryUsage:
    """Return used, free and total memory, and this process's share, for each of its devices.

    Those are the GPUs it is bound to, or else all that it can see, or else the host.
    `label` is shown beside the figures. A failing driver raises nothing: the result's `note`,
    or a device's `error`, names the cause.
    """
    seen = read_cuda_state()
    gpus, trouble = ([], None) if seen.wanted() == () else discover()
    return MemoryUsage(measure(choose(gpus, seen), seen), label, explain(trouble, seen))
