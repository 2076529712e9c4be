"""A trace: its answer first, then its steps, phases and timeline, and its tables folded."""

from collections.abc import Sequence

from nbgpu.analysis.steps import Steps
from nbgpu.analysis.tables import Layer, Operation, TracedLine
from nbgpu.analysis.trace import Trace
from nbgpu.frameworks.capture import HOST
from nbgpu.record.source import AtLine
from nbgpu.report.blocks import (
    BLUE,
    ORANGE,
    Bar,
    Blocks,
    Cell,
    Chart,
    Code,
    Fold,
    Mark,
    Muted,
    Numbered,
    Paragraph,
    Strong,
    Table,
)
from nbgpu.report.layers import folded
from nbgpu.report.trace_lanes import timeline
from nbgpu.result import layout
from nbgpu.units import format_duration as duration
from nbgpu.units import plain, plural

_MOST_LINES, _MOST_LAYERS, _MOST_OPERATIONS, _MOST_STALLS = 12, 10, 8, 5
_MOST_FOLDED = 60


def _time(own: float | None, with_calls: float | None) -> str:
    if duration(own) != duration(with_calls):
        return f"{duration(own) if own else 0} ({duration(with_calls)})"
    return "" if own == 0 else duration(own)


def _number(row: AtLine) -> str:
    where = row.line.where if row.file else ""
    return f"{plain(row.function, 24)}() {where}" if row.function else where.removeprefix("line ")


def _more(seconds: Sequence[float], shown: int, noun: str) -> str:
    return f"{plural(len(seconds[shown:]), f'more {noun}')} ({duration(sum(seconds[shown:]))})"


def _steps(steps: Steps) -> Chart:
    """A slow first step would flatten the others, so the scale leaves it out."""
    detailed = steps.detailed
    partly = 0 < len(detailed) < steps.count
    return Chart(
        "Time of each step",
        steps.times,
        duration,
        bars=True,
        ticks=["step 1", f"{steps.count:,}"],
        mark=Mark(detailed[0] - 1, detailed[-1] - 1, "in detail") if partly else None,
        top=max(steps.times[1:]) or None,
        tip=lambda index: f"step {index + 1:,}",
    )


def _phases(trace: Trace) -> Table:
    phases = [each for each in trace.phases if each.host or each.device]
    whole = max(sum(p.host for p in phases), sum(p.device or 0 for p in phases)) or 1
    rows: list[list[Cell]] = []
    for each in phases:
        times = (each.host, *(() if each.device is None else (each.device, each.idle)))
        bar = Bar([((each.device or 0) / whole, BLUE), ((each.idle or 0) / whole, ORANGE)])
        bar = Bar([(each.host / whole, ORANGE)]) if each.device is None else bar
        rows.append([each.name, *(duration(t) if t else "" for t in times), bar])
    header = ["in a step" if trace.steps else "phase", "host", "device", "device idle"]
    columns = len(rows[0]) - 1 if rows else 0
    return Table([*header[:columns], ""], rows, right=range(1, columns))


def _lines(lines: Sequence[TracedLine]) -> Table:
    def weight(line: TracedLine) -> float:
        return max(line.host_with_calls, line.device_with_calls or 0)

    kept = set(map(id, sorted(lines, key=weight, reverse=True)[:_MOST_LINES]))
    lines = sorted(lines, key=lambda line: id(line) not in kept)
    devices = any(line.device for line in lines)
    rows: list[list[Cell]] = [
        [
            _number(line),
            f"{line.hits:,}" if line.hits else "",
            _time(line.host, line.host_with_calls),
            *[_time(line.device, line.device_with_calls)] * devices,
            Code(line.source),
        ]
        for line in lines
    ]
    calls = any(line.host != line.host_with_calls for line in lines[:_MOST_LINES])
    return Table(
        ["line", "hits", "host", *["device"] * devices, "source"],
        rows,
        right=range(3 + devices),
        shown=_MOST_LINES,
        more=_more([line.host for line in lines], _MOST_LINES, "line"),
        caption="times in brackets include your functions that the line calls" * calls,
    )


def _layers(layers: Sequence[Layer]) -> Table:
    sums = [
        ((sum(each.forward for each in group), sum(each.backward for each in group)), cells)
        for group, cells in folded(layers)
    ]
    rows: list[list[Cell]] = [
        [*(duration(each) if each else "" for each in times), *cells]
        for times, cells in sorted(sums, key=lambda row: -sum(row[0]))
    ]
    header = ["forward", "backward", "type", "layer, with its children"]
    return Table(header, rows, right=(0, 1), shown=_MOST_LAYERS)


def _inputs(operation: Operation) -> str:
    shapes = ", ".join("×".join(map(str, shape)) for shape in operation.shapes)
    return f"  {operation.dtype} {shapes}" if operation.dtype else ""


def _operations(trace: Trace) -> Table:
    """Show the device's operations, or the host's if those are all that is known."""
    found = [each for each in trace.operations if each.kind != HOST and not trace.estimated]
    title = "operation on the device" if found else "operation on the host"
    found = found or [each for each in trace.operations if each.kind == HOST]
    rows: list[list[Cell]] = [
        [
            duration(o.total),
            f"{o.count:,}",
            duration(o.total / o.count),
            Code(plain(o.name, 100) + _inputs(o)),
        ]
        for o in found[:_MOST_FOLDED]
    ]
    more = _more([each.total for each in found], _MOST_OPERATIONS, "operation")
    header = ["total", "count", "each", title]
    return Table(header, rows, right=range(3), shown=_MOST_OPERATIONS, more=more)


def _stalls(trace: Trace) -> Table:
    skipped = 0 if trace.lines else 1
    header = ["line", "waits", "total", "the host waited for the device at"][skipped:]
    rows: list[list[Cell]] = [
        [_number(each), f"{each.count:,}", duration(each.total), Code(each.source)]
        for each in trace.stalls
    ]
    more = _more([each.total for each in trace.stalls], _MOST_STALLS, "stall")
    rows = [row[skipped:] for row in rows]
    return Table(header, rows, right=range(3 - skipped), shown=_MOST_STALLS, more=more)


@layout.register
def _(trace: Trace) -> Blocks:
    yield Paragraph(Strong(f"{trace.verdict}:") if trace.verdict else "", trace.headline[0])
    yield Paragraph(trace.headline[1])
    if trace.findings:
        yield Numbered([(each.text, each.advice) for each in trace.findings])
    if trace.steps and trace.steps.count > 2:
        yield _steps(trace.steps)
    if any(each.host for each in trace.phases[:-1]):  # and not all is "other"
        yield _phases(trace)
    if trace.lines or trace.operations or trace.stalls:
        yield timeline(trace._recording, trace._scope)
    lines = _lines(trace.lines)
    yield Fold("By line", [lines]) if trace.steps else lines
    yield Fold("By layer" + ", in a step" * bool(trace.steps), [_layers(trace.layers)])
    yield Fold("By operation", [_operations(trace)])
    yield Fold("Stalls", [_stalls(trace)])
    busy = f", busy {duration(trace.busy)}" if trace.busy else ""
    opening = f"Traced {duration(trace.span)}{busy}, from {plain(trace.source, 200)}."
    yield Paragraph(Muted(" ".join([opening, *(plain(each, 400) for each in trace.remarks)])))
