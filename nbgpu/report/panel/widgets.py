"""The panel: its tabs and controls, and the sampler that feeds it."""

import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from nbgpu import log, quiet
from nbgpu.holders import FreedMemory, MemoryHolders
from nbgpu.monitor.history import HISTORY
from nbgpu.monitor.sampler import Sampler, Snapshot
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.report.panel.cards import cards
from nbgpu.report.panel.frame import Frame, compose, figures
from nbgpu.report.panel.status import LIVE_FOR_S, Status, style_sheet
from nbgpu.report.panel.tabs import DevicesTab, TimingsTab, VariablesTab, attempt, styled
from nbgpu.report.timeline import span

_TABS = ("Memory", "Devices", "Variables", "Timings")
_WINDOWS_S = (60, 600, 3600, 6 * 3600, 24 * 3600)
_DRAW_S = 0.45  # every second round while a cell runs
# A drawing that takes long is made less often, to stay within these shares of a core.
_BUSY_SHARE, _IDLE_SHARE = 0.008, 0.0004
_CHANGED_S, _UNCHANGED_S = 3, 30  # however long it takes, the most that a drawing is put off
_BURST_S = 1.0  # cells that end this soon after a refresh get another only if a figure changed
_QUEUED_S = 0.05  # a cell that begins this soon after another was queued, as by Run All
_SHORT_TIMING_S = 1.5  # a shorter timing goes unmentioned


def _close(widget: Any) -> None:
    for child in getattr(widget, "children", ()):
        _close(child)
    for part in (getattr(widget, "style", None), widget.layout, widget):
        if part is not None:
            part.close()


