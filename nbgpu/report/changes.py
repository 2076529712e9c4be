"""The change and the peak over a cell: one line a device and, by line, what the peak is made of."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from nbgpu.analysis.leaks import Leak
from nbgpu.analysis.parts import ACTIVATIONS
from nbgpu.analysis.replay import LineMemory
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.landmarks import OTHER
from nbgpu.memory.change import DeviceChange, MemoryChange
from nbgpu.record.source import Line
from nbgpu.report.blocks import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
    SKY,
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
    Words,
)
from nbgpu.report.layers import folded
from nbgpu.report.memory import signed, title
from nbgpu.report.memory_advice import advice
from nbgpu.result import layout
from nbgpu.units import MIB, format_size, plural, quoted

_NOTICEABLE = 16 * MIB
_OWN_RAM = 64 * MIB  # what the recording itself may take
_FRAGMENTED = 0.25  # of the peak
_MOSTLY_KEPT, _NEGLIGIBLE = 0.25, 0.001  # of the peak
_VISIBLE = 0.02  # of the peak, in a chart
_HARMLESS_STEPS = 10**7  # until a leak fills the device
_ROWS, _ROWS_AT_PEAK, _MOST_LAYERS = 30, 6, 8
_ROLE_COLOURS = BLUE, GREEN, PINK, ORANGE, SKY, GREY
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


def _device(change: DeviceChange) -> Paragraph:
    detail = [f"{' and '.join(change.libraries)} arrays" if change.libraries else "whole process"]
    if change.start:
        detail.append(f"{format_size(change.start)} at the start")
    if change.reserved and change.reserved - change.peak >= _NOTICEABLE:
        detail.append(f"{format_size(change.reserved)} reserved")
    least = _OWN_RAM if change.uuid == CPU else _NOTICEABLE
    if change.process_delta is not None and abs(change.process_delta - change.delta) >= least:
        detail.append(f"whole process {signed(change.process_delta)}")
    figures = Strong(f"{signed(change.delta)}, peak {_peak(change)}")
    return Paragraph(Words(f"{title(change.label)}:"), figures, Muted(f"({'; '.join(detail)})"))


def _devices(change: MemoryChange) -> Blocks:
    if len(change.devices) > 1 and not change.peak:
        yield Paragraph("GPUs:", Strong("+0 B"), Muted("(this kernel was not seen on any)"))
    else:
        yield from map(_device, change.devices) if change.devices else [Paragraph(_UNKNOWN)]
        if len(change.devices) > 1:
            least = "" if change.exact else "at least "
            yield Paragraph(f"Together: peak {least}{format_size(change.peak)}")


def _place(line: Line) -> str:
    if not line.number:
        return ""
    if not line.in_cell:
        return line.where
    return f"{line.function}() {line.number}" if line.function else str(line.number)


def _moment(change: MemoryChange) -> str:
    if change.failed:
        size = change.failed.size
        request = "" if size is None else f", which asked for {format_size(size)} more"
        return f"Out of memory at {change.failed.line.described}{request}."
    if change.line is None:
        return ""
    phase = f" in {change.phase}" if change.phase not in (None, OTHER) else ""
    near = "in" if change.phase else "near"  # outside the detail, not every step is read
    counted = change.step and change.steps != 1
    step = f" {near} step {change.step:,} of {change.steps:,}," if counted else ""
    what = "peak" if change.exact else "highest seen"
    return f"The {what} came{step}{phase} at {change.line.described}."


def roles(change: MemoryChange) -> Paragraph:
    """Return a bar of the roles and their sizes, unless all is of one unknown kind."""
    least = _NEGLIGIBLE * (change.peak or 0)
    sizes = [(size, role) for role, size in change.roles.items() if size > least]
    if all(role == "other" for _, role in sizes):
        return Paragraph()
    mostly_kept = _MOSTLY_KEPT <= _kept(change) <= 1
    shares = [size / (change.peak or 1) for size in change.roles.values()]
    words = ", ".join(f"{role} {format_size(size)}" for size, role in sorted(sizes, reverse=True))
    return Paragraph(
        Bar(list(zip(shares, _ROLE_COLOURS, strict=True)), tip=", ".join(change.roles)),
        f"At the peak: {words}.",
        f"The steps kept about {format_size(change.kept)} of that." if mostly_kept else "",
    )


def _kept(change: MemoryChange) -> float:
    return change.kept / (change.peak or 1)


def _leak(change: MemoryChange, leak: Leak) -> tuple[str, str]:
    growth, more = format_size(change.growth), []
    where = f", allocated at {leak.line.described}" if leak.line else ""
    if leak.holder:
        more.append(f"{quoted(leak.holder)} holds it.")
    if leak.concatenates:
        text = f"Each step adds {growth} to arrays that it concatenates, as a cache does{where}."
        first = format_size(leak.first_peak)
        more.append(f"The first step, which reads any prompt, peaked at {first}.")
    else:
        layer = f", by layer {quoted(leak.layer)}" if leak.layer else ""
        text = f"Each step keeps {growth}{where}{layer}."
    if leak.steps_left is not None and leak.steps_left < _HARMLESS_STEPS and not change.failed:
        more.append(f"Memory runs out in about {plural(leak.steps_left, 'step')}.")
    if change.trains and not leak.concatenates:
        more.append("Keep `.item()` or `.detach().cpu()`, or only the latest.")
    elif leak.role == ACTIVATIONS and not leak.concatenates:
        more.append("It is kept with its graph: run it under `torch.no_grad()`.")
    return text, " ".join(more)


def _fragmentation(change: MemoryChange) -> Iterator[tuple[str, str]]:
    least = max(4 * _NOTICEABLE, _FRAGMENTED * (change.peak or 0))
    if change.failed and change.failed.size:
        least = change.failed.size
    if change.fragments >= least:
        how = "Allocate fewer different sizes."
        if any("PyTorch" in device.libraries for device in change.devices):
            how = "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` before CUDA starts."
        size = format_size(change.fragments)
        yield f"Fragmentation: another {size} was reserved, in pieces too small to use.", how


def _findings(change: MemoryChange) -> Iterator[Sequence[str]]:
    if (leak := change.leak) and (leak.concatenates or (leak.steps_left or 0) < _HARMLESS_STEPS):
        yield _leak(change, leak)
    yield from _fragmentation(change)
    if _kept(change) < _MOSTLY_KEPT:  # or the parts are those of the leak
        yield from advice(change)


def _charts(change: MemoryChange) -> Blocks:
    if len(curve := change.curve) > 1:
        highs = [point.high for point in curve]
        top = highs.index(max(highs))
        label = "peak" if change.exact and highs[top] == change.peak else "highest seen"
        yield Chart(
            "Each change, in order",
            highs,
            format_size,
            low=[point.low for point in curve],
            mark=Mark(top, top, label),
            tip=lambda index: (
                f"{_place(line)}  {line.source}" if (line := curve[index].line) else ""
            ),
        )
    if change.leak and change.leak.whole_run and _kept(change) >= _VISIBLE:
        steps, sizes = zip(*change.floors, strict=True)
        even = np.interp(np.linspace(steps[0], steps[-1], len(steps)), steps, sizes)
        ticks = [f"step {steps[0]}", f"{steps[-1]:,}"]
        yield Chart("After each step", even, format_size, ticks=ticks)


def _share(size: int, change: MemoryChange, colour: str = SKY) -> Bar:
    return Bar([(size / (change.peak or 1), colour)])


def _allocators(change: MemoryChange) -> Table:
    sizes: Counter[tuple[str, str]] = Counter()
    for each in change.at_peak:
        sizes[_place(each.line), each.source] += each.size
    rows: list[list[Cell]] = [
        [place, format_size(size), _share(size, change), Code(source) if place else Muted(source)]
        for (place, source), size in sizes.most_common()
    ]
    return Table(
        ["Line", "At the peak", "", "Allocated by"], rows, right=(0, 1), shown=_ROWS_AT_PEAK
    )


def _layers(change: MemoryChange) -> Table:
    sizes = [(sum(each.size for each in group), cells) for group, cells in folded(change.layers)]
    rows: list[list[Cell]] = [
        [format_size(size), _share(size, change), *cells]
        for size, cells in sorted(sizes, key=lambda row: -row[0])
    ]
    header = ["At the peak", "", "Type", "Layer, with its children"]
    return Table(header, rows, right=(0,), shown=_MOST_LAYERS)


def _tensors(change: MemoryChange) -> Table:
    shaped = [each for each in change.at_peak if each.shape is not None]
    rows: list[list[Cell]] = [
        [
            format_size(each.size / each.count) + (f" × {each.count}" if each.count > 1 else ""),
            f"{each.dtype} {'×'.join(map(str, each.shape or ()))}",
            each.role or "",
            Code(
                ", ".join(filter(None, [each.layer, (each.operator or "").removeprefix("aten::")]))
                or each.source
            ),
        ]
        for each in sorted(shaped, key=lambda each: -each.size / each.count)[:_ROWS]
    ]
    return Table(["Size", "Tensor", "Role", "From"], rows, right=(0,), shown=_ROWS_AT_PEAK)


def _shows_process(change: MemoryChange) -> bool:
    """On the host, NumPy and Python itself are in the resident set only."""
    uncounted = ((line.process_delta or 0) - max(0, line.delta) for line in change.lines)
    return max(uncounted, default=0) >= max(_OWN_RAM, (change.peak or 0) // 2)


def _lines(change: MemoryChange) -> Table:
    """The lines are in order. Of too many, those that matter most come first."""
    named = {(each.number, each.source) for each in (*change.at_peak, change.failed) if each}

    def weight(line: LineMemory) -> tuple[bool, bool, int]:
        return line.peak == change.peak, (line.number, line.source) in named, abs(line.delta)

    lines = [line for line in change.lines if not line.function or line.delta or any(weight(line))]
    shown = _ROWS // 3 if change.layers else _ROWS  # the parts have said most of it
    first, process = set(sorted(lines, key=weight, reverse=True)[:shown]), _shows_process(change)
    rows: list[list[Cell]] = [
        [
            _place(line.line),
            f"{line.hits:,}",
            *(
                signed(delta) if delta else ""
                for delta in [line.delta, *[line.process_delta] * process]
            ),
            format_size(line.peak),
            _share(line.peak, change, RED if line.peak == change.peak else SKY),
            Code(line.source),
        ]
        for line in sorted(lines, key=lambda line: line not in first)
    ]
    header = ["Line", "Hits", "Change", *["Process"] * process, "Peak", "", "Source"]
    return Table(header, rows, right=range(len(header) - 2), shown=shown)


def _covered(steps: Sequence[int]) -> str:
    firsts = [step for step in steps if step - 1 not in steps]
    lasts = [step for step in steps if step + 1 not in steps]
    spans = [str(a) if a == b else f"{a} to {b}" for a, b in zip(firsts, lasts, strict=True)]
    return f"step{'s' * (len(steps) > 1)} {' and '.join(spans)}" if steps else "the start"


def _unexplained(change: MemoryChange) -> Iterator[str]:
    share = change.outside / (change.peak or 1)
    if change.detailed is None and not change.exact:
        yield "Not every allocation was seen: a line's peak may be higher, and parts are estimates."
    elif share > max(0.01, 2 * _kept(change)):
        how = f"Add `--steps {change.step}`" if change.step else "Measure less at a time"
        yield f"The peak came outside that detail, and counts as other. {how} to take it apart."


def _remarks(change: MemoryChange) -> Iterator[str]:
    if change.detailed is not None:
        growth = "growth, " if change.leak and change.leak.whole_run else ""
        yield (
            f"The parts and the lines are from {_covered(change.detailed)}; otherwise a statement "
            f"counts for its first line. The {growth}change and peak are from the whole run."
        )
    yield from _unexplained(change)
    if any(line.function for line in change.lines):
        yield "A line's figures include the functions that it calls."
    if _shows_process(change):
        yield "Process is the change in all of this kernel's RAM, with NumPy's and Python's."


def _parts(change: MemoryChange) -> Blocks:
    yield roles(change)
    yield Numbered(list(_findings(change)))
    yield from _charts(change)
    yield _allocators(change)
    for name, table in (("By layer", _layers(change)), ("Largest tensors", _tensors(change))):
        if table.rows:
            yield Fold(name, [table])
    yield Fold("Each line", [_lines(change)]) if change.layers else _lines(change)
    yield from (Paragraph(Muted(each)) for each in _remarks(change))


@layout.register
def _(change: MemoryChange) -> Blocks:
    yield from _devices(change)
    if moment := _moment(change):
        yield Paragraph(moment, stripe=RED if change.failed else "")
    if change.lines:
        yield from _parts(change)
    yield from (Paragraph(Muted(each)) for each in change.notes)
