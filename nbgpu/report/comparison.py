"""A comparison: one sentence, the runs in a table, and then where two of them differ."""

import math
from collections.abc import Callable, Iterator, Sequence

from nbgpu.frameworks.landmarks import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER
from nbgpu.memory.change import MemoryChange
from nbgpu.report.blocks import (
    BLUE,
    GREY,
    Bar,
    Blocks,
    Cell,
    Code,
    Fold,
    Muted,
    Paragraph,
    Strong,
    Table,
    Words,
)
from nbgpu.report.timing import rates, runs
from nbgpu.result import layout
from nbgpu.runs import differences as by
from nbgpu.runs.comparison import Comparison
from nbgpu.runs.differences import Difference
from nbgpu.timing.notes import FEWEST_FOR_SPREAD
from nbgpu.timing.values import Timing
from nbgpu.units import format_duration as duration
from nbgpu.units import format_size, plain, plural, quoted

NAME_WIDTH = 40
_SHOWN = 5
_LISTED_SHARE = 0.01  # of the larger time or peak, for a change to count
_CAUSE_SHARE = 0.5  # of the whole change, for one part to be its cause
_PAUSE_FACTOR = 1.1  # a mean step against the median
_DOUBT_SHARE = 0.1  # of a step
_PHASES = {
    DATA: "the wait for data",
    FORWARD: "the forward pass",
    BACKWARD: "the backward pass",
    OPTIMIZER: "the optimizer",
}
_ROLES = {
    "optimizer": "the optimizer's state",
    "temporary": "temporary memory",
    "other": "other memory",
}
_FOLDS = {
    "By layer": [by.LAYER, by.LAYER_AT_PEAK],
    "By operation": [by.DEVICE_OPERATION, by.HOST_OPERATION],
    "By line": [by.HOST_LINE, by.DEVICE_LINE],
}
_Unit = Callable[[float], str]


def _factor(speedup: float) -> str:
    factor = max(speedup, 1 / speedup)
    words = f"{factor:,.0f}" if factor >= 99.95 else f"{factor:#.3g}"
    return f"{words}× {'faster' if speedup > 1 else 'slower'}"


def verdicts(comparison: Comparison) -> list[str]:
    """Return how each run stands against the first, in words."""
    pairs = zip(comparison.speedups[1:], comparison.within_noise[1:], strict=True)
    return ["baseline"] + [
        "within noise" if same else _factor(speedup) + " (noise unknown)" * (same is None)
        for speedup, same in pairs
    ]


def _moved(subject: str, before: float, after: float, unit: _Unit = duration) -> str:
    return f"{subject} {'fell' if after < before else 'rose'} from {unit(before)} to {unit(after)}"


def _part(each: Difference) -> str:
    if each.by == by.PHASE:
        return _moved(_PHASES[each.name], each.before, each.after)
    subject = quoted(each.name, 70) + (each.place and f" in {plain(each.place)}")
    if not each.before:
        return f"{subject} is new, and takes {duration(each.after)}"
    if not each.after:
        return f"{subject} took {duration(each.before)}, and is gone"
    return _moved(subject, each.before, each.after)


def _cause(differences: Sequence[Difference], change: float) -> str:
    """Name the part that explains a change: a phase, or else a line or an operation."""
    alike = [each for each in differences if each.change * change > 0]
    phases = [each for each in alike if each.by == by.PHASE and each.name in _PHASES]
    order = (by.DEVICE_LINE, by.DEVICE_OPERATION, by.HOST_LINE, by.HOST_OPERATION)
    for each in (*phases[:1], *(each for kind in order for each in alike if each.by == kind)):
        if each.change / change >= _CAUSE_SHARE:
            return _part(each)
        if len(phases) > 1 and (phases[0].change + phases[1].change) / change >= _CAUSE_SHARE:
            return ", and ".join(map(_part, phases[:2]))
    return ""


def _pauses(comparison: Comparison) -> str:
    """Steady steps leave out a pause that comes now and then, such as a checkpoint's."""
    one, other = [run.trace.steps for run in comparison.runs if run.trace and run.trace.steps]
    paused = [steps.mean > _PAUSE_FACTOR * steps.median for steps in (one, other)]
    known = comparison.went if paused[0] else comparison.came
    if paused[0] == paused[1] or not known:
        return ""
    return f"With its pauses, {_moved('the average step', one.mean, other.mean)}."


