"""Measures a block of code: tells a ledger what each library and the driver say about it."""

import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from nbgpu import frameworks, log, quiet
from nbgpu.analysis.ledger import PROCESS, Key, Ledger
from nbgpu.errors import DeviceError, UsageError
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.pools import PeakWatch, Pooled, PoolStats
from nbgpu.memory.change import DeviceChange, MemoryChange
from nbgpu.memory.process import resident, resident_record
from nbgpu.monitor.cuda_state import read_cuda_state, read_pools
from nbgpu.monitor.history import HISTORY
from nbgpu.monitor.sources import HOST, Reading, choose
from nbgpu.monitor.usage import DeviceMemory, discover_if_wanted, measure
from nbgpu.record.setup import read_setup
from nbgpu.record.source import packages
from nbgpu.record.wait import QUEUED, wait
from nbgpu.units import parse_steps

if TYPE_CHECKING:
    from nbgpu.memory.by_line import ByLine

_POLL_S = 0.02
_SLEEP_PER_COST = 100  # the time between two readings, against that of one
_RECORD_S = 0.25


def _process(devices: Iterable[DeviceMemory]) -> list[PoolStats]:
    """Return all that this process holds on each device, as one more pool."""
    return [
        resident() if device.uuid == CPU else PoolStats(PROCESS, device.uuid, device.own, None)
        for device in devices
        if device.own is not None
    ]


