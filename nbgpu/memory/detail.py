"""Collects, during a run, what its recording lacks about memory."""

import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from nbgpu import frameworks
from nbgpu.analysis.leaks import Floor
from nbgpu.analysis.ledger import PROCESS, Key
from nbgpu.analysis.replay import Census, Change, Context, Fact, Reading
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.capture import HOST
from nbgpu.frameworks.ordinals import uuid_of
from nbgpu.frameworks.pools import MOST_LISTED, PeakWatch, Pooled, PoolStats
from nbgpu.frameworks.timing import Timed
from nbgpu.memory.process import resident
from nbgpu.record.recorder import Run, Subscriber
from nbgpu.record.recording import Recording, Times
from nbgpu.record.source import Line
from nbgpu.record.stacks import NOWHERE, UNKNOWN, Place

_PROFILED = frameworks.adapter("torch").name  # whose allocations a recording has
_RESIDENT_NOISE = 256 << 10
_NEXT_READING = 1.02  # times the step of the last, so that a long run is read seldom
_SLOW_STEP_S = 0.01  # after such a step, a look for a new record costs too little to matter


class _Note(NamedTuple):
    time: float
    in_window: bool
    statement: Line | None
    fact: Change | Reading | Census | None


def _operators(recording: Recording, moments: Times) -> list[str]:
    """Return the outermost operator that ran at each moment."""
    events = recording.events
    found = np.flatnonzero(events.of(HOST) & events.matching(events.name, "aten::.*"))
    if not len(found):
        return [""] * len(moments)
    found = found[np.lexsort((-events.end[found], events.start[found]))]
    found = found[
        events.start[found] >= np.append(-1, np.maximum.accumulate(events.end[found])[:-1])
    ]
    each = found[np.searchsorted(events.start[found], moments, "right") - 1]
    inside = (events.start[each] <= moments) & (moments <= events.end[each])
    return [events.texts[name] for name in np.where(inside, events.name[each], 0)]


