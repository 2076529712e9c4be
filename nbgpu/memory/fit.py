"""The largest size at which some work fits in memory, from a few runs."""

import gc
import math
import sys
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nbgpu import frameworks
from nbgpu.analysis import curves
from nbgpu.analysis.curves import LARGEST, Curve
from nbgpu.errors import UsageError
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.out_of_memory import ran_out
from nbgpu.frameworks.pools import Pooled
from nbgpu.memory.by_line import ByLine
from nbgpu.memory.change import DeviceChange, MemoryChange
from nbgpu.memory.process import room_on
from nbgpu.memory.tracker import MemoryTracker
from nbgpu.monitor.usage import memory_usage
from nbgpu.result import Measurement
from nbgpu.units import MIB, parse_count, parse_size

MOST_RUNS = 8
WARM_UP = "warm-up"
_FIRST = 2  # batch normalisation refuses one sample
_PAST_ROUNDING = 1024  # a size at which even single bytes fill more than a pool's smallest block
_TINY = MIB // 16
_SPARE = 0.02  # of a GPU, for the gaps between a pool's blocks
_RETREAT = 0.05  # from a size that ran out; it doubles each time
_FRAGMENTS = 0.4  # the most of the room that they are taken to waste
_NEAR = 0.01
_WORST_ERROR = 0.05
_WORKSPACES = 0.01  # of the largest run's peak; a small run may be off by that much more
_MOST_ON_HOST = 128 * MIB  # that a run adds there, where large ones are slow and can be killed

Limit = Literal["free", "limit", "within", "fragments"]


class Trial(NamedTuple):
    size: int
    peak: int | None  # None if it failed
    error: str = ""  # or WARM_UP; empty if memory ran out


@dataclass(frozen=True)
class Fit(Measurement):
    """`largest` is 0 if no size fits, and None if the peak is constant or cannot be predicted."""

    _view = "fit"

    name: str
    largest: int | None
    confirmed: bool  # by a real run on a GPU
    device: str  # its label
    room: int  # the bytes that arrays may take there
    limit: Limit  # what sets the room
    runs: tuple[Trial, ...]
    predictable: bool
    explained: int  # the largest size that fitted, and whose peak was seen in detail
    change: MemoryChange = field(repr=False)  # of the run at that size
    curves: tuple[Curve, ...] = field(repr=False)

    def predict(self, size: int) -> int:
        """Return the peak at a size, in bytes, with what was in use before."""
        return curves.predict(self.curves, parse_count(size, "A size") or 0)


class _Device:
    """The runs on one device, and the room there."""

    def __init__(self, first: DeviceChange, within: int | None) -> None:
        self.uuid, self.start = first.uuid, first.start
        self.runs: dict[int, curves.Run] = {}
        self.curves: tuple[Curve, ...] = ()
        reading = next(each for each in memory_usage() if each.uuid == self.uuid)
        found = room_on(reading, reading.in_use or self.start, first.libraries)
        usable = 1 if self.uuid == CPU else 1 - _SPARE
        if found is None:
            raise UsageError("The driver does not say how much memory is free.")
        self.label, self.here = reading.label, int(found.size * usable)
        self.room = self.here
        self.limit: Limit = "limit" if found.capped else "free"
        if within is not None:
            pools = (reading.in_use or 0) + (reading.cached or 0)
            context = 0 if self.uuid == CPU else max(0, (reading.own or 0) - pools)
            self.room, self.limit = max(0, int((within - context) * usable)), "within"

    def peak(self, size: int) -> int:
        return self.runs[size].peak

    def add(self, size: int, change: DeviceChange, levels: Mapping[Hashable, int]) -> None:
        leaked = change.start - self.start  # by the earlier runs, which is no part of this one
        own = {name: level - leaked for name, level in levels.items()}
        self.runs[size] = curves.Run(change.peak - leaked, own)
        self.curves = curves.curves(self.runs)
        near = self.limit == "fragments" or self.peak(size) <= self.room * (1 + _SPARE / 4)
        if self.uuid != CPU and near:  # it ran, and is not worth another run a little lower
            self.room = max(self.room, self.peak(size))
            self.here = max(self.here, self.peak(size))

    @property
    def smooth(self) -> bool:
        """Whether the curves go through all the runs."""
        slack = _WORKSPACES * self.peak(max(self.runs))
        return all(
            abs(curves.predict(self.curves, size) - run.peak) <= _WORST_ERROR * run.peak + slack
            for size, run in self.runs.items()
        )

    @property
    def goal(self) -> int:
        return curves.largest_within(self.curves, self.room)

    @property
    def reachable(self) -> int:
        """The largest size that is worth a run on this machine."""
        if self.uuid != CPU:
            return min(self.goal, curves.largest_within(self.curves, self.here))
        cheap = curves.largest_within(self.curves, self.peak(min(self.runs)) + _MOST_ON_HOST)
        safe = curves.largest_within(self.curves, (self.start + self.here) / 2)
        return min(max(cheap, 4 * min(self.runs)), self.goal, safe)

    def explains(self, failed: int) -> bool:
        """Whether the curves come near enough to the room at a size that ran out."""
        return curves.predict(self.curves, failed) >= (1 - _FRAGMENTS) * self.here

    def retreat(self, size: int, times: int) -> None:
        """A size that should have fitted ran out."""
        lower = int(curves.predict(self.curves, size) * (1 - _RETREAT * times))
        self.here = min(self.here, max(lower, *map(self.peak, self.runs)))
        if self.limit != "within":
            self.room, self.limit = self.here, "fragments"


