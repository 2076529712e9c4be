"""Calls back around each cell that the user runs."""

from collections.abc import Callable
from typing import Any


class CellEvents:
    """Cells that a magic such as %%capture runs inside another one do not count.

    It is made during a cell, so `ended` comes first, for that one.
    """

    def __init__(
        self, shell: Any, began: Callable[[Any], None], ended: Callable[[Any], None]
    ) -> None:
        self._shell, self._began, self._ended = shell, began, ended
        self._outermost: str | None = None  # its source
        shell.events.register("pre_run_cell", self._before)
        shell.events.register("post_run_cell", self._after)

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before)
        self._shell.events.unregister("post_run_cell", self._after)

    def _before(self, info: Any) -> None:
        if self._outermost is None:
            self._outermost = info.raw_cell
            self._began(info)

    def _after(self, result: Any) -> None:
        if self._outermost is None or result is None or result.info.raw_cell == self._outermost:
            self._outermost = None
            self._ended(result)
