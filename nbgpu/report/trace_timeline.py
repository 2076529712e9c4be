"""A trace's timeline, as SVG and as text: a row for the host, and one for each stream."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbgpu.frameworks.chrome_trace import parents
from nbgpu.frameworks.recording import COPY, FILL, HOST, KERNEL, RANGE, WAIT
from nbgpu.report import markup
from nbgpu.report.markup import Html, escape, plain
from nbgpu.timing.trace.analysis import labels
from nbgpu.timing.trace.events import NO_LINE, Cover, Events, Numbers, Times
from nbgpu.timing.trace.verdict import percent
from nbgpu.units import format_duration as duration

_MOST_STREAMS, _MOST_THREADS = 6, 3  # the rest share a row
_MOST_BARS, _MOST_IN_ROW = 900, 300
_LONGEST_HOVER = 70
_WIDTH, _LEFT, _RIGHT, _ROW, _BAR, _CHARACTER = 900, 112, 8, 24, 18, 6.2  # pixels
_COLUMNS, _SHADES = 64, " ░▒▓█"

_LINE = "line"
_PAINT = {
    _LINE: (markup.ORANGE, "#000"),
    HOST: (markup.ORANGE, "#000"),
    WAIT: (markup.GREY, "#000"),
    KERNEL: (markup.BLUE, "#fff"),
    COPY: (markup.GREEN, "#000"),
    FILL: (markup.SKY, "#000"),
}
_LEGEND = {HOST: "host works", WAIT: "host waits", KERNEL: "kernel", COPY: "copy", FILL: "fill"}


class Layer(NamedTuple):
    """Intervals in order of their start. Each has a number in `names`, of (name, kind)."""

    starts: Times
    ends: Times
    label: Numbers
    names: Sequence[tuple[str, str]]


class Row(NamedTuple):
    title: str
    work: Layer
    waits: Layer | None = None  # drawn over the work


def _by_row(events: Events, chosen: Numbers, most: int, rest: str) -> list[tuple[str, Numbers]]:
    """Split events by their rows. Beyond `most` rows, the least busy share the last."""
    rows = events.row[chosen]
    totals = np.bincount(rows, (events.end - events.start)[chosen])
    used = sorted(np.unique(rows).tolist(), key=lambda row: -totals[row])
    own = used if len(used) <= most else used[: most - 1]
    found = [(events.texts[row], chosen[rows == row]) for row in own]
    found.sort(key=lambda pair: events.start[pair[1]].min())
    if len(own) < len(used):
        found.append((f"{len(used) - len(own)} more {rest}", chosen[~np.isin(rows, own)]))
    return found


def rows(events: Events) -> list[Row]:
    names, label = labels(events)
    log, span, returned = events.log, events.context.span, events.context.returned
    names.append(("the end of the run", WAIT))

    def layer(chosen: Numbers) -> Layer:
        chosen = chosen[np.argsort(events.start[chosen], kind="stable")]
        return Layer(events.start[chosen], events.end[chosen], label[chosen], names)

    found, waits = [], np.flatnonzero(events.of(WAIT))
    if log.lines:
        ran = np.flatnonzero((log.running[:-1] != NO_LINE) & (log.times[:-1] < span))
        texts = [(f"{line.number}: {line.source}", _LINE) for line in log.lines]
        lines = Layer(log.times[ran], np.minimum(log.times[ran + 1], span), log.running[ran], texts)
        stalls = layer(waits)
        if returned is not None and returned < span and events.on_device.any():
            last = zip(stalls[:3], (returned, span, len(names) - 1), strict=True)
            stalls = Layer._make([*(np.append(*pair) for pair in last), names])
        found.append(Row("host", lines, stalls))

    calls = np.flatnonzero(events.of(HOST))
    calls = calls[parents(events.row[calls], events.start[calls], events.end[calls]) < 0]
    if not len(calls) and not log.lines:
        calls = np.flatnonzero(events.of(RANGE, WAIT))
    for number, (title, chosen) in enumerate(_by_row(events, calls, _MOST_THREADS, "threads")):
        if " more " not in title:
            title = ("operators" if log.lines else "host") + (f" {number + 1}" if number else "")
        own_waits = waits[np.isin(events.row[waits], np.unique(events.row[chosen]))]
        found.append(Row(title, layer(chosen), None if log.lines else layer(own_waits)))

    streams = _by_row(events, np.flatnonzero(events.on_device), _MOST_STREAMS, "streams")
    return found + [Row(title, layer(chosen)) for title, chosen in streams]


def _groups(layer: Layer, span: float, most: int) -> list[slice]:
    """Split a layer into about `most` bars. A long event keeps a bar of its own."""
    count = len(layer.starts)
    if count <= most:
        return [slice(i, i + 1) for i in range(count)]
    width = 2 * span / most or 1
    long, column = layer.ends - layer.starts > width, np.floor(layer.starts / width)
    alone = long & (long.sum() <= most / 2)  # long events can be many only if they overlap
    firsts = np.flatnonzero((np.diff(column, prepend=-1) > 0) | alone | np.roll(alone, 1)).tolist()
    return [slice(*pair) for pair in zip(firsts, [*firsts[1:], count], strict=True)]


def _svg_text(text: str) -> str:
    return escape(text).replace("span>$</span", "tspan>$</tspan")


def _bars(layer: Layer, span: float, y: int, most: int, inset: bool) -> tuple[list[str], int]:
    """Return a layer's SVG, and how many events were merged into shared bars."""
    scale, parts, merged = (_WIDTH - _LEFT - _RIGHT) / (span or 1), [], 0
    for group in _groups(layer, span, most):
        starts, ends, label = layer.starts[group], layer.ends[group], layer.label[group]
        start, length, count = starts[0], ends.max() - starts[0], len(starts)
        name, kind = layer.names[label[0]]
        hover, shade = f"{duration(length)} at {duration(start)}", ""
        if count > 1:
            merged += count
            name, kind = layer.names[int(np.bincount(label, ends - starts + 1e-12).argmax())]
            filled = Cover(starts, ends).total / length if length else 1
            hover = f"and others: {count:,} in {hover}, {percent(filled)} full"
            shade = f' opacity="{0.25 + 0.75 * filled:.2f}"'
        elif kind == _LINE and label[0] % 2:
            shade = ' opacity=".75"'  # sets neighbouring lines apart
        name = plain(f"waiting in {name}" if kind == WAIT else name, _LONGEST_HOVER)
        x, width = _LEFT + start * scale, length * scale
        paint, ink = _PAINT.get(kind, _PAINT[HOST])
        top, height = (y + _BAR - 5, 8) if inset else (y, _BAR)
        drawn = max(width - (width > 4), 0.6)  # a hair between bars, and none too thin to see
        parts.append(
            f'<rect x="{x:.1f}" y="{top}" width="{drawn:.1f}" height="{height}" fill="{paint}"'
            f"{shade}><title>{_svg_text(name)}\n{hover}</title></rect>"
        )
        if not inset and count == 1 and (room := int((width - 6) / _CHARACTER)) >= 5:
            parts.append(
                f'<text x="{x + 3:.1f}" y="{y + 12}" fill="{ink}" pointer-events="none">'
                f"{_svg_text(plain(name, room))}</text>"
            )
    return parts, merged


