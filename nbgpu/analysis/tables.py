"""From a recording to tables: time by operation, line and layer, and stalls."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from nbgpu.frameworks.capture import HOST, KERNEL, KINDS, WAIT
from nbgpu.frameworks.chrome_trace import parents
from nbgpu.frameworks.landmarks import BACKWARD
from nbgpu.record.recording import Cover, Events, Numbers, Recording, Times
from nbgpu.record.source import AtLine, Line
from nbgpu.record.stacks import NOWHERE

_LONGEST_NAME = 2000  # of the part of a name that is read
_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)")
# CUTLASS has one kernel, which takes the real one as its template's argument.
_TEMPLATE_ARGUMENT = re.compile(r"cutlass::(?:Kernel\d?|device_kernel)<(?:\w+::)*(\w+)")
_HOST_NOISE = re.compile(r"^autograd::engine::evaluate_function: |(?<=ProfilerStep)#\d+$")


@dataclass(frozen=True)
class Operation:
    """All events of one name. A kernel has the name of the operator that launched it, if any."""

    name: str
    kind: str  # "kernel", "copy", "fill" or "host"
    count: int
    total: float  # on the host, without the calls and waits inside it
    dtype: str | None = None  # of the calls that took most of the time
    shapes: tuple[tuple[int, ...], ...] = ()  # of their first inputs


@dataclass(frozen=True, kw_only=True)
class TracedLine(AtLine):
    """One of the user's lines, with all of its runs added up."""

    hits: int
    host: float  # Python's time on the line, stalls included, but not on the user's other lines
    device: float | None  # the work that the line queued, or None if that is unknown
    host_with_calls: float  # with the time in the user's functions that the line called
    device_with_calls: float | None


@dataclass(frozen=True, kw_only=True)
class Stall(AtLine):
    """All waits for the device at one line."""

    count: int
    total: float


@dataclass(frozen=True)
class Layer:
    """A module's seconds in a step, with its children's: the device's, or the host's with none."""

    name: str
    type: str
    forward: float
    backward: float


def _at(line: Line) -> dict[str, Any]:
    return line._asdict() if line.file else {"source": line.source}


@lru_cache(maxsize=4096)
def readable(kind: str, name: str, operator: str) -> str:
    """Return a kernel's operator, or else its name without C++'s types and namespaces."""
    if kind != KERNEL:
        return _HOST_NOISE.sub("", operator if kind == WAIT and operator else name)
    if operator and not name.startswith(("nccl", "rccl")):
        return operator
    if inner := _TEMPLATE_ARGUMENT.search(name[:_LONGEST_NAME]):
        return inner[1]
    if not name.endswith(")") and not name.startswith("void "):
        return name
    short, removed = name[:_LONGEST_NAME], 1
    while removed:
        short, removed = _BRACKETS.subn("", short)
    return re.split("[<(]", short)[0].removeprefix("void ").rpartition("::")[2].strip() or name


def labels(events: Events) -> tuple[list[tuple[str, str]], Numbers]:
    """Return each distinct (readable name, kind), and for every event which of them it has."""
    size = len(events.texts)
    keys = (events.name.astype(np.int64) * size + events.operator) * len(KINDS) + events.kind
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    found: dict[tuple[str, str], int] = {}
    numbers = []
    for first in firsts:
        kind = KINDS[events.kind[first]]
        name, operator = events.texts[events.name[first]], events.texts[events.operator[first]]
        numbers.append(found.setdefault((readable(kind, name, operator), kind), len(found)))
    return list(found), np.array(numbers, np.intp)[inverse]


def own_lengths(events: Events) -> Times:
    """Return each event's length, on the host without that of the events inside it."""
    length, host = events.length.copy(), np.flatnonzero(~events.on_device)
    parent = parents(events.row[host], events.start[host], events.end[host])
    inside = np.bincount(parent + 1, length[host], len(host) + 1)[1:]
    length[host] = np.maximum(length[host] - inside, 0)
    return length


def operations(events: Events, scope: Cover) -> tuple[Operation, ...]:
    (names, label), length = labels(events), own_lengths(events)
    chosen = scope.holds(events.asked) & (events.on_device | events.of(HOST))
    keys = label[chosen].astype(np.int64) * len(events.texts) + events.inputs[chosen]
    keys, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    groups = defaultdict(list)
    for key, count, total in zip(keys, counts, np.bincount(which, length[chosen]), strict=True):
        number, inputs = divmod(int(key), len(events.texts))
        groups[names[number]].append((float(total), int(count), events.texts[inputs]))
    found = []
    for (name, kind), group in groups.items():
        totals, calls, _ = zip(*group, strict=True)
        dtype, _, sizes = max(group)[2].partition(" ")
        shapes = tuple(tuple(map(int, re.findall(r"\d+", s))) for s in sizes.split(", ") if s)
        found.append(Operation(name, kind, sum(calls), sum(totals), dtype or None, shapes))
    return tuple(sorted(found, key=lambda operation: -operation.total))