class Panel:
    """One for each kernel. Every cell that shows it shows the same widgets.

    `rest_after` gives the seconds without a cell or a click after which it stops refreshing.
    `save` is called on the sampler's thread, with a picture that `redraw` has put off.
    """

    def __init__(
        self,
        holders: Callable[[Sequence[DeviceMemory]], MemoryHolders],
        free: Callable[[], FreedMemory],
        bind: Callable[[str], object],
        rest_after: Callable[[], float],
        save: Callable[[Frame], None],
    ) -> None:
        self._rest_after, self._save = rest_after, save
        self._drawing = threading.RLock()
        self._acting = threading.RLock()
        self._cell_running = self._timing = self._queued = self._put_off = False
        self._deferred: list[Callable[[], None]] = []
        self._paused_at: Snapshot | None = None
        self._last_frame: Frame | None = None
        self._drawn: list[object] = []  # the figures on the page
        self._saved: list[object] = []  # and those in the notebook's picture
        self._read_at = time.time()  # when they were last found to be current
        self._draw_cost, self._ended_at = 0.0, -math.inf
        self._drawn_at = self._redrawn_at = self._used_at = time.monotonic()

        self._sampler = Sampler(self._after_round)
        self._cards, self._status = widgets.HTML(), Status()
        self.picture_class = self._status.css_class.replace("status", "picture")
        self._pause = widgets.ToggleButton(description="Pause", tooltip="Sampling goes on")
        self._wake = widgets.Button(description="Wake")
        lengths = [(f"Last {span(seconds)}", seconds) for seconds in _WINDOWS_S]
        self._window = widgets.Dropdown(options=[("Auto window", 0), *lengths])
        self._devices = DevicesTab(self._act, bind, lambda: self._sampler.contexts)
        self._variables = VariablesTab(self._act, lambda: holders(self._shown()), free)
        self._timings = TimingsTab()
        self.widget = self._lay_out()

        self._pause.observe(self._toggle_pause, "value")
        self._wake.on_click(self._clicked)
        self._window.observe(self._clicked, "value")
        self._tabs.observe(self._clicked, "selected_index")
        self.refresh()
        self._sampler.start()
        quiet.before_measurement.append(self._timing_begins)

    def _lay_out(self) -> Any:
        pages = [self._cards, self._devices.widget, self._variables.widget, self._timings.widget]
        self._tabs = widgets.Tab(pages)
        for index, name in enumerate(_TABS):
            self._tabs.set_title(index, name)
        styled(self._cards, "ng-memory")
        controls = {
            "ng-status": self._status.widget,
            "ng-wake": self._wake,
            "ng-window": self._window,
            "ng-pause": self._pause,
        }
        footer = widgets.HBox([styled(widget, name) for name, widget in controls.items()])
        # The picture for the saved notebook stays hidden for as long as this widget is there.
        picture = f".{self.picture_class}"
        hidden = f"{picture},.jp-OutputArea-child:has({picture}){{display:none!important}}"
        sheets = self._status.sheet, style_sheet("panel.css", hidden)
        whole = widgets.VBox([*sheets, self._tabs, styled(footer, "ng-controls")])
        return styled(styled(whole, "nbgpu-panel"), self._status.css_class)

    def _shows(self, tab: str) -> bool:
        return bool(self._tabs.selected_index == _TABS.index(tab))

    def _shown(self) -> list[DeviceMemory]:
        return [device.memory for device in self._sampler.snapshot().devices]

    def _frame(self, snapshot: Snapshot) -> Frame:
        self._last_frame = compose(snapshot, HISTORY, self._window.value or None)
        return self._last_frame

    def _confirm(self, snapshot: Snapshot) -> None:
        """Tell the page that what it shows is current, or that it is paused."""
        self._timing = False
        if self._paused_at:
            self._status.show(self._paused_at.time, "", 0, then="paused")
        else:
            self._read_at = snapshot.time
            word = "Cell running" if snapshot.cell_running else "Live"
            self._status.show(snapshot.time, word, LIVE_FOR_S)

    def _draw(self, snapshot: Snapshot) -> None:
        with self._drawing:
            began = time.thread_time()
            self._cards.value = attempt(lambda: cards(self._frame(self._paused_at or snapshot)))
            self._confirm(snapshot)
            self._drawn, self._drawn_at = figures(snapshot), time.monotonic()
            self._draw_cost = time.thread_time() - began

    def _after_round(self) -> None:
        with self._drawing:
            now, snapshot = time.monotonic(), self._sampler.snapshot()
            idle = -math.inf if self._cell_running else now - self._used_at
            if self._put_off and idle >= min(_QUEUED_S, self._rest_after()):
                self._put_off = False
                self._draw(snapshot)
                self._save(self.picture())
            if idle >= self._rest_after():
                self._rest(snapshot)
            elif not self._paused_at:
                self._keep_up(snapshot, now - self._drawn_at)
                # A busy kernel does not hear that a tab was clicked, so any may be visible.
                visible = self._cell_running or self._shows("Devices")
                self._devices.refresh(visible=visible, urgent=False)

    def _keep_up(self, snapshot: Snapshot, age: float) -> None:
        changed = figures(snapshot) != self._drawn
        affordable = self._draw_cost / (_BUSY_SHARE if self._cell_running else _IDLE_SHARE)
        due = max(_DRAW_S, min(affordable, _CHANGED_S if changed else _UNCHANGED_S))
        if age >= due or self._timing:
            self._draw(snapshot)
        elif not changed:
            self._confirm(snapshot)

    def _rest(self, snapshot: Snapshot) -> None:
        """Send nothing more: the server counts each message as activity, and would never cull."""
        self._sampler.rest()
        self._draw(snapshot)
        moment = (self._paused_at or snapshot).time
        self._status.show(moment, "", 0, then="resting until you run a cell or click")
        self.widget.add_class("ng-resting")

    def _used(self) -> None:
        with self._drawing:
            self._used_at = time.monotonic()
            self._sampler.wake()
            self.widget.remove_class("ng-resting")

    def _timing_begins(self) -> None:
        """Say so now, since nothing may be sent during a timing."""
        with self._drawing, log.suppressed("announcing a timing"):
            if self._cell_running and not (self._timing or self._paused_at):
                self._timing, reason = True, "resting during a timing"
                # The cell may have woken the panel from a long rest.
                seconds = _SHORT_TIMING_S if time.time() - self._read_at < LIVE_FOR_S else 0
                self._status.show(self._read_at, "Cell running", seconds, then=reason)
                sys.stdout.flush()  # in ipykernel this waits for the thread that sends messages

    def _toggle_pause(self, change: dict[str, Any]) -> None:
        self._paused_at = self._sampler.snapshot() if change["new"] else None
        self._pause.description = "Resume" if change["new"] else "Pause"
        (self.widget.add_class if change["new"] else self.widget.remove_class)("ng-paused")
        self._clicked()

    def _clicked(self, _: object = None) -> None:
        with self._acting:
            if self._cell_running:
                self._draw(self._sampler.snapshot())
            else:
                self.refresh()

    def _act(self, action: Callable[[], None]) -> None:
        """Some front ends deliver a click during a cell, when binding or freeing is not safe."""
        with self._acting:
            if self._cell_running:
                self._deferred.append(action)
            else:
                action()
                self.refresh()

    def cell_began(self) -> None:
        with self._acting:
            self._cell_running = True
            self._queued = time.monotonic() - self._ended_at < _QUEUED_S
        self._devices.message.value = self._variables.message.value = ""
        self._sampler.cell_began()
        self._used()

    def cell_ended(self) -> None:
        with self._acting:
            self._used()
            self._cell_running = False
            while self._deferred:
                self._deferred.pop(0)()
            self._sampler.refresh()

    def redraw(self, *, always: bool = True, may_wait: bool = False) -> bool:
        """Bring the tabs up to date from the calling thread, between cells.

        Unless `always`, charts that were redrawn a moment ago are redrawn only if a figure has
        changed. With `may_wait`, a queued cell leaves even that to the sampler's thread, which
        draws and saves once the cells stop coming. Return whether the charts were redrawn.
        """
        with self._drawing:
            snapshot, sent = self._sampler.snapshot(), self._cards.value
            recent = time.monotonic() - self._redrawn_at < _BURST_S
            changed = not figures(snapshot) == self._drawn == self._saved
            waits = may_wait and self._queued
            due = always or self._timing or not recent or (changed and not waits)
            self._put_off = changed and not due
            if due:
                self._draw(snapshot)
                if self._cards.value == sent:  # Colab drops what the sampler's thread sends
                    self._cards.send_state("value")
                self._devices.refresh(visible=self._shows("Devices"), urgent=True)
                self._redrawn_at = time.monotonic()
        if self._shows("Variables"):  # a search takes too long to run after each cell unseen
            self._variables.refresh()
        self._timings.refresh()
        self._ended_at = time.monotonic()
        return due

    def refresh(self) -> None:
        self._used()
        self._sampler.refresh()
        self.redraw()

    def picture(self) -> Frame:
        """Return what the notebook is to keep: the Memory tab as it is now, even if paused."""
        snapshot, last = self._sampler.snapshot(), self._last_frame
        self._saved = figures(snapshot)
        recent = last and 0 <= snapshot.time - last.snapshot.time < _DRAW_S
        if last and recent and figures(last.snapshot) == self._saved:
            return last  # the saved picture follows a drawing at once
        return self._frame(snapshot)

    def close(self) -> None:
        quiet.before_measurement.remove(self._timing_begins)
        self._sampler.stop()
        self._devices.stop()
        _close(self.widget)
