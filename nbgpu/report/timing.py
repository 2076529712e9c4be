"""A timing as a few quiet lines, and the history as a table."""

from collections.abc import Iterator, Sequence

from nbgpu.report import markup
from nbgpu.report.markup import Html, escape, muted, plain, plural, prose
from nbgpu.result import as_html, as_text
from nbgpu.timing.notes import FLOOR_FACTOR, SHORTEST_ONE_OFF_S, format_rate
from nbgpu.timing.values import Timing
from nbgpu.units import format_duration as duration

_SOURCE_WIDTH = 48
_BACKLOG_PAINT = f"repeating-linear-gradient(135deg,{markup.GREY} 0 2px,transparent 2px 4px)"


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
        extra.append(f"{timing.bytes:,.0f} bytes a run (1 GB/s is 10⁹ bytes a second)")
    if timing.event_interval is not None:
        interval = duration(timing.event_interval)
        extra.append(f"event interval {interval} (current stream only, idle gaps included)")
    return [" · ".join(line) for line in (parts, extra) if line]


def _remarks(timing: Timing) -> Iterator[str]:
    """Say of each line whether it leaves work behind, or stalls for what others left."""
    least = max(FLOOR_FACTOR * timing.floor, SHORTEST_ONE_OFF_S)
    queuers, queued = [], 0.0
    for line in timing.lines:
        missed = line.true - line.naive
        if missed > max(line.naive, least):
            queuers.append(str(line.number))
            queued += missed
            yield "queues work"
        # A stall far longer than the work that was queued has another cause, such as compiling.
        elif max(least, queued / 10) < -missed < 2 * queued:
            yield f"pays for line{'s' * (len(queuers) > 1)} {', '.join(queuers)}"
            queuers, queued = [], 0.0
        else:
            yield ""


def _line_rows(timing: Timing) -> list[list[str]]:
    rows = [["line", "naive", "true", "statement", ""]]
    for line, remark in zip(timing.lines, _remarks(timing), strict=True):
        times = map(duration, (line.naive, line.true))
        rows.append([str(line.number), *times, plain(line.source, _SOURCE_WIDTH), remark])
    return rows


_TWO_RUNS = "The cell ran twice: as it is (naive), then with a wait after each statement (true)."


@as_text.register
def _text(timing: Timing) -> str:
    if not timing.finished:
        return repr(timing)
    label = f"{timing.name}: " if timing.name else ""
    lines = [plain(f"{label}{duration(timing.total)} {_headline(timing)}"), *_details(timing)]
    if timing.lines:
        lines += [markup.text_table(_line_rows(timing), right=(0, 1, 2)), _TWO_RUNS]
    lines += [plain(f"[{note.id}] {note.text}") for note in timing.notes]
    return "\n".join([*lines, "", str(timing.trace)] if timing.trace else lines)


def _bar(timing: Timing) -> Html:
    backlog = timing.backlog if _has(timing, "backlog") and not timing.samples else 0
    parts = {
        "hatched: backlog": (backlog, _BACKLOG_PAINT),
        "orange: until Python returned": (timing.returned, markup.ORANGE),
        "blue: waiting for the device": (timing.total - timing.returned, markup.BLUE),
    }
    whole = backlog + timing.total or 1
    bar = markup.bar((seconds / whole, paint) for seconds, paint in parts.values())
    legend = "; ".join(words for words, (seconds, _) in parts.items() if seconds)
    return Html(f'<span role="img" title="{legend}" aria-label="{legend}">{bar}</span>')


def _code(source: str) -> Html:
    return Html(f"<code>{escape(plain(source, _SOURCE_WIDTH))}</code>")


@as_html.register
def _html(timing: Timing) -> str:
    if not timing.finished:
        return escape(repr(timing))
    label = f"{escape(timing.name)}: " if timing.name else ""
    total = f"<b>{label}{duration(timing.total)}</b>"
    lines = [Html(f"{_bar(timing)} {total} {muted(_headline(timing))}")]
    lines += [muted(prose(line)) for line in _details(timing)]
    if timing.lines:
        header, *rows = _line_rows(timing)
        rows = [[*row[:3], _code(row[3]), row[4]] for row in rows]
        lines += [markup.html_table([header, *rows], right=(0, 1, 2)), muted(_TWO_RUNS)]
    lines += [muted(Html(f"<b>{escape(n.id)}</b>: {prose(n.text)}")) for n in timing.notes]
    if timing.trace:
        lines.append(Html(f'<div style="margin-top:8px">{timing.trace._repr_html_()}</div>'))
    return markup.block(*lines)


def history_html(timings: Sequence[Timing]) -> str:
    """Return a table of timings, given oldest first and shown newest first."""
    if not timings:
        return markup.block(muted(prose("No timings yet. Start a cell with `%%gputime`.")))
    header = ["code", "total", "", "Python returned", "waited for", "notes"]
    rows = [
        [
            plain(timing.name, _SOURCE_WIDTH) if timing.name else _code(timing.source),
            duration(timing.total),
            _bar(timing),
            duration(timing.returned),
            timing.device,
            ", ".join(note.id for note in timing.notes),
        ]
        for timing in reversed(timings)
    ]
    return markup.html_table([header, *rows], right=(1, 3))
