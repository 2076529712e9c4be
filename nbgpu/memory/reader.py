"""Follows one device on a thread of its own, so that a slow GPU delays no other."""

import time
from collections.abc import Callable
from contextlib import nullcontext

from nbgpu.hardware import nvml
from nbgpu.memory.history import HISTORY
from nbgpu.memory.sources import Reading, Source
from nbgpu.memory.worker import Worker

_FULL_READ_S = 5
_SLOW_S = 2


class Reader:
    """`settle` decides this process's share of each reading."""

    def __init__(self, source: Source, settle: Callable[[Source, Reading], Reading]) -> None:
        self.source = source
        self.latest: Reading | None = None
        self._settle = settle
        self._raw: Reading | None = None
        self._full_read_at = 0.0
        self._failed = False
        # NVML must stay open for as long as a call may be stuck in it.
        scope = nvml.session if source.probe else nullcontext
        self.worker = Worker(f"reader-{source.label}", self._read, scope)

    @property
    def stale(self) -> bool:
        return self._failed or self.worker.busy_for > _SLOW_S

    def _read(self) -> None:
        if time.monotonic() - self._full_read_at > _FULL_READ_S:
            self._raw, self._full_read_at = None, time.monotonic()
        asked = time.time()
        try:
            self._raw = self.source.read(self._raw)
        except Exception:
            self._raw = None
        self._failed = self._raw is None or self._raw.time - asked > _SLOW_S
        if self._raw:
            self.latest = self._settle(self.source, self._raw)
            HISTORY.add(self.source, self.latest)
