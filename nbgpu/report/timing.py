"""A timing as a few quiet lines, and the history as a table."""

from collections.abc import Sequence

from nbgpu.report import html
from nbgpu.report.blocks import (
    BLUE,
    GREY,
    ORANGE,
    Bar,
    Blocks,
    Cell,
    Code,
    Muted,
    Paragraph,
    Strong,
    Table,
    Words,
)
from nbgpu.result import layout
from nbgpu.timing.notes import FLOOR_FACTOR, SHORTEST_ONE_OFF_S, format_rate
from nbgpu.timing.values import Line, Timing
from nbgpu.units import format_duration as duration
from nbgpu.units import plain, plural

_WAITS = "A wait after each statement kept its work from overlapping the next."


def runs(timing: Timing) -> str:
    if not timing.samples:
        return "1 run"
    return f"{plural(len(timing.samples), 'sample')} of {plural(timing.loops, 'loop')}"


def rates(timing: Timing) -> list[str]:
    both = ((timing.bytes_per_second, "B"), (timing.flops_per_second, "FLOP"))
    return [format_rate(rate, unit) for rate, unit in both if rate]


def _has(timing: Timing, note_id: str) -> bool:
    return any(note.id == note_id for note in timing.notes)


def _headline(timing: Timing) -> str:
    """What follows the total on the first line."""
    kind = "a loop (median)" if timing.samples else "total"
    spread = [] if timing.iqr is None else [f"IQR {duration(timing.iqr)}"]
    waited = f"waited for {timing.device}"
    if not timing.waited:
        skipped = _has(timing, "capture") or _has(timing, "library-failed")
        waited = "no wait" if skipped else "on the CPU, no device to wait for"
    return " · ".join([kind, *spread, *rates(timing), waited])


def _details(timing: Timing) -> list[str]:
    naive = f"Python returned after {duration(timing.returned)}"
    parts = [naive if timing.samples else f"{naive} (what `%%time` would say)"]
    if _has(timing, "backlog"):
        parts.append(f"{duration(timing.backlog)} of backlog left out")
    extra = []
    if timing.samples:
        extra += [runs(timing), f"first run {duration(timing.first)}"]
        extra.append(f"ran {timing.runs:,} times in all")
    if timing.cold or timing.samples:
        extra.append("L2 flushed before each run" if timing.cold else "caches warm")
    if timing.bytes:
        extra.append(f"{timing.bytes:,.0f} bytes a run")
    if timing.event_interval is not None:
        interval = duration(timing.event_interval)
        extra.append(f"event interval {interval} (current stream only, idle gaps included)")
    return [" · ".join(line) for line in (parts, extra) if line]


def _lines(timing: Timing) -> Table:
    def remark(line: Line) -> str:
        least = max(line.naive, FLOOR_FACTOR * timing.floor, SHORTEST_ONE_OFF_S)
        return "queues work" if line.true - line.naive > least else ""

    rows: list[list[Cell]] = [
        [
            str(line.number),
            duration(line.naive),
            duration(line.true),
            remark(line),
            Code(line.source),
        ]
        for line in timing.lines
    ]
    return Table(["line", "naive", "true", "", "statement"], rows, right=range(3), caption=_WAITS)


def _bar(timing: Timing) -> Bar:
    backlog = timing.backlog if _has(timing, "backlog") and not timing.samples else 0
    parts = {
        "grey: backlog": (backlog, GREY),
        "orange: until Python returned": (timing.returned, ORANGE),
        "blue: waiting for the device": (timing.total - timing.returned, BLUE),
    }
    whole = backlog + timing.total or 1
    legend = "; ".join(words for words, (seconds, _) in parts.items() if seconds)
    return Bar([(seconds / whole, colour) for seconds, colour in parts.values()], legend)


@layout.register
def _(timing: Timing) -> Blocks:
    if not hasattr(timing, "total"):
        yield Paragraph(Words(repr(timing)))
        return
    label = Words(f"{timing.name}:") if timing.name else ""
    yield Paragraph(_bar(timing), label, Strong(duration(timing.total)), Muted(_headline(timing)))
    yield from (Paragraph(Muted(line)) for line in _details(timing))
    yield _lines(timing)
    yield from (Paragraph(Muted(f"[{note.id}] {note.text}")) for note in timing.notes)
    yield from filter(None, (timing.trace, timing.memory))


def history_html(timings: Sequence[Timing]) -> str:
    """Return a table of timings, given oldest first and shown newest first."""
    header = ["code", "total", "", "Python returned", "waited for", "notes"]
    rows: list[list[Cell]] = [
        [
            plain(timing.name, 48) if timing.name else Code(plain(timing.source, 48)),
            duration(timing.total),
            _bar(timing),
            duration(timing.returned),
            timing.device,
            ", ".join(note.id for note in timing.notes),
        ]
        for timing in reversed(timings)
    ]
    return html.render([Table(header, rows, right=(1, 3))])
