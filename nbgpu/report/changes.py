"""The change and the peak over a cell: one line a device and, by line, two tables and a drawing."""

import html
from collections.abc import Iterator, Sequence
from itertools import groupby

from nbgpu.memory.tracking.by_line import LineMemory, LiveMemory
from nbgpu.memory.tracking.change import DeviceChange, FailedRequest, MemoryChange
from nbgpu.report import markup
from nbgpu.report.markup import Html, block, escape, muted, plain, plural
from nbgpu.report.memory import signed, title
from nbgpu.result import as_html, as_text
from nbgpu.units import MIB, format_size

_NOTICEABLE = 16 * MIB
_ROWS, _ROWS_AT_PEAK, _SOURCE_WIDTH = 40, 6, 64
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 640, 150, 66, 22, 130
_SPARKS, _SPARK_WIDTH = "▁▂▃▄▅▆▇█", 60
_UNKNOWN = (
    "The change is unknown: the driver gives no figure for this kernel, "
    "and no library with a memory pool was used."
)


def _peak(change: DeviceChange) -> str:
    if change.exact:
        return format_size(change.peak)
    noise = 0 if change.libraries else MIB
    return (
        "unknown" if change.peak <= change.start + noise else f"at least {format_size(change.peak)}"
    )


def _parts(change: DeviceChange) -> tuple[str, str, str]:
    """Return the device, the figures, and what they count."""
    figures = f"{signed(change.delta)}, peak {_peak(change)}"
    detail = [f"{' and '.join(change.libraries)} arrays" if change.libraries else "whole process"]
    if change.start:
        detail.append(f"{format_size(change.start)} at the start")
    if change.process_delta is not None and abs(change.process_delta - change.delta) >= _NOTICEABLE:
        detail.append(f"whole process {signed(change.process_delta)}")
    return title(change.label), figures, "; ".join(detail)


def _summary(change: MemoryChange) -> list[tuple[str, str, str]]:
    if len(change.devices) > 1 and not change.peak:
        return [("GPUs", "+0 B", "this kernel was not seen on any")]
    return list(map(_parts, change.devices))


def _place(number: int | None, function: str) -> str:
    if number is None:
        return ""
    return f"{plain(function, 24)}() {number}" if function else str(number)


def _at(number: int, function: str) -> str:
    return f"at line {number}" + (f" of {plain(function, 24)}()" if function else "")


def _shown_lines(change: MemoryChange) -> Sequence[LineMemory]:
    """Return the lines in order. Of too many, keep those that matter most."""
    named = {(each.number, each.source) for each in (*change.at_peak, change.failed) if each}

    def weight(line: LineMemory) -> tuple[bool, bool, int]:
        return line.peak == change.peak, (line.number, line.source) in named, abs(line.delta)

    kept = set(sorted(change.lines, key=weight, reverse=True)[:_ROWS])
    return [line for line in change.lines if line in kept]


