"""Traces in files, in Chrome's trace format."""

import gzip
import json
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nbgpu.errors import UnavailableError, UsageError
from nbgpu.frameworks import chrome_trace
from nbgpu.frameworks.capture import FILL, KINDS, Capture, Card, Remark
from nbgpu.frameworks.landmarks import Loader
from nbgpu.record.assembly import combine
from nbgpu.record.imported import from_profiler
from nbgpu.record.recording import Cover, Events, Recording, Track
from nbgpu.record.source import Line
from nbgpu.record.stacks import Place
from nbgpu.units import MIB, format_size

LARGEST_FILE = 512 * MIB  # unpacked; PyTorch writes more than a million events in this much

_GZIP = b"\x1f\x8b"
_WANTED = "Give a file from `export_chrome_trace` of PyTorch's profiler, or from `trace.save`."


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A trace needs the path of a file, not this {type(path).__name__}.")
    return Path(os.path.expanduser(path))


def _too_large(path: Path) -> UsageError:
    limit = format_size(LARGEST_FILE)
    return UsageError(f"{path} is larger than {limit} when unpacked. Profile fewer steps.")


def _read(path: Path) -> str:
    with path.open("rb") as raw:
        if os.fstat(raw.fileno()).st_size > LARGEST_FILE:
            raise _too_large(path)
        file = gzip.open(raw) if raw.peek(2).startswith(_GZIP) else raw  # noqa: SIM115
        data = bytearray()
        while piece := file.read(16 * MIB):
            data += piece
            if len(data) > LARGEST_FILE:
                raise _too_large(path)
    text = data.decode(json.detect_encoding(data), errors="replace")
    if not text[:1000].lstrip().startswith(("{", "[")):
        raise UsageError(f"{path} is {'no JSON file' if text else 'empty'}. {_WANTED}")
    if not text[-1000:].rstrip().endswith(("}", "]")):
        raise EOFError  # without the time to parse all that comes before
    return text


def _from_first_format(events: Events, saved: dict[str, Any]) -> Recording:
    """Read what `trace.save` wrote before files had a version: lines, and no samples or steps."""
    context, span = saved["context"], saved["context"]["span"]
    stacks = zip(saved["callers"], saved["lines"], strict=True)
    places = [Place(tuple(Line(*row) for row in (*callers, line))) for callers, line in stacks]
    times = np.minimum(saved["times"], span)
    log = Track(times, np.array(saved["running"], int) + 1, np.ones(len(times)))
    return Recording(
        **{n: context[n] for n in ("span", "returned", "source", "device", "blind", "started")},
        **{name: context[name] for name in ("compiling", "load")},
        places=[Place(), *places],
        log=log,
        host=[0.0, *saved["host"]],
        hits=[0, *saved["hits"]],
        windows=Cover([0.0], [span]),
        waited=Cover([0.0], [span * context["estimated"]]),
        events=events,
        remarks=[Remark("text", text) for text in context["remarks"]],
    )


def _from_nbgpu(capture: Capture, saved: dict[str, Any]) -> Recording:
    events = combine([(capture, -math.inf, math.inf)], np.asarray)
    if "format" not in saved:
        return _from_first_format(events, saved)
    facts = dict(saved["recording"])
    lines = [Line(*row) for row in facts.pop("lines")]

    def place(own: list[int], library: int | None, *rest: Any) -> Place:
        phase, activity, loader, layers = rest
        stack, below = tuple(lines[n] for n in own), None if library is None else lines[library]
        return Place(stack, below, phase, activity, loader and Loader(*loader), tuple(layers))

    facts["places"] = [place(*row) for row in facts["places"]]
    facts["cards"] = [Card(*row) for row in facts["cards"]]
    facts["remarks"] = [Remark(*row) for row in facts["remarks"]]
    facts |= {name: Track(*map(np.array, facts[name])) for name in ("log", "followed")}
    facts |= {name: Cover(*facts[name]) for name in ("windows", "waited")}
    facts |= {name: np.array(facts[name], float) for name in ("samples", "step_ends")}
    return Recording(**facts, events=events)


def _read_jax(file: Path, capture: Capture) -> None:
    try:
        from jax.profiler import ProfileData
    except ImportError:
        raise UnavailableError(f"{file} is in JAX's format. Install `jax` to read it.") from None
    from nbgpu.frameworks.jax import profiler

    if file.stat().st_size > LARGEST_FILE:
        raise _too_large(file)
    try:
        profiler.read(capture, ProfileData.from_file(str(file)), {})
    except RuntimeError:
        raise ValueError("JAX cannot read it") from None


