"""What a step loses time to. Each rule goes by recorded facts, and `wording` tells them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbgpu.analysis import tables
from nbgpu.analysis.idle import DISPATCH_GAP_S, TIME_SLICE_S, Idleness
from nbgpu.analysis.steps import cover_of
from nbgpu.frameworks import landmarks
from nbgpu.frameworks.capture import COPY, KERNEL, WAIT
from nbgpu.frameworks.landmarks import COMPILING, DATA, FORWARD, WORKERS
from nbgpu.record.recording import Cover, Events, Numbers
from nbgpu.record.source import Line
from nbgpu.record.stacks import Place

SMALLEST_SHARE = 0.1  # of a step, for a cause to be listed
BUSY_SHARE = 0.7  # of a step; from here on the device is the limit
SMALL_KERNEL_S = 300e-6
FEWEST_LAUNCHES = 100  # in all, to be called many
MOST_BY_CHANCE = 10  # steps in which it happens to pause at one place
FEWEST_COMPILES = 3  # at one line of a run without steps, to be called again
TENSOR_CORE_FACTOR = 8  # at most, over float32

UPLOAD, DOWNLOAD = r".*(HtoD|H2D|host to device).*", r".*(DtoH|D2H|device to host).*"
_PRODUCT = r"aten::(\w*mm|\w*conv\w*)"
_ON_TENSOR_CORES = r"(?i).*(tf32|tensorop|\d(884|1688|16816)).*"
_PLAIN_FLOAT32 = r".*(sgemm|scudnn|f32f32_f32f32_f32).*"


class Cause(NamedTuple):
    id: str
    seconds: float  # the most that mending it can save, in a step
    place: Place | None = None
    facts: dict[str, Any] = {}  # noqa: RUF012  never changed


def _busiest(idle: Idleness, chosen: Numbers) -> Place:
    """Return the place that kept the device waiting longest, by line."""
    weights = idle.host_later * np.maximum(idle.exposed, 1e-3) * chosen
    by_line = idle.pooled(weights, lambda place: place.blamed)
    return idle.recording.places[int(np.lexsort((weights, by_line))[-1])]


def _times(idle: Idleness, chosen: Numbers) -> int:
    """Return in how many steps after the warm-up the host was at these places."""
    cover, ends = cover_of(idle.recording, chosen) & idle.unit.later, idle.recording.step_ends
    seconds = cover.within(ends[:-1], ends[1:])
    return int((seconds > seconds.max(initial=0) / 10).sum())


def _paused(id: str, idle: Idleness, chosen: Numbers) -> Cause:
    times = _times(idle, chosen) if idle.unit.per_step else 0
    return Cause(id, idle.cost(chosen), _busiest(idle, chosen), {"times": times})


def _loading(idle: Idleness) -> Iterator[Cause]:
    places, data = idle.recording.places, idle.where(lambda p: p.phase == DATA)
    data &= ~_evaluating(idle)
    restarts = data & idle.where(
        lambda p: p.activity == WORKERS and p.loader and not p.loader.persistent
    )
    at = idle.recording.log.at
    # One epoch has a start and an end. With steps, neither falls after the warm-up.
    episodes = (np.diff(restarts[at[data[at]]].astype(int), prepend=0) > 0).sum()
    if restarts.any() and (idle.unit.per_step or episodes > 2):
        data &= ~restarts
        yield _paused("workers", idle, restarts)
    if data.any() and not _is_chance(idle, data):
        loaded = [number for number in np.flatnonzero(data).tolist() if places[number].loader]
        by_loader = idle.pooled(idle.host_later * data, lambda place: place.loader)
        loader = places[max(loaded, key=by_loader.__getitem__)].loader if loaded else None
        # The user's dataset, if it was seen, says more than the library around it.
        shallowest = min(len(places[number].lines) for number in np.flatnonzero(data).tolist())
        dataset = data & idle.where(lambda p: len(p.lines) > shallowest)
        mostly = idle.host_later[dataset].sum() > idle.host_later[data].sum() / 2
        place = _busiest(idle, dataset if mostly else data)
        yield Cause("data", idle.cost(data), place, {"loader": loader})


def _evaluating(idle: Idleness) -> Numbers:
    """Return the places of a library's evaluation, and those around rare forward passes."""
    recording, unit = idle.recording, idle.unit
    named = idle.where(lambda place: place.activity == landmarks.EVALUATION)
    rare = idle.pooled(idle.host + idle.in_detail, lambda place: place.lines) == 0
    forward = cover_of(recording, rare & idle.where(lambda place: place.phase == FORWARD))
    starts, ends = recording.step_ends[:-1], recording.step_ends[1:]
    holding = forward.within(starts, ends) > 0
    around = idle.by_place(Cover(starts[holding], ends[holding]) - unit.steady) > 0
    saving = idle.where(lambda place: place.activity == landmarks.CHECKPOINT)
    return np.asarray(named | rare & around & ~saving)


