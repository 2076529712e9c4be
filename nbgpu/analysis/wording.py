"""The sentences of a trace, and the advice that suits each finding."""

import re
from collections.abc import Sequence

from nbgpu.analysis.causes import DOWNLOAD, UPLOAD, Cause
from nbgpu.analysis.idle import Idleness
from nbgpu.analysis.steps import Unit
from nbgpu.analysis.tables import Operation
from nbgpu.analysis.verdict import COPY_BOUND, DEVICE_BOUND, HOST_BOUND, Judgement
from nbgpu.frameworks.capture import COPY, HOST
from nbgpu.frameworks.landmarks import EMPTY_CACHE
from nbgpu.record.recording import Recording, Times
from nbgpu.record.stacks import Place
from nbgpu.units import format_duration as duration
from nbgpu.units import plural, quoted

_REMARKS = {
    "cupti": "CUPTI is now loaded, and launches may stay slower until the kernel restarts.",
    "no-cupti": "{} cannot see the GPU: CUPTI is missing or taken.",
    "in-use": "{} is in use already, so nbgpu left it alone.",
    "starts-cuda": "{} was left off until CUDA started, as it would have started CUDA itself.",
    "no-graphs": "{} turned XLA's CUDA graphs off, so launches cost more than they do unmeasured.",
    "gave-way": "The detail stopped early, as the code started its own profiler.",
    "failed": "{} could not record.",
    "debugger": "A debugger started during the run, so later lines were only sampled.",
    "signal": "After an exception from a signal's handler, lines were only sampled.",
    "hot": "A hot loop that touches no device was only sampled, so its hits are too few.",
    "early": "The run ended before step {}, so there is no detail.",
    "text": "{}",
}
_WAITS = (
    "The waits removed the overlap of host and device, and work that ends within its own line "
    "counts as host time. To see kernels by name, import a CUDA build of PyTorch before the cell."
)
_AGAIN = "so run it again for a verdict."
_NO_VERDICT = {
    "short": "The run is too short for a verdict: trace several steps.",
    "lost": "There is no verdict, as the profiler lost the kernels of {}.",
    "compiling": f"Compiling took {{}}, {_AGAIN}",
    "loading": f"Starting CUDA and loading kernels took {{}}, {_AGAIN}",
    "started": f"This includes starting it, {_AGAIN}",
    "held": "For {} it stood idle although work was queued, or the host was waiting for it.",
    "overlap": "There is no verdict, as without the waits its work may hide most of the host's.",
    "within-line": "There is no verdict, as the waits cannot see whether it worked within a line.",
}


def percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"


def _at(place: Place | None) -> str:
    """Name a place. In a notebook's function, the cell's own line tells which call it is."""
    if not place or not (line := place.blamed):
        return ""
    caller = place.lines[-1 if place.library else 0] if place.lines else line
    called = caller != line and (line.in_cell or place.library)
    return f", {'at' if line.file else 'in'} {line.described}" + (
        f", called from {caller.described}" if called else ""
    )


def _loader_advice(cause: Cause) -> str:
    loader = cause.facts["loader"]
    if loader is None:
        return "Make each sample cheaper, or prepare the data once beforehand."
    if not loader.workers:
        return "The DataLoader has no workers: set `num_workers`."
    slow = f"The DataLoader's {plural(loader.workers, 'worker')} cannot keep up"
    return f"{slow}: make each sample cheaper, or prepare the data once beforehand."


def _stall_advice(cause: Cause) -> str:
    if cause.id == "empty-cache":
        ours = cause.place and cause.place.activity == EMPTY_CACHE
        fix = "Remove `empty_cache()`" if ours else "Keep the memory, or use less of it"
        return f"{fix}: freeing waits for the device, and the next step allocates again."
    if cause.id == "uploads":
        if "Pinned" in cause.facts["copy"]:
            return "The memory is pinned already: add `non_blocking=True`."
        if "Pageable" in cause.facts["copy"]:
            return "Copy from pinned memory with `non_blocking=True`, or keep the data there."
        return "Upload once, before the loop."
    line = cause.place and cause.place.blamed
    if line and re.search(r"logging_nan_inf_filter|isnan\(tr_loss", line.source):
        return "Trainer reads every loss: set `logging_nan_inf_filter=False`."
    if "ynchronize" in cause.facts["call"] and not cause.facts["copy"]:
        return "Remove the wait, unless a result is needed there."
    return "Read results less often: add them up on the device."


