"""The timeline as a matplotlib figure. It stays clear of pyplot and its global state."""

import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nbgpu.errors import UsageError
from nbgpu.monitor.history import History, Track
from nbgpu.report.blocks import ORANGE
from nbgpu.report.memory import title
from nbgpu.report.timeline import LOAD, Mark, Window, clock, gaps, layers, marks, scale, segments
from nbgpu.units import GIB, UNKNOWN, format_size, plain

_COLUMNS = 600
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
    column = window.seconds / window.columns / _unit(window)[0]
    found, total = segments(track, window), track.samples[-1].total
    top, drawn = scale(found, total), layers(found)
    for layer, steps in drawn.items():
        axes, unit = (load, 1) if layer is LOAD else (memory, GIB)
        heights = np.full(window.columns + 1, np.nan)
        for left, right, height in steps:
            heights[left : right + 1] = height / unit
        times, colour = np.arange(window.columns + 1) * column, layer.colour
        axes.fill_between(times, heights, step="post", facecolor=colour, alpha=layer.opacity)
        label = None if layer is LOAD else layer.name
        axes.step(times, heights, where="post", c=colour, lw=1, dashes=layer.dashes, label=label)
    if LOAD not in drawn:
        load.text(0.5, 0.5, UNKNOWN, transform=load.transAxes, ha="center", va="center")
    for axes in (memory, load):
        for left, right in gaps(found, window):
            axes.axvspan(left * column, right * column, label="no reading", **_GAP)
        for run in runs:
            axes.axvspan(run.left * column, run.right * column, facecolor=ORANGE, alpha=0.14)
        axes.spines[["top", "right"]].set_visible(False)
    for run in runs:
        middle = (run.left + run.right) / 2 * column
        memory.text(middle, top / GIB * 1.02, run.label, ha="center", va="bottom", fontsize=7)
    memory.axhline(total / GIB, color="black", linewidth=0.8, linestyle="--", label="total")
    above = ", above the scale" if top < total else ""
    memory.set_title(f"total {format_size(total)}{above}", loc="right", fontsize=8)
    heading = plain(f"{title(track.label)} · {track.name or ''}".rstrip("· "))
    memory.set_title(heading, loc="left", fontsize=10, parse_math=False)
    memory.set(ylim=(0, top / GIB * 1.14), xlim=(0, window.columns * column), ylabel="GiB")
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