def _time(comparison: Comparison) -> tuple[str, str]:
    """Return the verdict on the time of two runs, and what follows it."""
    (before, after), same = (time.median for time in comparison.times), comparison.within_noise[1]
    each, speedup = " a step" * comparison.per_step, comparison.speedups[1]
    both = f"{duration(before)} and {duration(after)}"
    pauses = _pauses(comparison) if comparison.per_step else ""
    if same:
        return "Within the noise:", f"{both}{each}. {pauses}"
    verdict = _factor(speedup) + each
    verdict += " (noise unknown)" * (same is None)
    cause = _cause(comparison.differences, after - before)
    cause = cause or f"{duration(after)}, from {duration(before)}"
    return f"{verdict}:", f"{cause}. {pauses}"


def _peak(comparison: Comparison) -> str:
    before, after = comparison.peaks
    exact = all(run.memory and run.memory.exact for run in comparison.runs)
    subject = "The peak" if exact else "The peak, as far as it was seen,"
    if abs(after - before) <= _LISTED_SHARE * max(before, after):
        return f"{subject} is unchanged."
    role = next((each for each in comparison.differences if each.by == by.ROLE), None)
    text = _moved(subject, before, after, format_size)
    if role and role.change / (after - before) >= _CAUSE_SHARE:
        sizes = f"from {format_size(role.before)} to {format_size(role.after)}"
        return f"{text}, with {_ROLES.get(role.name, role.name)} {sizes}."
    return f"{text}."


def _growth(one: MemoryChange, other: MemoryChange) -> str:
    if one.growth is None or other.growth is None or bool(one.growth) == bool(other.growth):
        return ""
    when = "no longer" if one.growth else "now"
    return f"Memory {when} grows by {format_size(one.growth or other.growth)} a step."


def _lead(comparison: Comparison) -> list[str]:
    """Return the answer for two runs. Its first part is the verdict."""
    parts = list(_time(comparison)) if comparison.timings else []
    if comparison.peaks:
        parts += [_peak(comparison), _growth(*(r.memory for r in comparison.runs if r.memory))]
    return [part.strip() for part in parts if part]


def summary(comparison: Comparison) -> str:
    return " ".join(_lead(comparison)) if len(comparison.runs) == 2 else ""


