"""Decides this process's share of a GPU during a cell, when CUDA may not be asked.

In a container the driver lists the host's process ids. There, memory that appears during a cell
may be a new context of ours, so its owner is unknown until the cell ends.
"""

from collections.abc import Collection, Mapping

from nbgpu.hardware import cuda
from nbgpu.monitor.history import HISTORY
from nbgpu.monitor.sources import Reading, Source, own_share
from nbgpu.units import MIB

SMALLEST_CONTEXT = 32 * MIB


class Ownership:
    def __init__(self) -> None:
        self._contexts: Collection[str] = ()
        self._used_before_cell: Mapping[str, int] | None = None  # None between cells
        self._pids_match = False
        self._doubted_since: dict[str, float] = {}

    def cell_began(self, used: Mapping[str, int]) -> None:
        self._used_before_cell = used

    def cell_ended(self, contexts: Collection[str]) -> None:
        self._contexts, self._used_before_cell = contexts, None
        self._resolve(still_unknown=contexts)

    def _resolve(self, still_unknown: Collection[str]) -> None:
        doubts, self._doubted_since = self._doubted_since, {}
        for uuid, since in list(doubts.items()):
            if uuid not in still_unknown:
                HISTORY.disown(uuid, since)

    def _in_doubt(self, uuid: str, reading: Reading) -> bool:
        before = self._used_before_cell
        if before is None or self._pids_match or reading.listed:
            return False
        return reading.used - before.get(uuid, 0) > SMALLEST_CONTEXT and bool(cuda.loaded())

    def settle(self, source: Source, reading: Reading) -> Reading:
        if source.probe and reading.listed and not self._pids_match:
            self._pids_match = True
            self._resolve(still_unknown=())
        known = source.uuid in self._contexts
        if doubt := not known and self._in_doubt(source.uuid, reading):
            self._doubted_since.setdefault(source.uuid, reading.time)
        return reading._replace(own=own_share(reading, known or doubt))
