"""What limited a run. Thin evidence gives no verdict, and a reason instead."""

from collections.abc import Sequence
from typing import NamedTuple

from nbgpu.analysis.causes import BUSY_SHARE, Cause
from nbgpu.analysis.idle import Idleness
from nbgpu.analysis.steps import cover_of
from nbgpu.frameworks.capture import COPY, HOST, RANGE
from nbgpu.frameworks.landmarks import COMPILING

VERDICTS = COPY_BOUND, DEVICE_BOUND, LAUNCH_BOUND, HOST_BOUND = (
    "copy-bound",
    "device-bound",
    "launch-bound",
    "host-bound",
)
COPY_SHARE = 0.3  # of a step, in copies that no kernel overlaps
SHORTEST_S = 1e-3
# Less than this of idleness may be one slow call, or the profiler's own start.
SHORTEST_IDLE_S, SHORTEST_SPARSE_S, FEWEST_EVENTS = 0.01, 0.05, 10
NAMED_SHARE = 0.25  # of the idle time, for one thing to explain it

_COMPILE_CALL = r"compile( .*)?|.* \(dynamo_timed\)"


class Judgement(NamedTuple):
    """`id` is one of VERDICTS, or why there is none. `seconds` is what that rests on."""

    id: str
    seconds: float = 0.0


def _compile_time(idle: Idleness) -> float:
    recording, events = idle.recording, idle.recording.events
    calls = events.cover(events.matching(events.name, _COMPILE_CALL) & events.of(HOST, RANGE))
    calls |= cover_of(recording, idle.where(lambda place: place.activity == COMPILING))
    if idle.unit.per_step:
        return (calls & idle.unit.detail).total / idle.unit.counts.detail
    return max(recording.compiling, calls.total)


def _unseen_by_waits(idle: Idleness) -> str:
    """Return why waits after each line cannot blame the host, or ""."""
    recording, events, unit = idle.recording, idle.recording.events, idle.unit
    if not unit.per_step and unit.busy >= BUSY_SHARE * (unit.length - unit.busy):
        return "overlap"
    worst = idle.pooled(idle.starved, lambda place: place.lines)
    worst = worst == worst.max()
    # A line that leaves work behind, or calls operators, may have kept the device busy meanwhile.
    uses = worst[recording.place_at(events.asked[idle.work | events.of(HOST)])].sum()
    hits = sum(count for count, chosen in zip(recording.hits, worst, strict=True) if chosen)
    unseen = (recording.load or 0) - unit.busy / unit.length  # by the driver's own figure
    return "within-line" if uses >= max(hits, 1) / 2 or unseen > NAMED_SHARE else ""


def judge(idle: Idleness, causes: Sequence[Cause]) -> Judgement:
    recording, events, unit = idle.recording, idle.recording.events, idle.unit
    whole, found = unit.length * unit.counts.steady, {each.id: each.seconds for each in causes}
    if recording.blind or not idle.work.any():
        return Judgement("blind" if recording.blind else "no-work")
    if whole < SHORTEST_S:
        return Judgement("short")
    computing = events.cover(idle.work & ~events.of(COPY)).total / unit.counts.detail
    if (copying := unit.busy - computing) >= COPY_SHARE * unit.length and copying > unit.busy / 2:
        return Judgement(COPY_BOUND, copying)
    if unit.busy >= BUSY_SHARE * unit.length:
        return Judgement(DEVICE_BOUND)

    gap = unit.length - unit.busy
    compiling = 0.0 if "compile" in found else _compile_time(idle)
    doubts = {"lost": idle.lost, "compiling": compiling, "loading": idle.one_off}
    for id, seconds in doubts.items():
        if seconds > NAMED_SHARE * gap:
            return Judgement(id, seconds)
    if idle.held > gap / 2:
        return Judgement("held", idle.held)
    longest = int(idle.starved.argmax())
    if recording.started and not unit.per_step and recording.hits[longest] <= 1:
        return Judgement("started")
    if found.get("small-kernels", 0) > gap / 2:
        return Judgement(LAUNCH_BOUND)
    many = idle.work.sum() / unit.counts.detail * unit.counts.steady >= FEWEST_EVENTS
    if whole < (SHORTEST_IDLE_S if many else SHORTEST_SPARSE_S):
        return Judgement("short")
    doubt = _unseen_by_waits(idle) if (recording.waited & unit.detail).total else ""
    return Judgement(doubt or HOST_BOUND)
