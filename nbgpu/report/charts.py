"""Charts reduced to a bounded number of columns, and their form in text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from wcwidth import wcswidth

from nbgpu.record.recording import Cover
from nbgpu.report.blocks import Chart, Spans, Timeline
from nbgpu.units import format_duration, plain

Floats = NDArray[np.float64]

TITLE_WIDTH = 16
_SPARKS, _SHADES = "▁▂▃▄▅▆▇█", " ░▒▓█"


class Columns(NamedTuple):
    """Each column of a chart stands for its highest point."""

    cuts: NDArray[np.int64]  # the first point of each
    points: list[int]
    highs: Floats
    lows: Floats
    top: float

    def of(self, point: int) -> int:
        return max(0, int(np.searchsorted(self.cuts, point, side="right")) - 1)


def columns(chart: Chart, most: int) -> Columns:
    values = np.asarray(chart.values, float).clip(0)
    count = min(most, len(values))
    cuts = np.arange(count) * len(values) // count
    pieces = zip(cuts, np.split(values, cuts[1:]), strict=True)
    points = [int(cut + piece.argmax()) for cut, piece in pieces]
    highs = values[points]
    lows = highs if chart.low is None else np.minimum.reduceat(np.asarray(chart.low, float), cuts)
    top = chart.top or max(highs.max(), chart.limit[0] if chart.limit else 0)
    return Columns(cuts, points, highs, lows, float(top))


def covered(spans: Spans, edges: Floats) -> Floats:
    """Return the seconds between each two edges that lie in any of the spans."""
    return Cover(spans.starts, spans.ends).within(edges[:-1], edges[1:])


def text(block: Chart | Timeline, width: int) -> list[str]:
    """Return no lines if there is nothing to draw."""
    if isinstance(block, Timeline):
        return _lanes(block, width) if block.lanes else []
    return _sparkline(block, width) if np.size(block.values) else []


def _indented(words: str, end: int) -> str:
    return " " * (end - wcswidth(words)) + words


def _sparkline(chart: Chart, width: int) -> list[str]:
    found = columns(chart, width)
    levels = (found.highs / (found.top or 1)).clip(0, 1) * (len(_SPARKS) - 1)
    sparks = "".join(_SPARKS[round(level)] for level in levels)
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
