"""Charts as SVG. x is in percent and y in pixels, so a picture stretches and its text does not."""

import html
import math
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
from wcwidth import wcswidth

from nbgpu.report import charts
from nbgpu.report.blocks import BLUE, FAINT, GREY, RED, SKY, Chart, Spans, Timeline
from nbgpu.units import format_duration as duration
from nbgpu.units import plain

_MOST_COLUMNS, _MOST_BARS, _MOST_IN_LANE, _MOST_TICKS = 240, 900, 200, 5
_LONGEST_TIP, _LONGEST_TEXT = 90, 200
_LABELLED_FROM = 5  # percent of the width
_CHARACTER, _LINE, _PLOT, _LANE, _BAR = 6.5, 16, 96, 24, 18  # pixels
_LOWEST = 0.3  # of a bar's height


def draw(block: Chart | Timeline, description: str) -> str:
    return _chart(block, description) if isinstance(block, Chart) else _lanes(block, description)


def _escape(text: str) -> str:
    # A notebook typesets what stands between dollar signs, and a title cannot part them with tags.
    return (
        html.escape(plain(text, _LONGEST_TEXT)).replace("$", "&#xff04;").replace("\\", "&#xff3c;")
    )


def _picture(name: str, description: str, left: int, height: int, parts: Iterable[str]) -> str:
    """What is drawn at a negative x, up to `left` pixels, lands in the margin."""
    style = f"display:block;overflow:visible;margin-left:{left}px;width:calc(100% - {left}px)"
    return (
        f'<svg role="img" aria-label="{_escape(name)}" style="{style};height:{height}px">'
        f'<desc>{description}</desc><a style="font-size:0px;color:inherit;text-decoration:none">'
        f'<g font-size="11" font-family="sans-serif" fill="currentColor">{"".join(parts)}</g>'
        "</a></svg>"
    )


def _margin(labels: Iterable[str]) -> int:
    return 10 + math.ceil(_CHARACTER * max(map(wcswidth, labels)))


def _text(x: str, y: float, words: str, anchor: str = "start", more: str = "") -> str:
    return f'<text x="{x}" y="{y:.0f}" text-anchor="{anchor}"{more}>{_escape(words)}</text>'


def _label(percent: float, y: float, words: str) -> str:
    anchor = "start" if percent < 1 else "end" if percent > 97 else "middle"
    return _text(f"{percent:.1f}%", y, words, anchor, ' opacity=".7"')


def _rect(x: float, width: float, y: int, height: int, paint: str, tip: str = "") -> str:
    title = tip and f"<title>{_escape(tip)}</title>"
    place = f'x="{x:.2f}%" y="{y}" width="{width:.2f}%" height="{height}"'
    return f"<rect {place} {paint}>{title}</rect>"


def _legend(entries: Iterable[tuple[str, str]], left: int, y: int) -> str:
    spans = (
        f'<tspan fill="{colour}">■</tspan> {_escape(words)}&#8195;' for words, colour in entries
    )
    return f'<text x="{-left}" y="{y}">{"".join(spans)}</text>'


def _areas(chart: Chart, found: charts.Columns, y: int) -> Iterator[str]:
    count = len(found.points)
    width = 0.8 if chart.bars and count <= _MOST_COLUMNS // 3 else 1

    def area(bottoms: charts.Floats, tops: charts.Floats, opacity: float) -> str:
        levels = _PLOT * (1 - np.array([bottoms, tops]) / (found.top or 1)).clip(0, 1)
        path, x = [], 0
        for (bottom, top), run in groupby(levels.T.round(1).tolist()):
            length = len(list(run))
            boxes = [(x, length)] if width == 1 else [(x + i + 0.1, width) for i in range(length)]
            if top < bottom:
                path += [f"M{at:g} {bottom:g}V{top:g}h{wide:g}V{bottom:g}z" for at, wide in boxes]
            x += length
        return f'<path d="{"".join(path)}" fill="{SKY}" fill-opacity="{opacity}"/>'

    box = f'viewBox="0 0 {count} {_PLOT}" preserveAspectRatio="none"'
    yield f'<svg y="{y}" width="100%" height="{_PLOT}" {box}>'
    yield area(np.zeros(count), found.lows, 0.85) + area(found.lows, found.highs, 0.45)
    yield "</svg>"


def _tips(chart: Chart, found: charts.Columns, y: int) -> Iterator[str]:
    """Neighbours of which the same is said share a tip, with the highest of their values."""
    said = [plain(chart.tip(p), _LONGEST_TIP) if chart.tip else str(p) for p in found.points]
    step = 100 / len(said)
    for words, run in groupby(range(len(said)), key=said.__getitem__):
        own = list(run)
        tip = chart.unit(found.highs[own].max()) + f"  {words}" * bool(chart.tip)
        yield _rect(own[0] * step, len(own) * step, y, _PLOT, 'fill-opacity="0"', tip)


