"""Files in Chrome's trace format: a profiler's, and ours, which add one entry for the result."""

import gzip
import json
import math
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np

from nbgpu.errors import UnavailableError, UsageError
from nbgpu.frameworks import chrome_trace
from nbgpu.frameworks.capture import FILL, KINDS, Capture, Remark
from nbgpu.record.assembly import combine
from nbgpu.record.imported import from_profiler
from nbgpu.record.recording import Cover, Events, Recording, Track
from nbgpu.record.source import Line
from nbgpu.record.stacks import Place
from nbgpu.units import MIB, format_size

FORMAT = 2  # the first had no number, and held only a trace
LARGEST_FILE = 512 * MIB  # unpacked; PyTorch writes more than a million events in this much

_GZIP = b"\x1f\x8b"
_FORMAT = re.compile(r'"nbgpuFormat"\s*:\s*"?(\d{1,9})')
_WANTED = "Give a .json file from `--save`, or from `export_chrome_trace` of PyTorch's profiler."

PathLike = str | os.PathLike[str]


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Give the path of a file, not this {type(path).__name__}.")
    if "\0" in str(path) or not str(path):
        raise UsageError(f"{path!r} is no path of a file.")
    return Path(os.path.expanduser(path))


def is_page(path: PathLike) -> bool:
    return _path(path).suffix.lower() in (".html", ".htm")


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
    if (found := _FORMAT.search(text)) and int(found[1]) > FORMAT:
        raise UsageError(f"{path} has format {found[1]}, which is too new. Upgrade nbgpu.")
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
def reading(path: PathLike) -> Iterator[Recording | tuple[Any, Events]]:
    """Yield a profiler's recording, or our own entry and the events.

    What the block cannot make sense of is the file's fault too.
    """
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
        if "nbgpu" not in document:
            yield from_profiler(capture, file.name)
        else:
            own, events = document["nbgpu"], combine([(capture, -math.inf, math.inf)], np.asarray)
            yield (own, events) if "nbgpuFormat" in document else _from_first_format(events, own)
    except (TypeError, LookupError, ValueError, AttributeError, ArithmeticError) as error:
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


@contextmanager
def _beside(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """Yield the file, and a new one in its folder that does not outlast the block."""
    file = Path(os.path.realpath(_path(path)))  # a link stays a link
    partial = file.parent / f".nbgpu-{os.urandom(6).hex()}.part"
    try:
        if str(path).endswith(os.sep) or (file.exists() and not file.is_file()):
            raise UsageError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        if file.exists() and not os.access(file, os.W_OK):
            raise UsageError(f"Cannot write {path}: it is read-only.")
        partial.touch()
        try:
            yield file, partial
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def writable(path: PathLike) -> Path:
    """Return a path that holds in any working folder. Raises UsageError if it cannot be written."""
    with _beside(path):
        return _path(path).absolute()


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Write through a second file, so that a full disk or Ctrl-C spares an earlier one."""
    with _beside(path) as (file, partial):
        if file.exists():
            shutil.copymode(file, partial)
        with partial.open("wb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        partial.replace(file)


def write(path: PathLike, own: str, recording: Recording | None) -> None:
    """Write our own entry, which is JSON already, after the recording's events."""
    file = _path(path)
    with replacing(path) as raw:
        out = gzip.GzipFile(file.name, "wb", 6, raw) if file.suffix.lower() == ".gz" else raw
        with nullcontext() if out is raw else out:
            out.write(f'{{"nbgpuFormat": {FORMAT}, "traceEvents": ['.encode())
            for index, entry in enumerate(_entries(recording) if recording else ()):
                out.write(f"{',' if index else ''}\n{json.dumps(entry)}".encode())
            out.write(f'\n], "nbgpu": {own}}}\n'.encode())