def lines(recording: Recording) -> tuple[TracedLine, ...]:
    """Return the cell's lines in order, then those of each other file."""
    events, places = recording.events, recording.places
    work = events.on_device
    device = np.bincount(recording.place_at(events.asked[work]), events.length[work], len(places))
    own: dict[Line, Times] = defaultdict(lambda: np.zeros(3))
    with_calls: dict[Line, Times] = defaultdict(lambda: np.zeros(3))
    for place, *figures in zip(places, recording.hits, recording.host, device, strict=True):
        if place.lines and any(figures):
            own[place.lines[-1]] += figures
            for line in place.lines:
                with_calls[line] += figures
    files = {file: n for n, file in enumerate(dict.fromkeys(line.file for line in with_calls))}

    def row(line: Line) -> TracedLine:
        (hits, host, device), (_, all_host, all_device) = own[line].tolist(), with_calls[line]
        if line.in_cell and files[line.file] and not line.function:
            line = line._replace(function="lambda")  # what else runs at another cell's top level
        return TracedLine(
            **_at(line),
            hits=int(hits),
            host=host,
            device=None if recording.blind else device,
            host_with_calls=float(all_host),
            device_with_calls=None if recording.blind else float(all_device),
        )

    return tuple(map(row, sorted(with_calls, key=lambda line: (files[line.file], line.number))))


def stalled_at(recording: Recording, waits: Numbers) -> list[Line]:
    """Return the line of each wait.

    Only a sample can tell a library's line, so a wait without one goes by the waits like it.
    """
    events, places, samples = recording.events, recording.places, recording.samples
    names, label = labels(events)
    alike = list(zip(recording.place_at(events.asked[waits]).tolist(), label[waits], strict=True))
    sample = np.append(samples, np.inf)[np.searchsorted(samples, events.start[waits])]
    seen = recording.log.during(np.nextafter(sample, 0))
    seen = np.where(sample <= events.end[waits], seen, NOWHERE)
    found = [places[each].blamed for each in seen]
    votes: dict[object, Counter[Line]] = defaultdict(Counter)
    for key, line in zip(alike, found, strict=True):
        votes[key].update([line] if line else [])
    return [
        line
        or max(votes[key], key=votes[key].__getitem__, default=None)
        or (places[key[0]].lines or [Line("", 0, names[key[1]][0])])[-1]
        for key, line in zip(alike, found, strict=True)
    ]


def begins_stall(events: Events) -> Numbers:
    """Return for each wait whether it is the first of its stall."""
    return np.asarray(~np.isnan(events.queued) | (events.operator == 0))


def stalls(recording: Recording, scope: Cover) -> tuple[Stall, ...]:
    events = recording.events
    waits = np.flatnonzero(events.of(WAIT) & scope.holds(events.asked))
    sums: dict[Line, Times] = defaultdict(lambda: np.zeros(2))
    figures = np.column_stack((begins_stall(events), events.length))[waits]
    for line, each in zip(stalled_at(recording, waits), figures, strict=True):
        sums[line] += each
    found = [
        Stall(**_at(line), count=max(1, int(count)), total=float(total))
        for line, (count, total) in sums.items()
    ]
    return tuple(sorted(found, key=lambda stall: -stall.total))


def layers(recording: Recording, scope: Cover, count: int) -> tuple[Layer, ...]:
    """Return the layers in their model's order, with their share of `count` steps."""
    events, places = recording.events, recording.places
    on_device = recording.device and events.on_device.any()
    chosen = (events.on_device if on_device else events.of(HOST)) & scope.holds(events.asked)
    moments, seconds = events.asked[chosen], own_lengths(events)[chosen] / count
    backward = np.array([place.phase == BACKWARD for place in places])[recording.place_at(moments)]
    at = recording.place_at(recording.forward_moments(moments))
    passes = (np.bincount(at, seconds * each, len(places)) for each in (~backward, backward))
    sums: dict[str, Times] = defaultdict(lambda: np.zeros(2))
    for place, *figures in zip(places, *passes, strict=True):
        for name in set(place.layers) if any(figures) else ():
            sums[name] += figures
    return tuple(
        Layer(name, kind, *sums[name].tolist())
        for name, kind in recording.layers.items()
        if name in sums
    )