class MemoryTracker:
    """A context manager, which has the attributes of its `result` once the block has ended.

    With `lines` it also takes the peak apart.
    `passive` leaves out all that would change a timing: hooks on allocators, and waits.
    `reading` is entered for the time that the lines take to add up.
    """

    def __init__(
        self,
        lines: "ByLine | None" = None,
        *,
        passive: bool = False,
        reading: AbstractContextManager[None] | None = None,
    ) -> None:
        self._lines, self._passive, self._reading = lines, passive, reading or nullcontext()
        self._result: MemoryChange | None = None
        self._watching, self._polling = ExitStack(), ExitStack()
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
        self._result = None
        self._failures: dict[str, str] = {}
        self._watches: dict[Pooled, PeakWatch | None] = {}
        self._wait()
        first = read_cuda_state()
        self._gpus, _ = discover_if_wanted(first)
        self._sources = choose(self._gpus, first)
        pools = [*first.pools, *_process(measure(self._sources, first))]
        self._ledger, self._known = Ledger(pools), {pool.key for pool in pools}
        self._latest: dict[str, Reading | None] = {}
        self._next_poll = self._recorded = time.time()
        self._watch()
        quiet.repeat(self._polling, "nbgpu-peak", self._poll, _POLL_S)
        self._open = True
        if self._lines:
            self._lines.start(self._watching, pools, self._watch, on_host=HOST in self._sources)

    def _wait(self) -> None:
        """Queued work may yet allocate, as JAX's does, or free. If it has failed, that is noted."""
        if not self._passive:
            try:
                self._failures |= wait(QUEUED).failures
            except DeviceError as error:
                self._failures["Queued work"] = str(error)

    def _watch(self) -> dict[Pooled, PeakWatch | None]:
        """Start a watch for each library that has none, and return them all."""
        new = [each for each in frameworks.loaded(Pooled) if each not in self._watches]
        if new and not self._passive:
            enter = self._watching.enter_context
            self._watches |= dict.fromkeys(new)
            self._watches |= frameworks.ask(new, lambda a: enter(a.watch_peak()), self._failures)
        return self._watches

    def _poll(self) -> None:
        """On another thread: sample what has no watch, and see if a counter has been reset."""
        for watch in filter(None, list(self._watches.values())):
            watch.keep_up()
        if time.time() < self._next_poll:
            return
        began, pools = time.thread_time(), list(read_pools(only=lambda each: each.can_poll()))
        due = time.time() - self._recorded >= _RECORD_S
        for source in self._sources:
            before = self._latest.get(source.uuid)
            reading = self._latest[source.uuid] = source.read(before)
            if reading and reading.own is not None:
                record = resident_record() if source.uuid == CPU else None
                pools.append(PoolStats(PROCESS, source.uuid, reading.own, None, record))
                if due or not before or reading.own > (before.own or 0):
                    HISTORY.add(source, reading)
                    self._recorded = reading.time
        self._ledger.read(pools)
        if self._lines:
            self._lines.sample(pools)
        self._next_poll = time.time() + (time.thread_time() - began) * _SLEEP_PER_COST

    def _close(self) -> None:
        self._open = False
        with self._watching:
            self._polling.close()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with ExitStack() as stack:
            stack.callback(self._close)
            if not self._open:
                return
            if self._lines:
                self._lines.stop()
            stack.callback(self._finish, error)
            if not isinstance(error, KeyboardInterrupt):
                self._wait()

    def _finish(self, error: BaseException | None) -> None:
        self._polling.close()
        ledger, last = self._ledger, read_cuda_state()
        devices = measure(choose(self._gpus, last), last)
        ledger.read([*last.pools, *(process := _process(devices))])
        self._known &= {pool.key for pool in process}
        self._failures |= last.failures
        with self._reading:
            with log.suppressed("reading a peak"):  # it must not hide the block's own error
                self._watching.close()
            for adapter, watch in self._watches.items():
                if watch:
                    ledger.watched(adapter.name, watch)
            keys = self._counted(devices)
            if self._lines:
                keys = self._lines.replay(ledger, keys)
            self._result = self._change(devices, keys)
            if self._lines:
                change = self._lines.explain(self._result, devices, error)
                unused = ledger.splinters if change.failed else ledger.fragments
                self._result = replace(change, fragments=unused(keys))
        self._watches = {}
        self._lines = self._lines and self._lines.again()  # the recording is large

    def _counted(self, devices: Sequence[DeviceMemory]) -> list[Key]:
        """Return each device's pools that were used, or else the process if its share is known."""
        by_device = [
            [(library, uuid) for library in self._ledger.libraries(uuid)]
            or [*self._known & {(PROCESS, uuid)}]
            for uuid in (device.uuid for device in devices)
        ]
        used = [
            keys
            for keys in by_device
            if keys and (keys[0][0] != PROCESS or self._ledger.levels(keys).peak)
        ]
        # Untouched GPUs say nothing, unless no device is unknown and none was touched.
        return [key for keys in used or (by_device if all(by_device) else ()) for key in keys]

    def _change(self, devices: Sequence[DeviceMemory], keys: Collection[Key]) -> MemoryChange:
        ledger, levels, changes = self._ledger, cache(self._ledger.levels), []
        for device in devices:
            if pools := tuple(key for key in keys if key[1] == device.uuid):
                start, end, peak, exact = levels(pools)
                libraries = tuple(library for library, _ in pools if library != PROCESS)
                process = PROCESS, device.uuid
                own = levels((process,)) if process in self._known else None
                own_delta = own.end - own.start if own else None
                figures = start, end - start, peak, exact, libraries, own_delta
                changes.append(
                    DeviceChange(device.uuid, device.label, *figures, ledger.reserved(pools))
                )
        notes = tuple(f"{name} failed: {why}" for name, why in self._failures.items())
        counted = {uuid for _, uuid in keys} - {CPU}
        setup = read_setup(each.name or each.label for each in devices if each.uuid in counted)
        if not changes:
            return MemoryChange((), notes=notes, setup=setup)
        start, end, peak, exact = levels(tuple(keys))
        return MemoryChange(tuple(changes), end - start, peak, exact, notes, setup=setup)

    @property
    def result(self) -> MemoryChange:
        if self._result is None:
            raise UsageError("The figures are ready once the `with` block has ended.")
        return self._result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.result, name)

    def __repr__(self) -> str:
        return str(self._result or "Memory is being tracked.")

    def _repr_html_(self) -> str | None:
        return self._result._repr_html_() if self._result else None


def track_memory(
    *, lines: bool = False, follow: Sequence[str] | str = (), steps: range | str | None = None
) -> MemoryTracker:
    """Measure how this process's device memory changes over a `with` block, and its peak.

    With `lines`, also say what the peak is made of and what leaks, by the lines of your own code
    and of the packages to `follow`. `steps` are those to take apart, as in "20:25".

    The value of the `with` statement has the attributes of a `MemoryChange` once the block has
    ended, even by an error, and raises UsageError before that.

    Queued work is waited for. Other processes do not count, and no counter is reset.
    """
    if not lines:
        if follow or steps is not None:
            raise UsageError("`follow` and `steps` go with `lines=True`.")
        return MemoryTracker()
    from nbgpu.memory.by_line import ByLine

    return MemoryTracker(ByLine(packages(follow), steps=parse_steps(steps)))
