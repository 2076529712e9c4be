"""The panel: its tabs and controls, and the sampler that feeds it."""

import threading
import time
import uuid
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import ipywidgets as widgets

from nbgpu.memory import DeviceMemory, FreedMemory, MemoryHolders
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
# A drawing that takes long is made less often, to stay within these shares of a core.
_BUSY_SHARE, _IDLE_SHARE = 0.008, 0.003


def _close(widget: Any) -> None:
    for child in getattr(widget, "children", ()):
        _close(child)
    for part in (getattr(widget, "style", None), widget.layout, widget):
        if part is not None:
            part.close()


class Panel:
    """One for each kernel. Every cell that shows it shows the same widgets."""

    def __init__(
        self,
        holders: Callable[[Sequence[DeviceMemory]], MemoryHolders],
        free: Callable[[], FreedMemory],
        bind: Callable[[str], object],
    ) -> None:
        self._drawing = threading.RLock()
        self._acting = threading.RLock()
        self._cell_running = False
        self._deferred: list[Callable[[], None]] = []
        self._paused_at: Snapshot | None = None
        self._draw_due = 0.0
        self._still_class = f"nbgpu-still-{uuid.uuid4().hex[:8]}"

        self._cards, self._status = widgets.HTML(), widgets.HTML()
        self._pause = widgets.ToggleButton(description="Pause", tooltip="Sampling goes on")
        lengths = [(f"Last {span(seconds)}", seconds) for seconds in _WINDOWS_S]
        self._window = widgets.Dropdown(options=[("Auto window", 0), *lengths])
        self._devices = DevicesTab(self._act, bind)
        self._variables = VariablesTab(self._act, lambda: holders(self._shown()), free)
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

    def _shown(self) -> list[DeviceMemory]:
        return [device.memory for device in self._sampler.snapshot().devices]

    def _frame(self, snapshot: Snapshot | None = None) -> Frame:
        return compose(snapshot or self._sampler.snapshot(), HISTORY, self._window.value or None)

    def _draw(self) -> None:
        def memory_tab() -> str:
            frame = self._frame(self._paused_at)
            self._status.value = status(frame, paused=self._paused_at is not None)
            return cards(frame)

        with self._drawing:
            began = time.thread_time()
            self._cards.value = attempt(memory_tab)
            cost = time.thread_time() - began
            share = _BUSY_SHARE if self._cell_running else _IDLE_SHARE
            self._draw_due = time.monotonic() + max(_DRAW_S, cost / share)

    def _after_round(self) -> None:
        if self._paused_at is None and time.monotonic() >= self._draw_due:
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
            self._cell_running, self._draw_due = True, time.monotonic() + _DRAW_S
        self._sampler.cell_began()

    def cell_ended(self) -> None:
        with self._acting:
            self._cell_running = False
            while self._deferred:
                self._deferred.pop(0)()
            self._sampler.refresh()

    def redraw(self) -> None:
        """Bring every tab up to date from the calling thread, between cells."""
        with self._drawing:
            sent = self._cards.value
            self._draw()
            if self._cards.value == sent:  # Colab drops what the sampler's thread sends
                self._cards.send_state("value")
            self._devices.refresh(visible=self._shows("Devices"), urgent=True)
        self._variables.refresh(visible=self._shows("Variables"))
        self._timings.refresh()

    def refresh(self) -> None:
        self._sampler.refresh()
        self.redraw()

    def still(self) -> dict[str, str]:
        return still.bundle(self._frame(), self._still_class)

    def close(self) -> None:
        self._sampler.stop()
        self._devices.stop()
        _close(self.widget)
