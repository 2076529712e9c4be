"""JAX's profiler as a source of events: XLA's operations, on the CPU or on a GPU."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from nbgpu.frameworks.capture import (
    CLOCK_MARK,
    COPY,
    FILL,
    HOST,
    KERNEL,
    WAIT,
    Capture,
    Remark,
    clock_offset,
    mark_clock,
)
from nbgpu.frameworks.jax import queue
from nbgpu.frameworks.ordinals import labels

_SOURCE = "JAX's profiler"
_CALL = re.compile(r"PjitFunction\((.*)\)")
_LAUNCH = re.compile(r".*(::ExecuteHelper(OnSingleDevice)?|CpuExecutable::Execute)")
_NUMBERING = re.compile(r"^wrapped_|[._]\d+$|\.clone")
_CONTROL_FLOW = ("while", "conditional", "call")  # their bodies are events too
_NO_GRAPHS = "CommandBuffer disabled"
_FETCH = "np.asarray(jax.Array)"


class _Event(NamedTuple):
    name: str
    start: float
    end: float
    stats: dict[str, Any]


def _events(line: Any) -> Iterator[_Event]:
    for event in line.events:
        if not (name := event.name).startswith(("end: ", "Threadpool")):
            start = event.start_ns * 1e-9
            yield _Event(name, start, start + event.duration_ns * 1e-9, dict(event.stats))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name)


def _add_host(capture: Capture, events: list[_Event]) -> deque[tuple[float, str]]:
    """Add the calling thread's calls and waits. Return when it launched which module."""
    launches: deque[tuple[float, str]] = deque()
    function, busy_until, waiting_since = "", 0.0, None
    for name, start, end, stats in events:
        if call := _CALL.fullmatch(name):
            if start >= busy_until:  # each call is reported twice, and tracing nests more
                function, busy_until = call[1], end
                capture.add(HOST, f"jit({function})", "host", start, end)
        elif _LAUNCH.fullmatch(name):
            launches.append((start, _letters(f"jit{function}")))
        elif name.startswith("backend_compile"):
            capture.add(HOST, "compile", "host", start, end)
        elif name == _FETCH:
            capture.add(WAIT, "copy to the host", "host", start, end)
            busy_until = end
        elif name.endswith("::Await") and start >= busy_until:
            # One short event starts the wait, and another ends it.
            if "_p" in stats:
                waiting_since = start
            else:
                capture.add(WAIT, "block_until_ready", "host", waiting_since or start, end)
                waiting_since = None
    return launches


def _add_cpu(capture: Capture, events: list[_Event], launches: deque[tuple[float, str]]) -> None:
    """Nothing joins a run to its launch on the CPU, but they have the same order and name."""
    queued: dict[int, float] = {}
    for name, start, end, stats in sorted(events, key=lambda event: event.start):
        module, run = stats.get("hlo_module", ""), stats.get("run_id", 0)
        if run not in queued:
            queued[run], wanted = start, _letters(module)
            for launch in launches:
                if launch[0] > start:
                    break
                if launch[1] == wanted:
                    queued[run] = launch[0]
                    launches.remove(launch)
                    break
        if (name := _NUMBERING.sub("", name)) not in _CONTROL_FLOW:
            row = f"device {stats.get('device_ordinal', 0)}"
            capture.add(KERNEL, name, row, start, end, queued[run], f"{module}: {name}")


def _add_gpu(
    capture: Capture, plane: Any, calls: dict[int, float], gpus: Mapping[int, str]
) -> None:
    ordinal = int(plane.name.rpartition(":")[2])
    for line in plane.lines:
        if stream := re.match(r"Stream #(\d+)", line.name):
            row = f"GPU {gpus.get(ordinal, ordinal)} stream {stream[1]}"
            for name, start, end, stats in _events(line):
                kind = {"Memcpy": COPY, "Memset": FILL}.get(name[:6], KERNEL)
                operation = _NUMBERING.sub("", stats.get("hlo_op", ""))
                operator = operation and f"{stats.get('hlo_module')}: {operation}"
                queued = calls.get(stats.get("correlation_id", -1), start)
                capture.add(kind, name, row, start, end, queued, operator)


def read(capture: Capture, data: Any, gpus: Mapping[int, str]) -> list[tuple[float, float]]:
    """Add the events of a `ProfileData`. Return the ranges in which nbgpu read its clock."""
    planes = list(data.planes)
    threads = [list(_events(line)) for p in planes if p.name == "/host:CPU" for line in p.lines]
    everything = [event for events in threads for event in events]
    caller = max(threads, key=_calls_made, default=[])
    launches = _add_host(capture, sorted(caller, key=lambda event: event.start))
    on_host = len(capture)
    calls = {e.stats["correlation_id"]: e.start for e in everything if "correlation_id" in e.stats}
    for plane in planes:
        if plane.name.startswith("/device:GPU"):
            _add_gpu(capture, plane, calls, gpus)
    if len(capture) > on_host:
        capture.device = "GPU"
    elif capture.sees_cuda:  # nbgpu's own last wait runs there, so CUPTI failed
        capture.blind = True
    else:
        _add_cpu(capture, [event for event in everything if "hlo_op" in event.stats], launches)
    if any(event.name.startswith(_NO_GRAPHS) for event in everything):
        capture.remarks.append(Remark("no-graphs", _SOURCE))
    return [(event.start, event.end) for event in everything if event.name == CLOCK_MARK]


def _calls_made(events: list[_Event]) -> tuple[bool, int]:
    names = [event.name for event in events]
    return CLOCK_MARK in names, sum(map(bool, map(_CALL.fullmatch, names)))


@contextmanager
def record(jax: Any) -> Iterator[Capture | None]:
    platforms, module = queue.platforms(jax), jax._src.profiler
    if not platforms or platforms - {"cpu", "gpu"}:
        yield None
        return
    if module._profile_state.profile_session:
        (capture := Capture("")).remarks.append(Remark("in-use", _SOURCE))
        yield capture
        return
    capture = Capture(_SOURCE, "GPU" if "gpu" in platforms else "JAX device")
    capture.sees_cuda = "gpu" in platforms
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    session = module._profiler.ProfilerSession(options)
    try:
        readings = mark_clock(jax.profiler.TraceAnnotation)
        yield capture
    finally:
        data = session.stop_and_get_profile_data()
    capture.offset = clock_offset(readings, read(capture, data, labels()))
