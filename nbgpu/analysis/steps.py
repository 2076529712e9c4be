"""A run's steps: which are steady, how long one takes unmeasured, and which were seen in detail."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nbgpu.frameworks.capture import HOST, WAIT
from nbgpu.frameworks.landmarks import DATA, FORWARD, WORKERS
from nbgpu.record.recording import Cover, Numbers, Recording, Times

STEADY_FACTOR = 1.5  # times the median; a longer step holds a pause
TRACED_FACTOR = 4  # the same for a step in detail, against those that are not
ENOUGH_PLAIN = 8  # steps outside the detail, to judge the noise by those alone
# What recording adds to an operator: in another's file, and with shapes and a follower.
PROFILER_S, FOLLOWED_S = 1.5e-6, 3e-6


@dataclass(frozen=True)
class Steps:
    count: int
    median: float  # of the steady steps, without the cost of measuring
    first: float
    setup: float  # before the first
    detailed: range  # the steps that were recorded in detail, counted from 1
    mean: float  # of all after the warm-up, with their pauses
    times: tuple[float, ...] = field(repr=False)  # of each
    steady: tuple[float, ...] = field(repr=False)  # of the steady ones, in order
    delays: tuple[float, ...] = field(repr=False)  # how long each of those waited for a CPU core
    worker_delay: float = field(repr=False)  # and how long a library's thread did, on average
    overhead: float = field(repr=False)  # the cost of measuring that was taken off one of those
    busy: float = field(repr=False)  # the device's time in a step, or 0 if that is unknown


class Counts(NamedTuple):
    """How many units each of a Unit's covers holds."""

    detail: int
    steady: int
    later: int


class Unit(NamedTuple):
    """What the figures are for: a steady step or, if none was seen in detail, the whole run."""

    steps: Steps | None
    per_step: bool
    detail: Cover  # the units whose events count
    steady: Cover  # all steady ones
    later: Cover  # all after the warm-up
    counts: Counts
    busy: float  # the device's time in one
    length: float  # of a steady one, as it runs unmeasured
    mean: float  # with the pauses of the others


def stays(recording: Recording) -> tuple[Times, Times]:
    """Return when each stay of the log began and ended."""
    return recording.log.times, np.append(recording.log.times[1:], recording.span)


def cover_of(recording: Recording, places: Numbers) -> Cover:
    """Return when the run was at the places that are marked True."""
    starts, ends = stays(recording)
    chosen = np.asarray(places, bool)[recording.log.at]
    return Cover(starts[chosen], ends[chosen])


def _measuring(recording: Recording, starts: Times, ends: Times) -> Times:
    """Return how much of each interval went to the follower and the profiler."""
    events, (began, ended) = recording.events, stays(recording)
    total = np.append(0, np.cumsum((ended - began) * (1 - recording.log.share)))
    edges, operators = np.append(began, recording.span), np.sort(events.start[events.of(HOST)])
    cost = FOLLOWED_S if len(recording.followed.times) > 1 else PROFILER_S
    before, after = (
        np.interp(each, edges, total) + cost * np.searchsorted(operators, each)
        for each in (starts, ends)
    )
    return np.asarray(np.minimum(after - before, ends - starts))


def _busy(recording: Recording, detail: Cover) -> float:
    events = recording.events
    return events.cover(events.on_device & detail.holds(events.asked)).total


def _setup(recording: Recording) -> float:
    """Step 1 begins with its first batch or model call, or else at a line that comes again."""
    log, ends, places = recording.log, recording.step_ends, recording.places
    first = log.times < ends[0]
    again = {places[each].lines for each in np.unique(log.at[~first & (log.times < ends[-1])])}
    in_phase = [place.phase in (DATA, FORWARD) and not place.activity for place in places]
    for begins in (in_phase, [bool(place.lines) and place.lines in again for place in places]):
        if (found := first & np.array(begins)[log.at]).any():
            return float(log.times[found.argmax()])
    return 0.0