def _compiles_again(idle: Idleness, compiling: Numbers) -> bool:
    if idle.unit.per_step:
        return True  # after the warm-up
    at = idle.recording.log.at
    lines = np.array([hash(place.lines) for place in idle.recording.places])[at]
    inside = compiling[at]
    # A visit is the line that ran before, for as long as it stays or compiles.
    visits = np.cumsum(np.diff(lines[~inside], prepend=0) != 0)
    before = np.cumsum(~inside)[inside] - 1
    counts = Counter(line for line, _ in {(lines[~inside][i], visits[i]) for i in set(before)})
    return max(counts.values(), default=0) >= FEWEST_COMPILES


def _pauses(idle: Idleness) -> Iterator[Cause]:
    left = idle.pauses & idle.where(lambda place: place.phase != DATA and place.blamed)
    if (evaluating := _evaluating(idle)).any():
        cause = _paused("evaluation", idle, evaluating)
        # Any line of a library is only one of many that evaluate.
        place = cause.place and cause.place._replace(library=None)
        seconds = min(cause.seconds, idle.unit.mean - idle.unit.length)
        yield cause._replace(seconds=seconds, place=place)
        left &= ~evaluating
    for id, activity in (("checkpoint", landmarks.CHECKPOINT), ("compile", COMPILING)):
        chosen = idle.where(lambda place: place.activity == activity)  # noqa: B023
        left &= ~chosen
        if chosen.any() and (activity != COMPILING or _compiles_again(idle, chosen)):
            yield _paused(id, idle, chosen)
    left &= idle.where(lambda place: place.activity != landmarks.EMPTY_CACHE)

    def function(place: Place) -> object:
        line = place.blamed
        return line and ((line.file, line.function) if line.function else line)

    sums = idle.pooled(idle.host_later * idle.exposed * left, function)
    for key in {
        function(idle.recording.places[n]) for n in np.flatnonzero(sums >= _least(idle)).tolist()
    }:
        chosen = left & idle.where(lambda place: function(place) == key)  # noqa: B023
        if not idle.unit.per_step or _recurs(idle, chosen):
            yield _paused("host", idle, chosen)


def _is_chance(idle: Idleness, chosen: Numbers) -> bool:
    """Return whether a busy host explains the time at some places: a few pauses, all brief."""
    unit, ends, usual = idle.unit, idle.recording.step_ends, idle.host_later[chosen].sum()
    seconds = (cover_of(idle.recording, chosen) & unit.later).within(ends[:-1], ends[1:])
    times = (seconds > usual / 2).sum()
    few = times <= min(unit.counts.later / 2, MOST_BY_CHANCE)
    return bool(unit.per_step and few and seconds.sum() < max(times, 1) * TIME_SLICE_S)


