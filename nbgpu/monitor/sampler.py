"""Reads the devices in the background. These threads make no CUDA call and never print."""

import contextvars
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from nbgpu import log, quiet
from nbgpu.frameworks.pools import PoolStats
from nbgpu.hardware import claim, cuda
from nbgpu.monitor.cuda_state import cached, in_use, read_cuda_state
from nbgpu.monitor.history import HISTORY, LONGEST_HOLD_S
from nbgpu.monitor.sources import Reading, Source, choose, discover, own_share
from nbgpu.monitor.usage import DeviceMemory, describe, explain
from nbgpu.units import MIB

_BUSY_S, _IDLE_S, _LONGEST_S = 0.25, 1.0, 2.5  # between rounds
_BUSY_SHARE, _IDLE_SHARE = 0.005, 0.0005  # of a core: rounds are spaced to fit, within those limits
_BUSY_AFTER_S = 2  # how long the faster rate lasts after a cell or a click
_READ_TIMEOUT_S, _DISCOVERY_TIMEOUT_S = 0.5, 2.0
_RECENT_S, _CHECK_TIMEOUT_S = 0.5, 0.02  # see Sampler._current
_STALE_S = 2  # a device that takes longer to answer is marked as stale
_FULL_READ_S, _REDISCOVER_S = 5, 10
_SMALLEST_CONTEXT = 32 * MIB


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


class BackgroundJob:
    """Runs `job` on request on its own thread, so that a hung driver call blocks nobody else."""

    def __init__(self, name: str, job: Callable[[], None]) -> None:
        self.cost = 0.0  # processor seconds of the last run
        self._job = job
        self._requested_at = 0.0
        self._stopping = False
        self._wanted, self._idle = threading.Event(), threading.Event()
        self._idle.set()
        # A pool's threads would be joined at exit, which a hung driver call would block.
        self._thread = threading.Thread(target=self._run, name=f"nbgpu-{name}", daemon=True)
        self._thread.start()

    @property
    def busy_for(self) -> float:
        return 0 if self._idle.is_set() else time.monotonic() - self._requested_at

    def request(self) -> None:
        if self._idle.is_set():
            self._requested_at = time.monotonic()
            self._idle.clear()
            self._wanted.set()

    def wait(self, timeout: float) -> None:
        """Wait for the run. The timeout counts from its start, so a hung run delays only once."""
        self._idle.wait(max(0, self._requested_at + timeout - time.monotonic()))

    def stop(self, timeout: float = 0.5) -> None:
        self._stopping = True
        self._wanted.set()
        self._thread.join(max(0, timeout - self.busy_for))

    def _run(self) -> None:
        while self._wanted.wait():
            self._wanted.clear()
            if self._stopping:
                return
            began = time.thread_time()
            with quiet.background_turn() as allowed, log.suppressed(self._thread.name):
                if allowed:
                    self._job()
            self.cost = time.thread_time() - began
            self._idle.set()


class Ownership:
    """Decides this process's share of a GPU during a cell, when CUDA may not be asked.

    In a container the driver lists the host's process ids. There, memory that appears during a
    cell may be a new context of ours, so its owner is unknown until the cell ends.
    """

    def __init__(self) -> None:
        self._contexts: Collection[str] = ()
        self._used_before_cell: Mapping[str, int] | None = None  # None between cells
        self._pids_match = False
        self._doubted_since: dict[str, float] = {}

    def cell_began(self, used: Mapping[str, int]) -> None:
        self._used_before_cell = used

    def cell_ended(self, contexts: Collection[str]) -> bool:
        """Return whether any owner was in doubt during the cell."""
        self._contexts, self._used_before_cell = contexts, None
        doubted = bool(self._doubted_since)
        self._resolve(still_unknown=contexts)
        return doubted

    def _resolve(self, still_unknown: Collection[str]) -> None:
        doubts, self._doubted_since = self._doubted_since, {}
        for uuid, since in list(doubts.items()):
            if uuid not in still_unknown:
                HISTORY.disown(uuid, since)

    def _in_doubt(self, uuid: str, reading: Reading) -> bool:
        before = self._used_before_cell
        if before is None or self._pids_match or reading.listed:
            return False
        return reading.used - before.get(uuid, 0) > _SMALLEST_CONTEXT and bool(cuda.loaded())

    def settle(self, source: Source, reading: Reading) -> Reading:
        if source.probe and reading.listed and not self._pids_match:
            self._pids_match = True
            self._resolve(still_unknown=())
        known = source.uuid in self._contexts
        if doubt := not known and self._in_doubt(source.uuid, reading):
            self._doubted_since.setdefault(source.uuid, reading.time)
        return reading._replace(own=own_share(reading, known or doubt))