def _jax_file(path: Path) -> Path | None:
    """JAX writes a folder, with a file for Perfetto beside the one that has all facts."""
    if path.is_dir():
        return max(path.glob("plugins/profile/*/*.xplane.pb"), default=None)
    twin = path.with_name(path.name.replace(".trace.json.gz", ".xplane.pb"))
    return twin if twin.name.endswith(".xplane.pb") and (twin == path or twin.exists()) else None


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[Recording]:
    """Yield a file's recording. What the block cannot make sense of is the file's fault too."""
    file, capture, document = _path(path), Capture(""), dict[str, Any]()
    cut_short = f"{file} is cut short. Copy it again, or wait until it has been written."
    try:
        if jax_file := _jax_file(file):
            _read_jax(jax_file, capture)
        else:
            document = chrome_trace.parse(_read(file), capture, {})
    except UsageError:
        raise
    except EOFError:
        raise UsageError(cut_short) from None
    except json.JSONDecodeError as error:
        if not error.doc[error.pos :].strip() or error.msg.startswith("Unterminated"):
            raise UsageError(cut_short) from None
        raise UsageError(f"{file} is no valid JSON: {error}.") from None
    except (ValueError, RecursionError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{file} is damaged: {error}.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    if not len(capture) and "nbgpu" not in document:
        raise UsageError(f"{file} has no timeline of operators or kernels. {_WANTED}")
    try:
        ours = "nbgpu" in document
        yield _from_nbgpu(capture, document["nbgpu"]) if ours else from_profiler(capture, file.name)
    except (TypeError, LookupError, ValueError, AttributeError) as error:
        raise UsageError(f"{file} is damaged: {type(error).__name__}: {error}.") from None


def _entries(recording: Recording) -> Iterator[dict[str, Any]]:
    def entry(category: str, name: str, row: str, start: float, end: float) -> dict[str, Any]:
        place = {"pid": "device" if category in on_device else "host", "tid": row}
        times = {"ts": round(start * 1e6, 4), "dur": round((end - start) * 1e6, 4)}
        return {"ph": "X", "cat": category, "name": name} | place | times

    on_device = [chrome_trace.CATEGORIES[kind] for kind in KINDS[: KINDS.index(FILL) + 1]]
    events, log, ends = recording.events, recording.log, recording.step_ends.tolist()
    for start, end, at in zip(log.times, [*log.times[1:], recording.span], log.at, strict=True):
        if (line := recording.places[at].blamed) and line.file and recording.windows.holds(start):
            yield entry("line", f"{line.where}: {line.source}", "lines", start, end)
    for number, (start, end) in enumerate(zip([0.0, *ends], ends, strict=False), start=1):
        yield entry("line", f"step {number}", "steps", start, end)
    labels = (events.name, events.row, events.operator, events.inputs)
    times = np.column_stack((events.start, events.end, events.queued, events.origin)).tolist()
    for kind, *numbers, (start, end, *known) in zip(events.kind, *labels, times, strict=True):
        name, row, operator, inputs = (events.texts[number] for number in numbers)
        queued, origin = (None if math.isnan(each) else each * 1e6 for each in known)
        details = {"queued at": queued, "operator": operator, "inputs": inputs, "origin": origin}
        yield entry(chrome_trace.CATEGORIES[KINDS[kind]], name, row, start, end) | {"args": details}


def _facts(recording: Recording) -> dict[str, Any]:
    """Return all but the events, which stand in the file as Perfetto reads them."""
    lines: dict[Line, int] = {}

    def number(line: Line) -> int:
        return lines.setdefault(line, len(lines))

    places = [
        [list(map(number, place.lines)), place.library and number(place.library), *place[2:]]
        for place in recording.places
    ]
    left_out = ("events", "clock", "allocations", "tensors", "listed")
    facts = {name: value for name, value in vars(recording).items() if name not in left_out}
    facts |= {name: (facts[name].starts, facts[name].ends) for name in ("windows", "waited")}
    return facts | {"places": places, "lines": list(lines)}


def save(recording: Recording, path: str | os.PathLike[str]) -> None:
    file, own = _path(path), {"format": 2, "recording": _facts(recording)}
    # Through a second file, so that a full disk or Ctrl-C leaves an earlier trace as it was.
    partial = Path(f"{file}.{os.getpid()}.part")
    try:
        with (gzip.open if file.suffix == ".gz" else open)(partial, "wt") as out:
            out.write('{"traceEvents": [')
            for index, entry in enumerate(_entries(recording)):
                out.write(f"{',' if index else ''}\n{json.dumps(entry)}")
            out.write(f'\n], "nbgpu": {json.dumps(own, default=lambda array: array.tolist())}}}\n')
        partial.replace(file)
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.") from None
    finally:
        if partial.exists():
            partial.unlink()
