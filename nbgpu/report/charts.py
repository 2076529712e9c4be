"""Charts reduced to a bounded number of columns, and their form in text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from wcwidth import wcswidth

from nbgpu.report.blocks import Chart, Spans, Timeline
from nbgpu.units import format_duration, plain

Floats = NDArray[np.float64]

TITLE_WIDTH = 16
_SPARKS, _SHADES = "▁▂▃▄▅▆▇█", " ░▒▓█"


class Columns(NamedTuple):
    """Each column of a chart stands for its highest point."""

    cuts: NDArray[np.int64]  # the first point of each
    points: list[int]
    highs: Floats  # by series and column, stacked. The last is NaN in a gap
    lows: Floats
    top: float

    def of(self, point: int) -> int:
        return max(0, int(np.searchsorted(self.cuts, point, side="right")) - 1)


def columns(chart: Chart, most: int) -> Columns:
    values = np.array([each.values for each in chart.series], dtype=float)
    count = values.shape[1]
    cuts = np.arange(min(most, count)) * count // min(most, count)
    highs = np.nancumsum(values.clip(0), axis=0)
    totals = np.where(np.isnan(values).all(axis=0), -1, highs[-1])
    pieces = zip(cuts, np.split(totals, cuts[1:]), strict=True)
    points = [int(cut + piece.argmax()) for cut, piece in pieces]
    highs = np.where(totals[points] < 0, np.nan, highs[:, points])
    lows = highs.copy()
    for row, each in enumerate(chart.series):
        if each.low is not None:
            lows[row] += np.fmin.reduceat(np.asarray(each.low, float), cuts) - values[row, points]
    top = chart.top or max(totals.max(), chart.limit[0] if chart.limit else 0)
    return Columns(cuts, points, highs, lows, float(max(top, 0)))


def covered(spans: Spans, edges: Floats) -> Floats:
    """Return the seconds between each two edges that lie in any of the spans."""
    if not len(spans.starts):
        return np.zeros(len(edges) - 1)
    ends = np.maximum.accumulate(spans.ends)
    starts = np.maximum(spans.starts, np.append(spans.starts[0], ends[:-1]))
    sums = np.cumsum(ends - starts)
    times = np.column_stack([starts, ends]).ravel()
    so_far: Floats = np.interp(edges, times, np.append(0, sums.repeat(2)[:-1]))
    return np.diff(so_far)


def text(block: Chart | Timeline, width: int) -> list[str]:
    """Return no lines if there is nothing to draw."""
    if isinstance(block, Timeline):
        return _lanes(block, width) if block.lanes else []
    return _sparkline(block, width) if block.series and np.size(block.series[0].values) else []


def _indented(words: str, end: int) -> str:
    return " " * (end - wcswidth(words)) + words


def _sparkline(chart: Chart, width: int) -> list[str]:
    found = columns(chart, width)
    levels = (found.highs[-1] / (found.top or 1)).clip(0, 1) * (len(_SPARKS) - 1)
    sparks = "".join(" " if np.isnan(level) else _SPARKS[round(level)] for level in levels)
    facts = [f"0 to {chart.unit(found.top)}"]
    if chart.ticks:
        facts.insert(0, f"{chart.ticks[0]} to {chart.ticks[-1]}")
    if chart.limit:
        facts.append(chart.limit[1])
    lines = [plain(f"{chart.title} ({'; '.join(facts)})", 200), sparks]
    if chart.mark:
        first, last = found.of(chart.mark.first), found.of(chart.mark.last)
        carets, label = "^" * (last - first + 1), plain(chart.mark.label, 80)
        fits_before = wcswidth(label) < first
        before, after = (f"{label} ", "") if fits_before else ("", f" {label}")
        lines.append(_indented(before, first) + carets + after)
    return lines


def _lanes(timeline: Timeline, width: int) -> list[str]:
    """Darker is busier, and a wait is dotted."""
    edges = np.linspace(0, timeline.span or 1, width + 1)

    def shares(spans: Spans | None) -> Floats:
        return covered(spans, edges) / edges[1] if spans else np.zeros(width)

    titles = [plain(lane.title, TITLE_WIDTH) for lane in timeline.lanes]
    left, lines = max(map(wcswidth, titles)), []
    for title, lane in zip(titles, timeline.lanes, strict=True):
        cells = (
            "·" if waiting > 0.5 else _SHADES[max(round(4 * working), int(working > 1e-9))]
            for working, waiting in zip(shares(lane.work), shares(lane.waits), strict=True)
        )
        lines.append(f"{_indented(title, left)} |{''.join(cells)}|")
    legend = "█ busy   · waiting" if any("·" in line for line in lines) else ""
    return [*lines, f"{'':{left}} 0{legend:^{width - 8}}{format_duration(timeline.span):>9}"]
