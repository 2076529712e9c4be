"""The exact peak of PyTorch's CUDA allocator, without resetting its counter.

The counter shows a peak only if it is a record. For the rest, the allocator writes each
allocation to a ring buffer, which is replayed piece by piece before it wraps. Reading the ring
costs more than writing it, so a piece is skipped when the counter shows that it hides nothing.
"""

import gc
import inspect
import threading
import time
from bisect import bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from nbgpu import log
from nbgpu.frameworks.ordinals import uuid_of
from nbgpu.frameworks.pools import PeakWatch
from nbgpu.hardware.cuda import active_devices
from nbgpu.units import MIB

RING_ENTRIES = 200_000
_FIRST_PIECE = 4000  # a loop that runs again reaches its old record at once, which ends the reading
_FILL = 0.7
_ROUNDING = 512
# Calls with which the user's code changes what a watch reads.
_RECORDS = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")
_RESETS_SUMS = ("_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats")
_RESETS_PEAK = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")


class _Counters(NamedTuple):
    in_use: int = 0
    peak: int = 0
    allocated: int = 0  # bytes, ever
    events: int = 0  # allocations and frees, ever


class _Checkpoint(NamedTuple):
    """A snapshot of the segments. Taking it leaves an entry in the ring, where pieces meet."""

    segments: list[Any]
    times_us: tuple[float, float]
    before: dict[int, _Counters]  # by ordinal; other threads may allocate between the two
    after: dict[int, _Counters]

    def position(self, entries: list[Any], ordinal: int) -> int | None:
        active = sum(s["active_size"] for s in self.segments if s["device"] == ordinal)
        began, ended = self.times_us
        distances = [
            (max(began - entry["time_us"], entry["time_us"] - ended, 0), index)
            for index, entry in enumerate(entries)
            if entry["action"] == "snapshot" and entry["size"] == active
        ]
        return min(distances)[1] if distances else None


def replay(
    segments: Iterable[Any], entries: Iterable[Any], settings: dict[str, Any]
) -> Iterator[tuple[int, int]]:
    """Yield the address and size of each allocation, and of each free with its size negated.

    Entries give the size that was asked for, and the counters that of the block. A large block
    takes in the free space after it, unless that is enough for another large block.
    """
    sizes: dict[int, int] = {}
    edges: list[int] = []  # where free space ends: at a large block, or with its segment
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                sizes[address] = block["size"]
            address += block["size"]
        edges.append(address)
    edges = sorted([*edges, *(address for address, size in sizes.items() if size > MIB)])
    always_splits = settings.get("expandable_segments")
    never_splits = settings.get("max_split_size", -1) % 2**64
    for entry in entries:
        action = entry["action"]
        if action == "alloc":
            address, size = entry["addr"], entry["size"] + -entry["size"] % _ROUNDING
            if size > MIB:
                following = bisect_right(edges, address)
                if not always_splits and following < len(edges):
                    room = edges[following] - address
                    size = room if room - size <= MIB or size >= never_splits else size
                edges.insert(following, address)
            sizes[address] = size
            yield address, size
        elif action == "free_requested":
            size = sizes.pop(entry["addr"], 0)
            if size > MIB:
                del edges[bisect_right(edges, entry["addr"]) - 1]
            yield entry["addr"], -size
        elif action == "segment_alloc":
            insort(edges, entry["addr"] + entry["size"])
        elif action == "segment_free":
            del edges[bisect_right(edges, entry["addr"] + entry["size"]) - 1]


