"""One device's memory above its load, as SVG for both the live panel and the saved picture.

It fills any width without stretching its text, and takes its ink from the page.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from nbgpu.monitor.history import Track
from nbgpu.monitor.sampler import Sampled
from nbgpu.report.blocks import GREY, ORANGE, RED
from nbgpu.report.timeline import (
    LOAD,
    Layer,
    Mark,
    Segment,
    Step,
    Window,
    clock,
    gaps,
    layers,
    scale,
    segments,
    span,
)
from nbgpu.units import UNKNOWN, format_size

_COLUMNS_PER_TIP = 6
_LINE = 17  # pixels for a line of text


def outlines(steps: Iterable[Step], top: int) -> tuple[str, str]:
    """Return SVG paths for an area and its upper edge, with y from 0 (`top`) to 200."""
    area, edge, end, height = [], [], None, 0
    for left, right, value in steps:
        y = 200 - max(1, min(200, round(200 * value / top))) if value else 200
        if left != end:
            area.append(f"{'' if end is None else 'V200'}M{left} 200V{y}")
            edge.append(f"M{left} {y}")
        elif y == height:
            del area[-1], edge[-1]
        else:
            area.append(f"V{y}")
            edge.append(f"V{y}")
        area.append(f"H{right}")
        edge.append(f"H{right}")
        end, height = right, y
    return "".join(area) + ("V200" if area else ""), "".join(edge)


def _paths(layer: Layer, steps: list[Step], top: int) -> str:
    area, edge = outlines(steps, top)
    return (
        f'<path fill="{layer.colour}" fill-opacity="{layer.opacity}" d="{area}"/>'
        f'<path fill="none" stroke="{layer.colour}" stroke-width="1.5" d="{edge}" '
        f'stroke-dasharray="{" ".join(map(str, layer.dashes)) or "none"}" '
        'vector-effect="non-scaling-stroke"/>'
    )


def _text(percent: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{percent:.4g}%" y="{y}" text-anchor="{anchor}">{words}</text>'


@dataclass(frozen=True)
class Chart:
    device: Sampled
    track: Track
    marks: list[Mark]
    window: Window
    time: float
    compact: bool  # one of many

    @cached_property
    def segments(self) -> list[Segment]:
        return segments(self.track, self.window)

    @property
    def top(self) -> int:
        """The size at the top.

        Among many GPUs, one that this kernel does not use keeps its whole scale. Fitted, a nearly
        empty one would look as full as its neighbours.
        """
        total = self.device.memory.total or 0
        unused = self.compact and all(segment.own == 0 for segment in self.segments)
        return total if unused else scale(self.segments, total)

    @property
    def _heights(self) -> tuple[int, int]:
        return (58, 16) if self.compact else (150, 38)

    @property
    def height(self) -> int:
        return sum(self._heights) + 3 * _LINE

    def _percent(self, columns: int) -> float:
        return round(100 * columns / self.window.columns, 2)

    def _cells(self) -> Iterator[str]:
        room = self.window.columns // (4 if self.compact else 8)
        groups: list[list[Mark]] = []
        for mark in reversed(self.marks):  # where labels would crowd, the newest speaks for all
            if not groups or mark.right + room <= groups[-1][0].right:
                groups.append([])
            groups[-1].append(mark)
            left, width = self._percent(mark.left), self._percent(mark.right - mark.left)
            colour = RED if mark.failed else ORANGE
            yield f'<rect x="{left}%" y="13" width="{width}%" height="3" fill="{colour}"/>'
        for group in groups:
            cross = "✕" if any(mark.failed for mark in group) else ""
            label = group[0]._replace(first=group[-1].first).label
            yield _text(self._percent(group[0].right), 10, cross + label, "end")

    def _plot(self, y: int, height: int, paths: Iterable[str]) -> str:
        bands = "".join(f"M{mark.left} 0H{mark.right}V200H{mark.left}" for mark in self.marks)
        columns = self.window.columns
        return (
            f'<svg y="{y}" height="{height}" viewBox="0 0 {columns} 200" overflow="visible" '
            f'preserveAspectRatio="none"><path fill="{ORANGE}" fill-opacity=".09" d="{bands}"/>'
            f'<path stroke="{GREY}" stroke-opacity=".3" vector-effect="non-scaling-stroke" '
            f'd="M0 0H{columns}M0 200H{columns}"/>{"".join(paths)}</svg>'
        )

    def _drawing(self) -> Iterator[str]:
        (upper, lower), top, drawn = self._heights, self.top, layers(self.segments)
        for left, right in gaps(self.segments, self.window):
            yield (  # a broad dashed line is hatching that needs no id
                f'<line x1="{self._percent(left)}%" x2="{self._percent(right)}%" y1="50%" y2="50%" '
                f'stroke="{GREY}" stroke-opacity=".25" stroke-width="{upper + lower + _LINE}" '
                'stroke-dasharray="1 4"/>'
            )
        load = _paths(LOAD, drawn.pop(LOAD, []), 100)
        yield self._plot(_LINE, upper, (_paths(*layer, top) for layer in drawn.items()))
        yield self._plot(upper + 2 * _LINE, lower, [load])
        yield from self._cells()

        total, load_now = self.device.memory.total or 0, self.device.load
        beyond = f"(total {format_size(total)} ↑)" if top < total else "total"
        yield _text(0.3, _LINE + 11, f"{format_size(top)} {beyond}")
        if not self.compact:
            yield _text(0.3, _LINE + upper / 2 + 4, format_size(top / 2))
        yield _text(
            0.3, upper + _LINE + 13, f"load {UNKNOWN if load_now is None else f'{load_now}%'}"
        )
        yield _text(0, self.height - 5, f"−{span(self.window.seconds)}")
        yield _text(50, self.height - 5, f"−{span(self.window.seconds / 2)}", "middle")
        yield _text(100, self.height - 5, clock(self.time), "end")

    @cached_property
    def svg(self) -> str:
        return (
            f'<svg width="100%" height="{self.height}" font-size="10" fill="currentColor" '
            f'role="img" aria-label="Memory and load over time">{"".join(self._drawing())}</svg>'
        )

    def _tip(self, segment: Segment) -> str:
        left, right = segment.left * _COLUMNS_PER_TIP, segment.right * _COLUMNS_PER_TIP
        when = f"{clock(self.window.moment(left))} – {clock(self.window.moment(right))}"
        if ran := [mark for mark in self.marks if mark.left < right and mark.right > left]:
            when += f"  cell {ran[0]._replace(last=ran[-1].last).label}"
        sizes = f"used {format_size(segment.used)}"
        if segment.own is not None:
            sizes = f"this kernel {format_size(segment.own)} · others {format_size(segment.others)}"
        activity = [
            form.format(value)
            for form, value in zip(("load {}%", "{:.0f} W", "{} °C"), segment[5:], strict=True)
            if value is not None
        ]
        text = "\n".join(filter(None, [when, sizes, " · ".join(activity)]))
        zone = f'<i style="left:{self._percent(left)}%;width:{self._percent(right - left)}%"></i>'
        return f'{zone}<u style="--at:{self._percent(left + right) / 2:.0f}%">{text}</u>'

    @cached_property
    def tips(self) -> str:
        """HTML to lay over it. Hovering is plain CSS, so it works while a cell runs."""
        coarse = replace(self.window, columns=self.window.columns // _COLUMNS_PER_TIP)
        return "".join(map(self._tip, segments(self.track, coarse)))
