"""The picture that a saved notebook keeps, since a widget dies with its kernel."""

import base64
import html
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from nbgpu.monitor.usage import DeviceMemory, MemoryUsage
from nbgpu.report.memory import subtitle, title
from nbgpu.report.panel.explanations import sentences
from nbgpu.report.panel.frame import Frame, is_compact, parts, warning
from nbgpu.report.timeline import date_and_clock, span
from nbgpu.units import format_size, plain

_WIDTHS = {1: 540, 2: 760}  # by the cards in a row. A narrow page scales the picture down
_MARGIN, _HEADING = 14, 16
_AFTER_RELOAD = "The live panel returns when the running cell ends, or with %gpumem"
_ALERT = "#a64600"
_SMALL, _LINE, _LETTER = 'font-size="10"', 13, 5.8  # small type, and its sizes in pixels
_LARGER = 1.1  # the usual type, against the small one


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{html.escape(plain(words))}</text>'


def _wrap(items: list[str], width: float) -> list[str]:
    """Join items into lines that fit, breaking inside an item only if it is too long alone."""
    room, lines = int(width / _LETTER), list[str]()
    for item in items:
        if lines and len(joined := f"{lines[-1]} · {item}") <= room:
            lines[-1] = joined
        else:
            lines += textwrap.wrap(item, room)
    return lines


@lru_cache  # a cell seldom changes more than one of many GPUs
def _card(memory: DeviceMemory, trouble: str, chart: int, width: float) -> tuple[str, int]:
    """Return one device's words, around a chart of the given height, and the whole height."""
    heading = plain(f"{title(memory.label)} · {subtitle(memory)}".rstrip("· "), int(width / 11))
    drawn, keys, y = _text(0, 12, heading, 'font-weight="600"'), [trouble], _HEADING + chart
    if chart:
        figure = f"{format_size(memory.used)} of {format_size(memory.total)}"
        drawn += _text(width, 12, figure, 'text-anchor="end"')
        keys += [f"{part.name} {format_size(part.size)}" for part in parts(memory) if part.size]
        keys.append(f"free {format_size(memory.free)}")
    for line in _wrap(keys, width):
        y += _LINE
        drawn += _text(0, y, line, _SMALL)
    return drawn, y


def _cards(frame: Frame, width: float) -> Iterator[tuple[str, int]]:
    for device in frame.snapshot.devices:
        chart = frame.charts.get(device.memory.uuid)
        drawn, height = _card(device.memory, warning(device), chart.height if chart else 0, width)
        if chart:
            size = f'width="{width:g}" height="{chart.height}"'
            drawn += f'<svg y="{_HEADING}" {size}>{chart.svg}</svg>'
        yield drawn, height


def picture(frame: Frame) -> str:
    """Return a whole SVG document, on white so that it suits any theme."""
    across = 2 if is_compact(frame.snapshot) else 1
    whole = _WIDTHS[across]
    width = (whole - _MARGIN) / across - _MARGIN
    cards = list(_cards(frame, width))
    body, y = "", _MARGIN
    for sentence in sentences(frame.snapshot):
        for line in _wrap([sentence.replace("`", "")], (whole - 2 * _MARGIN) / _LARGER):
            body += _text(_MARGIN, y + 10, line, f'fill="{_ALERT}"')
            y += _LINE + 4
    for first in range(0, len(cards), across):
        row = cards[first : first + across]
        for index, (card, _) in enumerate(row):
            x = _MARGIN + index * (width + _MARGIN)
            body += f'<g transform="translate({x:g} {y})">{card}</g>'
        y += max(height for _, height in row) + _MARGIN
    snapshot = frame.snapshot
    date = f"Not live: the {span(frame.window.seconds)} up to {date_and_clock(snapshot.time)}"
    advice = _AFTER_RELOAD if snapshot.cell_running else "Run %gpumem for the live panel"
    for line in _wrap([date, advice], whole - 2 * _MARGIN):
        body += _text(_MARGIN, y + 10, line, _SMALL)
        y += _LINE
    bottom = y + 9
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{whole}" height="{bottom}" '
        f'viewBox="0 0 {whole} {bottom}" font-family="sans-serif" font-size="12" color="#444" '
        f'fill="currentColor">'
        f'<rect width="100%" height="100%" rx="8" fill="#fff" stroke="#ddd"/>{body}</svg>'
    )


class Place(NamedTuple):
    """One output that holds a panel's picture. A page can update only outputs that it has made."""

    panel: str  # the CSS class of all that panel's pictures
    number: int = 0  # a picture hides those with lower numbers
    detached: bool = False  # under some later cell, and not under the panel


def _style(place: Place) -> str:
    panel = place.panel
    # JupyterLab's "Loading widget..." or "model not found" is all that remains of the widget above.
    hidden = [f".jp-OutputArea-child:has(+ * .{panel}) > .jp-OutputArea-output:not(:has(*))"]
    rules = ""
    if place.detached:  # it goes when the panel's own output is cleared
        hidden.append(f"body:not(:has(.{panel}:not(.ng-detached))) .{panel}")
    if place.number:
        older = f":is({','.join(f'.{panel}-{number}' for number in range(place.number))})"
        hidden.append(f"{older} img")
        note = "The panel's latest picture is under another cell."
        rules = f'{older}:not(.ng-detached)::after{{content:"{note}";opacity:.7}}'
    return f"<style>{','.join(hidden)}{{display:none}}{rules}</style>"


def bundle(frame: Frame, place: Place) -> dict[str, str]:
    """Return it as an <img>, which notebooks show even when they do not trust their outputs."""
    data = base64.b64encode(picture(frame).encode()).decode()
    snapshot = frame.snapshot
    usage = MemoryUsage(tuple(device.memory for device in snapshot.devices), note=snapshot.note)
    date = f"Read at {date_and_clock(snapshot.time)}."
    image = f'<img alt="Memory over time" src="data:image/svg+xml;base64,{data}">'
    classes = (
        f"{place.panel} {place.panel}-{place.number}{' ng-detached' if place.detached else ''}"
    )
    return {
        "text/html": f'<div class="{classes}">{image}{_style(place)}</div>',
        "text/plain": "\n".join([*sentences(snapshot), str(usage), date]),
    }