class _Ring:
    """The process has one ring. Nested watches share it, and the user's recording comes first."""

    def __init__(self) -> None:
        self.watches: list[_Watch] = []
        self.ours = False
        self.entries_per_event = 1.0
        self.lock = threading.RLock()
        self._patches = ExitStack()
        self._paused = False

    def join(self, watch: "_Watch", torch: Any) -> None:
        self.watches.append(watch)
        if len(self.watches) > 1:
            return
        self._torch, native = torch, vars(torch._C)
        self._start()
        for name in filter(native.__contains__, (*_RECORDS, *_RESETS_SUMS, *_RESETS_PEAK)):
            around = self._distrusting_counter if name in _RESETS_PEAK else self._between_pieces
            self._patches.callback(setattr, torch._C, name, native[name])
            setattr(torch._C, name, around()(native[name]))

    def leave(self, watch: "_Watch") -> None:
        with self.lock:
            self.watches = [other for other in self.watches if other is not watch]
            if not self.watches:
                self._patches.close()
                self._stop()

    def _start(self) -> None:
        record = self._torch.cuda.memory._record_memory_history
        if not self._torch._C._cuda_isHistoryEnabled():
            can_skip = "skip_actions" in inspect.signature(record).parameters
            skip = {"skip_actions": ["free_completed"]} if can_skip else {}
            self.ours, self.entries_per_event = True, 1 if can_skip else 1.5
            record("all", context=None, stacks="python", max_entries=RING_ENTRIES, **skip)

    def _stop(self) -> None:
        if self.ours:
            self.ours = False
            self._torch.cuda.memory._record_memory_history(None)  # which empties the ring

    @contextmanager
    def _between_pieces(self) -> Iterator[None]:
        """Give up the ring for a call of the user's, and go on with whichever ring that leaves."""
        with self.lock, ExitStack() as stack:
            if self.watches and not self._paused:  # our own starts and stops come here too
                stack.callback(self._resume)
                self._paused = True
                with log.suppressed("handing over the allocation history"):
                    for watch in self.watches:
                        watch.read_piece()
                self._stop()
            yield

    def _resume(self) -> None:
        try:
            with log.suppressed("resuming the allocation history"):
                self._start()
                for watch in self.watches:
                    watch.resume()
        finally:
            self._paused = False

    @contextmanager
    def _distrusting_counter(self) -> Iterator[None]:
        for watch in self.watches:
            watch.counter_reset = True
        yield


_RING = _Ring()


