"""Finds and reads the devices on other threads, so that a hung driver call blocks nobody.

These threads make no CUDA call and never print.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from nbgpu import log, quiet
from nbgpu.monitor.history import HISTORY
from nbgpu.monitor.sources import Reading, Source, discover

_HAND_OVER_S, _READ_TIMEOUT_S, _DISCOVERY_TIMEOUT_S = 0.02, 0.5, 2.0
_STALE_S = 2  # a device that takes longer to answer is marked as stale
_FULL_READ_S, _REDISCOVER_S = 5, 10


class Finder:
    """Lists the GPUs once, and again now and then while something is wrong."""

    def __init__(self, threads: ExitStack) -> None:
        self.gpus: list[Source] | None = None  # until the driver has answered
        self.trouble: str | None = None
        self._asked_at = 0.0
        self._loop = quiet.repeat(threads, "nbgpu-discovery", self._discover, takes_turns=False)

    def _discover(self) -> None:
        found, self.trouble = discover()
        # A GPU that has been lost has no UUID to give, so it keeps the one it had.
        known = {gpu.label: gpu for gpu in self.gpus or ()}
        merged = [known.get(gpu.label, gpu) if gpu.error else gpu for gpu in found]
        self.gpus = merged or list(known.values())

    def update(self, any_stale: bool) -> None:
        due = time.monotonic() - self._asked_at > _REDISCOVER_S
        if self.gpus is None or (due and (any_stale or self.trouble)):
            self._asked_at = time.monotonic()
            self._loop.request()
            self._loop.wait(_DISCOVERY_TIMEOUT_S if self.gpus is None else 0)


class Device:
    """One device's latest reading. `settle` adds our share to it."""

    def __init__(self, source: Source, settle: Callable[[Source, Reading], Reading]) -> None:
        self.source = source
        self.latest: Reading | None = None
        self.asked_at: float | None = None  # while an answer is awaited
        self._settle = settle
        self._raw: Reading | None = None
        self._full_read_at = 0.0
        self._failed = False

    @property
    def stale(self) -> bool:
        asked_at = self.asked_at
        return self._failed or (asked_at is not None and time.monotonic() - asked_at > _STALE_S)

    def read(self) -> None:
        self.asked_at = now = time.monotonic()
        previous, self._raw = self._raw, None
        if now - self._full_read_at > _FULL_READ_S:
            previous, self._full_read_at = None, now
        with log.suppressed(f"reading device {self.source.label}"):
            self._raw = self.source.read(previous)
        self._failed = self._raw is None or time.monotonic() - now > _STALE_S
        if self._raw:
            self.latest = self._settle(self.source, self._raw)
            HISTORY.add(self.source, self.latest)
        self.asked_at = None


class Readers:
    """One thread reads the devices in turn. While a device holds it up, another takes the rest.

    Waking a thread for each device would cost more than the readings.
    """

    def __init__(self, threads: ExitStack) -> None:
        self._threads = threads
        self._loops: list[quiet.Loop] = []
        self._waiting: deque[Device] = deque()

    def _work(self) -> None:
        while self._waiting:
            self._waiting.popleft().read()

    def _idle_loop(self) -> quiet.Loop:
        if all(loop.busy for loop in self._loops):
            loop = quiet.repeat(self._threads, "nbgpu-reader", self._work, takes_turns=False)
            self._loops.append(loop)
        return next(loop for loop in self._loops if not loop.busy)

    def read(self, devices: Sequence[Device]) -> float:
        """Wait for the devices that are not stale. Return the processor seconds that it took."""
        wanted = sorted((d for d in devices if d.asked_at is None), key=lambda d: d.stale)
        self._waiting, loops = deque(wanted), list[quiet.Loop]()
        while self._waiting and len(loops) < len(wanted):
            loops.append(self._idle_loop())
            loops[-1].request()
            loops[-1].wait(_HAND_OVER_S)
        for loop in loops:
            if self._waiting or any(d.asked_at and not d.stale for d in wanted):
                loop.wait(_READ_TIMEOUT_S)
        return sum(loop.cost for loop in loops)
