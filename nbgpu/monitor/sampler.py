"""Joins the driver's latest readings with what the libraries said when the last cell ended."""

import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass

from nbgpu.frameworks.pools import PoolStats
from nbgpu.hardware import claim
from nbgpu.monitor.cuda_state import cached, in_use, read_cuda_state
from nbgpu.monitor.explainer import Explainer, Explanation
from nbgpu.monitor.history import LONGEST_HOLD_S
from nbgpu.monitor.ownership import SMALLEST_CONTEXT, Ownership
from nbgpu.monitor.readers import Device, Finder, Readers
from nbgpu.monitor.sources import Reading, Source, choose
from nbgpu.monitor.usage import DeviceMemory, describe, explain


@dataclass(frozen=True)
class Sampled:
    memory: DeviceMemory
    time: float | None  # of the reading, if there ever was one
    stale: bool = False
    bound: bool = False
    load: int | None = None


@dataclass(frozen=True)
class Snapshot:
    time: float
    devices: tuple[Sampled, ...]
    cell_running: bool = False
    note: str | None = None
    pools_time: float | None = None  # when the libraries were asked for "in use" and "cached"
    explanations: tuple[Explanation, ...] = ()


class Sampler:
    """Its threads run until `threads` closes."""

    def __init__(self, threads: ExitStack) -> None:
        self.cuda = read_cuda_state()  # as the last cell left it
        self.cost = 0.0  # processor seconds of a round
        self._pools_time = time.time()
        self._own_with_pools: dict[str, int | None] = {}  # this process's share at that time
        self._cell_running = False
        self._ownership, self._explainer = Ownership(), Explainer(threads)
        self._finder, self._readers = Finder(threads), Readers(threads)
        self._devices: dict[str, Device] = {}
        self._round = threading.Lock()

    def sample(self) -> None:
        """Take a round of readings. Any thread may."""
        with self._round:
            began = time.thread_time()
            if self.cuda.wanted() != ():
                self._finder.update(any(device.stale for device in self._devices.values()))
            devices = list(map(self._device, self._sources()))
            spent = self._readers.read(devices)
            fresh = {d.source.uuid: d.latest for d in devices if d.latest and not d.stale}
            self._explainer.observe(fresh, time.time())
            self.cost = (self.cost + spent + time.thread_time() - began) / 2

    def _sources(self) -> list[Source]:
        if self._finder.gpus is None and self.cuda.wanted() != ():
            return []
        return choose(self._finder.gpus or [], self.cuda)

    def _device(self, source: Source) -> Device:
        device = self._devices.get(source.uuid) or Device(source, self._ownership.settle)
        device.source, self._devices[source.uuid] = source, device
        return device

    def _latest(self) -> dict[str, Reading]:
        return {uuid: d.latest for uuid, d in list(self._devices.items()) if d.latest}

    def cell_began(self, cell: str) -> None:
        latest = self._latest()
        self._ownership.cell_began({uuid: found.used for uuid, found in latest.items()})
        self._explainer.cell_began(cell, latest)
        self._cell_running = True

    def refresh(self) -> None:
        """Ask the libraries too, and take a round. Call this between cells, on their thread."""
        self.cuda = read_cuda_state()
        self._ownership.cell_ended(self.cuda.contexts)
        self._explainer.cell_ended(time.time())
        self.sample()
        self._own_with_pools = {uuid: found.own for uuid, found in self._latest().items()}
        self._pools_time, self._cell_running = time.time(), False

    def snapshot(self) -> Snapshot:
        now, running, devices = time.time(), self._cell_running, []
        for source in self._sources():
            device, bound = self._devices.get(source.uuid), source.uuid in (claim.bound() or ())
            if device and (reading := device.latest):
                # A running cell changes the pools, which only its own thread may ask.
                memory = describe(source, reading, [] if running else self._pools(source, reading))
                stale = device.stale or now - reading.time > LONGEST_HOLD_S
                devices.append(Sampled(memory, reading.time, stale, bound, reading.activity.load))
            else:
                devices.append(Sampled(describe(source, None, []), None, bound=bound))
        trouble = self._finder.trouble if devices else "Waiting for the NVIDIA driver to answer."
        note, explanations = explain(trouble, self.cuda), self._explainer.explanations()
        return Snapshot(now, tuple(devices), running, note, self._pools_time, explanations)

    def _pools(self, source: Source, reading: Reading) -> list[PoolStats]:
        """Return the pools as the last cell left them, unless a thread has visibly changed them."""
        pools, before = self.cuda.pools_on(source.uuid), self._own_with_pools.get(source.uuid)
        if reading.own is None or before is None:
            changed = in_use(pools) + (cached(pools) or 0) > reading.used
        else:
            changed = abs(reading.own - before) > SMALLEST_CONTEXT
        return [] if changed else pools