class Reader:
    """Reads one device, so that a slow GPU delays no other. `settle` adds our share."""

    def __init__(self, source: Source, settle: Callable[[Source, Reading], Reading]) -> None:
        self.source = source
        self.latest: Reading | None = None
        self._settle = settle
        self._raw: Reading | None = None
        self._full_read_at = 0.0
        self._failed = False
        self.job = BackgroundJob(f"reader-{source.label}", self._read)

    @property
    def stale(self) -> bool:
        return self._failed or self.job.busy_for > _STALE_S

    def is_current(self) -> bool:
        """Return whether the latest reading is recent and the GPU's use has not changed since."""
        latest, probe = self.latest, self.source.probe
        if not (latest and probe) or self.stale or time.time() - latest.time > _RECENT_S:
            return False
        memory = probe.memory()
        return memory is not None and memory.used == latest.used

    def _read(self) -> None:
        if time.monotonic() - self._full_read_at > _FULL_READ_S:
            self._raw, self._full_read_at = None, time.monotonic()
        asked = time.time()
        try:
            self._raw = self.source.read(self._raw)
        except Exception:
            log.debug("reading device %s failed", self.source.label)
            self._raw = None
        self._failed = self._raw is None or self._raw.time - asked > _STALE_S
        if self._raw:
            self.latest = self._settle(self.source, self._raw)
            HISTORY.add(self.source, self.latest)


def _await(readers: list[Reader]) -> None:
    for reader in readers:
        reader.job.wait(0 if reader.stale else _READ_TIMEOUT_S)


