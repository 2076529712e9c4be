"""A trace: its verdict, its timeline, and tables by line, by operation and of stalls."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbgpu.frameworks.recording import HOST
from nbgpu.report import markup, trace_timeline
from nbgpu.report.markup import Html, escape, muted, plain, plural, prose
from nbgpu.result import as_html, as_text
from nbgpu.timing.trace.values import Stall, Trace, TracedLine
from nbgpu.units import format_duration as duration

_MOST_LINES, _MOST_OPERATIONS, _MOST_STALLS = 15, 8, 5
_WIDTH = 64


class _Table(NamedTuple):
    """The last column is code, and the others are numbers."""

    header: list[str]
    rows: list[list[str]]
    rest: str  # what is left out


def _time(own: float | None, with_calls: float | None) -> str:
    if duration(own) != duration(with_calls):
        return f"{duration(own) if own else 0} ({duration(with_calls)})"
    return "" if own == 0 else duration(own)


def _number(line: TracedLine | Stall) -> str:
    if line.number is None:
        return ""
    return f"{plain(line.function, 24)}() {line.number}" if line.function else str(line.number)


def _rest(count: int, noun: str, seconds: float, attribute: str) -> str:
    more = plural(count, f"more {noun}")
    return f"{more} ({duration(seconds)}) in `trace.{attribute}`" if count else ""


def _lines(trace: Trace) -> _Table:
    def weight(line: TracedLine) -> float:
        return max(line.host_with_calls, line.device_with_calls or 0)

    order = sorted(trace.lines, key=weight, reverse=True)
    kept, rest = set(map(id, order[:_MOST_LINES])), order[_MOST_LINES:]
    shown = [line for line in trace.lines if id(line) in kept]
    rows = [
        [
            _number(line),
            f"{line.hits:,}",
            _time(line.host, line.host_with_calls),
            _time(line.device, line.device_with_calls),
            line.source,
        ]
        for line in shown
    ]
    header = ["line", "hits", "host", "device", "source"]
    if not any(line.device for line in trace.lines):
        header, *rows = ([*row[:3], row[4]] for row in [header, *rows])
    remarks = [_rest(len(rest), "line", sum(each.host for each in rest), "lines")]
    if any("(" in cell for row in rows for cell in row[2:-1]):
        remarks.append("times in brackets include the notebook's functions that the line calls")
    return _Table(header, rows, "; ".join(filter(None, remarks)))


def _operations(trace: Trace) -> _Table:
    """Show the device's operations, or the host's if those are all that is known."""
    found = [each for each in trace.operations if each.kind != HOST and not trace.estimated]
    title = "on the device" if found else "on the host"
    found = found or [each for each in trace.operations if each.kind == HOST]
    rows = [
        [duration(each.total), f"{each.count:,}", duration(each.total / each.count), each.name]
        for each in found[:_MOST_OPERATIONS]
    ]
    rest = found[_MOST_OPERATIONS:]
    left_out = _rest(len(rest), "operation", sum(each.total for each in rest), "operations")
    return _Table(["total", "count", "each", f"operation {title}"], rows, left_out)


def _stalls(trace: Trace) -> _Table:
    rows = [["line", "waits", "total", "stall: the host waited for the device at"]] + [
        [_number(each), f"{each.count:,}", duration(each.total), each.source]
        for each in trace.stalls[:_MOST_STALLS]
    ]
    header, *rows = rows if trace.lines else [row[1:] for row in rows]
    rest = trace.stalls[_MOST_STALLS:]
    return _Table(header, rows, _rest(len(rest), "stall", sum(s.total for s in rest), "stalls"))


def _tables(trace: Trace) -> Iterator[_Table]:
    for table in (_lines(trace), _operations(trace), _stalls(trace)):
        if table.rows:
            yield table._replace(rows=[[*row[:-1], plain(row[-1], _WIDTH)] for row in table.rows])


def _footer(trace: Trace, more: Sequence[str] = ()) -> str:
    busy = f", busy {duration(trace.busy)}" if trace.busy else ""
    opening = f"Traced {duration(trace.span)}{busy}, from {plain(trace.source, 200)}."
    return " ".join([opening, *(plain(remark, 400) for remark in (*trace.remarks, *more))]).strip()


def _has_timeline(trace: Trace) -> bool:
    return bool(trace.lines or trace.operations or trace.stalls)


@as_text.register
def _text(trace: Trace) -> str:
    label = f"{trace.verdict}: " if trace.verdict else ""
    blocks = ["\n".join(map(plain, filter(None, (label + trace.summary, trace.advice))))]
    if _has_timeline(trace):
        blocks.append("\n".join(trace_timeline.text(trace._events)))
    for header, rows, rest in _tables(trace):
        blocks.append(
            f"{markup.text_table([header, *rows], range(len(header) - 1))}\n{rest}".rstrip()
        )
    return "\n\n".join([*blocks, _footer(trace)])


@as_html.register
def _html(trace: Trace) -> str:
    label = f"<b>{trace.verdict}</b>: " if trace.verdict else ""
    parts, merged = [Html(label + prose(trace.summary)), prose(trace.advice)], ""
    if _has_timeline(trace):
        picture, merged = trace_timeline.svg(trace._events)
        parts.append(Html(f'<div style="margin:6px 0">{picture}</div>'))
    for header, rows, rest in _tables(trace):
        coded = [[*row[:-1], Html(f"<code>{escape(row[-1])}</code>")] for row in rows]
        table = markup.html_table([header, *coded], range(len(header) - 1))
        parts.append(Html(f'<div style="margin:6px 0">{table}{muted(prose(rest))}</div>'))
    return markup.block(*parts, muted(_footer(trace, [merged])))
