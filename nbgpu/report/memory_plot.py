"""The timeline as a matplotlib figure. It stays clear of pyplot and its global state."""

import io
import math
from bisect import bisect_right
from typing import Any

from matplotlib.figure import Figure

from nbgpu.errors import UsageError
from nbgpu.monitor.history import History, Track
from nbgpu.report.markup import BLUE, GREEN, GREY, ORANGE, plain
from nbgpu.report.memory import title
from nbgpu.report.timeline import Mark, Window, clock, gaps, marks, scale, segments
from nbgpu.units import GIB, format_size

_COLUMNS = 600
_STYLES: dict[str, dict[str, Any]] = {
    "others": {"facecolor": "#dcdcdc", "edgecolor": GREY, "hatch": "///", "linewidth": 0},
    "used, by whom is unknown": {"facecolor": "#f0d7e5", "edgecolor": "#cc79a7", "hatch": ".."},
    "this kernel": {"facecolor": BLUE, "linewidth": 0},
}
_GAP: dict[str, Any] = {"facecolor": "none", "edgecolor": "#ccc", "hatch": "xx", "linewidth": 0}


class TimelineFigure(Figure):
    def __repr__(self) -> str:
        return "<The memory timeline. To save it: `%gpumem plot -v fig`, then fig.savefig(FILE)>"

    def _repr_png_(self) -> bytes:
        # A plain figure shows only once pyplot has set up the inline backend.
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def _draw(memory: Any, load: Any, track: Track, window: Window, runs: list[Mark]) -> None:
    def x(column: int) -> float:
        return column * window.seconds / window.columns / _unit(window)[0]

    found, edges, heights, loads = segments(track, window), [], [], []
    for segment in found:
        unknown = segment.used if segment.own is None else 0
        # The zeros at both ends leave gaps in the record empty.
        edges += [x(segment.left), x(segment.right)]
        heights += [(segment.used - unknown, unknown, segment.own or 0), (0, 0, 0)]
        loads += [math.nan if segment.load is None else segment.load] * 2
    for (label, style), series in zip(_STYLES.items(), zip(*heights, strict=True), strict=True):
        if any(series):
            sizes = [size / GIB for size in series]
            memory.fill_between(edges, sizes, step="post", label=label, zorder=2, **style)
    holes = gaps(found, window)
    for left, _ in reversed(holes):  # a NaN breaks the line
        after = bisect_right(edges, x(left))
        edges.insert(after, x(left))
        loads.insert(after, math.nan)
    load.fill_between(edges, loads, color=GREEN, alpha=0.3, linewidth=0)
    load.plot(edges, loads, color=GREEN, linewidth=1)
    if all(map(math.isnan, loads)):
        load.text(0.5, 0.5, "unknown", transform=load.transAxes, ha="center", va="center")

    total = track.samples[-1].total
    top = scale(found, total)
    memory.axhline(total / GIB, color="black", linewidth=0.8, linestyle="--", label="total")
    above = ", above the scale" if top < total else ""
    memory.set_title(f"total {format_size(total)}{above}", loc="right", fontsize=8)
    for axes in (memory, load):
        for left, right in holes:
            axes.axvspan(x(left), x(right), label="no reading", **_GAP)
        for run in runs:
            axes.axvspan(x(run.left), x(run.right), color=ORANGE, alpha=0.14, linewidth=0)
        axes.spines[["top", "right"]].set_visible(False)
    for run in runs:
        middle = x(run.left + run.right) / 2
        memory.text(middle, top / GIB * 1.02, run.label, ha="center", va="bottom", fontsize=7)
    heading = plain(f"{title(track.label)} · {track.name or ''}".rstrip("· "))
    memory.set_title(heading, loc="left", fontsize=10, parse_math=False)
    memory.set(ylim=(0, top / GIB * 1.14), xlim=(0, x(window.columns)), ylabel="GiB")
    load.set(ylim=(0, 105), yticks=(0, 100), ylabel="load, %")


def _unit(window: Window) -> tuple[int, str]:
    return (60, "minutes") if window.seconds > 300 else (1, "seconds")


def figure(history: History, uuids: list[str]) -> Figure:
    """Draw each device's memory above its load. `axes` lists the charts of memory first."""
    tracks = [t for uuid, t in history.tracks().items() if uuid in uuids and len(t.samples) > 1]
    if not tracks:
        raise UsageError(
            "There is no timeline yet. Start one with `%gpumem` or `%gpumem track on`, "
            "and run some cells."
        )
    start = min(track.samples[0].time for track in tracks)
    end = max(track.samples[-1].time for track in tracks)
    window = Window(start, max(end - start, 0.01) * 1.001, _COLUMNS)
    runs = marks(history.cells(start), window, 16)

    drawn = TimelineFigure(figsize=(8, 1.9 + 1.8 * len(tracks)), layout="constrained")
    grid = drawn.add_gridspec(2 * len(tracks), height_ratios=[3, 1] * len(tracks))
    rows = [*range(0, grid.nrows, 2), *range(1, grid.nrows, 2)]
    first = drawn.add_subplot(grid[0])
    charts = [first, *(drawn.add_subplot(grid[row], sharex=first) for row in rows[1:])]
    keys: dict[str, Any] = {}
    for memory, load, track in zip(charts, charts[len(tracks) :], tracks, strict=False):
        _draw(memory, load, track, window, runs)
        handles, labels = memory.get_legend_handles_labels()
        keys.update(zip(labels, handles, strict=True))
    for axes in charts[:-1]:
        axes.tick_params(labelbottom=False)
    charts[-1].set_xlabel(f"{_unit(window)[1]} since {clock(start)}")
    drawn.legend(keys.values(), keys, loc="outside lower center", ncols=5, frameon=False)
    return drawn
