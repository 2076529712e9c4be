"""Named timings as a table."""

from nbgpu.report import markup
from nbgpu.report.timing import rates, runs
from nbgpu.result import as_html, as_text
from nbgpu.timing.compare import Comparison
from nbgpu.timing.notes import FEWEST_FOR_SPREAD
from nbgpu.units import format_duration as duration

NAME_WIDTH = 40


def verdicts(comparison: Comparison) -> list[str]:
    """Return how each timing stands against the first, in words."""

    def verdict(speedup: float, within_noise: bool | None) -> str:
        if within_noise:
            return "within noise"
        factor = max(speedup, 1 / speedup)
        words = f"{factor:,.0f}×" if factor >= 99.95 else f"{factor:#.3g}×"
        words += " faster" if speedup > 1 else " slower"
        return words + " (noise unknown)" * (within_noise is None)

    return ["baseline", *map(verdict, comparison.speedups[1:], comparison.within_noise[1:])]


def _shared_start(one: str, other: str) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def names(comparison: Comparison, width: int) -> list[str]:
    """Return the timings' names and then the failed ones, cut so that they stay distinct."""
    whole = [markup.plain(timing.name) for timing in comparison.timings]
    whole += [markup.plain(name) for name, _ in comparison.failed]

    def cut(name: str) -> str:
        if len(name) <= width:
            return name
        # Keep the start, and the part around where it differs from the name that is most alike.
        head, room = width // 3, width - width // 3 - 1
        shared = max((_shared_start(name, o) for o in whole if o != name), default=len(name))
        start = min(shared - room // 2, len(name) - room)
        if start <= head:
            return markup.plain(name, width)
        return f"{name[:head]}…{markup.plain(name[start:], room)}"

    short = list(map(cut, whole))
    return short if len(set(short)) == len(set(whole)) else whole


def _rows(comparison: Comparison) -> list[list[str]]:
    labels = names(comparison, NAME_WIDTH)
    rows = [["name", "time", "IQR", "speed-up", "rate", "from", "waited for", "notes"]] + [
        [
            name,
            duration(timing.total),
            "" if timing.iqr is None else duration(timing.iqr),
            verdict,
            ", ".join(rates(timing)),
            runs(timing) + ", L2 flushed" * timing.cold,
            timing.device,
            ", ".join(note.id for note in timing.notes),
        ]
        for timing, verdict, name in zip(
            comparison.timings, verdicts(comparison), labels, strict=False
        )
    ]
    for name, (_, error) in zip(labels[len(comparison.timings) :], comparison.failed, strict=True):
        rows.append([name, "failed", "", "", "", "", "", f"its last timing raised {error}"])
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*filled, strict=True)]


def _numeric(rows: list[list[str]]) -> list[int]:
    return [index for index, title in enumerate(rows[0]) if title in ("time", "IQR")]


def _advice(comparison: Comparison) -> str:
    if None not in comparison.within_noise:
        return ""
    return f"To tell a difference from noise, time each with `-r {FEWEST_FOR_SPREAD}` or more."


@as_text.register
def _text(comparison: Comparison) -> str:
    rows = _rows(comparison)
    return f"{markup.text_table(rows, _numeric(rows))}\n{_advice(comparison)}".rstrip()


@as_html.register
def _html(comparison: Comparison) -> str:
    rows, advice = _rows(comparison), _advice(comparison)
    table = markup.html_table(rows, _numeric(rows))
    return markup.block(table, advice and markup.muted(markup.prose(advice)))
