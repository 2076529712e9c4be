"""Puts what the sources of a run have collected on one clock, as one Recording."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgpu.frameworks.capture import CLOCK_MARK, FILL, KINDS, Capture, Remark
from nbgpu.frameworks.landmarks import COMPILED, IMPORTING
from nbgpu.record.line_waits import SOURCE as WAITS
from nbgpu.record.recording import Cover, Events, Recording, Times, Track
from nbgpu.record.stacks import NOWHERE, UNFOLLOWED, UNKNOWN, Places

if TYPE_CHECKING:
    from nbgpu.record.recorder import Recorder

Moments = Callable[[Any], Times]


def combine(captures: Sequence[tuple[Capture, float, float]], moments: Moments) -> Events:
    """Return the events that each capture's host began between two readings of our clock.

    The others, and the work that they queued, are nbgpu's own.
    """
    texts = {"": 0}
    all_labels, all_times = [np.empty((0, 5), np.int32)], [np.empty((0, 4))]
    for capture, first, last in captures:
        numbers = np.array([texts.setdefault(text, len(texts)) for text in capture.texts])
        labels = np.asarray(capture.labels).reshape(-1, 5)
        times = np.asarray(capture.times).reshape(-1, 4) + capture.offset
        queued = (labels[:, 0] <= KINDS.index(FILL)) & ~np.isnan(times[:, 2])
        asked = np.where(queued, times[:, 2], times[:, 0])
        kept = (first <= asked) & (asked <= last)
        kept &= labels[:, 1] != capture.texts.get(CLOCK_MARK, -1)
        labels = labels[kept]
        labels[:, 1:] = numbers[labels[:, 1:]]
        all_labels.append(labels)
        all_times.append(moments(times[kept]))
    return Events(list(texts), *np.concatenate(all_labels).T, *np.concatenate(all_times).T)


def _clock(
    pauses: Sequence[tuple[float, float]], began: float, ended: float
) -> tuple[Times, Times]:
    inside = [edge for each in pauses if began <= each[0] < ended for edge in each]
    readings = np.array([began, *inside, max([ended, *inside])])
    running = np.diff(readings) * (np.arange(len(readings) - 1) % 2 == 0)
    return readings, np.append(0.0, np.cumsum(running))


def _cut(times: Times, span: float, *columns: Any) -> list[Any]:
    """Keep the stays that have a length, and begin with one at 0."""
    kept = np.diff(times, append=span) > 0
    kept[-1] |= not kept.any()
    return [times[kept], *(column[kept] for column in columns)]


def _merged(followed: Track, sampled: Track, places: Places, span: float) -> Track:
    """Return the follower's track, with what the samples add: libraries, and all that it missed."""
    times = np.union1d(followed.times, sampled.times)
    pairs = np.column_stack((followed.during(times), sampled.during(times)))
    distinct, which = np.unique(pairs, axis=0, return_inverse=True)

    def merge(exact: int, sample: int) -> int:
        if exact == UNKNOWN:
            return sample
        known, seen = places[exact], places[sample]
        hidden = known.activity in (UNFOLLOWED, COMPILED, IMPORTING)
        if hidden and seen.lines[: len(known.lines)] == known.lines:
            return places.number(seen._replace(layers=known.layers))
        if (seen.lines, seen.phase) == (known.lines, known.phase):
            return places.number(known._replace(library=seen.library))
        return exact

    at = np.array([merge(*pair) for pair in distinct.tolist()])[which.ravel()]
    share = followed.share[np.searchsorted(followed.times, times, "right") - 1]
    changes = np.append(True, (np.diff(at) != 0) | (np.diff(share) != 0))
    return Track(*_cut(times[changes], span, at[changes], share[changes]))