def _ticks(span: float) -> list[float]:
    if span <= 0:
        return [0.0]
    power = 10.0 ** math.floor(math.log10(span / 8))
    step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 8)
    return [step * i for i in range(int(span / step) + 1)]


def svg(events: Events) -> tuple[Html, str]:
    """Return the picture, and a sentence on what was merged in it, if anything."""
    span, shown = events.context.span, rows(events)
    layers = [(i, layer) for i, row in enumerate(shown) for layer in row[1:] if layer]
    crowded = sum(len(layer.starts) > 20 for _, layer in layers)
    most, bottom = min(_MOST_IN_ROW, _MOST_BARS // max(crowded, 1)), len(shown) * _ROW + 2
    parts, merged = [], 0
    for tick in _ticks(span):
        x = _LEFT + tick / (span or 1) * (_WIDTH - _LEFT - _RIGHT)
        anchor = "end" if x > _WIDTH - 25 else "middle"
        parts.append(f'<path d="M{x:.1f} 0V{bottom}" stroke="{markup.FAINT}"/>')
        parts.append(
            f'<text x="{x:.1f}" y="{bottom + 12}" text-anchor="{anchor}" opacity=".7">'
            f"{duration(tick) if tick else 0}</text>"
        )
    for i, row in enumerate(shown):
        title = _svg_text(plain(row.title, 18))
        parts.append(f'<text x="{_LEFT - 6}" y="{i * _ROW + 15}" text-anchor="end">{title}</text>')
    for i, layer in layers:
        bars, count = _bars(layer, span, i * _ROW + 2, most, inset=layer is shown[i].waits)
        parts, merged = parts + bars, merged + count
    kinds = {layer.names[number][1] for _, layer in layers for number in np.unique(layer.label)}
    x = _LEFT
    for kind, words in _LEGEND.items():
        if kind in kinds or (kind == HOST and _LINE in kinds):
            words = "device works" if events.context.estimated and kind == KERNEL else words
            parts.append(f'<path d="M{x} {bottom + 21}h10v10h-10z" fill="{_PAINT[kind][0]}"/>')
            parts.append(f'<text x="{x + 14}" y="{bottom + 30}">{words}</text>')
            x += 32 + int(_CHARACTER * len(words))
    # Where a notebook is not trusted, the SVG's tags are stripped and their text is kept. The
    # description then shows in the picture's place, and the link's style hides all other text.
    picture = (
        f'<svg role="img" aria-label="Timeline of the host and each stream" fill="currentColor" '
        f'viewBox="0 0 {_WIDTH} {bottom + 36}" style="width:100%;max-width:{_WIDTH}px;height:auto">'
        f"<desc><pre>{'<br>'.join(map(escape, text(events, shown)))}</pre></desc>"
        '<a style="font-size:0px;color:inherit;text-decoration:none">'
        f'<g font-size="11" font-family="sans-serif">{"".join(parts)}</g></a></svg>'
    )
    remark = f"The timeline merges {merged:,} short events into bars, paler where they are sparse."
    return Html(picture), remark if merged else ""


def text(events: Events, shown: Sequence[Row] | None = None) -> list[str]:
    """Return the lines of a picture in which darker is busier. A host that waits is dotted."""
    span, shown = events.context.span, rows(events) if shown is None else shown
    edges = np.linspace(0, span or 1, _COLUMNS + 1)

    def shares(layer: Layer | None) -> Times:
        if not layer:
            return np.zeros(_COLUMNS)
        return Cover(layer.starts, layer.ends).within(edges[:-1], edges[1:]) / np.diff(edges)

    titles = [plain(row.title, 18) for row in shown]
    width, lines = max(map(len, titles), default=0), []
    for title, row in zip(titles, shown, strict=True):
        cells = (
            "·" if waiting > 0.5 else _SHADES[max(round(4 * working), int(working > 1e-9))]
            for working, waiting in zip(shares(row.work), shares(row.waits), strict=True)
        )
        lines.append(f"{title:>{width}} |{''.join(cells)}|")
    legend = "█ busy   · waiting" if any("·" in line for line in lines) else ""
    return [*lines, f"{'':{width}} 0{legend:^{_COLUMNS - 8}}{duration(span):>9}"]