class Detail(Subscriber):
    """In a window it has each allocation listed, where a library can. All else it reads.

    `watches` returns each library's, having started those of any that was imported meanwhile.
    """

    def __init__(
        self,
        run: Run,
        pools: Iterable[PoolStats],
        watches: Callable[[], Mapping[Pooled, PeakWatch | None]],
        *,
        on_host: bool,
    ) -> None:
        self._run, self._watches, self._on_host = run, watches, on_host
        self._pools = {pool.key: pool for pool in pools}  # as last noted
        self.start = {key: pool.in_use for key, pool in self._pools.items()}
        self.whole = True  # whether the windows have covered all of the run
        self.listed: set[str] = set()  # the libraries whose allocations a window has had
        self._floors: list[tuple[int, list[PoolStats]]] = []
        self._notes: list[_Note] = []
        self._sampled: dict[Key, int] = {}
        self._profiled: list[Pooled] = []  # in this window, or in the last if no code ran since
        self._old: list[object] = []
        self._began = self._in_window = self._ended = False
        self._step_kind = ""

    def _note(self, fact: Change | Reading | Census | None, time: float | None = None) -> None:
        self._notes.append(
            _Note(time or perf_counter(), self._in_window, self._run.statement, fact)
        )

    def sample(self, pools: Iterable[PoolStats]) -> None:
        """Take another thread's reading, which may have caught a peak between two of ours."""
        for pool in pools:
            self._sampled[pool.key] = max(self._sampled.get(pool.key, 0), pool.in_use)

    def _read(self, adapters: Iterable[Pooled]) -> list[PoolStats]:
        host = [resident()] if self._on_host else []
        return host + [pool for adapter in adapters for pool in adapter.pools()]

    def _record(self, pool: PoolStats) -> int:
        """Return the pool's own high-water mark if it has moved since the last note, or else 0."""
        before = self._pools.get(pool.key)
        return 0 if before and before.peak == pool.peak else pool.peak or 0

    def _note_readings(
        self, pools: Iterable[PoolStats], time: float | None = None, *, listed: bool = False
    ) -> None:
        """Pools that fell come first, as that may be what made room for the others."""
        readings = []
        for pool in pools:
            before = self._pools.get(pool.key) or PoolStats(*pool.key, 0, None)
            high = max(pool.in_use, self._sampled.pop(pool.key, 0), self._record(pool))
            self.start.setdefault(pool.key, 0)
            moved = max(high, before.in_use) - min(pool.in_use, before.in_use)
            if listed or moved > (_RESIDENT_NOISE if pool.framework == PROCESS else 0):
                self._pools[pool.key] = pool
                reading = Reading(pool.key, pool.in_use, 0 if listed else high)
                readings.append((pool.in_use - before.in_use, reading))
        for _, reading in sorted(readings):
            self._note(reading, time)

    def _unlisted(self) -> list[Pooled]:
        return [
            adapter
            for adapter, watch in self._watches().items()
            if not (
                self._in_window
                and (adapter in self._profiled or (watch and watch.listed is not None))
            )
        ]

    def _start_listing(self) -> None:
        for adapter, watch in self._watches().items():
            if watch and watch.lists and watch.listed is None:
                watch.listed = []
                self.listed.add(adapter.name)

    def _census(
        self, adapter: Pooled, owners: list[Any] | None = None, *, opens: bool = False
    ) -> None:
        """On the host a library has no total, and its profiler misses the frees of older arrays."""
        held = adapter.held(owners)
        levels = {pool.device: pool.in_use for pool in adapter.pools()}
        on_host = {address: each for address, each in held.items() if each.device == CPU}
        if self._on_host:
            host, levels[CPU] = (adapter.name, CPU), sum(each.size for each in on_host.values())
            self.start.setdefault(host, 0 if self._began else levels[CPU])
            if opens:
                self._old = [
                    weakref.ref(storage, partial(self._freed, host, address))
                    for address, each in on_host.items()
                    if (storage := each.storage()) is not None
                ]
        for device, level in levels.items():
            there = {address: each for address, each in held.items() if each.device == device}
            self._note(Census((adapter.name, device), there, level if opens else None))

    def _freed(self, key: Key, address: int, _reference: object) -> None:
        self._note(Change(key, address, 0, only_old=True))

    def opened(self) -> None:
        profiled: list[Pooled] = [each for each in self._run.listing if isinstance(each, Pooled)]
        for adapter in set(profiled).difference(self._profiled):
            self._census(adapter, opens=True)
            self.listed.add(adapter.name)
        self._profiled, self._began, self._in_window = profiled, True, True
        self._start_listing()

    def closed(self) -> None:
        self.moved()
        self._ended = any(run.returned for run in self._run.recorder.runs)  # or a stacked magic has
        for adapter, watch in self._watches().items():
            if watch and watch.listed is not None:
                listed, watch.listed = watch.listed, None
                self.whole &= len(listed) < MOST_LISTED
                for time, device, address, size in listed:
                    self.start.setdefault((adapter.name, device), 0)
                    self._note(Change((adapter.name, device), address, size), time)
                self._note_readings(adapter.pools(), listed=True)
        for adapter in self._profiled:
            self._note_readings(adapter.pools(), listed=True)
            self._census(adapter, None if self._ended else self._run.seen)
        self._in_window = False

    def _outside(self) -> None:
        if not math.isnan(self._run.began):  # before that, events are those of a run around it
            self.whole, self._ended, self._profiled = False, False, []

    def moved(self) -> None:
        adapters = self._unlisted()
        if not self._in_window:
            self._outside()
            self._note(None)
        for adapter in adapters:
            if (
                adapter.allocates_later
                and isinstance(adapter, Timed)
                and (waiter := adapter.waiter())
            ):
                waiter.wait()
        self._note_readings(self._read(adapters))
        if self._in_window:
            self._start_listing()

    def stepped(self) -> None:
        steps = self._run.recorder.steps
        if steps.kind != self._step_kind:
            self._step_kind, self._floors = steps.kind, []
            for adapter in self._profiled if self._in_window else ():
                self._census(adapter, self._run.seen)  # which may not outlive the window
        if not self._in_window:
            self._outside()
        ended = steps.ends[-1]  # a record that is read now was set in the step before this
        if not self._floors or len(steps.ends) >= self._floors[-1][0] * _NEXT_READING:
            self._floors.append((len(steps.ends), pools := self._read(self._watches())))
        elif len(steps.ends) > 1 and ended - steps.ends[-2] > _SLOW_STEP_S:
            pools = [pool for pool in self._read(self._watches()) if self._record(pool)]
        else:
            return
        self._note_readings(() if self._in_window else pools, ended)

    def finish(self) -> None:
        """Call this once the user's code and its queued work have ended."""
        if not (self._in_window or self._ended):
            self.moved()
            for adapter in self._watches():
                if adapter.name == _PROFILED:
                    self._census(adapter, opens=(adapter.name, CPU) in self.start)
        self._old.clear()

    def floors(self, keys: Collection[Key]) -> list[Floor]:
        """Return the level of these pools after each step that was read, if all were read."""
        found = []
        for step, pools in self._floors:
            if len(chosen := [pool for pool in pools if pool.key in keys]) == len(keys):
                blocks = sum(pool.blocks or 0 for pool in chosen)
                padding = sum(pool.padding for pool in chosen)
                found.append(Floor(step, sum(pool.in_use for pool in chosen), blocks, padding))
        return found

    def _watched_peaks(self) -> Iterator[_Note]:
        """Yield the peaks that came outside the windows, where a watch knows when."""
        recording = self._run.recording
        for adapter, watch in self._watches().items():
            for device, time in watch.times.items() if watch else ():
                later = next((note for note in self._notes if note.time >= time), None)
                if watch and later and not recording.windows.holds(recording.moments(time)):
                    peak = Reading((adapter.name, device), None, watch.peaks[device])
                    yield _Note(time, False, later.statement, peak)

    def facts(self) -> list[Fact]:
        """Return the recording's facts and those noted here, in order."""
        recording, places = self._run.recording, self._run.recording.places
        notes = [*self._notes, *self._watched_peaks()]
        noted = recording.moments([note.time for note in notes]).tolist()
        notes = [note._replace(time=time) for note, time in zip(notes, noted, strict=True)]
        for time, ordinal, address, size, total in recording.allocations:
            if ordinal >= 0:
                change = Change((_PROFILED, uuid_of(ordinal)), address, size, total)
            else:
                change = Change((_PROFILED, CPU), address, max(size, 0))
            notes.append(_Note(time, True, None, change))
        stays = recording.followed
        notes += [
            _Note(time, True, None, None) for time in stays.times[stays.at != UNKNOWN].tolist()
        ]
        notes.sort(key=lambda note: note.time)
        times = np.array([note.time for note in notes])
        at, origins = (
            recording.place_at(t).tolist() for t in (times, recording.forward_moments(times))
        )
        steps = np.searchsorted(recording.step_ends, times).tolist()
        facts: list[Fact] = []
        for (time, detail, statement, fact), here, origin, step, operator in zip(
            notes, at, origins, steps, _operators(recording, times), strict=True
        ):
            place = places[here]
            if not detail:
                place, origin = Place((statement,) if statement else place.lines[:1]), NOWHERE
            facts.append(
                (Context(place, step, detail, time, operator, places[origin].layers), fact)
            )
        return facts
