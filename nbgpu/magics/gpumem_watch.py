"""Joins the live panel to the shell: its outputs, and its refresh after each cell."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from IPython.display import display, update_display

from nbgpu.holders import find_holders
from nbgpu.magics.cell_events import CellEvents
from nbgpu.magics.front_end import is_colab, requester, rest_after, widget_bundle
from nbgpu.magics.gpumem_picture import SavedPicture
from nbgpu.shell import free_memory, roots_of

if TYPE_CHECKING:
    from nbgpu.report.panel.widgets import Panel


class Watch:
    """It listens to the shell only while the panel is on."""

    _panel: "Panel"
    _picture: SavedPicture

    def __init__(self, shell: Any) -> None:
        self.live = False
        self._shell = shell
        self._running = ExitStack()

    def _start(self) -> None:
        from nbgpu.report.panel.widgets import Panel

        shell = self._shell
        self._panel = panel = Panel(
            requester(shell)[1] or "",
            lambda devices: find_holders(roots_of(shell.user_ns), devices=devices),
            free_memory,
            # Through the magic, so that a site's defaults, such as a limit, apply.
            lambda target: shell.run_line_magic("gpu", f"{target} --wait 0s -q -o"),
            lambda: rest_after(shell),
            lambda frame: self._picture.replace(frame),
        )
        self._running.callback(panel.close)
        self._picture = SavedPicture(shell, panel.picture_class)
        events = CellEvents(shell, self._began, lambda _: panel.cell_ended(), self._refresh)
        self._running.callback(events.close)
        self.live = True

    def show_panel(self) -> None:
        if not self.live:
            self._start()
        fallback = "The live panel needs a running kernel and a front end with widgets."
        live = widget_bundle(self._panel.widget) | {"text/plain": fallback}
        display(live, raw=True, display_id=self._panel.widget.model_id)
        self._picture.add(self._panel.picture())

    def _began(self, info: Any) -> None:
        _, cell = requester(self._shell)
        self._panel.cell_began(cell or info.raw_cell)

    def _refresh(self, result: Any) -> None:
        # Colab shows only what a cell sends, so there no refresh is left to the panel's thread.
        always = is_colab() or self._picture.missing or result is None or not result.success
        if self._panel.redraw(always=always):
            self._picture.update(self._panel.picture())

    def stop_panel(self) -> None:
        if self.live:
            self.live = False
            with self._running:
                self._panel.refresh()
                self._picture.update(self._panel.picture())
                update_display({"text/plain": ""}, raw=True, display_id=self._panel.widget.model_id)

    close = stop_panel
