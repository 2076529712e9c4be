"""Makes a recording of another profiler's events, which has operators where ours has lines."""

import numpy as np

from nbgpu.frameworks.capture import HOST, RANGE, WAIT, Capture
from nbgpu.frameworks.chrome_trace import BACKWARD_NODE
from nbgpu.frameworks.landmarks import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, Loader
from nbgpu.record.assembly import combine
from nbgpu.record.recording import Cover, Events, Recording, Track
from nbgpu.record.source import Line
from nbgpu.record.stacks import NOWHERE, Place, Places

_STEP, _PROFILER_STEP = r"Optimizer\.step#.*", r"ProfilerStep#\d+"
_LOADER, _NO_WORKERS = r"enumerate\(DataLoader\)#.*", r".*#_SingleProcessDataLoaderIter.*"


def _phases(events: Events) -> dict[str, Cover]:
    """Return the phases, of which a later one overrides an earlier one."""
    nodes = events.matching(events.name, BACKWARD_NODE)
    passes = []
    # A pass lasts from its first operator to its last, with none of the other pass between.
    origins = np.sort(events.origin[~np.isnan(events.origin)])
    for own, other in ((origins, events.start[nodes]), (np.sort(events.start[nodes]), origins)):
        joined = np.diff(np.searchsorted(np.sort(other), own)) == 0
        passes.append(Cover(own[:-1][joined], own[1:][joined]))
    return {
        OPTIMIZER: events.cover(events.matching(events.name, r"Optimizer\..*")),
        FORWARD: passes[0],
        BACKWARD: passes[1] | events.cover(nodes),
        DATA: events.cover(events.matching(events.name, _LOADER)),
    }


def _track(events: Events, span: float, places: Places) -> Track:
    """At each moment, the outermost operator that is running, or else the innermost range."""
    calls = events.outermost(events.of(HOST, WAIT))
    ranges = np.flatnonzero(events.of(RANGE) & ~events.matching(events.name, _PROFILER_STEP))
    named, phases = np.append(ranges, calls), _phases(events)
    edges = [edge for cover in phases.values() for edge in (cover.starts, cover.ends)]
    times = np.unique(np.concatenate([events.start[named], events.end[named], np.zeros(1), *edges]))
    times = times[(times < span) | (times == 0)]
    name, phase = np.zeros(len(times), int), np.full(len(times), len(phases))
    for group in (ranges, calls):
        group = group[np.argsort(-events.length[group])]
        firsts, lasts = (
            np.searchsorted(times, t[group]).tolist() for t in (events.start, events.end)
        )
        for first, last, each in zip(firsts, lasts, events.name[group].tolist(), strict=True):
            name[first:last] = each
    middles = (times + np.append(times[1:], span)) / 2
    for number, cover in enumerate(phases.values()):
        phase[cover.holds(middles)] = number
    loader = Loader(0, False) if events.matching(events.name, _NO_WORKERS).any() else None

    def place(name: int, number: int) -> int:
        phase = [*phases, OTHER][number]
        line = Line("", 0, events.texts[name]) if name and phase != DATA else None
        return places.number(Place((), line, phase, loader=loader if phase == DATA else None))

    distinct, which = np.unique(name * 8 + phase, return_inverse=True)
    at = np.array([place(*divmod(each, 8)) for each in distinct.tolist()] or [NOWHERE])[which]
    return Track(times, at, np.ones(len(times)))


def from_profiler(capture: Capture, name: str) -> Recording:
    times = np.asarray(capture.times).reshape(-1, 4)[:, :2]
    span, capture.offset = float(np.ptp(times)), -times.min()
    events = combine([(capture, -np.inf, np.inf)], np.asarray)
    models = ", ".join(sorted({card.name for card in capture.cards if card.name}))
    log = _track(events, span, places := Places())
    # The profiler's own steps are surer, as a model may have several optimizers.
    ends, kind = events.matching(events.name, _PROFILER_STEP) & events.of(RANGE), "manual"
    if ends.sum() < 3:
        ends, kind = events.matching(events.name, _STEP), OPTIMIZER
        ends &= events.name == events.name[np.argmax(events.end * ends)]
    return Recording(
        span=span,
        places=tuple(places),
        log=log,
        host=np.bincount(log.at, np.diff(log.times, append=span), len(places)).tolist(),
        hits=[0] * len(places),
        step_ends=np.unique(events.end[ends]) if ends.sum() >= 3 else np.zeros(0),
        step_kind=kind,
        windows=Cover([0.0], [span]),
        events=events,
        source=f"{name} ({models})" if models and events.on_device.any() else name,
        device=capture.device or ("JAX device" if events.on_device.any() else None),
        blind=capture.blind,
        cards=tuple(dict.fromkeys(capture.cards)),
        remarks=tuple(capture.remarks),
    )
