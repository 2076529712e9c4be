"""A measurement in a file: one JSON document, which is also a trace for Perfetto."""

import json
from pkgutil import resolve_name

from nbgpu.analysis.trace import Trace, analyse
from nbgpu.errors import UsageError
from nbgpu.record import codec, files
from nbgpu.record.files import PathLike
from nbgpu.record.recording import Recording
from nbgpu.result import Measurement, Result, view

# All that a file can hold, by the name that it has there. A subclass comes before its base.
_KINDS = {
    "cluster timing": "nbgpu.cluster.values:ClusterTiming",
    "timing": "nbgpu.timing.values:Timing",
    "trace": "nbgpu.analysis.trace:Trace",
    "memory": "nbgpu.memory.change:MemoryChange",
    "fit": "nbgpu.memory.fit:Fit",
}


def _trace_of(result: Measurement) -> Trace | None:
    return result if isinstance(result, Trace) else getattr(result, "trace", None)


def save_page(result: Result, path: PathLike) -> None:
    page = view("page").page(result)
    with files.replacing(path) as out:
        out.write(page.encode())


def save(result: Measurement, path: PathLike) -> None:
    if files.is_page(path):
        return save_page(result, path)
    names = [f"{each.__module__}:{each.__name__}" for each in type(result).__mro__]
    kind = next(kind for kind, name in _KINDS.items() if name in names)
    own = {"kind": kind, "result": codec.encode(result)}
    trace = _trace_of(result)
    files.write(path, json.dumps(own, allow_nan=False), trace._recording if trace else None)


def load(path: PathLike) -> Measurement:
    """Return the result that `--save` or `save` wrote, or the Trace of a profiler's file.

    It needs no GPU and no array library, and runs nothing from the file. Raises UsageError if the
    file cannot be read, is damaged, is of a newer format, or is over 512 MiB when unpacked.
    """
    with files.reading(path) as found:
        if isinstance(found, Recording):
            return analyse(found)
        own, events = found
        result: Measurement = codec.decode(resolve_name(_KINDS[own["kind"]]), own["result"], events)
        str(result)  # figures that do not fit together would otherwise fail when they are shown
        return result


def read_trace(path: PathLike) -> Trace:
    """Return the Trace in a file from PyTorch's profiler, JAX's profiler or `save`.

    Raises UsageError as `load` does, and for a run that was saved without a trace.
    """
    if not (trace := _trace_of(load(path))):
        raise UsageError(f"{path} was saved without a trace. Open it with `nbgpu.load`.")
    return trace