def _shows_process(change: MemoryChange) -> bool:
    """On the host, NumPy and Python itself are in the resident set only."""
    uncounted = ((line.process_delta or 0) - max(0, line.delta) for line in change.lines)
    return max(uncounted, default=0) >= max(_NOTICEABLE, (change.peak or 0) // 2)


def _line_rows(change: MemoryChange) -> list[list[str]]:
    shown, process = _shown_lines(change), _shows_process(change)
    rows = [["Line", "Hits", "Change", *(["Process"] if process else []), "Peak", "Source"]]
    for line in shown:
        deltas = [line.delta, *([line.process_delta] if process else [])]
        rows.append(
            [
                _place(line.number, line.function),
                f"{line.hits:,}",
                *(signed(delta) if delta else "" for delta in deltas),
                format_size(line.peak),
                plain(line.source, _SOURCE_WIDTH),
            ]
        )
    return rows


def _peak_rows(alive: Sequence[LiveMemory]) -> list[list[str]]:
    rows = [["Line", "At the peak", "Allocated by"]]
    rows += [
        [
            _place(each.number, each.function),
            format_size(each.size),
            plain(each.source, _SOURCE_WIDTH),
        ]
        for each in alive[:_ROWS_AT_PEAK]
    ]
    if rest := alive[_ROWS_AT_PEAK:]:
        size = format_size(sum(each.size for each in rest))
        rows.append(["", size, f"({plural(len(rest), 'other line')})"])
    return rows


def _failure(failed: FailedRequest) -> str:
    request = "" if failed.size is None else f", which asked for {format_size(failed.size)} more"
    place = _at(failed.number, failed.function)
    return f"Out of memory {place}, `{plain(failed.source, _SOURCE_WIDTH)}`{request}."


def _remarks(change: MemoryChange) -> Iterator[str]:
    if any(line.function for line in change.lines):
        yield "A line's figures include the functions that it calls."
    if _shows_process(change):
        yield "Process is the change in all of this kernel's RAM, with NumPy's and Python's."
    if len(change.lines) > _ROWS:
        yield f"{plural(len(change.lines) - _ROWS, 'line')} with smaller changes not shown."
    if change.lines and not change.exact:
        yield (
            "Not every allocation was seen. A line's peak may be higher, "
            "and what was alive at the peak is an estimate."
        )
    yield from (plain(note, 300) for note in change.notes)


def _peak_label(device: DeviceChange) -> str:
    top = max(device.curve, key=lambda point: point.high)
    where = _at(top.line.number, top.line.function) if top.line else "at the start"
    return f"{'peak' if device.exact else 'highest seen'} {format_size(top.high)} {where}"


def _sparkline(device: DeviceChange) -> str:
    highs = [point.high for point in device.curve]
    cells = min(_SPARK_WIDTH, len(highs))
    cuts = [len(highs) * cell // cells for cell in range(cells + 1)]
    tops = [max(highs[cuts[cell] : cuts[cell + 1]]) for cell in range(cells)]
    sparks = "".join(_SPARKS[top * (len(_SPARKS) - 1) // (max(highs) or 1)] for top in tops)
    return f"{title(device.label)} {sparks} {_peak_label(device)}"


def _drawing(device: DeviceChange) -> Html:
    """Draw memory after each allocation and free. Hovering names the line."""
    curve = device.curve
    top = max(range(len(curve)), key=lambda index: curve[index].high)
    step, scale = (_WIDTH - _LEFT - 8) / len(curve), (_BOTTOM - _TOP) / (curve[top].high or 1)

    def area(levels: Sequence[int], opacity: float) -> str:
        path = "".join(
            f"V{_BOTTOM - level * scale:.1f}H{_LEFT + step * index:.1f}"
            for index, level in enumerate(levels, 1)
        )
        paint = f'fill="{markup.SKY}" fill-opacity="{opacity}"'
        return f'<path d="M{_LEFT} {_BOTTOM}{path}V{_BOTTOM}Z" {paint}/>'

    def text(x: float, y: float, anchor: str, words: str, opacity: float = 0.7) -> str:
        style = f'text-anchor="{anchor}" fill="currentColor" opacity="{opacity}"'
        return f'<text x="{x:.1f}" y="{y}" {style}>{html.escape(plain(words))}</text>'

    parts = [area([point.high for point in curve], 0.35), area([p.low for p in curve], 0.55)]
    first = 0
    for line, run in groupby(curve, key=lambda point: point.line):
        highs = [point.high for point in run]
        where = f"{_place(line.number, line.function)}  {plain(line.source, 48)}" if line else ""
        # A notebook typesets what stands between dollar signs, even in a tooltip.
        tip = html.escape(f"{format_size(max(highs))}  {where}".replace("$", "\uff04"))
        parts.append(
            f'<rect x="{_LEFT + step * first:.1f}" y="{_TOP}" width="{step * len(highs):.1f}" '
            f'height="{_BOTTOM - _TOP}" fill-opacity="0"><title>{tip}</title></rect>'
        )
        first += len(highs)
    x = _LEFT + step * (top + 0.5)
    anchor = "start" if x < _LEFT + 110 else "end" if x > _WIDTH - 110 else "middle"
    order = "each allocation and free, in order" if device.exact else "each change seen, in order"
    parts += [
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_WIDTH - 8}" fill="none" stroke="{markup.GREY}"/>',
        f'<path d="M{x:.1f} {_TOP}V{_BOTTOM}" stroke="{markup.RED}" stroke-dasharray="3 3"/>',
        f'<circle cx="{x:.1f}" cy="{_TOP}" r="3.5" fill="{markup.RED}"/>',
        text(x, _TOP - 8, anchor, _peak_label(device), 1),
        text(_LEFT - 6, _TOP + 4, "end", format_size(curve[top].high)),
        text(_LEFT - 6, _BOTTOM, "end", "0"),
        text(_WIDTH - 8, _HEIGHT - 5, "end", f"{title(device.label)}: {order}"),
    ]
    label = html.escape(f"Memory over the cell, {_peak_label(device)}")
    return Html(
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}" '
        f'style="width:{_WIDTH}px;max-width:100%;font-size:11px">{"".join(parts)}</svg>'
    )


@as_text.register
def _text(change: MemoryChange) -> str:
    lines = [plain(f"{name}: {figures} ({detail})") for name, figures, detail in _summary(change)]
    lines = [*(lines or [_UNKNOWN]), *([_failure(change.failed)] if change.failed else [])]
    lines += [_sparkline(device) for device in change.devices if device.curve]
    if change.lines:
        rows = _line_rows(change)
        lines += ["", markup.text_table(rows, right=range(len(rows[0]) - 1))]
    if change.at_peak:
        lines += ["", markup.text_table(_peak_rows(change.at_peak), right=(0, 1))]
    return "\n".join([*lines, *_remarks(change)])


def _table(rows: Sequence[Sequence[str]], bars: Sequence[tuple[float, str]]) -> Html:
    """Put a bar before the last column, which is source code."""
    cells: list[list[object]] = [[*rows[0][:-1], "", rows[0][-1]]]
    for (*figures, source), bar in zip(rows[1:], bars, strict=True):
        code = muted(source) if not figures[0] else Html(f"<code>{escape(source)}</code>")
        cells.append([*figures, markup.bar([bar]), code])
    table = markup.html_table(cells, right=range(len(rows[0]) - 1))
    return Html(f'<div style="margin:6px 0">{table}</div>')


@as_html.register
def _html(change: MemoryChange) -> str:
    parts: list[str] = [
        Html(f"{escape(name)}: <b>{escape(figures)}</b> {muted(f'({detail})')}")
        for name, figures, detail in _summary(change)
    ] or [_UNKNOWN]
    if change.failed:
        parts.append(Html(f"<b>{markup.prose(_failure(change.failed))}</b>"))
    parts += [_drawing(device) for device in change.devices if device.curve]
    peak = change.peak or 1
    if change.lines:
        peaks = [line.peak for line in _shown_lines(change)]
        bars = [(each / peak, markup.RED if each == peak else markup.SKY) for each in peaks]
        parts.append(_table(_line_rows(change), bars))
    if alive := [each.size for each in change.at_peak]:
        rows = _peak_rows(change.at_peak)
        sizes = [*alive[:_ROWS_AT_PEAK], sum(alive[_ROWS_AT_PEAK:])][: len(rows) - 1]
        parts.append(_table(rows, [(size / peak, markup.SKY) for size in sizes]))
    return block(*parts, *(muted(markup.prose(each)) for each in _remarks(change)))
