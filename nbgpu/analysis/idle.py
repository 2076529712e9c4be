"""Why the device stood idle: what the host was doing meanwhile, in a step as it runs unmeasured.

The detailed steps say which places launch work, and how much of a pause the device's work hides.
The samples of all steps say how long the host stays at each.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from nbgpu.analysis.steps import Unit, stays
from nbgpu.frameworks.capture import CPU_DEVICE, HOST, LOST, ONE_OFF, WAIT
from nbgpu.frameworks.landmarks import BACKWARD, CHECKPOINT, COMPILING, DATA, OTHER, PHASES
from nbgpu.record.recording import Cover, Numbers, Recording, Times
from nbgpu.record.stacks import Place

LAUNCH_LATENCY_S = 100e-6  # queued work that has not started by then is being held back
TIME_SLICE_S = 0.04  # a busy host keeps a thread waiting for less than this
LAUNCHING_S = 50e-6  # of the host's time on either side of a launch belongs to it
LAUNCHING_SHARE = 0.1  # of a line's time, for it to count as one that launches work
DISPATCH_GAP_S = 1e-3  # Python and a framework need less than this from one launch to the next
SET_UP_S = 0.2  # a call that takes this long with the device idle is starting CUDA or a library
SLACK = 1.05  # by which the host's time may exceed a step's, before it is scaled to fit
SEEN_SHARE = 0.3  # of a pause's usual time, for the detailed steps to tell how much of it is hidden

_SET_UP_CALL = r"(cuda|cu|hip)(Malloc|Free|HostAlloc|DeviceGet|Module|Library|StreamCreate)\w*"


@dataclass(frozen=True)
class Phase:
    """Seconds in a steady step. `idle` is the device's, while the host was in this phase."""

    name: str
    host: float
    device: float | None
    idle: float | None


def _launching(recording: Recording) -> Cover:
    """Return when the host was launching work. With no device, any operator is such work."""
    events = recording.events
    calls = events.outermost(events.of(HOST))
    queued = np.sort(events.asked[events.on_device])
    if len(queued):
        before, after = (np.searchsorted(queued, t[calls]) for t in (events.start, events.end))
        calls = calls[(after > before) | ~np.isnan(events.origin[calls])]
    return events.cover(calls) | Cover(queued - LAUNCHING_S, queued + LAUNCHING_S)


