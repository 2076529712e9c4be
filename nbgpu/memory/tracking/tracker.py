"""Measures a block of code, and joins what each library and the driver say about it."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from nbgpu import frameworks, log, quiet
from nbgpu.errors import DriverError, UsageError
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.pools import PeakWatch, Pooled
from nbgpu.frameworks.timing import Timed
from nbgpu.hardware import contexts, cuda
from nbgpu.hardware.interruptible import on_helper_thread
from nbgpu.lines import users_frame
from nbgpu.memory.tracking.by_line import PROCESS, LineMemory, LineProfile, LiveMemory
from nbgpu.memory.tracking.change import DeviceChange, FailedRequest, MemoryChange, failed_request
from nbgpu.memory.tracking.peaks import Levels, combine, pool_levels, resident_record
from nbgpu.monitor.cuda_state import CudaState, read_cuda_state, read_pools
from nbgpu.monitor.history import HISTORY
from nbgpu.monitor.sources import HOST, Reading, Source, choose
from nbgpu.monitor.usage import DeviceMemory, discover_if_wanted, measure

_POLL_S = 0.02
_KEEP_UP_S = 0.01
_KEEP_UP_BY_LINE_S = 0.002
_SLEEP_PER_COST = 100  # the poller sleeps this many times as long as it works
_RECORD_S = 0.25


def _repeat(
    stack: ExitStack, name: str, job: Callable[[], None], pause: Callable[[float], float]
) -> None:
    """Run a job on a thread until the stack closes. `pause` is told what the last run cost."""
    done = threading.Event()

    def run() -> None:
        cost = 0.0
        while not done.wait(pause(cost)):
            began = time.thread_time()
            with quiet.background_turn() as allowed, log.suppressed(name):
                if allowed:
                    job()
            cost = time.thread_time() - began

    thread = threading.Thread(target=run, name=name, daemon=True)
    # Before it starts, as Ctrl-C may come at any point.
    stack.callback(lambda: thread.join(1) if thread.is_alive() else None)
    stack.callback(done.set)
    thread.start()


class _Poller:
    """Samples what has no peak counter. It finds lower bounds, since it can miss a spike."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.own: Counter[str] = Counter()
        self.pools: Counter[tuple[str, str]] = Counter()
        self._sources = sources
        self._latest: dict[str, Reading | None] = {}
        self._recorded, self._resident_record = time.time(), resident_record()

    def finish(self) -> None:
        if (record := resident_record()) > self._resident_record:  # so it was set just now
            self.own[CPU] = max(self.own[CPU], record)

    def poll(self) -> None:
        for pool in read_pools(only=lambda adapter: adapter.can_poll()):
            key = pool.framework, pool.device
            self.pools[key] = max(self.pools[key], pool.in_use)
        record = time.time() - self._recorded >= _RECORD_S
        for source in self._sources:
            reading = self._latest[source.uuid] = source.read(self._latest.get(source.uuid))
            if reading and reading.own is not None:
                higher = reading.own > self.own[source.uuid]
                self.own[source.uuid] = max(self.own[source.uuid], reading.own)
                if record or higher:
                    HISTORY.add(source, reading)
                    self._recorded = reading.time


def _wait_for_queued_work(failures: dict[str, str]) -> None:
    """Queued work may yet allocate, as JAX's does, or free. If it has failed, that is noted."""

    def wait(adapter: Timed) -> None:
        if waiter := adapter.waiter():
            on_helper_thread(waiter.wait) if waiter.blocks_interrupt else waiter.wait()

    def streams() -> list[int]:
        current = frameworks.ask(frameworks.loaded(Timed), lambda adapter: adapter.current_stream())
        return [stream for stream in current.values() if stream is not None]

    frameworks.ask(frameworks.loaded(Timed), wait, failures)
    with log.suppressed("waiting for the GPU", DriverError, contexts.CaptureOpenError):
        if driver := cuda.started():
            contexts.wait_for_all(driver, streams, [])