class Sampler:
    """Calls `after_round` on its own thread after each round of readings."""

    def __init__(self, after_round: Callable[[], None]) -> None:
        self._after_round = after_round
        self._cuda = read_cuda_state()
        self._pools_time = time.time()
        self._own_with_pools: dict[str, int | None] = {}  # this process's share at that time
        self._cell_running = self._resting = False
        self._busy_until = 0.0
        self._ownership = Ownership()

        self._gpus: list[Source] | None = None
        self._trouble: str | None = None
        self._discovered_at = 0.0
        self._readers: dict[str, Reader] = {}
        self._lock = threading.Lock()
        self._stopping = False
        self._wake = threading.Event()
        self._finder = BackgroundJob("discovery", self._discover)
        self._checker = BackgroundJob("check", self._check)
        self._checked: Collection[str] = ()
        # ipykernel 7.0 lets a thread set a widget's value only in a cell's context.
        run = contextvars.copy_context().run
        self._thread = threading.Thread(
            target=run, args=[self._run], name="nbgpu-sampler", daemon=True
        )

    @property
    def contexts(self) -> frozenset[str]:
        """The GPUs on which this process had a context when the last cell ended."""
        return self._cuda.contexts

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(1)
        for job in (
            *(reader.job for reader in self._readers.values()),
            self._finder,
            self._checker,
        ):
            job.stop()

    def rest(self) -> None:
        """Take no more rounds until `wake`."""
        self._resting = True
        HISTORY.interrupt()

    def wake(self) -> None:
        """Sample at the faster rate for a moment."""
        slow = self._resting or time.monotonic() > self._busy_until
        self._resting, self._busy_until = False, time.monotonic() + _BUSY_AFTER_S
        if slow:
            self._wake.set()

    def cell_began(self) -> None:
        latest = {uuid: reader.latest for uuid, reader in list(self._readers.items())}
        self._ownership.cell_began({uuid: found.used for uuid, found in latest.items() if found})
        self._cell_running = True

    def refresh(self) -> None:
        """Ask the libraries too, and take a round. Call this between cells, on their thread."""
        before, self._cuda, self._cell_running = self._cuda, read_cuda_state(), False
        doubted = self._ownership.cell_ended(self._cuda.contexts)
        _await(list(self._readers.values()))  # a reading under way may miss the cell's last step
        same_owners = not doubted and self._cuda.contexts == before.contexts
        self._round(skip=self._current() if same_owners else ())
        latest = {uuid: reader.latest for uuid, reader in list(self._readers.items())}
        self._own_with_pools = {uuid: found.own for uuid, found in latest.items() if found}
        self._pools_time = time.time()

    def _check(self) -> None:
        readers = [self._readers.get(source.uuid) for source in self._sources()]
        self._checked = {each.source.uuid for each in readers if each and each.is_current()}

    def _current(self) -> Collection[str]:
        """Return the GPUs whose latest reading still holds.

        One thread asks them all, since waking a thread for each would slow Run All down.
        """
        if len(self._readers) < 2 or self._checker.busy_for:
            return ()
        self._checked = ()
        self._checker.request()
        self._checker.wait(_CHECK_TIMEOUT_S)
        return self._checked

    def snapshot(self) -> Snapshot:
        now, running, devices = time.time(), self._cell_running, []
        for source in self._sources():
            reader, bound = self._readers.get(source.uuid), source.uuid in (claim.bound() or ())
            if reader and (reading := reader.latest):
                # A running cell changes the pools, which only its own thread may ask.
                memory = describe(source, reading, [] if running else self._pools(source, reading))
                stale = reader.stale or now - reading.time > LONGEST_HOLD_S
                devices.append(Sampled(memory, reading.time, stale, bound, reading.activity.load))
            else:
                devices.append(Sampled(describe(source, None, []), None, bound=bound))
        trouble = self._trouble if devices else "Waiting for the NVIDIA driver to answer."
        return Snapshot(
            now, tuple(devices), running, explain(trouble, self._cuda), self._pools_time
        )

    def _pools(self, source: Source, reading: Reading) -> list[PoolStats]:
        """Return the pools as the last cell left them, unless a thread has visibly changed them."""
        pools, before = self._cuda.pools_on(source.uuid), self._own_with_pools.get(source.uuid)
        if reading.own is None or before is None:
            changed = in_use(pools) + (cached(pools) or 0) > reading.used
        else:
            changed = abs(reading.own - before) > _SMALLEST_CONTEXT
        return [] if changed else pools

    def _sources(self) -> list[Source]:
        if self._gpus is None and self._cuda.wanted() != ():
            return []
        return choose(self._gpus or [], self._cuda)

    def _discover(self) -> None:
        found, self._trouble = discover()
        # A GPU that has been lost has no UUID to give, so it keeps the one it had.
        known = {gpu.label: gpu for gpu in self._gpus or ()}
        merged = [known.get(gpu.label, gpu) if gpu.error else gpu for gpu in found]
        self._gpus = merged or list(known.values())

    def _find_gpus(self) -> None:
        ailing = self._trouble or any(reader.stale for reader in list(self._readers.values()))
        due = time.monotonic() - self._discovered_at > _REDISCOVER_S
        if self._cuda.wanted() != () and (self._gpus is None or (ailing and due)):
            self._discovered_at = time.monotonic()
            self._finder.request()
            self._finder.wait(_DISCOVERY_TIMEOUT_S if self._gpus is None else 0)

    def _round(self, skip: Collection[str] = ()) -> list[Reader]:
        self._find_gpus()
        readers = []
        with self._lock:
            for source in [] if self._stopping else self._sources():
                if source.uuid not in self._readers:
                    self._readers[source.uuid] = Reader(source, self._ownership.settle)
                reader = self._readers[source.uuid]
                reader.source = source
                if source.uuid not in skip:
                    reader.job.request()
                    readers.append(reader)
        _await(readers)
        return readers

    def _period(self, cost: float) -> float:
        if self._cell_running or time.monotonic() < self._busy_until:
            return min(max(_BUSY_S, cost / _BUSY_SHARE), _LONGEST_S)
        return min(max(_IDLE_S, cost / _IDLE_SHARE), _LONGEST_S)

    def _run(self) -> None:
        cost, finished = 0.0, time.monotonic()
        while not self._stopping:
            remaining = finished + self._period(cost) - time.monotonic()
            if self._resting or remaining > 0:
                self._wake.wait(None if self._resting else remaining)
                self._wake.clear()
                continue
            began = time.thread_time()
            with quiet.background_turn() as allowed, log.suppressed("a round of sampling"):
                if allowed:
                    spent = sum(reader.job.cost for reader in self._round())
                    cost = (cost + spent + time.thread_time() - began) / 2
                else:
                    HISTORY.interrupt()
            with quiet.background_turn() as still_allowed, log.suppressed("drawing the panel"):
                if allowed and still_allowed:
                    self._after_round()
            finished = time.monotonic()