def _recurs(idle: Idleness, chosen: Numbers) -> bool:
    """Return whether a pause is in most detailed steps, or else long and in several steps."""
    unit, times = idle.unit, _times(idle, chosen)
    ends, cover = idle.recording.step_ends, cover_of(idle.recording, chosen) & unit.detail
    long = cover.ends - cover.starts > 2 * DISPATCH_GAP_S
    cover = Cover(cover.starts[long], cover.ends[long])
    seconds, usual = cover.within(ends[:-1], ends[1:]), idle.host_later[chosen].sum()
    regular = (seconds > usual / 4).sum() > unit.counts.detail / 2 and not _is_chance(idle, chosen)
    return bool(regular or (times > 1 and usual * unit.counts.later > times * TIME_SLICE_S))


def _copy_before(events: Events, waits: Numbers) -> list[str]:
    """Return the name of the copy that each wait was for, or ""."""
    work = np.flatnonzero(events.on_device)
    work = work[np.argsort(events.asked[work], kind="stable")]
    # The CPU device copies right after its wait.
    last = work[np.searchsorted(events.asked[work], events.end[waits] + 5e-6, "right") - 1]
    recent = events.asked[last] > events.start[waits] - DISPATCH_GAP_S
    recent |= events.matching(events.operator, "aten::.*")[waits]  # one operator made both
    recent &= events.of(COPY)[last] & ~events.matching(events.operator, r"\w+Synchronize")[waits]
    return [events.texts[name] for name in np.where(recent, events.name[last], 0)]


def _stalls(idle: Idleness) -> Iterator[Cause]:
    """Without a stall, the device's work overlaps the host's: at most the shorter of the two."""
    recording, events, count = idle.recording, idle.recording.events, idle.unit.counts.detail
    waits = np.flatnonzero(events.of(WAIT) & idle.unit.detail.holds(events.asked))
    kinds = defaultdict(list)
    freeing = events.matching(events.name, r"\w+Free(_\w+)?")
    lines, copies = tables.stalled_at(recording, waits), _copy_before(events, waits)
    for wait, line, copy in zip(waits, lines, copies, strict=True):
        upload = re.fullmatch(UPLOAD, copy)
        kinds["empty-cache" if freeing[wait] else "uploads" if upload else "reads"].append(
            (wait, line, copy)
        )
    pageable = idle.work & events.matching(events.name, "Memcpy HtoD .*Pageable.*")
    for id, found in kinds.items():
        chosen = np.array([wait for wait, _, _ in found])
        waited = events.cover(chosen)
        # What the call itself takes goes with it: giving memory back, or the slow copy.
        own = {
            "empty-cache": waited - idle.busy - idle.set_up,
            "uploads": events.cover(pageable),
        }.get(id, Cover())
        hidden = float(idle.hidden_waiting[idle.by_place(waited) > 0].sum())
        overlap = ((waited & idle.busy) - own).total / count + hidden
        overlap = min(overlap, max(idle.steady - idle.held, 0))
        by_line: Counter[Line] = Counter()
        for wait, line, _ in found:
            by_line[line] += events.length[wait]
        line = by_line.most_common(1)[0][0]
        wait, _, copy = next(each for each in found if each[1] == line)
        place = recording.places[recording.place_at(events.asked[[wait]])[0]]
        begins = tables.begins_stall(events)
        if begins[chosen].sum() >= 2 or idle.unit.per_step:
            times = sum(begins[wait] for wait, at, _ in found if at == line) / count
            others = len([s for s in by_line.values() if s >= by_line[line] / 10]) - 1
            facts = {"times": times, "others": others, "copy": copy}
            facts["waited"] = by_line[line] / count + hidden
            facts["call"] = events.texts[events.operator[wait] or events.name[wait]]
            if place.lines[-1:] != (line,):
                place = place._replace(library=line)
            yield Cause(id, overlap + own.total / count, place, facts)