def _words(cause: Cause, unit: Unit) -> tuple[str, str]:
    id, facts, at = cause.id, cause.facts, _at(cause.place)
    each = " a step" if unit.per_step else ""
    cost = f"{duration(cause.seconds)}{each}"
    times = facts.get("times", 0)
    if id != "data" and unit.per_step and 0 < times < 0.75 * unit.counts.later:
        cost += f" ({times:,} × {duration(cause.seconds * unit.counts.later / times)})"
    match id:
        case "data":
            return f"It waited {cost} for data{at}.", _loader_advice(cause)
        case "workers":
            text = f"The DataLoader's workers start again each epoch, which costs {cost}."
            return text, "Set `persistent_workers=True`."
        case "checkpoint":
            return f"Saving checkpoints takes {cost}{at}.", "Save less often, or less."
        case "evaluation":
            return f"Evaluation takes {cost}{at}.", "Evaluate less often, or on less data."
        case "compile":
            advice = "Keep shapes and Python values the same, and make the function only once."
            return f"It compiles again, which takes {cost}{at}.", advice
        case "host":
            if not unit.busy:
                return f"It spent {cost}{at[1:]}.", "Make that faster."
            advice = "Make that faster, or let it overlap the device's work."
            return f"The device waited {cost} for the host{at}.", advice
        case "small-kernels":
            text = (
                f"The host cannot launch {facts['count']:,.0f} small kernels{each} fast enough "
                f"(median {duration(facts['median'])}), which costs {cost}."
            )
            fuse = 'use `mode="reduce-overhead"`' if facts["compiled"] else "compile the code"
            return text, f"Launch fewer and larger ones: raise the batch size, or {fuse}."
        case "turns":
            text = f"{' and '.join(facts['gpus'])} take turns, which costs {cost}."
            return text, "Split each batch so that they work at the same time, or use one."
        case "float32":
            took = f"{duration(facts['seconds'])}{each}"
            text = (
                f"Products in float32 take {took}, without the {facts['card'].name}'s tensor cores."
            )
            if facts["card"].capability < 8:
                return text, "Use autocast with float16."
            return text, 'Use autocast with bfloat16, or `set_float32_matmul_precision("high")`.'
    what = {"reads": "for a result", "uploads": "to upload", "empty-cache": "to free memory"}[id]
    often = {0: "once", 1: "once", 2: "twice"}.get(round(times), f"{times:,.0f} times") + each
    also = f", and at {plural(facts['others'], 'more line')}" * bool(facts["others"])
    text = f"The host waits {what} {often} ({duration(facts['waited'])}){at}{also}."
    return text, _stall_advice(cause)


def finding(cause: Cause, unit: Unit) -> tuple[str, str]:
    """Return the text and the advice."""
    text, advice = _words(cause, unit)
    gain = unit.mean / max(unit.mean - cause.seconds, unit.mean / 100)
    return text, f"{advice} Up to {gain:.1f}× faster."


def _steps(unit: Unit, largest: float) -> str:
    if not (steps := unit.steps):
        return ""
    text = f"{plural(steps.count, 'step')} of {duration(steps.median)}"
    if steps.mean > 1.1 * steps.median or largest > steps.median:
        text += f" ({duration(steps.mean)} on average, with pauses)"
    apart = [f"{duration(steps.setup)} of set-up"] * (steps.setup > steps.median / 2)
    apart += [f"a first step of {duration(steps.first)}"] * (steps.first > 2 * steps.median)
    return f"{text}, after {' and '.join(apart)}. " if apart else f"{text}. "


def _most_time(idle: Idleness, weights: Times) -> str:
    sums = idle.pooled(weights * idle.where(lambda p: p.blamed), lambda place: place.blamed)
    place = idle.recording.places[int((sums * 2 + weights).argmax())]
    return f" The host spent most time ({duration(sums.max())}){_at(place)[1:]}." * bool(sums.max())


