"""Samples the run's stack from another thread, at a cost that does not depend on what it runs."""

import random
import sys
from array import array
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from time import perf_counter
from types import FrameType

from nbgpu import quiet
from nbgpu.record.follower import Follower
from nbgpu.record.stacks import Place, Places, Reader

SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.002, 0.02
_GROWTH = 1.03  # of the pause after a window, so that a short run too gets enough samples
_SAMPLES_BEFORE_SLOWING = 20_000
# Or Python would hand over the GIL only at the next operator, which would get all the samples.
_SWITCH_INTERVAL_S = 0.001


class Sampler:
    """Up to `times[i]`, the thread was at `places[at[i]]`."""

    def __init__(self, reader: Reader, follower: Follower) -> None:
        self._reader, self.places, self._follower = reader, Places(), follower
        self._thread, self._random, self._events = get_ident(), random.Random(0), 0.0
        self.times, self.at = array("d"), array("i")
        self.base: FrameType | None = None
        self._usual = SHORTEST_PAUSE_S

    def start(self, stack: ExitStack, also: Callable[[], None]) -> None:
        """`also` runs after each sample."""

        def job() -> None:
            self._sample()
            also()

        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(min(_SWITCH_INTERVAL_S, sys.getswitchinterval()))
        quiet.repeat(stack, "nbgpu-stacks", job, self._pause, takes_turns=False)

    def _pause(self, _cost: float) -> float:
        grown = min(self._usual * _GROWTH, LONGEST_PAUSE_S)
        self._usual = SHORTEST_PAUSE_S if self._follower.window else grown
        slowing = max(1, len(self.times) / _SAMPLES_BEFORE_SLOWING)
        # At random, or it could fall into step with the loop.
        return self._usual * slowing * self._random.uniform(0.5, 1.5)

    def _frame(self) -> FrameType:
        return sys._current_frames()[self._thread]

    def _sample(self) -> None:
        now, base = perf_counter(), self.base
        place = self._reader.place(self._frame(), base) if base else Place()
        self.at.append(self.places.number(place))
        self.times.append(now)
        if self._events == self._follower.events:
            self._follower.count_lines_of(self._frame())
        self._events = self._follower.events
