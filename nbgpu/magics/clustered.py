"""`--cluster` for `%gpumem` and `%%gputime`."""

from contextlib import ExitStack
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from nbgpu import cluster
from nbgpu.cluster.values import ClusterMemory, ClusterTiming
from nbgpu.magics.cell import Cell
from nbgpu.magics.cell_events import CellEvents
from nbgpu.magics.front_end import has_front_end, rest_after, widget_bundle

_live: ExitStack | None = None  # closing it stops the live table


def time_cell(client: Any, cell: Cell) -> tuple[ClusterTiming, Any]:
    return cluster.time_call(client, cell.run)


def memory_once(client: Any, label: str | None = None) -> ClusterMemory:
    return ClusterMemory(cluster.survey(client).workers, label)


def memory_live(client: Any) -> None:
    """Show a table that refreshes itself, in place of any earlier one."""
    global _live
    shell = get_ipython()
    if not has_front_end(shell):
        display(memory_once(client))
        return
    from nbgpu.report.live_table import LiveTable

    table = LiveTable(lambda: memory_once(client), lambda: rest_after(shell))
    stop()
    _live = ExitStack()
    _live.callback(table.stop)
    events = CellEvents(shell, lambda _: table.cell_began(), lambda _: table.cell_ended())
    _live.callback(events.close)
    display(table.still | widget_bundle(table.widget), raw=True)


def stop() -> bool:
    """Stop the live table. Return whether there was one."""
    global _live
    live, _live = _live, None
    if live:
        live.close()
    return live is not None