class Search:
    """`work` runs at a size, and `undo` drops what that left. `usual` is the user's own size."""

    def __init__(
        self,
        work: Callable[[int], object],
        within: str | float | None,
        *,
        name: str = "n",
        usual: int = 0,
        namespace: Mapping[str, Any] | None = None,
        undo: Callable[[], None] = lambda: None,
    ) -> None:
        self._work, self._undo, self._name, self._usual = work, undo, name, usual
        self._within, self._namespace = None if within is None else parse_size(within), namespace
        self._devices: dict[str, _Device] = {}
        self._trials: list[Trial] = []
        self._looks_up = False
        self._changes: dict[int, MemoryChange] = {}

    def _measure(self, size: int) -> tuple[MemoryChange, ByLine]:
        __tracebackhide__ = True
        lines = ByLine(namespace=self._namespace, steps=range(1, sys.maxsize))
        with MemoryTracker(lines) as tracker, ExitStack() as checks:
            # A length can outgrow a model's table of positions before it fills the memory.
            for adapter in frameworks.loaded(Pooled) if self._looks_up else ():
                checks.enter_context(adapter.check_indices())
            self._work(size)
        self._looks_up = lines.looks_up
        return tracker.result, lines

    def _clean(self) -> None:
        self._undo()
        gc.collect()
        frameworks.ask(frameworks.loaded(Pooled), lambda adapter: adapter.release_cache())

    def _warm_up(self) -> int:
        """Make what lasts, such as the optimizer's state. Return a size at which the work runs."""
        __tracebackhide__ = True
        size = _FIRST
        while True:
            try:
                self._work(size)
                self._trials.append(Trial(size, None, WARM_UP))
                return size
            except Exception as error:
                other = 1 if ran_out(error) else self._usual
                if size != _FIRST or other in (0, _FIRST):
                    raise
                self._trials.append(Trial(size, None, _words(error)))
                size = other
            finally:
                self._clean()

    def _run(self, size: int) -> None:
        __tracebackhide__ = True
        try:
            change, lines = self._measure(size)
        except Exception as error:
            if not self._changes:
                raise
            self._trials.append(Trial(size, None, _words(error)))
            change = None
        self._clean()
        if change is None:
            return
        pooled = [each for each in change.devices if each.libraries]
        if not pooled:
            raise UsageError("No array was seen of PyTorch, CuPy, nbgpu.kernels, or JAX on a GPU.")
        self._changes[size] = change
        for each in pooled:
            if each.uuid not in self._devices:
                self._devices[each.uuid] = _Device(each, self._within)
            self._devices[each.uuid].add(size, each, lines.levels(each.uuid))
        self._trials.append(Trial(size, self._tightest.peak(size)))

    @property
    def _too_large(self) -> list[int]:
        return [each.size for each in self._trials if each.peak is None and not each.error]

    @property
    def _tightest(self) -> _Device:
        return min(self._devices.values(), key=lambda device: device.goal)

    def _next(self) -> int:
        """Return the next size to run. One that has run already ends the search."""
        last, sizes, device = self._trials[-1], list(self._changes), self._tightest
        top, failed = max(sizes), self._too_large
        if last.error:
            return top
        if failed and (len(sizes) == 1 or not device.explains(min(failed))):
            return min(math.isqrt(top * min(failed)) + 1, min(failed) - 1)
        if len(sizes) == 1:  # twice a tiny size would show only rounding
            return top * (2 if device.peak(top) - device.start > _TINY else 32)
        if last.peak is None:
            device.retreat(last.size, 2 ** (len(failed) - 1))
        if device.goal == LARGEST:  # a loop of 1,024 steps would take too long
            return max(top, self._usual, 4 * _FIRST if self._changes[top].steps else _PAST_ROUNDING)
        target = min(
            *(each.reachable for each in self._devices.values()), min(failed, default=LARGEST) - 1
        )
        if target < 1 or (device.uuid == CPU and target < top):
            return top
        nearest = max((size for size in sizes if size <= target), default=0)
        return nearest if nearest * (1 + _NEAR) >= target else curves.next_size(sizes, target)

    def result(self) -> Fit:
        __tracebackhide__ = True
        try:
            size = self._warm_up()
            while len(self._trials) < MOST_RUNS and size not in self._changes:
                self._run(size)
                size = self._next()
        finally:
            self._clean()
        device = self._tightest
        goal = device.goal
        if device.limit != "within":
            goal = min([goal, *(size - 1 for size in self._too_large)])
        predictable = device.smooth and all(map(device.explains, self._too_large))
        predictable &= len(device.runs) > 1 or goal < LARGEST
        best = max((size for size in device.runs if device.peak(size) <= device.room), default=0)
        confirmed = device.uuid != CPU and best >= max(1, goal * (1 - _RETREAT))
        largest = best if confirmed else goal if predictable and goal < LARGEST else None
        seen = (n for n, run in self._changes.items() if run.outside <= _NEAR * (run.peak or 0))
        explained = max((size for size in seen if size <= best), default=min(self._changes))
        return Fit(
            name=self._name,
            largest=largest,
            confirmed=confirmed,
            device=device.label,
            room=device.room,
            limit=device.limit,
            runs=tuple(self._trials),
            predictable=predictable,
            explained=explained,
            change=self._changes[explained],
            curves=device.curves,
            setup=self._changes[min(self._changes)].setup,
        )


def _words(error: Exception) -> str:
    return "" if ran_out(error) else f"{type(error).__name__}: {error}"


def fit(function: Callable[[int], object], within: str | float | None = None) -> Fit:
    """Find the largest whole `n` at which `function(n)` fits in memory, in at most 8 calls.

    The room is what other processes and any limit leave, or that of a card of `within` bytes, as
    in "16GB". On a GPU a real call confirms the answer. On the CPU it is an estimate.
    """
    if not callable(function):
        raise UsageError(
            "`fit` takes a function of one whole number, as in `nbgpu.fit(train_step)`."
        )
    return Search(function, within).result()
