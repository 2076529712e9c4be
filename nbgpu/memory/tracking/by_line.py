"""Memory by line. A step is one run of one line, and every change is tagged with its step.

A library that reports each allocation gives exact figures. The others, and the host's resident
set, are read between steps.
"""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any

from nbgpu import frameworks, log
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.pools import PeakWatch, Pooled, PoolStats
from nbgpu.frameworks.timing import Timed
from nbgpu.hardware import host
from nbgpu.lines import LineFollower, SourceLine
from nbgpu.memory.tracking.ledger import Ledger
from nbgpu.memory.tracking.peaks import pool_levels, resident_record

PROCESS = "process"  # stands for the host's resident set, as a device and as a library
BEFORE = "(allocated earlier)"
_MOST_PENDING = 20_000  # steps or changes that wait to be added up
_ADD_UP_S = 1.0  # a profiler on the host keeps every allocation until it is read
_RESIDENT_NOISE = 256 << 10

_Change = tuple[str, int | None, int]  # library, address and size


@dataclass(frozen=True)
class LineMemory:
    """One line over all its runs, in bytes. It includes the functions that the line calls."""

    number: int
    source: str
    hits: int
    delta: int
    peak: int  # with what was there before
    function: str = ""  # the one that the line stands in
    process_delta: int | None = None  # of the resident set, where the host is measured


@dataclass(frozen=True)
class LiveMemory:
    """Bytes that one line allocated. `number` is None for what was there before the block."""

    source: str
    size: int
    number: int | None = None
    function: str = ""