class _Watch(PeakWatch):
    def __init__(self, torch: Any) -> None:
        super().__init__()
        self._torch = torch
        self.counter_reset = False
        self._piece = _FIRST_PIECE
        self._missed: set[int] = set()  # ordinals on which a piece could not be replayed
        self._steps: defaultdict[int, deque[tuple[int, int]]] = defaultdict(deque)
        self._step_of: defaultdict[int, int] = defaultdict(int)

    def begin(self) -> None:
        self._checkpoint = self._take_checkpoint()
        self._first = self._checkpoint.after
        self._events = defaultdict(int, {i: first.events for i, first in self._first.items()})
        self.peaks = {uuid_of(ordinal): first.in_use for ordinal, first in self._first.items()}

    def resume(self) -> None:
        """Begin a new piece, as the ring may have been emptied or the sums reset."""
        paused, self._checkpoint = self._checkpoint, self._take_checkpoint()
        for ordinal, now in self._checkpoint.after.items():
            if now.events not in (0, paused.before.get(ordinal, _Counters()).events):
                self._missed.add(ordinal)  # another thread allocated meanwhile
            self._events[ordinal] = now.events
            while self._steps[ordinal]:
                self._step_of[ordinal] = self._steps[ordinal].popleft()[1]

    def _counters(self) -> dict[int, _Counters]:
        found = {}
        for ordinal in active_devices():
            stats = self._torch._C._cuda_memoryStats(ordinal)
            size, count = stats["allocated_bytes"]["all"], stats["allocation"]["all"]
            events = count["allocated"] + count["freed"]
            found[ordinal] = _Counters(size["current"], size["peak"], size["allocated"], events)
        return found

    def _take_checkpoint(self) -> _Checkpoint:
        before, began = self._counters(), time.time()
        found = segments(self._torch)
        return _Checkpoint(found, (began * 1e6, time.time() * 1e6), before, self._counters())

    def mark(self, step: int) -> None:
        for ordinal, now in self._counters().items():
            self._steps[ordinal].append((now.events, step))

    def keep_up(self) -> None:
        # The user's own ring does not wrap by default, and their stacks are slow to read.
        if _RING.ours:
            now, then = self._counters().values(), self._checkpoint.after.values()
            if sum(c.events for c in now) - sum(c.events for c in then) >= self._piece:
                # Each reading copies the whole ring, so let it fill as far as is safe.
                self._piece = int(RING_ENTRIES * _FILL / _RING.entries_per_event)
                self.read_piece()

    def collect(self) -> None:
        self.read_piece()

    def _counter_tells(self, ordinal: int, now: _Counters) -> bool:
        """Return whether the counter is the peak: it has risen, or the block has reached it."""
        old_record = self._first.get(ordinal, _Counters()).peak
        reached = now.peak > old_record or now.peak <= self.peaks.get(uuid_of(ordinal), 0)
        return reached and not self.counter_reset

    def read_piece(self) -> None:
        """Account for all that has happened since the last checkpoint."""
        with _RING.lock:
            start, end = self._checkpoint, self._take_checkpoint()
            snapshot = None
            for ordinal, now in end.after.items():
                uuid, then = uuid_of(ordinal), start.before.get(ordinal, _Counters())
                peak = now.peak if self._counter_tells(ordinal, now) else now.in_use
                self.peaks[uuid] = peak = max(peak, self.peaks.get(uuid, 0))
                if self._counter_tells(ordinal, now) and self.changes is None:
                    self._missed.discard(ordinal)
                elif now == then:
                    continue
                elif self.changes is not None or not (
                    0 < now.allocated - then.allocated <= peak - then.in_use
                ):
                    snapshot = snapshot or self._read_ring()
                    if not self._replay(ordinal, start, end, snapshot):
                        log.debug("PyTorch's allocation history is incomplete on cuda:%d", ordinal)
                        self._missed.add(ordinal)
                        self._events[ordinal] = now.events
            self._checkpoint, self.exact = end, not self._missed

    def _read_ring(self) -> Any:
        collecting = gc.isenabled()
        gc.disable()  # or it scans the new entries over and over, which doubles the cost
        try:
            return self._torch.cuda.memory._snapshot()
        finally:
            if collecting:
                gc.enable()

    def _replay(self, ordinal: int, start: _Checkpoint, end: _Checkpoint, snapshot: Any) -> bool:
        """Return whether the piece was all there, and agrees with the counters."""
        entries, uuid = snapshot["device_traces"][ordinal], uuid_of(ordinal)
        first, last = start.position(entries, ordinal), end.position(entries, ordinal)
        if first is None or last is None:
            return False
        own = [segment for segment in start.segments if segment["device"] == ordinal]
        changes = list(replay(own, entries[first:last], snapshot.get("allocator_settings", {})))
        then, now = start.after.get(ordinal, _Counters()), end.before.get(ordinal, _Counters())
        if len(changes) < now.events - then.events:
            return False
        level = peak = sum(segment["allocated_size"] for segment in own)
        allocated = 0
        for _, size in changes:
            level += size
            if size > 0:
                allocated, peak = allocated + size, max(peak, level)
        self.peaks[uuid] = max(self.peaks[uuid], peak)
        if self.changes is not None:
            self._report(ordinal, changes)
        final = sum(s["allocated_size"] for s in end.segments if s["device"] == ordinal)
        return level == final and allocated >= now.allocated - then.allocated

    def _report(self, ordinal: int, changes: list[tuple[int, int]]) -> None:
        steps, uuid = self._steps[ordinal], uuid_of(ordinal)
        for event, (address, size) in enumerate(changes, self._events[ordinal]):
            while steps and steps[0][0] <= event:
                self._step_of[ordinal] = steps.popleft()[1]
            self.step = self._step_of[ordinal]
            self.note(uuid, address, size)
        self._events[ordinal] += len(changes)


def segments(torch: Any) -> list[Any]:
    """Return the allocator's segments, without copying its ring where PyTorch can leave it out."""
    snapshot = torch.cuda.memory_snapshot
    can_omit = "include_traces" in snapshot.__code__.co_varnames
    return list(snapshot(include_traces=False) if can_omit else snapshot())


@contextmanager
def watch(torch: Any) -> Iterator[PeakWatch]:
    """CUDA must have started, with the native allocator."""
    watching = _Watch(torch)
    try:
        _RING.join(watching, torch)
        watching.begin()
        yield watching
        watching.read_piece()
    finally:
        _RING.leave(watching)
