"""The peak of PyTorch's CUDA allocator, without resetting its counter.

The counter shows a peak only if it is a record. For the rest, the allocator writes each
allocation to a ring buffer, which is replayed piece by piece before it wraps. Reading the ring
costs more than writing it, so that ends when the block reaches the record.
"""

import threading
import time
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple

from nbgpu import log
from nbgpu.frameworks.heap import collector_paused
from nbgpu.frameworks.ordinals import uuid_of
from nbgpu.frameworks.pools import PeakWatch
from nbgpu.hardware.cuda import active_devices
from nbgpu.units import MIB

RING_ENTRIES = 200_000
_FIRST_PIECE = 4000  # a loop that runs again reaches its old record at once, which ends the reading
_FILL = 0.7
_ROUNDING = 512
_CHANGES = ("alloc", "free_requested")
_STARTS_RECORDING = ("_record_memory_history_impl", "_record_memory_history_legacy")


class _Counters(NamedTuple):
    record: int = 0
    allocated: int = 0  # bytes, ever
    events: int = 0  # allocations and frees, ever


class _Checkpoint(NamedTuple):
    """A snapshot of the segments. Taking it leaves an entry in the ring, where pieces meet."""

    segments: list[Any]
    times_us: tuple[float, float]
    before: dict[int, _Counters]  # by ordinal; other threads may allocate between the two
    after: dict[int, _Counters]

    def on(self, ordinal: int) -> list[Any]:
        return [segment for segment in self.segments if segment["device"] == ordinal]

    def position(self, entries: list[Any], ordinal: int) -> int | None:
        active = sum(segment["active_size"] for segment in self.on(ordinal))
        began, ended = self.times_us
        distances = [
            (max(began - entry["time_us"], entry["time_us"] - ended, 0), index)
            for index, entry in enumerate(entries)
            if entry["action"] == "snapshot" and entry["size"] == active
        ]
        return min(distances)[1] if distances else None