class Idleness:
    """Arrays have an entry for each place. All figures are seconds in one unit."""

    def __init__(self, recording: Recording, unit: Unit) -> None:
        self.recording, self.unit = recording, unit
        events, detail, count = recording.events, unit.detail, unit.counts.detail
        self.work = events.on_device & detail.holds(events.asked)
        self.busy = events.cover(events.on_device)
        idle, lost = detail - self.busy, events.cover(events.of(LOST))
        self.lost = (idle & lost).total / count
        idle -= lost
        starting = events.matching(events.name, _SET_UP_CALL) & (events.length > SET_UP_S)
        self.set_up = idle & events.cover(events.of(ONE_OFF) | starting)
        self.one_off = self.set_up.total / count
        idle -= self.set_up
        work = events.on_device
        latency = TIME_SLICE_S if recording.device == CPU_DEVICE else LAUNCH_LATENCY_S
        blocked = Cover(events.asked[work] + latency, events.end[work])
        blocked |= events.cover(events.of(WAIT))
        self.held = (idle & blocked).total / count  # with work queued, or the host waiting
        self.steady = max(0.0, unit.length - unit.busy - self.lost)
        self.total = max(0.0, unit.mean - unit.busy - self.lost)  # with the pauses of other steps

        self.in_detail = self.by_place(detail, gross=True) / count
        self.starved = self.by_place(idle - blocked, gross=True) / count
        self.host = self.by_place(unit.steady) / unit.counts.steady
        self.host *= min(1.0, unit.length / (self.host.sum() or 1))
        self.host_later = self.by_place(unit.later) / unit.counts.later
        self.host_later *= min(1.0, SLACK * unit.mean / (self.host_later.sum() or 1))
        self.pauses = self._pauses()
        self.exposed = self._exposed()
        self.waiting, self.hidden_waiting = self._waiting()

    def by_place(self, cover: Cover, *, gross: bool = False) -> Times:
        """Return the host's time at each place. Only `gross` time includes nbgpu's own."""
        log = self.recording.log
        seconds = cover.within(*stays(self.recording)) * (1 if gross else log.share)
        return np.bincount(log.at, seconds, len(self.recording.places)).astype(float)

    def where(self, test: Callable[[Place], object]) -> Numbers:
        return np.array([bool(test(place)) for place in self.recording.places])

    def pooled(self, values: Times, key: Callable[[Place], Hashable]) -> Times:
        """Return for each place the sum over all places with its key."""
        numbers: dict[Hashable, int] = {}
        group = [numbers.setdefault(key(place), len(numbers)) for place in self.recording.places]
        return np.asarray(np.bincount(group, values)[group], float)

    def _pauses(self) -> Numbers:
        """Return which places launch nothing."""
        recording, events, count = self.recording, self.recording.events, self.unit.counts.detail
        active = self.by_place(_launching(recording) & self.unit.detail, gross=True) / count
        at = recording.place_at(events.asked[self.work])
        launches = np.bincount(at, minlength=len(recording.places)) / count
        seen, active, launches = (
            self.pooled(each, lambda place: (place.blamed, place.phase))
            for each in (self.in_detail, active, launches)
        )
        # The mean cost of a line's launch is proof against a host that pauses now and then.
        quiet = (active <= LAUNCHING_SHARE * seen) & (seen >= DISPATCH_GAP_S * launches)
        # Of a model's own code, only the operators can tell that it pauses.
        known = self.where(lambda place: place.phase == OTHER) | (seen > 0) & events.of(HOST).any()
        known &= self.where(lambda place: place.phase != BACKWARD)  # another thread may run it
        apart = self.where(
            lambda place: place.phase == DATA or place.activity in (CHECKPOINT, COMPILING)
        )
        return np.asarray(quiet & known | apart)

    def _exposed(self) -> Times:
        """Return the share of the time at each place for which the device waits."""
        starved, seen, usual = (
            self.pooled(each, lambda p: (p.activity, DATA if p.phase == DATA else p.blamed))
            for each in (self.starved, self.in_detail, self.host_later)
        )
        return np.where(seen > SEEN_SHARE * usual, starved / np.maximum(seen, 1e-12), 1.0)

    def _waiting(self) -> tuple[float, Times]:
        """Return the host's wait for the device in a steady unit, and what the detail hides of it.

        A followed host is slower, so it comes to its stalls later than the samples say it does.
        """
        events, unit = self.recording.events, self.unit
        waits = events.cover(events.of(WAIT)) & unit.detail
        own = self.by_place(waits, gross=True) / unit.counts.detail
        waited, seen, usual = (
            self.pooled(each, lambda place: place.blamed)
            for each in (own, self.in_detail, self.host)
        )
        more = np.where(waited > SEEN_SHARE * seen, np.maximum(usual - seen, 0), 0)
        hidden = more * own / np.maximum(waited, 1e-12)
        return float(own.sum() + hidden.sum()), hidden

    def cost(self, chosen: Numbers) -> float:
        """Return how long the device waits for some pauses, in a step on average."""
        return min(float((self.host_later * self.exposed)[chosen].sum()), self.total)

    def phases(self) -> tuple[Phase, ...]:
        recording, events, unit = self.recording, self.recording.events, self.unit
        phase = np.array([PHASES.index(place.phase) for place in recording.places])
        at = phase[recording.place_at(events.asked[self.work])]
        host = np.bincount(phase, self.host, len(PHASES))
        device = np.bincount(at, events.length[self.work], len(PHASES)) / unit.counts.detail
        unused = np.bincount(phase, self.by_place(unit.detail - self.busy, gross=True), len(PHASES))
        idle = host * unused / np.maximum(np.bincount(phase, self.in_detail, len(PHASES)), 1e-12)
        idle = np.minimum(idle * self.steady / (idle.sum() or 1), host)
        if not unit.steps and not host[:-1].any():
            return ()
        known = self.work.any() and not recording.blind
        return tuple(
            Phase(name, on_host, *(others if known else (None, None)))
            for name, on_host, *others in zip(
                PHASES, host.tolist(), device.tolist(), idle.tolist(), strict=True
            )
        )