def _chart(chart: Chart, description: str) -> str:
    found = charts.columns(chart, _MOST_COLUMNS)
    top, step = _LINE * (2 if chart.mark else 1) + 4, 100 / len(found.points)
    bottom, left = top + _PLOT, _margin([chart.unit(found.top)])
    parts = [
        _text(str(-left), 11, chart.title, more=' opacity=".7"'),
        _text("-6", top + 8, chart.unit(found.top), "end", ' opacity=".7"'),
        _text("-6", bottom, "0", "end", ' opacity=".7"'),
        f'<line x2="100%" y1="{bottom}" y2="{bottom}" stroke="{GREY}"/>',
    ]
    if chart.mark:
        start, end = found.of(chart.mark.first) * step, (found.of(chart.mark.last) + 1) * step
        paint = f'fill="{RED}" fill-opacity=".3" stroke="{RED}" stroke-dasharray="3 3"'
        parts.append(_rect(start, end - start, top, _PLOT, paint))
        # The label slides along with the mark, and so stays inside the picture at any width.
        label, middle = plain(chart.mark.label, 56), (start + end) / 2
        shift = f' dx="{-0.85 * _CHARACTER * wcswidth(label) * middle / 100:.0f}"'
        parts.append(_text(f"{middle:.1f}%", top - 5, label, more=shift))
    parts += _areas(chart, found, top)
    if chart.limit:
        y = bottom - _PLOT * min(1, chart.limit[0] / (found.top or 1))
        parts.append(f'<line x2="100%" y1="{y:.0f}" y2="{y:.0f}" stroke="{RED}"/>')
        parts.append(_text("4", y + 12 if y < bottom - _LINE else y - 4, chart.limit[1]))
    gaps = max(1, len(chart.ticks) - 1)
    parts += [_label(100 * i / gaps, bottom + 13, tick) for i, tick in enumerate(chart.ticks)]
    height = bottom + 2 + _LINE * bool(chart.ticks)
    return _picture(chart.title, description, left, height, [*parts, *_tips(chart, found, top)])


def _groups(spans: Spans, whole: float, most: int) -> list[slice]:
    """Split spans into about `most` bars. A long one keeps a bar of its own."""
    count = len(spans.starts)
    if count <= most:
        return [slice(i, i + 1) for i in range(count)]
    width = 2 * whole / most
    long, column = spans.ends - spans.starts > width, np.floor(spans.starts.clip(0, whole) / width)
    alone = long & (long.sum() <= most / 2)  # long spans can be many only if they overlap
    firsts = np.flatnonzero((np.diff(column, prepend=-1) > 0) | alone | np.roll(alone, 1)).tolist()
    return [slice(*pair) for pair in zip(firsts, [*firsts[1:], count], strict=True)]


def _bars(spans: Spans, whole: float, y: int, most: int) -> Iterator[str]:
    """A bar of many spans takes the name that fills most of it, and is lower if they are sparse."""
    for number, group in enumerate(_groups(spans, whole, most)):
        own = Spans(spans.starts[group], spans.ends[group], spans.label[group], spans.names)
        start, end, count = own.starts[0], own.ends.max(), len(own.starts)
        name, kind = own.names[int(np.bincount(own.label, own.ends - own.starts + 1e-12).argmax())]
        name, tip = plain(name, _LONGEST_TIP), f"{duration(end - start)} at {duration(start)}"
        opacity, drawn = 0.8 if number % 2 else 1, _BAR  # sets neighbours apart
        if count > 1:
            full = charts.covered(own, np.array([start, end]))[0] / (end - start or 1)
            tip = f"and others: {count:,} in {tip}, {full:.0%} full"
            # A paler bar would be lost on a dark theme.
            opacity, drawn = 1, round(_BAR * max(_LOWEST, full))
        x, right = (100 * np.clip([start, end], 0, whole) / whole).tolist()
        width = max(right - x, 0.2)  # none too thin to see, but lower than a true one
        drawn = min(drawn, round(_BAR * max(_LOWEST, (right - x) / width)))
        paint = f'fill="{kind.colour}" opacity="{opacity:.2g}"'
        yield _rect(x, width, y + _BAR - drawn, drawn, paint, f"{name} · {tip}")
        if count == 1 and width >= _LABELLED_FROM:
            ink = f' fill="{"#fff" if kind.colour == BLUE else "#000"}"'
            place = f'x="{x:.2f}%" y="{y}" width="{width - 0.3:.2f}%" height="{_BAR}"'
            yield f'<svg {place} pointer-events="none">{_text("3", 13, name, more=ink)}</svg>'


def _ticks(whole: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(whole / _MOST_TICKS))
    step = next(power * each for each in (1, 2, 5, 10, 20) if whole / power / each < _MOST_TICKS)
    return [step * i for i in range(int(whole / step) + 1)]


def _lanes(timeline: Timeline, description: str) -> str:
    whole, bottom = timeline.span or 1, len(timeline.lanes) * _LANE
    titles = [plain(lane.title, charts.TITLE_WIDTH) for lane in timeline.lanes]
    every = [spans for lane in timeline.lanes for spans in (lane.work, lane.waits) if spans]
    crowded = sum(len(spans.starts) > 20 for spans in every)
    most, left = min(_MOST_IN_LANE, _MOST_BARS // max(crowded, 1)), _margin(titles)
    parts = []
    for tick in _ticks(whole) if timeline.span else []:
        x = 100 * tick / whole
        parts.append(f'<line x1="{x:.1f}%" x2="{x:.1f}%" y2="{bottom}" stroke="{FAINT}"/>')
        parts.append(_label(x, bottom + 12, duration(tick) if tick else "0"))
    for row, (title, lane) in enumerate(zip(titles, timeline.lanes, strict=True)):
        y = row * _LANE
        parts += [_text("-6", y + 13, title, "end"), *_bars(lane.work, whole, y, most)]
        if lane.waits:
            parts += _bars(lane.waits, whole, y, most)
    kinds = dict.fromkeys(spans.names[i][1] for spans in every for i in np.unique(spans.label))
    parts.append(_legend(kinds, left, bottom + 29))
    return _picture("Timeline", description, left, bottom + 34, parts)