def assemble(recorder: "Recorder", began: float, returned: float | None, ended: float) -> Recording:
    """Return the part of a recorder's facts between two readings of our clock."""
    began = ended if math.isnan(began) else began  # the code never ran
    follower, sampler, places = recorder.follower, recorder.sampler, recorder.places
    clock = _clock(recorder.pauses, began, ended)
    span = float(clock[1][-1])

    def moments(readings: Any) -> Times:
        return np.asarray(np.interp(readings, *clock))

    def cover(windows: Sequence[Any]) -> Cover:
        return Cover(*(moments([getattr(w, edge) for w in windows]) for edge in ("start", "end")))

    readings, at, costs = np.array(follower.stays).reshape(-1, 3).T
    at = at.astype(int)
    lengths = np.diff(readings, append=max(ended, readings[-1])) + 1e-12
    share = np.where(at == UNKNOWN, 1, np.clip(1 - costs / lengths, 0, 1))
    followed = Track(*_cut(moments(readings), span, at, share))
    arrivals = np.array(follower.arrivals, int)
    arrivals = arrivals[arrivals < len(at)]
    arrived = at[arrivals[readings[arrivals] >= began]]

    taken = np.array(sampler.times[:])
    paused = Cover(*np.reshape(recorder.pauses, (-1, 2)).T)
    counted = (began < taken) & (taken <= (returned or ended)) & ~paused.holds(taken)
    numbers = np.array([places.number(recorder.reader.by_statement(p)) for p in sampler.places[:]])
    samples = moments(taken[counted])
    seen = numbers[np.array(sampler.at[: len(taken)], int)[counted]]
    sampled = Track(np.append(0.0, samples), np.append(seen, NOWHERE))
    log = _merged(followed, sampled, places, span)

    windows = [each for each in recorder.windows if each.end > began]
    last = returned or ended
    captures = [
        (c, max(w.start, began), min(w.settling, w.end, last)) for w in windows for c in w.captures
    ]
    found = [capture for capture, *_ in captures]
    devices = [each.device for each in found if each.device]
    remarks = [remark for when, remark in recorder.remarks if when >= began]
    remarks += [remark for window in windows for remark in window.remarks]
    remarks += [remark for capture in found for remark in capture.remarks]
    remarks += [Remark("hot")] * any(places[each].activity == UNFOLLOWED for each in followed.at)

    def timed(facts: Callable[[Capture], Sequence[Any] | None]) -> list[Any]:
        rows = [(row.time + c.offset, row) for c in found for row in facts(c) or ()]
        rows.sort(key=lambda pair: pair[0])
        times = moments([time for time, _ in rows]).tolist()
        return [row._replace(time=time) for (_, row), time in zip(rows, times, strict=True)]

    ends = np.array(recorder.steps.ends[:])
    edges = np.append(began, ends[ends > began])
    delays = np.interp(edges, *np.reshape(recorder.steps.delays[:], (-1, 2)).T)
    used = dict.fromkeys(each.source for each in found if len(each) or each.device)
    return Recording(
        span=span,
        returned=float(moments(returned)) if returned else None,
        places=(known := tuple(places)),
        log=log,
        samples=samples,
        host=np.bincount(log.at, np.diff(log.times, append=span) * log.share, len(known)).tolist(),
        step_ends=moments(edges[1:]),
        delayed=np.minimum(np.diff(delays) / (np.diff(edges) + 1e-12), 1),
        workers_delayed=min(recorder.steps.worker_delay() / (span or 1), 1),
        step_kind=recorder.steps.kind,
        windows=cover(windows),
        waited=cover([w for w in windows if any(c.source == WAITS for c in w.captures)]),
        followed=followed,
        hits=np.bincount(arrived[arrived > 0], minlength=len(known)).tolist(),
        events=combine(captures, moments),
        allocations=timed(lambda capture: capture.allocations),
        tensors=timed(lambda capture: capture.tensors),
        layers=dict(follower.layers.types),
        source=" and ".join(used) or "Python's lines",
        device="GPU" if "GPU" in devices else next(iter(devices), None),
        blind=any(each.blind for each in found),
        cards=tuple(dict.fromkeys(card for each in found for card in each.cards)),
        remarks=tuple(dict.fromkeys(remarks)),
        clock=clock,
    )
