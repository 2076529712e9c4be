"""The two things that outlast their cell: the live panel and `%gpumem track on`."""

import re
import time
from contextlib import ExitStack
from typing import Any

from IPython.display import display, update_display

from nbgpu.magics.cell_events import CellEvents
from nbgpu.magics.front_end import widget_bundle
from nbgpu.memory.freeing import free
from nbgpu.memory.history import HISTORY
from nbgpu.memory.holders import find_holders
from nbgpu.memory.roots import roots_of
from nbgpu.memory.tracking import MemoryTracker, track

_MEASURES_ITSELF = re.compile(r"\s*(%%gputime.*\s+)?%%gpumem\b")


class Watch:
    """It listens to the shell only while the panel or tracking is on."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._events: CellEvents | None = None
        self._panel: Any = None
        self._tracking = False
        self._tracker: MemoryTracker | None = None
        self._tracked_cell = ExitStack()

    @property
    def live(self) -> bool:
        return self._panel is not None

    def show_panel(self) -> None:
        if self._panel is None:
            from nbgpu.views.panel.widgets import Panel

            self._panel = Panel(
                lambda devices: find_holders(roots_of(self._shell.user_ns), devices=devices),
                lambda: free(self._shell.user_ns),
                # Through the magic, so that a site's defaults, such as a limit, apply.
                lambda target: self._shell.run_line_magic("gpu", f"{target} --wait 0s -q -o"),
            )
            self._panel.cell_began()
            self._listen()
        fallback = "The live panel needs a running kernel and a front end with widgets."
        live = widget_bundle(self._panel.widget) | {"text/plain": fallback}
        display(live, raw=True, display_id=self._id("live"))
        display(self._panel.still(), raw=True, display_id=self._id("still"))

    def _id(self, output: str) -> str:
        return f"nbgpu-{output}-{self._panel.widget.model_id}"

    def stop_panel(self) -> None:
        if self._panel is None:
            return
        try:
            self._panel.refresh()
            update_display(self._panel.still(), raw=True, display_id=self._id("still"))
            update_display({"text/plain": ""}, raw=True, display_id=self._id("live"))
        finally:
            self._panel.close()
            self._panel = None
            self._listen()

    def track(self, on: bool) -> None:
        self._tracking = on
        if not on:
            self._finish_tracking()
        self._listen()

    def close(self) -> None:
        self.track(False)
        self.stop_panel()

    def _listen(self) -> None:
        if self.live or self._tracking:
            self._events = self._events or CellEvents(self._shell, self._began, self._ended)
        elif self._events:
            self._events.close()
            self._events = None
            HISTORY.end_cell(time.time())

    def _finish_tracking(self) -> MemoryTracker | None:
        tracker, self._tracker = self._tracker, None
        self._tracked_cell.close()
        return tracker

    def _began(self, info: Any) -> None:
        HISTORY.begin_cell(_number(self._shell, info), time.time())
        if self._panel:
            self._panel.cell_began()
        if self._tracking and not _MEASURES_ITSELF.match(info.raw_cell):
            hooks = "%gputime" not in info.raw_cell
            self._tracker = self._tracked_cell.enter_context(track(hooks=hooks))

    def _ended(self, result: Any) -> None:
        if tracker := self._finish_tracking():
            display(tracker.result)
        if self._panel:
            self._panel.cell_ended()  # first, so that its reading counts as the cell's
        HISTORY.end_cell(time.time(), failed=result is None or not result.success)
        if self._panel:
            self._panel.redraw()
            update_display(self._panel.still(), raw=True, display_id=self._id("still"))


def _number(shell: Any, info: Any) -> int | None:
    """Return the prompt number of a cell that is about to be stored in the history."""
    return len(shell.history_manager.input_hist_raw) if info.store_history else None
