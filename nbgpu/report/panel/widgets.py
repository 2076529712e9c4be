"""The panel: its tabs and controls, and when each is drawn."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from nbgpu.holders import FreedMemory, MemoryHolders
from nbgpu.monitor.history import HISTORY
from nbgpu.monitor.sampler import Sampler, Snapshot
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.report.panel.cards import cards
from nbgpu.report.panel.frame import Frame, compose, figures
from nbgpu.report.panel.live import Live, style_sheet, styled
from nbgpu.report.panel.tabs import DevicesTab, TimingsTab, VariablesTab, attempt
from nbgpu.report.timeline import span

_TABS = ("Memory", "Devices", "Variables", "Timings")
_WINDOWS_S = (60, 600, 3600, 6 * 3600, 24 * 3600)
# Reading and drawing are each spaced to take this share of a core, within the limits below.
_BUSY_SHARE, _IDLE_SHARE = 0.002, 0.0005
_BUSY_S, _IDLE_S, _LONGEST_S = 0.4, 2.0, 2.5  # between readings
_DRAW_S, _CHANGED_S, _UNCHANGED_S = 0.45, 3, 30  # between drawings
_BUSY_AFTER_S = 1  # how long the faster rate lasts after a cell or a click
_SAVE_S = 30  # between pictures during a cell, for the notebook's autosave to find
_QUEUED_S = 0.05  # a cell that begins this soon after another was queued, as by Run All
_BURST_SHARE = 0.02  # of a burst of short cells, for charts. Figures are drawn after every cell


def _close(widget: Any) -> None:
    for child in getattr(widget, "children", ()):
        _close(child)
    for part in (getattr(widget, "style", None), widget.layout, widget):
        if part is not None:
            part.close()


class Panel(Live):
    """One for each kernel. Every cell that shows it shows the same widgets.

    It is made during `cell`. `save` is called on the panel's thread, with a newer picture for the
    notebook to keep.
    """

    def __init__(
        self,
        cell: str,
        holders: Callable[[Sequence[DeviceMemory]], MemoryHolders],
        free: Callable[[], FreedMemory],
        bind: Callable[[str], object],
        rest_after: Callable[[], float],
        save: Callable[[Frame], None],
    ) -> None:
        super().__init__(rest_after)
        self.picture_class = self.css_class.replace("status", "picture")
        self._save = save
        self._acting = threading.RLock()
        self._deferred: list[Callable[[], None]] = []
        self._paused_at: Snapshot | None = None
        self._drawn: list[object] = []  # the figures on the page
        self._saved = Snapshot(0, ())  # and what the notebook's picture shows
        self._charted_at, self._chart_cost, self._charts_behind = 0.0, 0.0, False

        self._sampler = sampler = Sampler(self._threads)
        self._cards = widgets.HTML()
        self._devices = DevicesTab(self._threads, self._act, bind, lambda: sampler.cuda.contexts)
        self._variables = VariablesTab(self._act, lambda: holders(self._shown()), free)
        self._timings = TimingsTab()
        pages = [self._cards, self._devices.widget, self._variables.widget, self._timings.widget]
        # CSS shows the chosen page. The stock Tab often stays dead after the page is reloaded.
        self._tabs = styled(widgets.ToggleButtons(options=_TABS), "ng-tabs")
        self._tabs.observe(lambda _: self._clicked(), "value")
        # A click on the current tab changes no value, but sends a message.
        self._tabs.on_msg(lambda *_: self._clicked() if self._resting else None)
        lengths = [(f"Last {span(seconds)}", seconds) for seconds in _WINDOWS_S]
        self._window = styled(widgets.Dropdown(options=[("Auto window", 0), *lengths]), "ng-window")
        self._window.observe(lambda _: self._clicked(), "value")
        pause = styled(
            widgets.ToggleButton(description="Pause", tooltip="Sampling goes on"), "ng-pause"
        )
        pause.observe(self._toggle_pause, "value")
        # The picture for the saved notebook stays hidden for as long as this widget is there.
        picture = f".{self.picture_class}"
        hidden = f"{picture},.jp-OutputArea-child:has({picture}){{display:none!important}}"

        sampler.refresh()
        self._draw(sampler.snapshot())
        sampler.cell_began(cell)
        parts = [
            style_sheet("panel.css", hidden),
            self._tabs,
            styled(widgets.VBox(pages), "ng-pages"),
        ]
        self._start("nbgpu-panel", parts, [self._window, pause])

    def _shows(self, tab: str) -> bool:
        return bool(self._tabs.value == tab)

    def _shown(self) -> list[DeviceMemory]:
        return [device.memory for device in self._sampler.snapshot().devices]

    def _pause(self) -> float:
        busy = self._idle_for < _BUSY_AFTER_S
        shortest, share = (_BUSY_S, _BUSY_SHARE) if busy else (_IDLE_S, _IDLE_SHARE)
        return min(max(shortest, self._sampler.cost / share), _LONGEST_S)

    def _read(self) -> None:
        self._sampler.sample()

    def _missed(self) -> None:
        HISTORY.interrupt()

    def _keep_up(self) -> None:
        snapshot = self._sampler.snapshot()
        changed = figures(snapshot) != self._drawn
        affordable = self._chart_cost / (_BUSY_SHARE if self._cell_running else _IDLE_SHARE)
        due = max(_DRAW_S, min(affordable, _CHANGED_S if changed else _UNCHANGED_S))
        if self._charts_behind and self._idle_for >= min(_QUEUED_S, self._rest_after()):
            self._draw(snapshot)
            self._save(self.picture())
        elif time.monotonic() - self._charted_at >= due:
            self._draw(snapshot)
            news = len(snapshot.explanations) > len(self._saved.explanations)
            if self._cell_running and (news or snapshot.time > self._saved.time + _SAVE_S):
                self._save(self.picture())
        elif not changed:
            self._confirm_for(snapshot)
        if self._cell_running:
            self._variables.outdate()
        # A busy kernel does not hear that a tab was clicked, so any may be visible.
        self._devices.refresh(visible=self._cell_running or self._shows("Devices"), urgent=False)

    def _confirm_for(self, snapshot: Snapshot) -> None:
        if self._paused_at:
            self._read_at = self._paused_at.time
            self._say("paused")
        else:
            self._confirm(snapshot.time, "Cell running" if snapshot.cell_running else "Live")

    def _draw(self, snapshot: Snapshot, *, new_charts: bool = True) -> None:
        began = time.thread_time()
        if new_charts:
            self._frame = compose(self._paused_at or snapshot, HISTORY, self._window.value or None)
        else:
            self._frame = self._frame._replace(snapshot=self._paused_at or snapshot)
        self._cards.value = attempt(lambda: cards(self._frame))
        self._confirm_for(snapshot)
        self._drawn, self._charts_behind = figures(snapshot), not new_charts
        if new_charts:
            self._charted_at, self._chart_cost = time.monotonic(), time.thread_time() - began

    def _toggle_pause(self, change: dict[str, Any]) -> None:
        self._paused_at = self._sampler.snapshot() if change["new"] else None
        change["owner"].description = "Resume" if change["new"] else "Pause"
        (self.widget.add_class if change["new"] else self.widget.remove_class)("ng-paused")
        self._clicked()

    def _clicked(self) -> None:
        with self._acting:
            if self._cell_running:
                with self._drawing:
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

    def cell_began(self, cell: str = "") -> None:
        """`cell` is the same for each run of one cell."""
        with self._acting:
            super().cell_began()
        self._devices.message.value = self._variables.message.value = ""
        self._sampler.cell_began(cell)

    def cell_ended(self) -> None:
        with self._acting:
            super().cell_ended()
            while self._deferred:
                self._deferred.pop(0)()
            self._sampler.refresh()

    def redraw(self, *, always: bool = True) -> bool:
        """Bring the tabs up to date from the calling thread, between cells.

        Unless `always`, charts that were drawn a moment ago stay, and the panel's thread catches
        up with them. Return whether anything was drawn.
        """
        with self._drawing:
            snapshot, sent = self._sampler.snapshot(), self._cards.value
            same = self._frame.charts.keys() == {d.memory.uuid for d in snapshot.devices if d.time}
            recent = time.monotonic() - self._charted_at < self._chart_cost / _BURST_SHARE
            new_charts = always or not (same and recent)
            self._charts_behind = not new_charts
            if due := new_charts or not figures(snapshot) == self._drawn == figures(self._saved):
                self._draw(snapshot, new_charts=new_charts)
            if always and self._cards.value == sent:  # Colab drops what a thread sends
                self._cards.send_state("value")
            self._devices.refresh(visible=self._shows("Devices"), urgent=new_charts)
        if self._shows("Variables"):  # a search takes too long to run after each cell unseen
            self._variables.refresh()
        else:
            self._variables.outdate()
        self._timings.refresh()
        return due

    def refresh(self) -> None:
        self._use()
        self._sampler.refresh()
        self.redraw()

    def picture(self) -> Frame:
        """Return what the notebook is to keep: the last drawing, or a new one if that is paused."""
        frame = self._frame
        if self._paused_at:
            frame = compose(self._sampler.snapshot(), HISTORY, self._window.value or None)
        self._saved = frame.snapshot
        return frame

    def close(self) -> None:
        super().close()
        _close(self.widget)
