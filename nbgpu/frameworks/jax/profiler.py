"""JAX's profiler as a source of events: XLA's operations, on the CPU or on a GPU."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from nbgpu.frameworks.jax import queue
from nbgpu.frameworks.profiler_limit import limiting_memory
from nbgpu.frameworks.recording import (
    CLOCK_MARK,
    COPY,
    FILL,
    FOR_THE_USERS,
    HOST,
    KERNEL,
    WAIT,
    Recording,
    clock_offset,
    giving_way,
    mark_clock,
)

_SOURCE = "JAX's profiler"
_CALL = re.compile(r"PjitFunction\((.*)\)")
_LAUNCH = re.compile(r".*(::ExecuteHelper(OnSingleDevice)?|CpuExecutable::Execute)")
_NUMBERING = re.compile(r"^wrapped_|[._]\d+$|\.clone")
_CONTROL_FLOW = ("while", "conditional", "call")  # their bodies are events too
_FETCH = "np.asarray(jax.Array)"

_saw_no_gpu = False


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


def _add_host(recording: Recording, events: list[_Event]) -> deque[tuple[float, str]]:
    """Add the calling thread's calls and waits. Return when it launched which module."""
    launches: deque[tuple[float, str]] = deque()
    function, busy_until, waiting_since = "", 0.0, None
    for name, start, end, stats in events:
        if call := _CALL.fullmatch(name):
            if start >= busy_until:  # each call is reported twice, and tracing nests more
                function, busy_until = call[1], end
                recording.add(HOST, f"jit({function})", "host", start, end)
        elif _LAUNCH.fullmatch(name):
            launches.append((start, _letters(f"jit{function}")))
        elif name.startswith("backend_compile"):
            recording.add(HOST, "compile", "host", start, end)
        elif name == _FETCH:
            recording.add(WAIT, "copy to the host", "host", start, end)
            busy_until = end
        elif name.endswith("::Await") and start >= busy_until:
            # One short event starts the wait, and another ends it.
            if "_p" in stats:
                waiting_since = start
            else:
                recording.add(WAIT, "block_until_ready", "host", waiting_since or start, end)
                waiting_since = None
    return launches


def _add_cpu(
    recording: Recording, events: list[_Event], launches: deque[tuple[float, str]]
) -> None:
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
            recording.add(KERNEL, name, row, start, end, queued[run], f"{module}: {name}")


def _add_gpu(recording: Recording, plane: Any, calls: dict[int, float]) -> None:
    for line in plane.lines:
        if stream := re.match(r"Stream #(\d+)", line.name):
            row = f"GPU {plane.name.rpartition(':')[2]} stream {stream[1]}"
            for name, start, end, stats in _events(line):
                kind = {"Memcpy": COPY, "Memset": FILL}.get(name[:6], KERNEL)
                operation = _NUMBERING.sub("", stats.get("hlo_op", ""))
                operator = operation and f"{stats.get('hlo_module')}: {operation}"
                queued = calls.get(stats.get("correlation_id", -1), start)
                recording.add(kind, name, row, start, end, queued, operator)


def _collect(recording: Recording, data: Any, readings: list[float]) -> None:
    global _saw_no_gpu
    planes = list(data.planes)
    threads = [list(_events(line)) for p in planes if p.name == "/host:CPU" for line in p.lines]
    everything = [event for events in threads for event in events]
    marks = [(event.start, event.end) for event in everything if event.name == CLOCK_MARK]
    recording.offset = clock_offset(readings, marks)
    caller = next(events for events in threads if any(e.name == CLOCK_MARK for e in events))
    launches = _add_host(recording, sorted(caller, key=lambda event: event.start))
    if not recording.sees_cuda:
        _add_cpu(recording, [event for event in everything if "hlo_op" in event.stats], launches)
        return
    calls = {e.stats["correlation_id"]: e.start for e in everything if "correlation_id" in e.stats}
    before = len(recording.labels)
    for plane in planes:
        if plane.name.startswith("/device:GPU"):
            _add_gpu(recording, plane, calls)
    if len(recording.labels) == before:  # nbgpu's own last wait runs there, so CUPTI failed
        recording.device, recording.sees_cuda, _saw_no_gpu = None, False, True


@contextmanager
def record(jax: Any) -> Iterator[Recording | None]:
    platforms = queue.platforms(jax)
    if not platforms or platforms - {"cpu", "gpu"} or _saw_no_gpu:
        yield None
        return
    module = jax._src.profiler
    if module._profile_state.profile_session:
        recording = Recording("")
        recording.remarks.append(f"{_SOURCE} is in use already, so nbgpu left it alone.")
        yield recording
        return
    recording = Recording(_SOURCE, "GPU" if "gpu" in platforms else "JAX device")
    recording.sees_cuda = "gpu" in platforms
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    session, data = module._profiler.ProfilerSession(options), None

    def stop() -> None:
        nonlocal data
        data = data or session.stop_and_get_profile_data()

    def stop_early(why: str) -> None:
        if not data:
            recording.end_early(why, stop)

    try:
        readings = mark_clock(jax.profiler.TraceAnnotation)
        with (
            giving_way(module._profiler, "ProfilerSession", lambda: stop_early(FOR_THE_USERS)),
            limiting_memory(stop_early),
        ):
            yield recording
    finally:
        stop()
    _collect(recording, data, readings)
