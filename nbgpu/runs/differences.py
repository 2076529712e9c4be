"""Where two runs differ: by phase, layer, operation and line, and in what they ran with."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nbgpu.analysis import tables
from nbgpu.analysis.idle import Idleness
from nbgpu.analysis.steps import unit_of
from nbgpu.analysis.trace import Finding, Trace
from nbgpu.frameworks.capture import HOST
from nbgpu.frameworks.landmarks import FORWARD
from nbgpu.memory.change import MemoryChange
from nbgpu.record.layers import in_any_block
from nbgpu.record.source import Line

PHASE, LAYER, HOST_LINE, DEVICE_LINE = "phase", "layer", "line on the host", "line on the device"
HOST_OPERATION, DEVICE_OPERATION = "operation on the host", "operation on the device"
ROLE, LAYER_AT_PEAK = IN_BYTES = "role at the peak", "layer at the peak"

Part = tuple[str, str, str]  # a way to split a run, the part's name, and its place


class Difference(NamedTuple):
    """Bytes at the peak, or seconds: in a step if the runs have steps. An absent part has 0."""

    by: str
    name: str
    before: float
    after: float
    place: str = ""  # of a line, as in "load() of data.py"

    @property
    def change(self) -> float:
        return self.after - self.before


def _line(by: str, line: Line) -> Part:
    """Name a line without its number, which moves, or its cell, which is new at each run."""
    function = line.function and f"{line.function}()"
    file = "" if line.in_cell else os.path.basename(line.file)
    return by, line.source, " of ".join(filter(None, [function, file]))


class Profile:
    """A trace's steady step or, if it has none in detail, its whole run."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._recording = trace, trace._recording
        self._unit = unit_of(self._recording)
        self._operations = tables.operations(self._recording.events, self._unit.detail)
        self.per_step = self._unit.per_step

    def parts(self) -> Iterator[tuple[Part, float]]:
        trace, recording, count = self._trace, self._recording, self._unit.counts.detail
        for phase in trace.phases:
            # The host's time would put all of the device's work in the phase that waits for it.
            seconds = phase.host if phase.device is None else phase.device + (phase.idle or 0)
            yield (PHASE, phase.name, ""), seconds
        for layer in trace.layers:
            yield (LAYER, in_any_block(layer.name), ""), layer.forward + layer.backward
        on_device = any(each.kind != HOST for each in self._operations) and not trace.estimated
        by = DEVICE_OPERATION if on_device else HOST_OPERATION
        for each in self._operations:
            if on_device != (each.kind == HOST):
                yield (by, each.name, ""), each.total / count
        idle, events = Idleness(recording, self._unit), recording.events
        at = recording.place_at(events.asked[idle.work])
        device = np.bincount(at, events.length[idle.work], len(recording.places)) / count
        for place, host, queued in zip(recording.places, idle.host, device, strict=True):
            if place.lines:
                yield _line(HOST_LINE, place.blamed or place.lines[-1]), host
                yield _line(DEVICE_LINE, place.lines[-1]), queued

    def dtype(self) -> str | None:
        """Return the dtype in which most time went."""
        seconds: dict[str, float] = defaultdict(float)
        on_device = [each for each in self._operations if each.kind != HOST and each.dtype]
        for each in on_device or self._operations:
            if each.dtype:
                seconds[each.dtype] += each.total
        return max(seconds, key=seconds.__getitem__, default=None)

    def batches(self) -> list[str]:
        """Return the shape that each detailed step's model, or else first operator, was given."""
        recording, events = self._recording, self._recording.events
        forward = np.array([place.phase == FORWARD for place in recording.places])
        chosen = events.of(HOST) & (events.inputs > 0) & self._unit.detail.holds(events.asked)
        forward |= self.per_step and not forward.any()
        calls = np.flatnonzero(chosen & forward[recording.place_at(events.asked)])
        calls = calls[np.argsort(events.start[calls])]
        steps = np.searchsorted(recording.step_ends, events.start[calls])
        found = []
        for first in calls[np.unique(steps, return_index=True)[1]]:
            shapes = events.texts[events.inputs[first]].partition(" ")[2].split(", ")
            # An embedding takes its weights first.
            found.append(shapes[-1 if events.texts[events.name[first]] == "aten::embedding" else 0])
        return list(dict.fromkeys(found))


def peak_parts(memory: MemoryChange) -> Iterator[tuple[Part, float]]:
    yield from (((ROLE, role, ""), size) for role, size in memory.roles.items())
    yield from (((LAYER_AT_PEAK, in_any_block(each.name), ""), each.size) for each in memory.layers)


def between(*runs: Iterable[tuple[Part, float]]) -> list[Difference]:
    """Return the changes between two runs, largest first, of the splits that both have."""
    amounts: dict[Part, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for side, parts in enumerate(runs):
        for part, amount in parts:
            if amount:
                amounts[part][side] += float(amount)
    found = [Difference(by, name, a, b, place) for (by, name, place), (a, b) in amounts.items()]
    shared = {each.by for each in found if each.before} & {each.by for each in found if each.after}
    return sorted((each for each in found if each.by in shared), key=lambda e: -abs(e.change))


def only_in(one: Trace, other: Trace) -> tuple[Finding, ...]:
    """Return the first trace's findings that the other lacks."""

    def key(finding: Finding) -> object:
        # A run can have several pauses of the host, each at a line of its own.
        return finding.id, finding.source if finding.id == "host" else None

    others = list(map(key, other.findings))
    return tuple(each for each in one.findings if key(each) not in others)
