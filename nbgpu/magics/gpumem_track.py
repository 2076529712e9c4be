"""`%gpumem track on`: the change and the peak after every cell."""

import re
from typing import Any

from IPython.display import display

from nbgpu import log
from nbgpu.errors import UsageError
from nbgpu.magics.cell_events import CellEvents
from nbgpu.memory.tracker import MemoryTracker

_MEASURES_ITSELF = re.compile(r"\s*(%%gputime.*\s+)?%%gpumem\b")


class CellTracking:
    def __init__(self, shell: Any) -> None:
        self._tracker: MemoryTracker | None = None
        self._events = CellEvents(shell, self._began, self._ended)

    def close(self) -> None:
        self._events.close()
        self._finish(None)

    def _began(self, info: Any) -> None:
        self._finish(None)  # if Ctrl-C cut short the end of the last cell
        if not _MEASURES_ITSELF.match(info.raw_cell):
            # Kept before it starts, so that it is closed wherever Ctrl-C strikes.
            self._tracker = MemoryTracker(passive="%gputime" in info.raw_cell)
            self._tracker.__enter__()

    def _finish(self, error: BaseException | None) -> MemoryTracker | None:
        if tracker := self._tracker:
            tracker.__exit__(None, error, None)
            self._tracker = None
        return tracker

    def _ended(self, result: Any) -> None:
        if tracker := self._finish(getattr(result, "error_in_exec", None)):
            with log.suppressed("showing the figures", UsageError):  # it never started
                display(tracker.result)