def _shared_start(one: str, other: str) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def names(comparison: Comparison, width: int) -> list[str]:
    """Return the runs' names and then the failed ones, cut so that they stay distinct."""
    whole = [plain(run.name) for run in comparison.runs]
    whole += [plain(name) for name, _ in comparison.failed]

    def cut(name: str) -> str:
        if len(name) <= width:
            return name
        # Keep the start, and the part around where it differs from the name that is most alike.
        head, room = width // 3, width - width // 3 - 1
        shared = max((_shared_start(name, o) for o in whole if o != name), default=len(name))
        start = min(shared - room // 2, len(name) - room)
        if start <= head:
            return plain(name, width)
        return f"{name[:head]}…{plain(name[start:], room)}"

    short = list(map(cut, whole))
    return short if len(set(short)) == len(set(whole)) else whole


def _basis(timing: Timing, per_step: bool) -> str:
    if per_step and timing.trace and (steps := timing.trace.steps):
        return f"{len(steps.steady):,} of {plural(steps.count, 'step')}"
    return runs(timing)


def _runs(comparison: Comparison, labels: Sequence[str]) -> Table:
    """A column with nothing in it is left out, and one that never varies becomes the caption."""
    times, timings, per_step = comparison.times, comparison.timings, comparison.per_step
    count, medians = len(comparison.runs), [time.median for time in times]
    drawn = medians or comparison.peaks
    columns: dict[str, Sequence[Cell]] = {
        "name": labels[:count],
        "a step" if per_step else "time": list(map(duration, medians)),
        "IQR": ["" if time.iqr is None else duration(time.iqr) for time in times],
        "peak": list(map(format_size, comparison.peaks)),
        "": [Bar([(n / (max(drawn) or 1), BLUE if i else GREY)]) for i, n in enumerate(drawn)],
        "speed-up": verdicts(comparison) if times else (),
        "rate": [", ".join(rates(timing)) for timing in timings],
        "from": [_basis(timing, per_step) for timing in timings],
        "waited for": [timing.device for timing in timings],
        "notes": [", ".join(note.id for note in timing.notes) for timing in timings],
    }
    alike = [title for title in ("from", "waited for") if len(set(map(str, columns[title]))) == 1]
    caption = " · ".join(f"{title} {columns.pop(title)[0]}" for title in alike)
    header = [title for title, cells in columns.items() if any(cells)]
    if comparison.failed and "notes" not in header:
        header, columns["notes"] = [*header, "notes"], [""] * count
    rows = [list(row) for row in zip(*(columns[title] for title in header), strict=True)]
    for label, (_, error) in zip(labels[count:], comparison.failed, strict=True):
        rows.append([label, "failed", *[""] * (len(header) - 3), f"its last timing raised {error}"])
    right = [n for n, title in enumerate(header) if title in ("a step", "time", "IQR", "peak")]
    return Table(header, rows, right=right, caption=caption)


def _name(each: Difference) -> Cell:
    if each.place:
        return Paragraph(Code(plain(each.name, 64)), Muted(f"in {each.place}"))
    return each.name if each.by in (by.PHASE, by.ROLE) else Code(each.name)


def _changes(comparison: Comparison, kind: str) -> Table:
    unit = format_size if kind in by.IN_BYTES else duration
    wholes = comparison.peaks if kind in by.IN_BYTES else [t.median for t in comparison.times]
    least = _LISTED_SHARE * max(wholes, default=0)
    if kind not in by.IN_BYTES and all(comparison.within_noise):
        least = math.inf  # these would be noise too
    rows: list[list[Cell]] = [
        [
            *(unit(amount) if amount else "–" for amount in (each.before, each.after)),
            ("+" if each.change > 0 else "−") + unit(abs(each.change)),
            _name(each),
        ]
        for each in comparison.differences
        if each.by == kind and abs(each.change) > least
    ]
    if kind == by.PHASE and [row[-1] for row in rows] == [OTHER]:
        rows = []  # it says nothing
    return Table(["before", "after", "change", kind], rows, right=range(3), shown=_SHOWN)


def _doubts(comparison: Comparison) -> Iterator[str]:
    """Say what made the noise larger than the steps' own spread."""
    times = comparison.times
    waits = [max(time.delay, time.worker_delay) for time in times]
    if any(wait > _DOUBT_SHARE * time.median for wait, time in zip(waits, times, strict=True)):
        *others, last = map(duration, waits)
        delays = " and ".join(filter(None, [", ".join(others), last]))
        yield f"The host was busy: a step waited {delays} for a CPU core, which counts as noise."
    for time, same in zip(times, comparison.within_noise, strict=True):
        if same and abs(time.overhead - times[0].overhead) > _DOUBT_SHARE * times[0].median:
            yield "Tracing slows a short run most. More steps would give a finer answer."
            return


def _advice(comparison: Comparison) -> str:
    if None not in comparison.within_noise:
        return ""
    opening = "To tell a difference from noise,"
    if comparison.per_step:
        return f"{opening} run more steps: it takes {FEWEST_FOR_SPREAD} steady ones."
    if any(run.trace for run in comparison.runs):
        return f"{opening} trace a loop in each run, and end its steps with `nbgpu.step()`."
    return f"{opening} time each with `-r {FEWEST_FOR_SPREAD}` or more."


@layout.register
def _(comparison: Comparison) -> Blocks:
    labels = names(comparison, NAME_WIDTH)
    if len(comparison.runs) == 2:
        verdict, *rest = _lead(comparison)
        yield Paragraph(Strong(verdict), *rest)
    if facts := comparison.context:
        said = (f"{f.name} {' → '.join(value or '?' for value in f.values)}" for f in facts)
        yield Paragraph(Words(f"Also different: {'; '.join(said)}."))
    yield from (Paragraph(Strong("Gone:"), each.text) for each in comparison.went)
    yield from (Paragraph(Strong("New:"), each.text, each.advice) for each in comparison.came)
    yield _runs(comparison, labels)
    yield Paragraph(*map(Muted, [*_doubts(comparison), _advice(comparison)]))
    yield from (_changes(comparison, kind) for kind in (by.PHASE, by.ROLE))
    for title, kinds in _FOLDS.items():
        yield Fold(title, [_changes(comparison, kind) for kind in kinds])