def _finished(recording: Recording, detailed: range) -> Times:
    """Return when each step had ended, also on the device.

    A host that never waits runs ahead of it. So the other steps get the work of the detailed ones.
    """
    events, ends = recording.events, recording.step_ends.copy()
    step = np.searchsorted(ends, events.asked)
    work = events.on_device & (step < len(ends))
    np.maximum.at(ends, step[work], events.end[work])
    each, known = 0.0, detailed[detailed.start == 0 :]  # the first has the set-up's work too
    if known and len(np.intersect1d(step[events.of(WAIT)], known)) < len(known):
        each = events.cover(work & np.isin(step, known)).total / len(known)
        each = min(each, (recording.span - ends[0]) / (len(ends) - 1))
    queued = each * np.cumsum(~np.isin(np.arange(len(ends)), detailed))
    return np.asarray(np.maximum.accumulate(ends - queued) + queued)


def _last_run(chosen: Numbers) -> range:
    """Return the last indices in a row that are marked True."""
    found = np.flatnonzero(chosen)
    breaks = np.flatnonzero(np.diff(found) > 1)
    first = breaks[-1] + 1 if len(breaks) else 0
    return range(found[first], found[-1] + 1) if len(found) else range(0)


def _whole_run(recording: Recording, steps: Steps | None) -> Unit:
    windows = recording.windows
    busy = _busy(recording, windows)
    # Waits after each line keep the host and the device apart, which no sum can undo.
    cost = (
        0 if recording.waited.total else _measuring(recording, windows.starts, windows.ends).sum()
    )
    length = max(windows.total - float(cost), busy)
    return Unit(steps, False, windows, windows, windows, Counts(1, 1, 1), busy, length, length)


def unit_of(recording: Recording) -> Unit:
    ends, count = recording.step_ends, len(recording.step_ends)
    if count < 1 + (recording.step_kind == FORWARD):
        return _whole_run(recording, None)
    starts = np.append(setup := _setup(recording), ends[:-1])
    in_detail = recording.windows.within(starts, ends)
    traced, later = in_detail > 0, np.arange(count) >= min(1, count - 1)
    detailed = _last_run(in_detail > 0.99 * (ends - starts))
    times = np.diff(_finished(recording, detailed), prepend=setup)
    times = np.maximum(times - (measuring := _measuring(recording, starts, ends)), 0)

    plain = later & ~traced
    typical = np.median(times[plain if plain.sum() >= 3 else later])
    longest = typical * np.where(traced & plain.any(), TRACED_FACTOR, STEADY_FACTOR)
    # Workers hand over their batches in bursts, so a step that waits for data is no exception.
    loading = [place.phase == DATA and place.activity != WORKERS for place in recording.places]
    steady = later & (
        times - cover_of(recording, np.array(loading)).within(starts, ends) <= longest
    )
    later[1:2] &= steady[1:2]  # the second step may still be warming up

    detail = np.isin(np.arange(count), detailed) & steady
    if not detail.any() and (known := detailed[detailed.start == 0 :]):
        # Following can make a small step many times longer, and leaves its device work as it is.
        best = min(known, key=times.__getitem__)
        detail[best] = _busy(recording, Cover([starts[best]], [ends[best]])) <= typical
    if detail.sum() > 1 and detail[detailed.start]:
        detail[detailed.start] = False  # it began with an idle device, and a new profiler
    covers = [Cover(starts[each], ends[each]) for each in (detail, steady, later)]
    busy = _busy(recording, covers[0]) / max(1, int(detail.sum()))
    reference = times[steady & plain if (steady & plain).sum() >= 2 else steady]
    # A host that runs ahead ends its steps sooner than the device does.
    length = max(float(reference.mean()), busy)
    mean = max(float(np.where(steady & traced, reference.mean(), times)[later].mean()), length)
    median = float(np.median(reference))
    compared = steady & plain if (steady & plain).sum() >= ENOUGH_PLAIN else steady
    delays = times * (recording.delayed if len(recording.delayed) else 0)
    steps = Steps(
        count=count,
        median=max(median, busy) if median > length / STEADY_FACTOR else length,
        first=float(times[0]),
        setup=setup,
        detailed=range(detailed.start + 1, detailed.stop + 1),
        mean=mean,
        times=tuple(times.tolist()),
        steady=tuple(times[compared].tolist()),
        delays=tuple(delays[compared].tolist()),
        worker_delay=recording.workers_delayed * float(times[compared].mean()),
        overhead=float(measuring[compared].mean()),
        busy=busy,
    )
    if not detail.any():
        return _whole_run(recording, steps)
    counts = Counts(int(detail.sum()), int(steady.sum()), int(later.sum()))
    return Unit(steps, True, covers[0], covers[1], covers[2], counts, busy, length, mean)
