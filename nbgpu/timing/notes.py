"""The notes: each is a pure rule that speaks only when the evidence is there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from nbgpu.record.wait import describe_failures
from nbgpu.timing.conditions import Conditions
from nbgpu.timing.values import Note, Timing, quartiles
from nbgpu.units import format_duration as duration
from nbgpu.units import format_size

FLOOR_FACTOR = 10  # a time means little until it is this many times the measurement's own cost
SHORTEST_ASYNC_S = 200e-6
SHORTEST_BACKLOG_S = 0.01  # on a busy host, a wait for an idle device can lose a time slice
SHORTEST_ONE_OFF_S = 1e-3
ASYNC_SHARE = 0.25  # of the total
ONE_OFF_FACTOR = 2  # first run against later ones
OUTLIER_FACTOR = 3  # one sample against the median
NOISY_SHARE = 0.10  # IQR against the median
DRIFT_SHARE = 0.10  # late samples against early ones
IDLE_LOAD = 0.5  # below this a GPU is mostly idle
SHORTEST_IDLE_S = 2.0  # NVML samples the load every 0.17 to 1 s
FEWEST_FOR_SPREAD = 5
FEWEST_FOR_DRIFT = 6


@dataclass(frozen=True)
class Evidence:
    """What was seen around a measurement, beyond the figures in its Timing."""

    wait_cost: float = 0.0  # of one wait for idle devices
    gpus: Sequence[Conditions] = ()
    seconds: float = 0.0  # of the whole measurement, with all of its runs
    started: Sequence[str] = ()  # what the timed code was the first to use
    compile_seconds: float = 0.0
    compiled: Sequence[str] = ()  # the libraries that compiled; only some say for how long
    recompiled: Sequence[Sequence[str]] = ()  # for each sample, the libraries that compiled in it
    never_ran: str | None = None  # "coroutine" or "generator", if the value is one and is unused
    other_thread: bool = False  # work kept arriving after the timed code had ended
    launch_blocking: bool = False
    followed: bool = False  # line by line, by something around the timing
    capturing: bool = False
    failures: Mapping[str, str] = field(default_factory=dict)  # library: its error
    why_not_cold: str | None = None
    why_no_events: str | None = None


def format_rate(per_second: float, unit: str) -> str:
    """Use powers of 1000, as data sheets do for rates."""
    prefixes = ["", *"kMGTP"]
    while per_second >= 999.5 and len(prefixes) > 1:
        per_second, prefixes = per_second / 1000, prefixes[1:]
    return f"{per_second:.3g} {prefixes[0]}{unit}/s"


def _capture(timing: Timing, seen: Evidence) -> str | None:
    if not seen.capturing:
        return None
    return (
        "A CUDA graph capture was open, so a wait for the GPU was skipped and this is no GPU "
        "time. Time the graph's launch instead."
    )


def _library_failed(timing: Timing, seen: Evidence) -> str | None:
    if not seen.failures:
        return None
    return f"{describe_failures(seen.failures)} Its work may be missing. Run `%gpu doctor`."


def _async(timing: Timing, seen: Evidence) -> str | None:
    unseen = timing.total - timing.returned
    shortest = max(SHORTEST_ASYNC_S, FLOOR_FACTOR * seen.wait_cost)
    if not timing.waited or unseen < ASYNC_SHARE * timing.total or unseen * timing.loops < shortest:
        return None
    return (
        f"The device worked on for {duration(unseen)} after Python returned. "
        "Call `nbgpu.synchronize()` before you read any other clock."
    )


def _backlog(timing: Timing, seen: Evidence) -> str | None:
    if timing.backlog < max(SHORTEST_BACKLOG_S, FLOOR_FACTOR * seen.wait_cost):
        return None
    return (
        "Earlier work was still running, and a plain timer could have charged it to this code. "
        "Time the code that queued it."
    )


def _is_one_off(first: float, later: float, seen: Evidence) -> bool:
    shortest = max(SHORTEST_ONE_OFF_S, FLOOR_FACTOR * seen.wait_cost)
    return first > ONE_OFF_FACTOR * later and first - later > shortest


def _first_call(timing: Timing, seen: Evidence) -> str | None:
    if timing.first is not None:
        if not _is_one_off(timing.first, timing.total, seen):
            return None
        return (
            f"The first run took {duration(timing.first - timing.total)} longer, as compiling or "
            "allocating does. It is left out; new shapes or types may pay it again."
        )
    again = "Run it again, or use `-r`, for the steady time."
    if seen.started:
        return f"This includes starting {' and '.join(seen.started)}. {again}"
    if seen.compile_seconds >= SHORTEST_ONE_OFF_S:
        return f"This includes {duration(seen.compile_seconds)} of compiling. {again}"
    if seen.compiled and not seen.compile_seconds:
        return f"This includes compiling by {' and '.join(seen.compiled)}. {again}"
    return None


def _recompiles(timing: Timing, seen: Evidence) -> str | None:
    count, samples = sum(map(bool, seen.recompiled)), len(seen.recompiled)
    if count <= samples / 2:
        return None
    libraries = " and ".join(sorted({name for names in seen.recompiled for name in names}))
    which = "every sample" if count == samples else f"{count} of {samples} samples"
    return (
        f"{libraries} compiled again in {which}, so this times the compiler. "
        "Make the compiled function once, outside the timed code, and keep its shapes the same."
    )


def _never_ran(timing: Timing, seen: Evidence) -> str | None:
    if not seen.never_ran:
        return None
    advice = "Loop over it, as `list(...)` does."
    if seen.never_ran == "coroutine":
        advice = "Await it inside `with nbgpu.timer() as t:`."
    return f"The value is a {seen.never_ran} whose body has not run, so it was not timed. {advice}"


def _other_thread(timing: Timing, seen: Evidence) -> str | None:
    if not seen.other_thread:
        return None
    return (
        "Another thread kept launching work after this code ended. The total may include some of "
        "that work and miss the rest. Join or stop the thread."
    )


def _mostly_idle(timing: Timing, seen: Evidence) -> str | None:
    loads = [gpu.load for gpu in seen.gpus if gpu.load is not None]
    if timing.trace or seen.seconds < SHORTEST_IDLE_S or len(loads) < max(len(seen.gpus), 1):
        return None
    gpu = seen.gpus[loads.index(max(loads))]
    if max(loads) >= IDLE_LOAD:
        return None
    # The driver keeps only its latest samples.
    when = f"the last {duration(gpu.sampled)}" if gpu.sampled < seen.seconds / 2 else "the time"
    return f"{gpu.label} was busy {max(loads):.0%} of {when}. `%%gputime --trace` says why."


def _launch_blocking(timing: Timing, seen: Evidence) -> str | None:
    if not seen.launch_blocking:
        return None
    return (
        "CUDA_LAUNCH_BLOCKING=1 makes Python wait for every launch, which slows real code. "
        "Unset it and restart the kernel."
    )


def _followed(timing: Timing, seen: Evidence) -> str | None:
    if not seen.followed or timing.trace:  # which allows for it
        return None
    return (
        "This includes the cost of following each line, for `%%gpumem --lines` or a trace. "
        "Time the code without that."
    )


def _shared_gpu(timing: Timing, seen: Evidence) -> str | None:
    shared = [
        f"{gpu.label} has {gpu.neighbours} other process{'es' * (gpu.neighbours > 1)}"
        if gpu.neighbours
        else f"{gpu.label} has {format_size(gpu.unlisted_memory)} in use by an unlisted job"
        for gpu in seen.gpus
        if gpu.neighbours or gpu.unlisted_memory
    ]
    if not shared:
        return None
    return f"{' and '.join(shared)}, whose work would take turns with yours. `%gpu` shows who."


def _throttled(timing: Timing, seen: Evidence) -> str | None:
    def describe(gpu: Conditions) -> str:
        now, highest = gpu.clocks_mhz
        clocks = f" at {now} of {highest} MHz" if now and highest else ""
        return f"{gpu.label} is held back{clocks} ({', '.join(gpu.slowdowns)})"

    slowed = [describe(gpu) for gpu in seen.gpus if gpu.slowdowns]
    if not slowed:
        return None
    return f"{' and '.join(slowed)}. Compare only with timings taken in the same state."


def _drift(timing: Timing, seen: Evidence) -> str | None:
    if len(timing.samples) < FEWEST_FOR_DRIFT:
        return None
    third = len(timing.samples) // 3
    early, late = timing.samples[:third], timing.samples[-third:]
    fast, slow = sorted((early, late), key=median)
    if median(slow) <= (1 + DRIFT_SHARE) * median(fast) or quartiles(slow)[0] <= quartiles(fast)[1]:
        return None
    advice = (
        "It is still warming up: run it again, or give it a longer `--budget`."
        if fast is late
        else "Look for heat, or for state that grows with each run."
    )
    return f"Samples went from {duration(median(early))} to {duration(median(late))}. {advice}"


def _noisy(timing: Timing, seen: Evidence) -> str | None:
    if len(timing.samples) < FEWEST_FOR_SPREAD or not timing.total:
        return None
    slowest, spread = max(timing.samples), (timing.iqr or 0) / timing.total
    excess = (slowest - timing.total) * timing.loops
    if slowest > OUTLIER_FACTOR * timing.total and excess > SHORTEST_ONE_OFF_S:
        return (
            f"Sample {timing.samples.index(slowest) + 1} of {len(timing.samples)} took "
            f"{duration(slowest)}, which the median hides. Look for retuning on a new shape, "
            "allocation or other load."
        )
    if spread > NOISY_SHARE and not _drift(timing, seen):
        return (
            f"The IQR is {spread:.0%} of the median, so smaller differences mean nothing. "
            "Stop other work, or raise `-n`."
        )
    return None


def _below_floor(timing: Timing, seen: Evidence) -> str | None:
    if timing.total >= FLOOR_FACTOR * timing.floor:
        return None
    advice = "Time more work at once" if timing.samples else "Use `-r` to time many runs at once"
    return f"Timing nothing at all reads {duration(timing.floor)}, too near to trust. {advice}."


def _above_bandwidth(timing: Timing, seen: Evidence) -> str | None:
    peaks = [gpu.bandwidth for gpu in seen.gpus if gpu.bandwidth]
    if not peaks or len(peaks) < len(seen.gpus) or (timing.bytes_per_second or 0) <= sum(peaks):
        return None
    advice = "Check the count" + ("" if timing.cold else ", and rule out the cache with `--cold`")
    return f"The GPU's memory moves at most {format_rate(sum(peaks), 'B')}. {advice}."


def _not_applied(timing: Timing, seen: Evidence) -> str | None:
    reasons = {"`--cold`": seen.why_not_cold, "`--events`": seen.why_no_events}
    by_reason = {why: [o for o in reasons if reasons[o] == why] for why in reasons.values() if why}
    sentences = [f"{' and '.join(names)} did nothing: {why}." for why, names in by_reason.items()]
    return " ".join([*sentences, "The rest of the timing holds."]) if sentences else None


RULES: dict[str, Callable[[Timing, Evidence], str | None]] = {
    "capture": _capture,
    "library-failed": _library_failed,
    "async": _async,
    "backlog": _backlog,
    "first-call": _first_call,
    "recompiles": _recompiles,
    "never-ran": _never_ran,
    "other-thread": _other_thread,
    "mostly-idle": _mostly_idle,
    "launch-blocking": _launch_blocking,
    "followed": _followed,
    "shared-gpu": _shared_gpu,
    "throttled": _throttled,
    "noisy": _noisy,
    "drift": _drift,
    "below-floor": _below_floor,
    "above-bandwidth": _above_bandwidth,
    "not-applied": _not_applied,
}


def annotate(timing: Timing, seen: Evidence) -> Timing:
    notes = (Note(id, text) for id, rule in RULES.items() if (text := rule(timing, seen)))
    return replace(timing, notes=tuple(notes))
