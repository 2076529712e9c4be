"""What the panel says of a cell."""

import os

from nbgpu.monitor.explainer import Explanation, Rising, Starved
from nbgpu.monitor.sampler import Snapshot
from nbgpu.report.memory import title
from nbgpu.units import format_age, format_size, quoted

_SOURCE_WIDTH = 64


def _starved(found: Starved, gpu: str, running: bool) -> str:
    busy = f"{found.load:.0f}%" if found.load >= 1 else "under 1%"
    said = f"{'keeps' if running else 'kept'} {gpu} {busy} busy."
    if line := found.line:
        place = f"{line.where}, {quoted(line.function or line.source, _SOURCE_WIDTH)}"
        if callee := found.callee:
            place += f", mostly in {quoted(callee.function)} of {os.path.basename(callee.file)}"
        said += f" {found.share:.0%} of its time {'is' if running else 'was'} in {place}."
    return said


def _rising(found: Rising, gpu: str, running: bool) -> str:
    whose = "this kernel's memory" if found.ours else "the memory of all processes"
    return (
        f"{whose} {'keeps' if running else 'kept'} rising, by {format_size(60 * found.rate)} a "
        f"minute. At that rate {gpu} {'will be' if running else 'would have been'} full in "
        f"{format_age(found.full_in)}."
    )


def _sentence(explanation: Explanation, gpu: str) -> str:
    cell, symptom, running = explanation
    number = f"[{cell or '*'}]"
    if isinstance(symptom, Starved):
        return f"Cell {number} {_starved(symptom, gpu, running)}"
    return f"In cell {number}, {_rising(symptom, gpu, running)}"


def sentences(snapshot: Snapshot) -> list[str]:
    names = {d.memory.uuid: title(d.memory.label) for d in snapshot.devices}
    names = names if len(names) > 1 else {}
    return [_sentence(e, names.get(e.symptom.uuid, "the GPU")) for e in snapshot.explanations]