def _copy_advice(name: str) -> str:
    if re.fullmatch(UPLOAD, name) and "Pageable" in name:
        return "Keep data on the device, or copy from pinned memory while it computes."
    if re.fullmatch(f"{UPLOAD}|{DOWNLOAD}", name):
        return "Keep data on the device, or move less of it."
    return "These stay within the devices: avoid the copies, or work in place."


def headline(
    judged: Judgement, idle: Idleness, operations: Sequence[Operation], named: float
) -> tuple[str, str]:
    """Return what comes before the findings, and its advice. `named` is the largest's seconds."""
    recording, unit, steps = idle.recording, idle.unit, _steps(idle.unit, named)
    waited = bool((recording.waited & unit.detail).total)
    most = "" if named or unit.per_step else _most_time(idle, idle.host)
    if not recording.windows.total:
        return f"{steps}No step was recorded in detail.", ""
    if judged.id == "blind":
        unknown = f"The {recording.device}'s work could not be recorded: its busy time is unknown."
        return steps + unknown + most, ""
    if judged.id == "no-work" and waited:
        advice = "If the slowest line uses it, launching its small kernels is the limit."
        return f"{steps}The {recording.device} was idle at the end of every line.{most}", advice
    if judged.id == "no-work":
        return (
            f"{steps}All work ran on the host." if steps else "No device work was recorded."
        ) + most, ""

    whole = "each step" if unit.per_step else "the time"
    if not unit.per_step and unit.detail.total < 0.9 * recording.span:
        whole = f"the {duration(unit.detail.total)} that were recorded in detail"
    state = "was busy at least" if waited or idle.lost > unit.length / 100 else "was busy"
    opening = f"{steps}The {recording.device} {state} {percent(unit.busy / unit.length)} of {whole}"
    work = [each for each in operations if each.kind != HOST]
    if judged.id == COPY_BOUND:
        top = next(each for each in work if each.kind == COPY)
        most = f"{quoted(top.name)} ({top.count:,} × {duration(top.total / top.count)})"
        share = percent(judged.seconds / unit.length)
        text = f"{steps}Copies took {share} of {whole}, most of it in {most}."
        return text, "" if named else _copy_advice(top.name)
    if judged.id == DEVICE_BOUND:
        share = percent(work[0].total / sum(each.total for each in work))
        part = "" if waited else f" Its largest part is {quoted(work[0].name, 60)} ({share})."
        advice = "Give it less to do: smaller shapes or a faster algorithm."
        if work[0].name.startswith(("nccl", "rccl")):
            advice = (
                "That is communication, or a wait for a slower rank. Compare the ranks' traces."
            )
        return f"{opening}, so it is the limit.{part}", "" if named else advice
    if judged.id in _NO_VERDICT:
        why = _NO_VERDICT[judged.id].format(duration(judged.seconds))
        advice = "Look for another process on it, or a stream that waits for another."
        return f"{opening}. {why}" + most * waited, advice if judged.id == "held" else ""
    if judged.id == HOST_BOUND and not named:
        text = f"{opening}. No single cause costs a tenth of it.{_most_time(idle, idle.starved)}"
        return text, "Look at the gaps in the timeline."
    return f"{opening}.", ""


def left_out(recording: Recording) -> list[str]:
    return [_REMARKS.get(each.id, "{}").format(each.detail) for each in recording.remarks]


def remarks(recording: Recording, unit: Unit) -> tuple[str, ...]:
    found = left_out(recording)
    if 0 < recording.windows.total < 0.99 * recording.span:
        covered = f"{duration(recording.windows.total)} of {duration(recording.span)}"
        if unit.per_step and unit.steps:
            first, last = unit.steps.detailed[0], unit.steps.detailed[-1]
            covered = f"step {first}" if first == last else f"steps {first} to {last}"
            covered += " (for lines, the start too)"
        found.insert(
            0,
            f"Device times, hits, operations and stalls are from {covered}. "
            "Steps and host times are from the whole run, by sampling.",
        )
    return (*found, *[_WAITS] * bool((recording.waited & unit.detail).total))
