"""The panel: its tabs and controls, and the sampler that feeds it."""

import threading
import time
import uuid
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import ipywidgets as widgets

from nbgpu.memory import FreedMemory, MemoryHolders
from nbgpu.memory.history import HISTORY
from nbgpu.memory.sampler import Sampler, Snapshot
from nbgpu.views.panel import still
from nbgpu.views.panel.cards import cards, status
from nbgpu.views.panel.frame import Frame, compose
from nbgpu.views.panel.tabs import DevicesTab, TimingsTab, VariablesTab, attempt, styled
from nbgpu.views.timeline import span

_TABS = ("Memory", "Devices", "Variables", "Timings")
_WINDOWS_S = (60, 600, 3600, 6 * 3600, 24 * 3600)
_DRAW_S = 0.45  # every second round while a cell runs


def _close(widget: Any) -> None:
    for child in getattr(widget, "children", ()):
        _close(child)
    for part in (getattr(widget, "style", None), widget.layout, widget):
        if part is not None:
            part.close()


class Panel:
    """One for each kernel. Every cell that shows it shows the same widgets."""

    def __init__(
        self, holders: Callable[[], MemoryHolders], free: Callable[[], FreedMemory]
    ) -> None:
        self._drawing = threading.RLock()
        self._acting = threading.RLock()
        self._cell_running = False
        self._deferred: list[Callable[[], None]] = []
        self._paused_at: Snapshot | None = None
        self._drawn_at = 0.0
        self._still_class = f"nbgpu-still-{uuid.uuid4().hex[:8]}"

        self._cards, self._status = widgets.HTML(), widgets.HTML()
        self._pause = widgets.ToggleButton(description="Pause", tooltip="Sampling goes on")
        lengths = [(f"Last {span(seconds)}", seconds) for seconds in _WINDOWS_S]
        self._window = widgets.Dropdown(options=[("Auto window", 0), *lengths])
        self._devices = DevicesTab(self._act)
        self._variables = VariablesTab(self._act, holders, free)
        self._timings = TimingsTab()
        self.widget = self._lay_out()

        self._pause.observe(self._toggle_pause, "value")
        self._window.observe(lambda _: self._draw(), "value")
        self._tabs.observe(lambda _: self._act(lambda: None), "selected_index")
        self._sampler = Sampler(self._after_round)
        self.refresh()
        self._sampler.start()

    def _lay_out(self) -> Any:
        controls = widgets.HBox([styled(self._status, "ng-grow"), self._window, self._pause])
        memory = widgets.VBox([self._cards, styled(controls, "ng-controls")])
        pages = [memory, self._devices.widget, self._variables.widget, self._timings.widget]
        self._tabs = widgets.Tab(pages)
        for index, name in enumerate(_TABS):
            self._tabs.set_title(index, name)
        # The picture for the saved notebook stays hidden for as long as this widget lives.
        css = files(__package__).joinpath("panel.css").read_text(encoding="utf-8")
        css += f".{self._still_class}{{display:none!important}}"
        sheet = widgets.HTML(f"<style>{css}</style>", layout={"display": "none"})
        return styled(widgets.VBox([sheet, self._tabs]), "nbgpu-panel")

    def _shows(self, tab: str) -> bool:
        return bool(self._tabs.selected_index == _TABS.index(tab))

    def _frame(self, snapshot: Snapshot | None = None) -> Frame:
        return compose(snapshot or self._sampler.snapshot(), HISTORY, self._window.value or None)

    def _draw(self) -> None:
        def memory_tab() -> str:
            frame = self._frame(self._paused_at)
            self._status.value = status(frame, paused=self._paused_at is not None)
            return cards(frame)

        with self._drawing:
            self._drawn_at = time.monotonic()
            self._cards.value = attempt(memory_tab)

    def _after_round(self) -> None:
        if self._paused_at is None and time.monotonic() - self._drawn_at >= _DRAW_S:
            self._draw()
        with self._drawing:
            self._devices.refresh(visible=self._shows("Devices"), urgent=False)

    def _toggle_pause(self, change: dict[str, Any]) -> None:
        self._paused_at = self._sampler.snapshot() if change["new"] else None
        self._pause.description = "Resume" if change["new"] else "Pause"
        self._draw()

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
        self._sampler.cell_began()

    def cell_ended(self) -> None:
        with self._acting:
            self._cell_running = False
            while self._deferred:
                self._deferred.pop(0)()
            self.refresh()

    def refresh(self) -> None:
        """Bring every tab up to date from the calling thread. Colab shows no other's updates."""
        self._sampler.refresh()
        with self._drawing:
            if self._paused_at is None:
                self._draw()
            self._devices.refresh(visible=self._shows("Devices"), urgent=True)
        self._variables.refresh(visible=self._shows("Variables"))
        self._timings.refresh()

    def resend(self) -> None:
        """Repeat what the sampler's thread sent, for front ends that dropped it."""
        for widget in (self._cards, self._status):
            widget.send_state("value")

    def still(self) -> dict[str, str]:
        return still.bundle(self._frame(), self._still_class)

    def close(self) -> None:
        self._sampler.stop()
        self._devices.stop()
        _close(self.widget)
