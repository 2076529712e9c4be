"""Where the time of one run went. All times are in seconds."""

from dataclasses import dataclass, field
from typing import Any

from nbgpu.analysis import tables, wording
from nbgpu.analysis.causes import Cause, causes
from nbgpu.analysis.idle import Idleness, Phase
from nbgpu.analysis.steps import Steps, Unit, unit_of
from nbgpu.analysis.verdict import HOST_BOUND, VERDICTS, judge
from nbgpu.record.recording import Cover, Recording
from nbgpu.result import Measurement, Setup

# Idle time that these explain is no fault of the code.
_UNFIT_FOR_FINDINGS = ("blind", "short", "started", "compiling", "loading", "within-line")


@dataclass(frozen=True)
class Finding:
    id: str
    text: str
    advice: str
    seconds: float  # the most that mending it can save: in a step, or in a run without steps
    source: str = ""  # of the line, or the operator, that it blames


@dataclass(frozen=True, kw_only=True)
class Trace(Measurement):
    _view = "trace"

    span: float  # of the run, or of its detailed steps if those are only a part of it
    busy: float | None  # the union of all device work in it, or None if the profiler failed
    verdict: str | None  # "device-bound", "host-bound", "launch-bound" or "copy-bound"
    headline: tuple[str, str] = field(repr=False)  # what precedes the findings, and its advice
    findings: tuple[Finding, ...]  # largest first
    steps: Steps | None
    phases: tuple[Phase, ...] = field(repr=False)
    layers: tuple[tables.Layer, ...] = field(repr=False)  # in their model's order
    operations: tuple[tables.Operation, ...] = field(repr=False)  # largest first
    lines: tuple[tables.TracedLine, ...] = field(repr=False)  # as they stand in their files
    stalls: tuple[tables.Stall, ...] = field(repr=False)  # longest first
    source: str  # where the events came from, in words
    estimated: bool = field(repr=False)  # device times come from a wait after each line
    remarks: tuple[str, ...] = field(repr=False)  # what they leave out
    _recording: Recording = field(repr=False, compare=False)
    _scope: Cover = field(repr=False, compare=False)  # the span, on the recording's clock

    @property
    def summary(self) -> str:
        """The verdict in words, or why there is none, and every finding."""
        return " ".join([self.headline[0], *(each.text for each in self.findings)])

    @property
    def advice(self) -> str:
        return " ".join([self.headline[1], *(each.advice for each in self.findings)]).strip()

    def to_dict(self) -> dict[str, Any]:
        """Return the figures and tables as plain values, for JSON."""
        names = ("span", "busy", "verdict", "summary", "advice", "source", "estimated", "remarks")
        plain = {name: getattr(self, name) for name in names}
        for name in ("findings", "phases", "layers", "operations", "lines", "stalls"):
            plain[name] = [dict(vars(row)) for row in getattr(self, name)]
        steps = self.steps and vars(self.steps) | {"detailed": list(self.steps.detailed)}
        return plain | {"steps": steps}


def _finding(cause: Cause, unit: Unit) -> Finding:
    line = cause.place and cause.place.blamed
    text, advice = wording.finding(cause, unit)
    return Finding(cause.id, text, advice, float(cause.seconds), line.source if line else "")


def analyse(recording: Recording) -> Trace:
    unit, events, scope = unit_of(recording), recording.events, recording.windows
    if unit.per_step and unit.steps and scope.total < 0.99 * recording.span:
        ends, detailed = recording.step_ends, unit.steps.detailed
        start = ends[detailed[0] - 2] if detailed[0] > 1 else unit.steps.setup
        scope = Cover([start], [ends[detailed[-1] - 1]])
    idle = Idleness(recording, unit)
    found = causes(idle)
    judged = judge(idle, found)
    if judged.id in _UNFIT_FOR_FINDINGS or not (unit.steps or idle.work.any()):
        found = []
    operations = tables.operations(events, scope)
    work = events.cover(events.on_device & scope.holds(events.asked))
    explaining = [each for each in found if each.id != "float32" or judged.id != HOST_BOUND]
    named = max((each.seconds for each in explaining), default=0.0)
    return Trace(
        span=(scope | work).total,
        busy=None if recording.blind else work.total,
        verdict=judged.id if judged.id in VERDICTS else None,
        headline=wording.headline(judged, idle, operations, named),
        findings=tuple(_finding(cause, unit) for cause in found),
        steps=unit.steps,
        phases=idle.phases(),
        layers=tables.layers(recording, unit.detail, unit.counts.detail),
        operations=operations,
        lines=tables.lines(recording),
        stalls=tables.stalls(recording, scope),
        source=recording.source,
        estimated=bool((recording.waited & scope).total),
        remarks=wording.remarks(recording, unit),
        _recording=recording,
        _scope=scope,
        setup=Setup(gpus=tuple(card.name for card in recording.cards if recording.device)),
    )