class LineProfile:
    """`watches` is shared with the tracker, and gains those of libraries that start later."""

    def __init__(
        self,
        watches: dict[Pooled, PeakWatch],
        watch: Callable[[Pooled], None],
        pools: Sequence[PoolStats],
        failures: dict[str, str],
    ) -> None:
        self.ledgers: defaultdict[str, Ledger] = defaultdict(Ledger)
        self.hits: Counter[SourceLine] = Counter()
        self.unseen_on_host: list[str] = []  # the libraries whose profiler was taken
        self._watches, self._watch = watches, watch
        self._host: dict[Pooled, PeakWatch] = {}
        self._lock = threading.RLock()
        self._step, self._added_up = 0, time.monotonic()
        self._stacks: dict[int, tuple[SourceLine, ...]] = {0: ()}
        self._pending: defaultdict[str, defaultdict[int, list[_Change]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._pools = {(pool.framework, pool.device): pool for pool in pools}
        self._adapters, self._failures = frameworks.loaded(Pooled), failures
        self._resident: int | None = None
        self._record = self._sampled = 0
        self._follower: LineFollower | None = None
        for pool in pools:
            self.ledgers[pool.device].open(pool.framework, pool.in_use)
        for each in watches.values():
            each.changes = deque()

    def watch_host(self, stack: ExitStack) -> None:
        """Follow the resident set, and the libraries that keep no pool on the host."""
        self._stack = stack
        self._watch_host(self._adapters)
        self._resident, self._record = host.resident(), resident_record()
        self.ledgers[PROCESS].open(PROCESS, self._resident)
        self.ledgers[PROCESS].exact = False

    def _watch_host(self, adapters: Sequence[Pooled]) -> None:
        enter = self._stack.enter_context
        opened = frameworks.ask(adapters, lambda each: enter(each.watch_host()), self._failures)
        for adapter, watch in opened.items():
            if watch and watch.changes is not None:
                self._host[adapter] = watch
                if not self._step:
                    self.ledgers[CPU].open(adapter.name, sum(c[-1] for c in watch.changes))
                    watch.changes.clear()
                else:
                    watch.changes = deque((self._step, *c[1:]) for c in watch.changes)
                    watch.step = self._step
            elif watch:
                self.unseen_on_host.append(adapter.name)

    def follow(self, where: dict[str, Any] | FrameType) -> LineFollower:
        self._follower = LineFollower(self._on_line, where)
        return self._follower

    def _on_line(self, line: SourceLine | None, starts: bool) -> None:
        with self._lock:
            try:
                self._end_step()
            except Exception:
                log.debug("reading memory after a line failed")
                self._doubt(*self.ledgers)
            callers = self._follower.callers if self._follower else ()
            stack = [caller for caller in callers if caller and caller is not line]
            self._step += 1
            self._stacks[self._step] = (*dict.fromkeys(stack), line) if line else ()
            if line:
                self.hits[line] += starts
            for watch in (*self._watches.values(), *self._host.values()):
                try:
                    watch.mark(self._step)
                except Exception:
                    log.debug("marking a line failed")
                    watch.exact = False

    def _end_step(self) -> None:
        new: list[Pooled] = []
        if (loaded := frameworks.loaded(Pooled)) != self._adapters:
            new = [adapter for adapter in loaded if adapter not in self._adapters]
            self._adapters = loaded
        for adapter in loaded:
            if adapter not in self._watches and adapter.name not in self._failures:
                try:
                    self._read(adapter, new=adapter in new)
                except Exception as error:
                    frameworks.record_failure(adapter, error, self._failures)
        if self._resident is not None:
            self._read_resident(self._resident)
            if new:
                self._watch_host(new)
        late = self._host and time.monotonic() - self._added_up > _ADD_UP_S
        due = late or len(self._stacks) > _MOST_PENDING
        if due and all(watch.can_collect() for watch in self._host.values()):
            self.add_up()

    def _read(self, adapter: Pooled, *, new: bool) -> None:
        """Read a library that does not report its allocations, and see if it can from now on."""
        if adapter.allocates_later and isinstance(adapter, Timed) and (waiter := adapter.waiter()):
            waiter.wait()
        for pool in adapter.pools():
            before = self._pools.get((adapter.name, pool.device))
            if pool != before:
                self._pools[adapter.name, pool.device], new = pool, new or not before
                start, end, peak, exact = pool_levels(before, pool, None, 0)
                self._add_levels(pool.device, adapter.name, start, end, peak)
                if not exact and (peak or pool.reserved):
                    self._doubt(pool.device)
        if new:
            self._watch(adapter)
            if adapter in self._watches:
                self._watches[adapter].changes = deque()

    def _read_resident(self, start: int) -> None:
        end, record = host.resident(), resident_record()
        peak = max(start, end, self._sampled, record if record > self._record else 0)
        self._record, self._sampled = record, 0
        if peak - min(start, end) >= _RESIDENT_NOISE:
            self._resident = end
            self._add_levels(PROCESS, PROCESS, start, end, peak)

    def _add_levels(self, device: str, library: str, start: int, end: int, peak: int) -> None:
        changes = [(library, None, size) for size in (peak - start, end - peak) if size]
        self._pending[device][self._step] += changes

    def _doubt(self, *devices: str) -> None:
        for device in devices:
            self.ledgers[device].exact = False

    def keep_up(self) -> None:
        """On another thread: sample the resident set, and add up what a long line has reported."""
        with self._lock:
            if self._resident is not None:
                self._sampled = max(self._sampled, host.resident())
            waiting = sum(len(watch.changes or ()) for watch in self._watches.values())
            if waiting > _MOST_PENDING and not self._host:
                self.add_up()

    def add_up(self, *, collect: bool = True) -> None:
        """Move all that has been reported into the ledgers, in the order of the steps."""
        movers: defaultdict[tuple[str, int], set[str]] = defaultdict(set)
        for adapter, watch in (*self._watches.items(), *self._host.items()):
            if collect:
                watch.collect()
            while watch.changes:
                step, device, address, size = watch.changes.popleft()
                step = step if step in self._stacks else self._step
                self._pending[device][step].append((adapter.name, address, size))
                movers[device, step].add(adapter.name)
        # The order of two libraries' allocations within one line is not known.
        self._doubt(*(device for (device, _), names in movers.items() if len(names) > 1))
        for device in {*self.ledgers, *self._pending}:
            ledger = self.ledgers[device]
            changes: dict[int, list[_Change]] = self._pending.pop(device, {})
            for step, stack in self._stacks.items():
                ledger.run(stack, changes.get(step, ()))
        self._stacks = {self._step: self._stacks[self._step]}
        self._added_up = time.monotonic()

    def finish(self, pools: Sequence[PoolStats]) -> None:
        """Call this once the watches have closed."""
        with self._lock:
            self.add_up(collect=False)
        if taken_over := [adapter.name for adapter, watch in self._host.items() if not watch.exact]:
            self.unseen_on_host += taken_over
            self.ledgers.pop(CPU, None)
        inexact = {adapter.name for adapter, watch in self._watches.items() if not watch.exact}
        for pool in pools:
            ledger = self.ledgers[pool.device]
            if missed := pool.in_use - ledger.levels[pool.framework]:
                ledger.run((), [(pool.framework, None, missed)])
            if missed or pool.framework in inexact:
                ledger.exact = False

    @property
    def complete(self) -> bool:
        return self._follower is not None and self._follower.complete

    def lines(self, devices: Sequence[str]) -> tuple[LineMemory, ...]:
        """Return the block's own lines in order, then those of functions from other cells."""
        ledgers = [self.ledgers[device] for device in devices]
        process = self.ledgers.get(PROCESS) if CPU in devices else None
        files = list(dict.fromkeys(line.file for line in self.hits))
        return tuple(
            LineMemory(
                line.number,
                line.source,
                self.hits[line],
                sum(ledger.deltas[line] for ledger in ledgers),
                sum(ledger.peaks[line] for ledger in ledgers),
                line.function,
                process.deltas[line] if process else None,
            )
            for line in sorted(self.hits, key=lambda line: (files.index(line.file), line.number))
        )

    def at_peak(self, devices: Sequence[str]) -> tuple[LiveMemory, ...]:
        sizes: Counter[SourceLine | None] = Counter()
        for device in devices:
            sizes.update(self.ledgers[device].at_peak)
        return tuple(
            LiveMemory(line.source, size, line.number, line.function)
            if line
            else LiveMemory(BEFORE, size)
            for line, size in sizes.most_common()
        )
