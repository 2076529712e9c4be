"""Runs side by side, each set against the first."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from nbgpu.analysis.trace import Finding, Trace
from nbgpu.errors import UsageError
from nbgpu.memory.change import MemoryChange
from nbgpu.memory.tracker import MemoryTracker
from nbgpu.record import files
from nbgpu.result import Result, view
from nbgpu.runs import noise, saving
from nbgpu.runs.differences import Difference, Profile, between, only_in, peak_parts
from nbgpu.timing import recent
from nbgpu.timing.values import Timing
from nbgpu.units import did_you_mean, plain

_COLUMNS = ("total", "iqr", "returned", "first", "loops", "runs", "cold", "device")
_RATES = ("bytes_per_second", "flops_per_second")


class Run(NamedTuple):
    name: str
    timing: Timing | None
    memory: MemoryChange | None

    @property
    def trace(self) -> Trace | None:
        return self.timing.trace if self.timing else None

    @property
    def facts(self) -> dict[str, str]:
        facts = self.memory.setup.facts if self.memory else {}
        if timing := self.timing:
            facts |= timing.setup.facts
            facts |= {"traced": str(bool(timing.trace)), "L2 flushed": str(timing.cold)}
        return facts


class Fact(NamedTuple):
    """Something other than their figures in which the runs differ."""

    name: str
    values: tuple[str, ...]  # of each run


@dataclass(frozen=True)
class Comparison(Result):
    _view = "comparison"

    runs: tuple[Run, ...] = field(repr=False)
    failed: tuple[tuple[str, str], ...] = ()  # each name whose last timing failed, and the error
    context: tuple[Fact, ...] = ()
    differences: tuple[Difference, ...] = field(default=(), repr=False)  # of two; largest first
    went: tuple[Finding, ...] = ()  # the findings that only the first of two runs has
    came: tuple[Finding, ...] = ()

    @property
    def timings(self) -> tuple[Timing, ...]:
        """Empty, as are the figures of time, unless every run was timed."""
        found = tuple(run.timing for run in self.runs if run.timing)
        return found if len(found) == len(self.runs) else ()

    @property
    def peaks(self) -> tuple[int, ...]:
        """In bytes. Empty unless every run has one."""
        found = [run.memory.peak for run in self.runs if run.memory]
        known = tuple(peak for peak in found if peak is not None)
        return known if len(known) == len(self.runs) else ()

    @property
    def per_step(self) -> bool:
        """Whether the times are those of a steady step, which needs steps in every run."""
        return all(run.trace and run.trace.steps for run in self.runs)

    @cached_property
    def times(self) -> tuple[noise.Time, ...]:
        steps = [run.trace.steps for run in self.runs if run.trace and run.trace.steps]
        if self.per_step:
            return tuple(map(noise.of_steps, steps))
        return tuple(map(noise.of_run, self.timings))

    @property
    def speedups(self) -> tuple[float, ...]:
        # A coarse clock can read 0 for a very short run.
        medians = [max(time.median, 1e-9) for time in self.times]
        return tuple(medians[0] / median for median in medians)

    @property
    def within_noise(self) -> tuple[bool | None, ...]:
        times = self.times
        return tuple(noise.within_noise(times[0], time) for time in times)

    @property
    def summary(self) -> str:
        """What the second of two runs changed, in words. Empty for any other number of runs."""
        return str(view("comparison").summary(self))

    def to_records(self) -> list[dict[str, Any]]:
        """Return a flat row for each name, for `pandas.DataFrame`. A failed one has an `error`."""
        rows: list[dict[str, Any]] = [{"name": run.name} for run in self.runs]
        figures = zip(self.timings, self.times, self.speedups, self.within_noise, strict=True)
        for row, (timing, time, speedup, same) in zip(rows, figures, strict=False):
            row |= {column: getattr(timing, column) for column in (*_COLUMNS, *_RATES)}
            row |= {"samples": len(time.samples), "speedup": speedup, "within_noise": same}
            row |= {"notes": ", ".join(note.id for note in timing.notes)}
            row |= {"step": time.median if self.per_step else None}
        for row, run in zip(rows, self.runs, strict=True):
            row |= {"peak": run.memory.peak if run.memory else None, "error": None}
        return rows + [dict.fromkeys(rows[0]) | {"name": n, "error": e} for n, e in self.failed]

    def save(self, path: files.PathLike) -> None:
        """Write a page (.html), or the plot in the format that the name ends in, such as .pdf.

        Raises UsageError if the format is unknown or the file cannot be written.
        """
        if files.is_page(path):
            return saving.save_page(self, path)
        if not self.timings:
            raise UsageError("Only times have a plot. Give a name that ends in .html.")
        view("comparison_plot").save(self, path)


def _context(runs: Sequence[Run], profiles: Sequence[Profile]) -> Iterator[Fact]:
    """What is unknown of a run is no difference."""
    facts = [run.facts for run in runs]
    if profiles:
        batches = [profile.batches() for profile in profiles]
        # Where the batches vary, as padded text does, two runs may see other ones by chance.
        shared = set(batches[0]).intersection(*batches)
        for own, profile, shapes in zip(facts, profiles, batches, strict=True):
            own["dtype"] = profile.dtype() or ""
            own["batch shape"] = "" if shared else ", ".join(shapes[:3])
    for name in dict.fromkeys(name for own in facts for name in own):
        values = tuple(own.get(name, "") for own in facts)
        if len(set(values) - {""}) > 1:
            yield Fact(name, values)


def of_runs(runs: Sequence[Run], failed: Sequence[tuple[str, str]] = ()) -> Comparison:
    traces = [run.trace for run in runs if run.trace]
    profiles = list(map(Profile, traces)) if len(traces) == len(runs) else []
    found = Comparison(tuple(runs), tuple(failed), tuple(_context(runs, profiles)))
    if not (found.timings or found.peaks):
        raise UsageError("These have nothing to compare: each needs a time, or each a peak.")
    differences: list[Difference] = []
    if len(profiles) == 2:
        found = replace(found, went=only_in(*traces), came=only_in(*traces[::-1]))
        # A step of one cannot be set against all of the other.
        if all(profile.per_step == found.per_step for profile in profiles):
            differences += between(*(profile.parts() for profile in profiles))
    if len(found.peaks) == 2:
        differences += between(*(peak_parts(run.memory) for run in runs if run.memory))
    return replace(found, differences=tuple(differences))


def _run(result: object, name: str) -> Run:
    if isinstance(result, MemoryChange | MemoryTracker):
        return Run(name, None, result.result if isinstance(result, MemoryTracker) else result)
    if isinstance(result, Trace):
        span, device = result._recording.span, result._recording.device or "CPU"
        figures: dict[str, Any] = {"total": span, "returned": span, "backlog": 0.0}
        result = Timing(**figures, device=device, trace=result, setup=result.setup, name=name)
    if not isinstance(result, Timing):
        raise UsageError(
            f"Cannot compare this {type(result).__name__}. "
            "Give timings, traces or results of `%%gpumem`, or their names or files."
        )
    return Run(name, result, result.memory)


def _file(path: files.PathLike, names: Sequence[str]) -> object:
    a_name = isinstance(path, str) and ".json" not in path and os.sep not in path
    if a_name and not os.path.exists(path):
        advice = did_you_mean(str(path), names) if names else "Name one with `--name LABEL`."
        raise UsageError(f"No timing or file is named {path!r}. {plain(advice)}")
    return saving.load(path)


def compare(*runs: object) -> Comparison:
    """Set runs against the first, and explain the difference if there are two.

    Each is a result, a timing's name, or the path of a saved run or of a profiler's trace. With
    none, all named timings are compared. Raises UsageError for what is none of these.
    """
    named = recent.named()
    if not (runs or named):
        raise UsageError("No timing has a name yet. Add `--name LABEL` to `%%gputime` first.")
    paths = [each for each in runs if isinstance(each, str | os.PathLike)]
    short = len({Path(each).name for each in paths}) == len(paths)
    found, failed = [], []
    for number, given in enumerate(runs or named, start=1):
        if isinstance(given, str) and given in named:
            if isinstance(timing := named[given], str):
                failed.append((given, timing))
            else:
                found.append(_run(timing, given))
        elif isinstance(given, str | os.PathLike):
            found.append(_run(_file(given, list(named)), Path(given).name if short else str(given)))
        else:
            found.append(_run(given, getattr(given, "name", None) or f"run {number}"))
    if not found:
        errors = ", ".join(f"{name!r} with {error}" for name, error in failed)
        raise UsageError(f"The last timing of each name failed: {errors}. Time the code again.")
    return of_runs(found, failed)