def launching(idle: Idleness, named: float) -> Cause:
    """Return the idle time that small kernels explain. `named` is that of the pauses listed."""
    recording, events, unit = idle.recording, idle.recording.events, idle.unit
    kernels = events.length[idle.work & events.of(KERNEL)]
    each = len(kernels) / unit.counts.detail
    compiling = idle.where(lambda place: place.activity == COMPILING or place.phase == DATA)
    apart = float((idle.host * idle.exposed)[compiling].sum())
    # What is idle only because of a stall is the stall's.
    unnamed = idle.steady - max(idle.held, idle.waiting) - idle.one_off - max(named, apart)
    gaps = unit.detail - idle.busy
    long = (
        np.sum(lengths := gaps.ends - gaps.starts, where=lengths > TIME_SLICE_S)
        / unit.counts.detail
    )
    unnamed = min(unnamed, gaps.total / unit.counts.detail - float(long))
    many = (
        each * unit.counts.later >= FEWEST_LAUNCHES and not (recording.waited & unit.detail).total
    )
    small = many and np.median(kernels) < SMALL_KERNEL_S and unnamed < DISPATCH_GAP_S * each
    compiled = any(place.activity == landmarks.COMPILED for place in recording.places)
    facts = {
        "count": each,
        "median": float(np.median(kernels)) if many else 0,
        "compiled": compiled,
    }
    return Cause("small-kernels", max(unnamed, 0.0) if small else 0.0, None, facts)


def _turns(idle: Idleness) -> Iterator[Cause]:
    events = idle.recording.events
    gpus = defaultdict(list)
    for row in np.unique(events.row[idle.work]):
        gpus[events.texts[row].partition(" stream")[0]].append(row)
    busy = [events.cover(idle.work & np.isin(events.row, rows)).total for rows in gpus.values()]
    count, together = idle.unit.counts.detail, idle.unit.busy * idle.unit.counts.detail
    if len(busy) > 1 and all(name.startswith("GPU") for name in gpus):
        facts = {"gpus": list(gpus), "overlap": 1 - together / sum(busy)}
        yield Cause("turns", _on_the_path(idle, (together - max(busy)) / count), None, facts)


def _on_the_path(idle: Idleness, seconds: float) -> float:
    """Return how much of some device time the step waits for."""
    events, unit = idle.recording.events, idle.unit
    if unit.busy >= BUSY_SHARE * unit.length:
        return seconds
    waited = events.cover(events.of(WAIT)) & idle.busy & unit.detail
    return min(seconds, waited.total / unit.counts.detail)


def _float32(idle: Idleness) -> Iterator[Cause]:
    events = idle.recording.events
    # The GTX 16 cards have the version of those with tensor cores, and none.
    cards = [c for c in idle.recording.cards if c.capability >= 7 and "GTX" not in c.name]
    plain = events.matching(events.operator, _PRODUCT) & events.matching(
        events.inputs, "float32 .*"
    )
    plain = (plain | events.matching(events.name, _PLAIN_FLOAT32)) & idle.work & events.of(KERNEL)
    plain &= ~events.matching(events.name, _ON_TENSOR_CORES)
    if cards and "AMD" not in cards[0].name and plain.any():
        seconds = events.cover(plain).total / idle.unit.counts.detail
        saving = _on_the_path(idle, seconds * (1 - 1 / TENSOR_CORE_FACTOR))
        yield Cause("float32", saving, None, {"card": cards[0], "seconds": seconds})


def _least(idle: Idleness) -> float:
    return max(SMALLEST_SHARE * idle.unit.mean, 1e-9)


def causes(idle: Idleness) -> list[Cause]:
    """Return those that cost a tenth of a step or more, largest first."""
    found = [each for each in (*_loading(idle), *_pauses(idle)) if each.seconds >= _least(idle)]
    if idle.work.any():
        periodic = idle.unit.mean - idle.unit.length
        named = max(0.0, sum(each.seconds for each in found) - periodic)
        found += [launching(idle, named), *_stalls(idle), *_turns(idle), *_float32(idle)]
    return sorted((e for e in found if e.seconds >= _least(idle)), key=lambda each: -each.seconds)