def _sizes(
    segments: Iterable[Any], entries: Iterable[Any], settings: dict[str, Any]
) -> Iterator[int]:
    """Yield the size of each allocation, and that of each free, negated.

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
            yield size
        elif action == "free_requested":
            size = sizes.pop(entry["addr"], 0)
            if size > MIB:
                del edges[bisect_right(edges, entry["addr"]) - 1]
            yield -size
        elif action == "segment_alloc":
            insort(edges, entry["addr"] + entry["size"])
        elif action == "segment_free":
            del edges[bisect_right(edges, entry["addr"] + entry["size"]) - 1]


class _Watch(PeakWatch):
    """The process has one ring. If another watch or the user has started it, it is only read."""

    lists = False

    def __init__(self, torch: Any) -> None:
        super().__init__(exact=False)
        self._torch, self._lock = torch, threading.RLock()
        self._ring, self._patches = ExitStack(), ExitStack()
        self._start: _Checkpoint | None = None  # of the piece, while the ring is being read
        self._piece, self._long_piece = _FIRST_PIECE, RING_ENTRIES * _FILL / 1.5

    def begin(self) -> None:
        if self._torch.cuda.get_allocator_backend() != "native":
            return
        if not self._torch._C._cuda_isHistoryEnabled():
            self._take_ring()
        self._start, self.exact = self._checkpoint(), True
        self._first = self._start.after

    def _take_ring(self) -> None:
        memory = self._torch.cuda.memory
        self._record = memory._record_memory_history_impl
        # Nothing tells whose recording is on, and the user's must not end with this block.
        for name in _STARTS_RECORDING:
            self._patches.callback(setattr, memory, name, getattr(memory, name))
            setattr(memory, name, partial(self._hand_over, getattr(memory, name)))
        self._start_ring()

    def _start_ring(self) -> None:
        skip = {}
        if "skip_actions" in self._record.__code__.co_varnames:
            skip, self._long_piece = {"skip_actions": ["free_completed"]}, RING_ENTRIES * _FILL
        self._ring.callback(self._record, None)
        self._record("all", context=None, stacks="python", max_entries=RING_ENTRIES, **skip)

    def _hand_over(self, record: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """The user starts or stops a recording of their own."""
        with self._lock:
            with self._ring:
                self._read_piece()
            record(*arguments, **options)
            if not self._torch._C._cuda_isHistoryEnabled():
                self._start_ring()
            self._start = self._checkpoint() if self.exact else None

    def close(self) -> None:
        with self._lock, self._patches, self._ring:
            self._read_piece()
            self._start = None

    def _counters(self) -> dict[int, _Counters]:
        found = {}
        for ordinal in active_devices():
            stats = self._torch.cuda.memory_stats_as_nested_dict(ordinal)
            size, count = stats["allocated_bytes"]["all"], stats["allocation"]["all"]
            events = count["allocated"] + count["freed"]
            found[ordinal] = _Counters(size["peak"], size["allocated"], events)
        return found

    def _checkpoint(self) -> _Checkpoint:
        before, began = self._counters(), time.time()
        found = segments(self._torch)
        return _Checkpoint(found, (began * 1e6, time.time() * 1e6), before, self._counters())

    def keep_up(self) -> None:
        with self._lock:
            if self._start is None:
                return
            now, then = self._counters(), self._start.after
            if (
                sum(c.events for c in now.values()) - sum(c.events for c in then.values())
                < self._piece
            ):
                return
            self._piece = int(self._long_piece)  # each reading copies the whole ring
            self._read_piece()
            if all(self._at_record(*each) for each in now.items()):
                self._start, self.exact = None, False  # the counter tells the rest

    def _at_record(self, ordinal: int, now: _Counters) -> bool:
        first = self._first.get(ordinal, _Counters())
        return now == first or first.record <= now.record <= self.peaks[uuid_of(ordinal)]

    def _read_piece(self) -> None:
        start = self._start
        if start is None or self._counters() == start.before:
            return
        exact, self.exact, self._start = self.exact, False, None  # in case the reading fails
        with collector_paused():  # or it scans the new entries over and over
            end, ring = self._checkpoint(), self._torch.cuda.memory._snapshot()
        for ordinal, now in end.after.items():
            if now != start.before.get(ordinal, _Counters()):
                exact &= self._replay(ordinal, start, end, ring)
        self.exact, self._start = exact, end if exact else None

    def _replay(self, ordinal: int, start: _Checkpoint, end: _Checkpoint, ring: Any) -> bool:
        """Return whether the piece was all there, and agrees with the counters."""
        entries, uuid = ring["device_traces"][ordinal], uuid_of(ordinal)
        first, last = start.position(entries, ordinal), end.position(entries, ordinal)
        if first is None or last is None:
            log.debug("PyTorch's allocation history is incomplete on cuda:%d", ordinal)
            return False
        settings = ring.get("allocator_settings", {})
        sizes = list(_sizes(start.on(ordinal), entries[first:last], settings))
        level, final = (sum(s["allocated_size"] for s in at.on(ordinal)) for at in (start, end))
        levels = list(accumulate(sizes, initial=level))
        if (peak := max(levels)) > self.peaks[uuid]:
            changes = (each for each in entries[first:last] if each["action"] in _CHANGES)
            entry = next(islice(chain([entries[first]], changes), levels.index(peak), None))
            self.peaks[uuid] = peak
            self.times[uuid] = entry["time_us"] * 1e-6 - time.time() + time.perf_counter()
        then, now = start.after.get(ordinal, _Counters()), end.before.get(ordinal, _Counters())
        return (
            levels[-1] == final
            and len(sizes) >= now.events - then.events
            and sum(size for size in sizes if size > 0) >= now.allocated - then.allocated
        )


def segments(torch: Any) -> list[Any]:
    """Return the allocator's segments, without copying its ring where PyTorch can leave it out."""
    snapshot = torch.cuda.memory_snapshot
    can_omit = "include_traces" in snapshot.__code__.co_varnames
    return list(snapshot(include_traces=False) if can_omit else snapshot())


@cache
def _waiting_for_cuda(torch: Any) -> list[_Watch]:
    """Return a list of watches that begin when PyTorch starts CUDA."""
    waiting: list[_Watch] = []

    def begin() -> None:
        with log.suppressed("starting the allocation history"):  # or CUDA would fail to start
            for each in waiting:
                each.begin()

    torch.cuda._lazy_call(begin)
    return waiting


@contextmanager
def watch(torch: Any) -> Iterator[PeakWatch]:
    watching = _Watch(torch)
    with ExitStack() as stack:
        stack.callback(watching.close)
        if torch.cuda.is_initialized():
            watching.begin()
        else:
            _waiting_for_cuda(torch).append(watching)
            stack.callback(_waiting_for_cuda(torch).remove, watching)
        yield watching
