"""The one session of PyTorch's profiler: operators, allocations and, through CUPTI, GPU work.

The events go through the profiler's file format, so that they take the same path as those of
`read_trace`, which is checked against files from real GPUs.
"""

import ctypes
import gc
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nbgpu import log
from nbgpu.errors import DriverError
from nbgpu.frameworks import chrome_trace
from nbgpu.frameworks.capture import CLOCK_MARK, Capture, Remark, Tensor, clock_offset, mark_clock
from nbgpu.frameworks.ordinals import labels
from nbgpu.hardware import cuda, device_memory, discovery

_SOURCE = "PyTorch's profiler"
_LOG_ERRORS_ONLY = 2
_FEWEST_ELEMENTS = 1024  # of a tensor whose shape is worth keeping

_running: list[Any] = []


def _record_nothing_in_child() -> None:
    """A DataLoader's worker would collect events for life. Stopping would call CUDA there."""
    if _running:
        sys.modules["torch"].autograd._enable_record_function(False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_nothing_in_child)


@contextmanager
def _stderr_logged() -> Iterator[None]:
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


def _hide_native_warnings(stack: ExitStack, torch: Any) -> None:
    """With allocations, the profiler warns when a tensor older than itself is freed."""
    with log.suppressed("finding PyTorch's log level", OSError, ValueError):
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
        stack.callback(setattr, level, "value", level.value)
        level.value = max(level.value, _LOG_ERRORS_ONLY)


def _in_use(torch: Any) -> bool:
    module = torch.autograd.profiler
    if torch.autograd._profiler_enabled() or module._is_profiler_enabled:
        return True
    # One that is warming up for its schedule sets neither flag, and ours would cancel it.
    return bool(module.KinetoStepTracker._step_dict) and any(
        type(each) is module.profile and each.enabled and each.entered and not each.kineto_results
        for each in gc.get_referrers(module.profile)
    )


def _would_start_cuda(torch: Any) -> bool:
    """Even for the CPU alone the profiler counts the GPUs, which fixes the visible ones."""
    if torch.version.cuda and not cuda.started() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        with log.suppressed("listing the GPUs", DriverError):
            return bool(discovery.all_gpus())
    return False


def _tensors(profile: Any, readings: list[float]) -> list[Tensor]:
    """The file has the inputs' shapes, and only the tree has their addresses."""
    pending, found, marks = profile.kineto_results.experimental_event_tree(), [], []
    zero = pending[0].start_time_ns
    while pending:
        event = pending.pop()
        pending += event.children
        start = (event.start_time_ns - zero) * 1e-9
        if event.name == CLOCK_MARK:
            marks.append((start, (event.end_time_ns - zero) * 1e-9))
        for each in getattr(event.extra_fields, "inputs", ()):
            if math.prod(shape := getattr(each, "sizes", ())) >= _FEWEST_ELEMENTS:
                dtype = str(each.dtype).removeprefix("torch.")
                found.append(Tensor(start, each.storage_data_ptr, tuple(shape), dtype))
    offset = clock_offset(readings, marks)
    return [each._replace(time=each.time + offset) for each in found]


@contextmanager
def _session(torch: Any, capture: Capture, gpu: int | None) -> Iterator[None]:
    """A small fill at the start shows whether the profiler sees the GPU."""
    module, memory = torch.autograd.profiler, capture.allocations is not None
    profile = module.profile(use_kineto=True, record_shapes=True, profile_memory=memory)
    if capture.device:
        # With `use_device`, stopping would wait for the GPU and ignore Ctrl-C.
        profile.kineto_activities.add(torch.profiler.ProfilerActivity.CUDA)
    with ExitStack() as stack:
        if memory:
            _hide_native_warnings(stack, torch)
        _stderr_logged()(profile.__enter__)()
        stack.callback(_stderr_logged()(profile.__exit__), None, None, None)
        _running.append(profile)
        stack.callback(_running.pop)
        if gpu is not None and (driver := cuda.started()):
            device_memory.fill_and_wait(driver, gpu)
        readings = mark_clock(module.record_function)
        yield
    expected, capture.device = capture.device, None
    with tempfile.TemporaryDirectory() as folder, _stderr_logged():
        path = Path(folder, "trace.json")
        profile.export_chrome_trace(str(path))
        tensors = _tensors(profile, readings) if memory else []
        del profile  # it holds several times the file's size
        chrome_trace.parse(path.read_text("utf-8", errors="replace"), capture, labels())
    capture.blind |= gpu is not None and not capture.device
    capture.device = expected
    marks = np.asarray(capture.labels)[1::5] == capture.texts[CLOCK_MARK]
    ranges = np.asarray(capture.times).reshape(-1, 4)[marks, :2].tolist()
    capture.offset = clock_offset(readings, ranges)
    capture.tensors = [each._replace(time=each.time - capture.offset) for each in tensors]


@cache
def _sees_cuda(torch: Any, gpu: int) -> bool:
    """Try CUPTI once. The cell runs only once, so the need for waits must be known before it."""
    if torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities():
        with log.suppressed("trying CUPTI"):
            with _session(torch, trial := Capture(_SOURCE, "GPU"), gpu):
                pass
            return not trial.blind
    return False


@contextmanager
def record(torch: Any, *, device: bool, memory: bool) -> Iterator[Capture]:
    if why_not := "in-use" if _in_use(torch) else "starts-cuda" if _would_start_cuda(torch) else "":
        (capture := Capture("")).remarks.append(Remark(why_not, _SOURCE))
        yield capture
        return
    capture = Capture(_SOURCE)
    capture.allocations = [] if memory else None
    gpu = next(iter(cuda.active_devices()), None) if device and torch.version.cuda else None
    if gpu is not None and _sees_cuda(torch, gpu):
        capture.device, capture.sees_cuda = "GPU", True
        capture.remarks.append(Remark("cupti"))
    elif gpu is not None:
        capture.remarks.append(Remark("no-cupti", _SOURCE))
        gpu = None
    elif device and torch.version.hip and torch.cuda.is_initialized():
        capture.device = "GPU"
    with _session(torch, capture, gpu):
        yield capture