def _change(
    before: DeviceMemory | None, after: DeviceMemory, by_pool: dict[str, Levels], polled: int
) -> DeviceChange | None:
    start = before.own if before else None
    moved = None if start is None or after.own is None else after.own - start
    if by_pool:
        levels = combine(list(by_pool.values()))
    elif start is not None and after.own is not None:
        levels = Levels(start, after.own, max(start, after.own, polled), exact=False)
    else:
        return None
    figures = levels.start, levels.end - levels.start, levels.peak, levels.exact
    return DeviceChange(after.uuid, after.label, *figures, tuple(by_pool), moved)


def _by_line(change: MemoryChange, profile: LineProfile) -> MemoryChange:
    """Take each device's figures from its ledger, so that they agree with the lines."""
    devices, keys, notes = [], [], change.notes
    for device in change.devices:
        key, ledger = device.uuid, profile.ledgers.get(device.uuid)
        if key == CPU and PROCESS in profile.ledgers and not (ledger and ledger.moved):
            key, ledger = PROCESS, profile.ledgers[PROCESS]
        if ledger is None or not (device.libraries or device.uuid == CPU):
            devices.append(device)
            continue
        keys.append(key)
        used = [name for name, size in ledger.levels.items() if size or name in ledger.moved]
        same = key != PROCESS and device.libraries
        devices.append(
            replace(
                device,
                start=ledger.start,
                delta=ledger.level - ledger.start,
                peak=max(ledger.peak, device.peak) if same else ledger.peak,
                exact=ledger.exact,
                libraries=() if key == PROCESS else tuple(used) or device.libraries,
                curve=tuple(ledger.curve.points),
            )
        )
    if not keys:
        return replace(change, notes=(*notes, "No library with a memory pool used the GPU."))
    notes += tuple(
        f"{name}'s profiler was in use, so its arrays on the CPU could not be followed."
        for name in profile.unseen_on_host
    )
    if not profile.complete:
        notes += ("A debugger or tracer took over, so later lines were not told apart.",)
    return MemoryChange(tuple(devices), profile.lines(keys), profile.at_peak(keys), notes=notes)


