"""A trace's timeline: a lane for the host, and one for each stream."""

import numpy as np

from nbgpu.analysis.steps import stays
from nbgpu.analysis.tables import labels
from nbgpu.frameworks.capture import COPY, FILL, HOST, KERNEL, RANGE, WAIT
from nbgpu.record.recording import Cover, Events, Numbers, Recording
from nbgpu.report.blocks import BLUE, GREEN, GREY, ORANGE, SKY, Kind, Lane, Spans, Timeline

_MOST_STREAMS, _MOST_THREADS = 6, 3  # the rest share a lane
_WORKS = Kind("host works", ORANGE)
_KINDS = {
    WAIT: Kind("host waits", GREY),
    KERNEL: Kind("kernel", BLUE),
    COPY: Kind("copy", GREEN),
    FILL: Kind("fill", SKY),
}


def _by_row(events: Events, chosen: Numbers, most: int, rest: str) -> list[tuple[str, Numbers]]:
    """Split events by their rows. Beyond `most` rows, the least busy share the last."""
    rows = events.row[chosen]
    totals = np.bincount(rows, events.length[chosen])
    used = sorted(np.unique(rows).tolist(), key=lambda row: -totals[row])
    own = used if len(used) <= most else used[: most - 1]
    found = [(events.texts[row], chosen[rows == row]) for row in own]
    found.sort(key=lambda pair: events.start[pair[1]].min())
    if len(own) < len(used):
        found.append((f"{len(used) - len(own)} more {rest}", chosen[~np.isin(rows, own)]))
    return found


def _lines(recording: Recording, first: float, last: float) -> Spans:
    """Return the stays at the user's lines, with neighbours at one line joined."""
    numbers: dict[str, int] = {"": 0}
    texts = [f"{line.where}: {line.source}" if (line := p.blamed) else "" for p in recording.places]
    label = np.array([numbers.setdefault(text, len(numbers)) for text in texts])[recording.log.at]
    changes = np.flatnonzero(np.diff(label, prepend=-1))
    starts, label = stays(recording)[0][changes], label[changes]
    starts, ends = (np.clip(t, first, last) - first for t in (starts, np.append(starts[1:], last)))
    kept = (label > 0) & (ends > starts)
    return Spans(starts[kept], ends[kept], label[kept], [(text, _WORKS) for text in numbers])


def timeline(recording: Recording, scope: Cover) -> Timeline:
    events, has_lines = recording.events, any(place.lines for place in recording.places)
    found, label = labels(events)
    kinds = _KINDS | ({KERNEL: Kind("device works", BLUE)} if recording.waited.total else {})
    names = [("waiting in " * (k == WAIT) + name, kinds.get(k, _WORKS)) for name, k in found]
    shown = scope.holds(events.asked)
    first = scope.starts[0] if scope.total else 0.0
    last = max([first, *scope.ends[-1:], *events.end[shown & events.on_device].tolist()])

    def spans(chosen: Numbers) -> Spans:
        chosen = chosen[np.argsort(events.start[chosen], kind="stable")]
        starts, ends = (np.clip(t[chosen], first, last) - first for t in (events.start, events.end))
        return Spans(starts, ends, label[chosen], names)

    waits = np.flatnonzero(events.of(WAIT) & shown)
    lanes = [Lane("host", _lines(recording, first, last), spans(waits))] if has_lines else []
    calls = events.outermost(events.of(HOST) & shown)
    if not len(calls) and not has_lines:
        calls = np.flatnonzero(events.of(RANGE, WAIT) & shown)
    for number, (title, chosen) in enumerate(_by_row(events, calls, _MOST_THREADS, "threads")):
        if not np.ptp(events.row[chosen]):  # one thread
            title = ("operators" if has_lines else "host") + (f" {number + 1}" if number else "")
        own_waits = waits[np.isin(events.row[waits], np.unique(events.row[chosen]))]
        lanes.append(Lane(title, spans(chosen), None if has_lines else spans(own_waits)))
    streams = _by_row(events, np.flatnonzero(events.on_device & shown), _MOST_STREAMS, "streams")
    return Timeline(lanes + [Lane(title, spans(chosen)) for title, chosen in streams], last - first)
