"""The devices whose memory can be read, and one reading of each. Nothing here calls CUDA."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbgpu import log
from nbgpu.errors import DriverError
from nbgpu.frameworks.base import CPU
from nbgpu.hardware import discovery, host, nvml
from nbgpu.hardware.gpu import Gpu
from nbgpu.hardware.nvml import Activity
from nbgpu.monitor.cuda_state import CudaState

# Run All reads each device several times for each cell, so the costly parts of a reading are
# reused for this long. NVML itself samples the load about this often.
_REUSED_S = 0.2
_LONGEST_CPU_MEAN_S = 10


class Reading(NamedTuple):
    time: float
    total: int
    used: int
    free: int
    own: int | None  # this process's share, if the driver gives one
    listed: bool  # whether the driver names this process on the device
    kind: str = "gpu"
    activity: Activity = Activity()


_activities: dict[str, tuple[float, Activity]] = {}  # by UUID: the latest, and when it was read
_listings: dict[tuple[int, str], Reading] = {}  # by pid and UUID: the last that listed processes
_cpu_times = 0.0, 0.0


def _cpu_load() -> int | None:
    """Return the percentage of the host's cores that were busy since the last call."""
    global _cpu_times
    before, _cpu_times = _cpu_times, host.cpu_times()
    busy, total = _cpu_times[0] - before[0], _cpu_times[1] - before[1]
    return min(100, max(0, round(100 * busy / total))) if total > 0 else None


@dataclass(frozen=True)
class Source:
    uuid: str
    label: str
    name: str | None = None
    probe: nvml.Probe | None = None
    shares_host: bool = False
    error: str | None = None
    memory_id: str | None = None  # equal for MIG slices that share their memory

    def _activity(self) -> Activity:
        now = time.monotonic()
        read_at, activity = _activities.get(self.uuid, (-math.inf, Activity()))
        if now - read_at < _REUSED_S:
            return activity
        if self.probe:
            activity = self.probe.activity()
        elif self.uuid == CPU:
            load = _cpu_load()
            activity = Activity(load if now - read_at < _LONGEST_CPU_MEAN_S else None)
        _activities[self.uuid] = now, activity
        return activity

    def read(self, previous: Reading | None = None) -> Reading | None:
        """Return None for no answer. If use has not changed, reuse `previous`'s own share."""
        if self.uuid == CPU or self.shares_host:
            ram = host.memory()
            own = None if self.shares_host else ram.own
            kind = "shared" if self.shares_host else "limited" if ram.limited else "host"
            sizes = ram.total, ram.used, ram.free
            return Reading(time.time(), *sizes, own, own is not None, kind, self._activity())
        memory = self.probe.memory() if self.probe else None
        if self.probe is None or memory is None:
            return None
        kind, key = "shared" if memory.shared else "gpu", (os.getpid(), self.uuid)
        sizes = memory.total, memory.used, memory.free
        if (last := _listings.get(key)) and 0 <= time.time() - last.time < _REUSED_S:
            previous = last
        if previous and previous.used == memory.used:  # listing processes is the costly part
            share = previous.own, previous.listed
            return Reading(time.time(), *sizes, *share, kind, self._activity())
        mine = [p.memory for p in self.probe.processes() or () if p.pid == os.getpid()]
        share = mine[0] if mine else None, bool(mine)
        reading = _listings[key] = Reading(time.time(), *sizes, *share, kind, self._activity())
        return reading


HOST = Source(CPU, CPU, "Host RAM")


def _source(gpu: Gpu, probe: nvml.Probe | None) -> Source:
    uuid = gpu.uuid or f"unknown-{gpu.label}"
    return Source(uuid, gpu.label, gpu.name, probe, gpu.memory_shared, gpu.error, gpu.memory_id)


def discover() -> tuple[list[Source], str | None]:
    """Return every GPU, and the driver's trouble if it has any."""
    try:
        probes = nvml.probes()
        if not probes:
            return [_source(gpu, None) for gpu in discovery.all_gpus()], None
    except DriverError as error:
        log.debug("listing the GPUs failed")
        return [], str(error)
    return [_source(probe.gpu, probe) for probe in probes if not probe.gpu.mig_parent], None


def choose(gpus: Sequence[Source], state: CudaState) -> list[Source]:
    """Return the devices that matter to this process: its GPUs, or else the host."""
    wanted = state.wanted()
    sharing: dict[str, Source] = {}  # slices that share memory each report all of it
    for gpu in gpus:
        if wanted is None or gpu.uuid in wanted:
            memory = gpu.memory_id or gpu.uuid
            if memory not in sharing or gpu.uuid in state.contexts:
                sharing[memory] = gpu
    chosen = list(sharing.values())
    missing = [uuid for uuid in wanted or () if all(gpu.uuid != uuid for gpu in gpus)]
    for uuid in missing:
        label = uuid.removeprefix("GPU-")[:8]
        chosen.append(Source(uuid, label, error="the driver does not list it"))
    return chosen if chosen and not state.pools_on(CPU) else [*chosen, HOST]


def own_share(reading: Reading, may_have_context: bool) -> int | None:
    """Return 0 if this process is surely not on the device. In a container it is never listed."""
    return reading.own if reading.listed or may_have_context else 0
