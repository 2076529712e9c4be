"""PyTorch's profiler as a source of events: operators, and through CUPTI all work on the GPU.

The events go through the profiler's file format, so that they take the same path as those of
`read_trace`, which is checked against files from real GPUs.
"""

import gc
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from time import thread_time
from typing import Any

import numpy as np

from nbgpu import log
from nbgpu.frameworks import chrome_trace, profiler_limit
from nbgpu.frameworks.recording import (
    CLOCK_MARK,
    FILL,
    FOR_THE_USERS,
    KINDS,
    Recording,
    clock_offset,
    giving_way,
    mark_clock,
)
from nbgpu.hardware import cuda, device_memory

_SOURCE = "PyTorch's profiler"
_SLOWER_AFTER = "CUPTI is now loaded, and launches may stay slower until the kernel restarts."
MOST_EVENTS = 500_000
_EVENTS_PER_NODE, _EVENTS_PER_ALLOCATION = 20, 5  # roughly, in a training step

_cupti_works: bool | None = None  # unknown until it has been tried
_running: set["_Session"] = set()


def _record_nothing_in_child() -> None:
    """A DataLoader's worker would collect events for life. Stopping would call CUDA there."""
    if _running:
        sys.modules["torch"].autograd._enable_record_function(False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_nothing_in_child)


@contextmanager
def stderr_logged() -> Iterator[None]:
    """Send what the profiler's native code prints to the log, and not into the notebook."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as file:
        saved = os.dup(2)
        try:
            os.dup2(file.fileno(), 2)
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        file.seek(0)
        if printed := file.read():
            log.debug("the profiler printed: %s", printed.decode(errors="replace"))


def _in_use(torch: Any) -> bool:
    module = torch.autograd.profiler
    if torch.autograd._profiler_enabled() or getattr(module, "_is_profiler_enabled", False):
        return True
    # One that is warming up for its schedule sets neither flag, and ours would cancel it.
    return bool(module.KinetoStepTracker._step_dict) and any(
        type(each) is module.profile and each.enabled and each.entered and not each.kineto_results
        for each in gc.get_referrers(module.profile)
    )


@contextmanager
def yielding_to_the_user(torch: Any, stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` before the user's code starts a profiler. `emit_nvtx` prepares none."""
    module = torch.autograd.profiler
    with (
        giving_way(module, "_prepare_profiler", stop),
        giving_way(module, "_enable_profiler", stop),
    ):
        yield


class _Session:
    """One run of the profiler. A small fill at each end shows whether it sees the GPU."""

    def __init__(self, torch: Any, recording: Recording, gpu: int | None) -> None:
        self._recording, self._gpu = recording, gpu
        module = torch.autograd.profiler
        self._profile = module.profile(use_kineto=True)
        if recording.device:
            # With `use_device`, stopping would wait for the GPU and ignore Ctrl-C.
            self._profile.kineto_activities.add(torch.profiler.ProfilerActivity.CUDA)
        with stderr_logged():
            self._profile.__enter__()
        _running.add(self)
        try:
            self._fill()
            self._readings = mark_clock(module.record_function)
        except BaseException:
            self.stop()
            raise

    def _fill(self) -> None:
        if self._gpu is not None and (driver := cuda.started()):
            device_memory.fill_and_wait(driver, self._gpu)

    def stop(self) -> None:
        if self in _running:
            _running.remove(self)
            with stderr_logged():
                self._profile.__exit__(None, None, None)

    def stop_early(self, why: str) -> None:
        if self in _running:
            self._recording.end_early(why, self.stop)

    def collect(self) -> None:
        recording, whole = self._recording, self in _running
        try:
            if whole:
                self._fill()
        finally:
            self.stop()
        with tempfile.TemporaryDirectory() as folder, stderr_logged():
            path = Path(folder, "trace.json")
            self._profile.export_chrome_trace(str(path))
            del self._profile  # it holds several times the file's size
            chrome_trace.parse(path.read_text("utf-8", errors="replace"), recording)
        kind, name, _, _ = np.asarray(recording.labels).reshape(-1, 4).T
        start, end, _ = np.asarray(recording.times).reshape(-1, 3).T
        marks = name == recording.texts[CLOCK_MARK]
        ranges = list(zip(start[marks].tolist(), end[marks].tolist(), strict=True))
        recording.offset = clock_offset(self._readings, ranges)
        on_device = kind <= KINDS.index(FILL)
        if not on_device.any():
            recording.device, recording.sees_cuda = None, False
        elif whole and self._gpu is not None:
            # The last fill ends after the trace does, unless the profiler's buffers ran full.
            recording.until = end[on_device].max() + recording.offset


class _EventCount:
    """Estimates the profiler's events, so that a model's own growth does not stop it."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._first = self._last = self._read()
        self._last_changed = thread_time()

    def _read(self) -> int:
        nodes, gpu = self._torch.autograd._get_sequence_nr(), self._torch.cuda
        stats = gpu.memory_stats() if gpu.is_initialized() else {}
        allocations = stats.get("allocation.all.allocated", 0)
        return int(_EVENTS_PER_NODE * nodes + _EVENTS_PER_ALLOCATION * allocations)

    def is_too_high(self) -> bool:
        if self._torch._C._current_graph_task_id() >= 0:
            return False  # not now: the end of a backward pass would put the profiler back
        if (count := self._read()) != self._last:
            self._last, self._last_changed = count, thread_time()
        # Work on the CPU without gradients cannot be counted, so there time must decide.
        uncounted = thread_time() - self._last_changed
        return count - self._first > MOST_EVENTS or uncounted > profiler_limit.SHORTEST_RUN_S


def _sees_cuda(torch: Any, gpu: int) -> bool:
    """Try CUPTI once. The cell runs only once, so the need for waits must be known before it."""
    global _cupti_works
    if _cupti_works is None:
        trial = Recording(_SOURCE, "GPU")
        if torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities():
            with log.suppressed("trying CUPTI"):
                _Session(torch, trial, gpu).collect()
        _cupti_works = bool(trial.device and trial.labels)
    return _cupti_works


@contextmanager
def record(torch: Any) -> Iterator[Recording]:
    recording = Recording(_SOURCE)
    if _in_use(torch):
        recording.source = ""
        recording.remarks.append(f"{_SOURCE} is in use already, so nbgpu left it alone.")
        yield recording
        return
    gpu = next(iter(cuda.active_devices()), None) if torch.version.cuda else None
    if gpu is not None and _sees_cuda(torch, gpu):
        recording.device, recording.sees_cuda = "GPU", True
        recording.remarks.append(_SLOWER_AFTER)
    elif gpu is not None:
        recording.remarks.append(f"{_SOURCE} cannot see the GPU: CUPTI is missing or taken.")
        gpu = None
    elif torch.version.hip and torch.cuda.is_initialized():
        recording.device = "GPU"
    count = _EventCount(torch)
    with ExitStack() as stack:
        session = _Session(torch, recording, gpu)
        stack.callback(session.stop)
        with (
            yielding_to_the_user(torch, partial(session.stop_early, FOR_THE_USERS)),
            profiler_limit.limiting_memory(session.stop_early, count.is_too_high),
        ):
            yield recording
        session.collect()
