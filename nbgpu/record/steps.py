"""Counts a run's steps."""

import weakref
from array import array
from time import perf_counter
from typing import Any

from nbgpu.frameworks.landmarks import FORWARD, OPTIMIZER
from nbgpu.hardware import host
from nbgpu.record.clock import THREAD

MANUAL = "manual"
_RANKS = {"": 0, FORWARD: 1, OPTIMIZER: 2, MANUAL: 3}
_BETWEEN_LOOKS_S = 0.004  # at the run delay, each of which takes about 50 µs
_STEPS_BEFORE_SLOWING = 200  # a longer run is compared by stretches of many steps


def step() -> None:
    """End a step, in a loop that `--trace` and `--lines` do not recognise by themselves.

    They see an optimizer's steps, and without one a model's calls. This costs nothing unless the
    calling thread is being measured.
    """
    if recorder := THREAD.recorder:
        recorder.ended(MANUAL, None)


class Steps:
    """Several optimizers or models that take turns make one step, which ends with the last."""

    def __init__(self) -> None:
        self.kind = ""  # what ends a step; a surer kind replaces the steps of another
        self.ends = array("d")
        self.delays = array("d", (perf_counter(), host.run_delay()))  # more such pairs follow
        self._workers = host.worker_delays()
        self.seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._members: set[int] = set()  # of this step
        self._expected: set[int] = set()  # of the one before

    def worker_delay(self) -> float:
        """Return the longest that any thread of a library has been without a core so far."""
        waits = (now - self._workers.get(each, 0) for each, now in host.worker_delays().items())
        return max(waits, default=0)

    def add(self, kind: str, source: object) -> bool:
        """Note that an optimizer, a model or None ended a turn. Return whether a step has ended."""
        key = id(source)
        newcomer = key not in self.seen and len(self.ends) > 1  # as when a second training begins
        if source is not None:
            self.seen[key] = source
        if _RANKS[kind] < _RANKS[self.kind]:
            return False
        slowing = max(1, len(self.ends) / _STEPS_BEFORE_SLOWING)
        if perf_counter() - self.delays[-2] > _BETWEEN_LOOKS_S * slowing:
            self.delays.extend((perf_counter(), host.run_delay()))
        if kind != self.kind:
            self.kind, self._members = kind, set()
            del self.ends[:]
        if self.ends and key not in self._members and not newcomer:
            self.ends.pop()
            self._members.add(key)
            self.ends.append(perf_counter())
            return self._members == self._expected
        self._expected, self._members = self._members, {key}
        self.ends.append(perf_counter())
        return (newcomer and source is not None) or self._members >= self._expected
