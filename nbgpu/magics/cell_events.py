"""Calls back around each cell that the user runs, and marks those cells in the history."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from nbgpu.monitor.history import HISTORY


class CellEvents:
    """One listener. Cells that a magic such as %%capture runs inside another one do not count.

    It is made during a cell, so `ended` comes first, for that one. Readings that `ended` takes
    count as the cell's. `recorded` follows once the history has the cell's end and outcome.
    """

    def __init__(
        self,
        shell: Any,
        began: Callable[[Any], None],
        ended: Callable[[Any], None],
        recorded: Callable[[Any], None] = lambda _: None,
    ) -> None:
        self.began, self.ended, self.recorded = began, ended, recorded
        self._hooks = _hooks[shell] = _hooks.get(shell) or _Hooks(shell)
        self._hooks.listeners.append(self)

    def close(self) -> None:
        self._hooks.listeners.remove(self)
        if not self._hooks.listeners:
            _hooks.pop(self._hooks.shell).close()


class _Hooks:
    """One pair of the shell's events serves all listeners, so that a cell is marked once."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.listeners: list[CellEvents] = []
        self._outermost: str | None = None  # its source
        HISTORY.begin_cell(len(shell.history_manager.input_hist_raw) - 1, time.time())
        shell.events.register("pre_run_cell", self._before)
        shell.events.register("post_run_cell", self._after)

    def close(self) -> None:
        self.shell.events.unregister("pre_run_cell", self._before)
        self.shell.events.unregister("post_run_cell", self._after)
        HISTORY.end_cell(time.time())

    def _before(self, info: Any) -> None:
        if self._outermost is None:
            self._outermost = info.raw_cell
            inputs = self.shell.history_manager.input_hist_raw  # this cell is about to join them
            HISTORY.begin_cell(len(inputs) if info.store_history else None, time.time())
            for listener in list(self.listeners):
                listener.began(info)

    def _after(self, result: Any) -> None:
        if self._outermost is None or result is None or result.info.raw_cell == self._outermost:
            self._outermost = None
            with ExitStack() as later:  # in reverse, and each one even if another fails
                for listener in self.listeners:
                    later.callback(listener.recorded, result)
                failed = result is None or not result.success
                later.callback(lambda: HISTORY.end_cell(time.time(), failed=failed))
                for listener in self.listeners:
                    later.callback(listener.ended, result)


_hooks: dict[Any, _Hooks] = {}  # by shell
