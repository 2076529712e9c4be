"""A table that refreshes itself by the panel's rule: it is fresh or says its age, and it rests."""

import contextvars
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from nbgpu import log, quiet
from nbgpu.report import markup
from nbgpu.report.panel.status import LIVE_FOR_S, Status
from nbgpu.report.timeline import date_and_clock

_REFRESH_S = 2.0
_SHORT_TIMING_S = 1.5  # a shorter timing goes unmentioned
# The widget scrolls, and not the table in it, which is replaced at each refresh.
_CSS = """<style>
.nbgpu-live-table .widget-html-content { overflow-x: auto; }
.nbgpu-live-table .widget-html-content div { overflow: visible !important; }
.nbgpu-live-table.jupyter-widgets-disconnected button { display: none; }
</style>"""


class LiveTable:
    """Shows the result of `read`, which its own thread calls again and again.

    `rest_after` gives the seconds without a cell or a click after which it stops refreshing.
    It is made during a cell.
    """

    def __init__(self, read: Callable[[], Any], rest_after: Callable[[], float]) -> None:
        self._read, self._rest_after = read, rest_after
        self._read_at, first = time.time(), read()
        self._used_at = time.monotonic()
        self._cell_running, self._timing = True, False
        self._used, self._stopped = threading.Event(), threading.Event()
        self._sending = threading.Lock()

        self._table, self._status = widgets.HTML(first._repr_html_()), Status()
        self._wake = widgets.Button(description="Wake", layout={"display": "none"})
        self._wake.on_click(lambda _: self._use())
        footer = widgets.HBox([self._status.widget, self._wake], layout={"align_items": "center"})
        sheets = self._status.sheet, widgets.HTML(_CSS, layout={"display": "none"})
        self.widget = widgets.VBox([*sheets, self._table, footer])
        self.widget.add_class("nbgpu-live-table").add_class(self._status.css_class)
        self._confirm()
        date = f"Not live · read at {date_and_clock(self._read_at)}"
        self.still = {  # for viewers without widgets
            "text/plain": f"{first}\n{date}",
            "text/html": markup.block(markup.Html(self._table.value), markup.muted(date)),
        }

        quiet.before_measurement.append(self._timing_begins)
        # ipykernel 7.0 can send from a thread only in a copy of the cell's context.
        run = contextvars.copy_context().run
        self._thread = threading.Thread(
            target=run, args=[self._run], name="nbgpu-live-table", daemon=True
        )
        self._thread.start()

    def _say(self, live_for: float = 0, then: str = "") -> None:
        with self._sending:
            if not self._stopped.is_set():
                self._status.show(self._read_at, "Live", live_for, markup.prose(then))

    def _confirm(self) -> None:
        """The figures' age counts from the start of the reading, which a slow worker drags out."""
        self._say(round(max(0, self._read_at + LIVE_FOR_S - time.time()), 1))

    def _refresh(self) -> None:
        began, failure = time.time(), ""
        with quiet.background_turn() as allowed:
            if not allowed:
                return
            try:
                table = self._read()._repr_html_()
            except Exception as error:  # a thread's traceback would land in whichever cell runs
                log.debug("reading for a live table failed")
                failure = str(error) or type(error).__name__
        with quiet.background_turn() as allowed:
            if not allowed or self._stopped.is_set():
                return
            self._timing = False
            if failure:
                self._say(then=failure)
            else:
                self._table.value, self._read_at = table, began
                self._confirm()

    def _run(self) -> None:
        while not self._stopped.wait(_REFRESH_S):
            self._used.clear()
            idle_for = 0 if self._cell_running else time.monotonic() - self._used_at
            if idle_for > self._rest_after() and not self._stopped.is_set():
                # Send nothing more: the server counts a message as activity, and would never cull.
                self._say(then="resting until you run a cell or click")
                self._wake.layout.display = None
                self._used.wait()
                self._wake.layout.display = "none"
            if not self._stopped.is_set():
                self._refresh()

    def _timing_begins(self) -> None:
        """Say so now, since nothing may be sent during a timing."""
        with log.suppressed("announcing a timing"):
            if self._cell_running and not self._timing:
                self._timing, fresh = True, time.time() - self._read_at < LIVE_FOR_S
                self._say(_SHORT_TIMING_S if fresh else 0, then="resting during a timing")
                sys.stdout.flush()  # in ipykernel this waits for the thread that sends messages

    def _use(self) -> None:
        self._used_at = time.monotonic()
        self._used.set()

    def cell_began(self) -> None:
        self._cell_running = True
        self._use()

    def cell_ended(self) -> None:
        self._use()
        self._cell_running = False

    def stop(self) -> None:
        """Leave the last figures in place, with their date."""
        quiet.before_measurement.remove(self._timing_begins)
        with self._sending:
            self._stopped.set()
            self._status.show(self._read_at, "", 0, then="stopped")
        self._used.set()
        self._thread.join(_REFRESH_S)
