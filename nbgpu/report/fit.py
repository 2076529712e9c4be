"""What fits: the answer, what it costs, the curve and the runs."""

from nbgpu.analysis.curves import predict
from nbgpu.frameworks.base import CPU
from nbgpu.memory.fit import WARM_UP, Fit, Trial
from nbgpu.report.blocks import (
    Blocks,
    Chart,
    Fold,
    Mark,
    Muted,
    Numbered,
    Paragraph,
    Strong,
    Table,
)
from nbgpu.report.changes import roles
from nbgpu.report.memory import title
from nbgpu.report.memory_advice import advice
from nbgpu.result import layout
from nbgpu.units import format_size, plural

_POINTS = 100
_BENDS = 1.1  # the cost of the last item, against that of one half way
_LIMITS = {
    "free": "that is free for arrays on {}",
    "limit": "that the limit on {} leaves for arrays",
    "within": "that a device of the given size has for arrays",
    "fragments": "that fragmentation leaves for arrays on {}",
}


def _answer(fit: Fit) -> Blocks:
    name, top = f"`{fit.name}`", max(run.size for run in fit.runs if run.peak)
    room = f"the {format_size(fit.room)} {_LIMITS[fit.limit].format(title(fit.device))}"
    if fit.largest is None and not fit.change.exact:
        yield Paragraph(
            Strong(f"The peak cannot be predicted from {name}:"),
            f"not every allocation was seen. It fitted at {top:,}.",
        )
    elif fit.largest is None and fit.predictable:
        yield Paragraph(
            Strong(f"The peak does not depend on {name}:"),
            f"it is {format_size(fit.predict(top))} up to {top:,}.",
        )
    elif fit.largest is None:
        yield Paragraph(
            Strong(f"The peak cannot be predicted from {name}:"),
            f"no smooth curve goes through the runs. It fitted at {top:,}.",
        )
    elif not fit.largest:
        yield Paragraph(
            Strong(f"No value of {name} fits:"),
            f"1 needs {format_size(fit.predict(1))}, more than {room}.",
        )
    else:
        how = "A run confirmed it" if fit.confirmed else "No run confirmed it"
        if fit.device == CPU:
            how = "This is an estimate from the CPU, where operators differ from a GPU's"
        need = f"It needs {format_size(fit.predict(fit.largest))} of {room}."
        yield Paragraph(
            Strong(f"`{fit.name} = {fit.largest}` is the largest that fits."), f"{how}. {need}"
        )
    if larger := [run.size for run in fit.runs if not (run.peak or run.error)]:
        yield Paragraph(f"Memory ran out at {min(larger):,}, on {title(fit.device)}.")
    for run in fit.runs[-1:]:
        yield Paragraph(f"The run at {run.size:,} failed: {run.error}" if run.error else "")


def _costs(fit: Fit, largest: int) -> Blocks:
    halfway, last = (
        fit.predict(size + 1) - fit.predict(size) for size in (largest // 2 + 1, largest)
    )
    bends = f" there, and {format_size(halfway)} half way" if last > _BENDS * halfway else ""
    fixed, each = format_size(predict(fit.curves, 0)), format_size(last)
    yield Paragraph(f"{fixed} is fixed, and each further item costs {each}{bends}.")
    end = largest + largest // 10 + 1
    sizes = sorted({end * point // _POINTS for point in range(_POINTS + 1)})
    index = sum(size <= largest for size in sizes) - 1
    yield Chart(
        f"Peak by {fit.name}",
        [predict(fit.curves, size) for size in sizes],
        format_size,
        ticks=["0", f"{end:,}"],
        mark=Mark(index, index, f"{largest:,}"),
        limit=(fit.room, f"room for {format_size(fit.room)}"),
        tip=lambda point: f"at {sizes[point]:,}",
    )


def _row(fit: Fit, run: Trial) -> list[str]:
    no_peak = {WARM_UP: "warm-up", "": "ran out"}.get(run.error, "failed")
    outcome = format_size(run.peak) if run.peak else no_peak
    return [f"{run.size:,}", outcome, format_size(fit.predict(run.size)) if fit.predictable else ""]


@layout.register
def _(fit: Fit) -> Blocks:
    yield from _answer(fit)
    if fit.largest and fit.predictable:
        yield from _costs(fit, fit.largest)
    elif fit.largest:
        yield Paragraph("No smooth curve goes through the runs, so other values are uncertain.")
    # A run that the fixed part dominates does not show what limits the largest.
    telling = fit.explained == fit.largest or (fit.change.peak or 0) > 4 * predict(fit.curves, 0)
    if fit.largest and telling:
        if fit.explained != fit.largest:
            yield Paragraph(Muted(f"The parts are from the run at {fit.explained:,}."))
        yield roles(fit.change)
        yield Numbered(advice(fit.change))
    table = Table(
        [fit.name, "Peak", "Curve"], [_row(fit, run) for run in fit.runs], right=(0, 1, 2)
    )
    yield Fold(plural(len(fit.runs), "run"), [table]) if fit.predictable else table
    if not fit.change.exact:
        yield Paragraph(Muted("These peaks are lower bounds."))
    yield from (Paragraph(Muted(note)) for note in fit.change.notes)