class MemoryTracker:
    """A context manager. Its figures can be read once the block has ended.

    `lines` follows the `with` block line by line, or the code that runs in `namespace`.
    `passive` leaves out all that would change a timing: hooks on allocators, and waits.
    """

    def __init__(
        self, *, lines: bool = False, namespace: dict[str, Any] | None = None, passive: bool = False
    ) -> None:
        self._by_line, self._namespace, self._passive = lines, namespace, passive
        self._result: MemoryChange | None = None
        self._watching, self._threads, self._following = ExitStack(), ExitStack(), ExitStack()
        self._open = False

    def __enter__(self) -> "MemoryTracker":
        if self._open:
            raise UsageError("This tracker is in use. Call `track_memory()` for each block.")
        try:
            self._start()
        except BaseException:
            self._close()
            raise
        return self

    def _start(self) -> None:
        self._result, self._profile = None, None
        self._failures: dict[str, str] = {}
        self._watches: dict[Pooled, PeakWatch] = {}
        if not self._passive:
            _wait_for_queued_work(self._failures)
        self._first = first = read_cuda_state()
        self._gpus, _ = discover_if_wanted(first)
        sources = choose(self._gpus, first)
        self._before = {device.uuid: device for device in measure(sources, first)}
        self._poller = _Poller(sources)
        for adapter in () if self._passive else frameworks.loaded(Pooled):
            self._watch(adapter)
        if self._by_line:
            self._profile = LineProfile(self._watches, self._watch, first.pools, self._failures)
            if HOST in sources:
                self._profile.watch_host(self._watching)
        threads, pause = self._threads, _KEEP_UP_BY_LINE_S if self._by_line else _KEEP_UP_S
        _repeat(
            threads, "nbgpu-peak", self._poller.poll, lambda c: max(_POLL_S, c * _SLEEP_PER_COST)
        )
        if self._watches or self._profile:
            _repeat(threads, "nbgpu-allocations", self._keep_up, lambda _: pause)
        self._open = True
        if self._profile:
            where = users_frame() if self._namespace is None else self._namespace
            self._following.enter_context(self._profile.follow(where))

    def _watch(self, adapter: Pooled) -> None:
        try:
            if watch := self._watching.enter_context(adapter.watch_peak()):
                self._watches[adapter] = watch
        except Exception as error:
            frameworks.record_failure(adapter, error, self._failures)

    def _keep_up(self) -> None:
        for watch in list(self._watches.values()):
            watch.keep_up()
        if self._profile:
            self._profile.keep_up()

    def _close(self) -> None:
        self._open = False
        with self._watching, self._threads:
            self._following.close()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if not self._open:
                return
            try:
                self._following.close()
                if not self._passive and not isinstance(error, KeyboardInterrupt):
                    _wait_for_queued_work(self._failures)
            finally:
                self._threads.close()
                self._finish(error)
        finally:
            self._close()

    def _finish(self, error: BaseException | None) -> None:
        try:
            self._watching.close()
        except Exception:  # a device fault must not hide the block's own error
            log.debug("reading a peak failed")
            for watch in self._watches.values():
                watch.exact = False
        self._poller.finish()
        last = read_cuda_state()
        self._failures.update(last.failures)
        by_pool = {pool.device: self._levels(pool.device, last) for pool in last.pools}
        chosen = choose(self._gpus, last)
        chosen += [HOST] if by_pool.get(CPU) and HOST not in chosen else []
        changes = [
            _change(self._before.get(d.uuid), d, by_pool.get(d.uuid, {}), self._poller.own[d.uuid])
            for d in measure(chosen, last)
        ]
        known = [change for change in changes if change]
        used = [change for change in known if change.peak or change.libraries]
        notes = tuple(f"{name} failed: {why}" for name, why in self._failures.items())
        # Untouched GPUs say nothing, unless no device is unknown and none was touched.
        self._result = MemoryChange(tuple(used or (known if all(changes) else ())), notes=notes)
        profile, self._profile = self._profile, None
        if profile:
            with log.suppressed("adding up the lines"):
                profile.finish(last.pools)
                failed = failed_request(error, profile.hits)
                self._result = replace(_by_line(self._result, profile), failed=failed)
        self._watches = {}

    def _levels(self, device: str, last: CudaState) -> dict[str, Levels]:
        """Return the levels of each library whose pool held anything on the device."""
        earlier = {pool.framework: pool for pool in self._first.pools if pool.device == device}
        watches = {adapter.name: watch for adapter, watch in self._watches.items()}
        by_pool = {}
        for pool in last.pools:
            if pool.device == device:
                name, before = pool.framework, earlier.get(pool.framework)
                polled = self._poller.pools[name, device]
                levels = pool_levels(before, pool, watches.get(name), polled)
                if levels.peak or pool.reserved or (before and before.reserved):
                    by_pool[name] = levels
        return by_pool

    @property
    def result(self) -> MemoryChange:
        if self._result is None:
            raise UsageError("The figures are ready once the `with` block has ended.")
        return self._result

    @property
    def delta(self) -> int | None:
        return self.result.delta

    @property
    def peak(self) -> int | None:
        return self.result.peak

    @property
    def exact(self) -> bool:
        return self.result.exact

    @property
    def devices(self) -> tuple[DeviceChange, ...]:
        return self.result.devices

    @property
    def lines(self) -> tuple[LineMemory, ...]:
        return self.result.lines

    @property
    def at_peak(self) -> tuple[LiveMemory, ...]:
        return self.result.at_peak

    @property
    def failed(self) -> FailedRequest | None:
        return self.result.failed

    @property
    def notes(self) -> tuple[str, ...]:
        return self.result.notes

    def __repr__(self) -> str:
        return str(self._result or "Memory is being tracked.")

    def _repr_html_(self) -> str | None:
        return self._result._repr_html_() if self._result else None


def track_memory(*, lines: bool = False) -> MemoryTracker:
    """Measure how this process's device memory changes over a `with` block, and its peak.

    With `lines`, also measure each line of the block and of the notebook's or script's functions
    that it calls. The value of the `with` statement has the attributes of a `MemoryChange` once
    the block has ended, even by an error, and raises UsageError before that.

    Queued work is waited for. Other processes do not count, and no counter is reset.
    """
    return MemoryTracker(lines=lines)
