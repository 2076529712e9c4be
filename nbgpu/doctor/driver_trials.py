"""Trials of NVML and the CUDA driver. Each runs in a child process of its own."""

import importlib.metadata
import os
import time
from types import FunctionType
from typing import TYPE_CHECKING

from nbgpu import log
from nbgpu.binding.mask import HIDE_ALL, MASK, entries
from nbgpu.doctor.report import Verdict
from nbgpu.errors import DriverError
from nbgpu.hardware import bare_cuda, cuda, discovery, nvml
from nbgpu.hardware.gpu import Gpu
from nbgpu.timing import timer
from nbgpu.units import MIB, format_duration, format_size

if TYPE_CHECKING:
    from nbgpu.analysis.trace import Trace

_ALLOCATION = 64 * MIB
_SPIN_S = 0.1
_TRACE_ATTEMPTS = 5  # another trial, or a pause of the host, can spoil one
_HIGHEST_FLOOR_S = 500e-6
_FLOOR_TIMEOUT_S = 1.5
_MISMATCH = (
    "CUDA's library and the kernel module are different versions. Take other copies of libcuda, "
    "such as cuda/compat, off the library path, or restart the machine."
)
_START_FIXES = {
    802: "Start nvidia-fabricmanager, of the same version as the driver.",
    803: _MISMATCH,
    804: _MISMATCH,
    999: "Reload the nvidia_uvm kernel module, as is needed after a suspend, or restart.",
}


def _cuda_fault(gpus: list[Gpu]) -> Verdict | None:
    """Check that CUDA starts. It can be broken while NVML and nvidia-smi work."""
    try:
        if discovery.start_cuda() or not entries(gpus, os.environ):
            return None
    except cuda.CudaError as error:
        return Verdict("fail", f"CUDA does not start: {error}", _START_FIXES.get(error.code))
    fix = (
        f"Check that {cuda.LIBRARY} is installed. "
        "A container needs `compute` in NVIDIA_DRIVER_CAPABILITIES."
    )
    return Verdict("fail", "NVML lists GPUs, but CUDA offers none", fix)


def driver_answers() -> Verdict:
    for old in importlib.metadata.distributions(name="pynvml"):
        if int(old.version.partition(".")[0]) < 12:  # later ones only depend on NVIDIA's
            reason = f"the deprecated pynvml {old.version} shadows NVIDIA's ({nvml.module_file()})"
            return Verdict("fail", reason, "Uninstall pynvml, then reinstall nvidia-ml-py.")
    try:
        gpus, (driver, newest_cuda) = discovery.all_gpus(), nvml.versions()
        lost = [gpu for gpu in gpus if gpu.error not in (None, nvml.NO_PERMISSION)]
        fault = _cuda_fault(gpus) if gpus and not lost else None
    except DriverError as error:
        return Verdict("fail", error.cause.rstrip("."), error.advice or None)
    if not gpus:
        return Verdict("skipped", discovery.why_no_gpu())
    if lost:
        reason = ", ".join(f"GPU {gpu.label} does not answer ({gpu.error})" for gpu in lost)
        return Verdict("fail", reason, "Look for Xid errors in dmesg; restart the machine.")
    versions = f"driver {driver}, CUDA up to {newest_cuda}" if driver else "CUDA without NVML"
    return fault or Verdict("pass", f"{versions}; devices: {len(gpus)}")


def probe_is_harmless() -> Verdict:
    """Read the GPUs under an empty mask, then restore it. Had CUDA started, it would see none."""
    mask, os.environ[MASK] = os.environ[MASK], HIDE_ALL
    if (discovery.load_cuda() and cuda.started()) or (nvml.read_gpus() and cuda.started()):
        return Verdict("fail", "CUDA seems started before anything has started it")
    os.environ[MASK] = mask
    if not bare_cuda.starts_after_fork() or discovery.start_cuda() is None:
        return Verdict("fail", "CUDA did not start with a mask set after nbgpu had looked")
    if cuda.started() is None:
        return Verdict("fail", "CUDA has started, but the probe says that it has not")
    if cuda.active_devices():
        return Verdict("fail", "asking which devices have a context has made one")
    return Verdict("pass", "looking does not start CUDA, and a started CUDA is noticed")


def cuda_gets(uuid: str) -> Verdict:
    bare_cuda.create_context()
    mask, visible = os.environ[MASK], cuda.visible_uuids() or ()
    if visible != (uuid,):
        return Verdict("fail", f"{MASK}={mask} gave {', '.join(visible)}, not {uuid}")
    return Verdict("pass", f"{MASK}={mask} gives {uuid}")


def memory_follows(uuid: str) -> Verdict:
    def own() -> int | None:
        processes = [
            p for gpu in nvml.read_gpus() or () if gpu.uuid == uuid for p in gpu.processes or ()
        ]
        return next((process.memory for process in processes if process.pid == os.getpid()), None)

    driver = bare_cuda.create_context()
    before = own()
    bare_cuda.allocate(driver, _ALLOCATION)
    after = own()
    if before is None or after is None:
        reason = "NVML gives no memory for this process, as on Windows, WSL and in some containers"
        return Verdict("skipped", reason, "None needed: this kernel's share will show as unknown.")
    seen = f"allocating {format_size(_ALLOCATION)} added {format_size(after - before)}"
    return Verdict("pass" if _ALLOCATION <= after - before < 2 * _ALLOCATION else "fail", seen)


def _spin_kernel() -> bare_cuda.SpinKernel | Verdict:
    """Return the kernel of known length, having run it once, or why there is none."""
    try:
        kernel = bare_cuda.SpinKernel(bare_cuda.create_context())
    except cuda.CudaError as error:
        if error.code not in bare_cuda.NO_PTX_COMPILER:
            raise
        return Verdict("skipped", f"the driver cannot compile the test kernel: {error.name}")
    began = time.perf_counter()
    kernel.launch(_SPIN_S)
    kernel.wait()
    if time.perf_counter() - began < _SPIN_S * 0.9:
        return Verdict("skipped", "the test kernel ended early, leaving nothing to wait for")
    return kernel


def wait_covers_side_stream() -> Verdict:
    if isinstance(kernel := _spin_kernel(), Verdict):
        return kernel
    with timer() as timing:
        kernel.launch(_SPIN_S)
    too_soon = kernel.is_running() or timing.total < _SPIN_S * 0.9
    true, read = format_duration(_SPIN_S), format_duration(timing.total)
    reason = f"a {true} kernel on a non-blocking stream read {read}"
    return Verdict("fail" if too_soon else "pass", reason)


def _known_work(kernel: bare_cuda.SpinKernel) -> "Trace | None":
    with timer(trace=True) as timing:
        kernel.launch(_SPIN_S)
        kernel.wait()
        time.sleep(3 * _SPIN_S)
    return timing.trace


def _judge_trace(trace: "Trace") -> Verdict:
    """Compare the trace of `_known_work`'s three lines with what they are known to do."""
    launch, _, sleep = trace.lines
    charged = launch.device or 0
    if not 0.8 * _SPIN_S < charged < 1.5 * _SPIN_S:
        true, read = format_duration(_SPIN_S), format_duration(charged)
        return Verdict("fail", f"the line that launched a {true} kernel was charged {read}")
    if trace.verdict is None and trace.estimated:  # waits may leave it in doubt, which is no fault
        return Verdict("skipped", f"the time is right, but there is no verdict: {trace.summary}")
    if trace.verdict != "host-bound" or sleep.source not in trace.summary:
        return Verdict("fail", f"the verdict does not blame the line that slept: {trace.summary}")
    return Verdict(
        "pass",
        f"{trace.source} charged {format_duration(charged)} of a {format_duration(_SPIN_S)} "
        "kernel to its line, and blamed the line that slept",
    )


def trace_matches_work(profiler: bool, shared: bool) -> Verdict:
    """Trace a kernel of known length and a longer sleep, with PyTorch's profiler or with waits."""
    if profiler:
        try:
            importlib.import_module("torch")
        except Exception as error:
            log.debug("PyTorch cannot be imported")
            return Verdict("skipped", f"it needs PyTorch: {' '.join(str(error).split())}")
    if isinstance(kernel := _spin_kernel(), Verdict):
        return kernel

    # A trace leaves nbgpu's own modules out, so the work runs under another's name.
    work = FunctionType(_known_work.__code__, globals() | {"__name__": "trial"})
    for _ in range(_TRACE_ATTEMPTS):
        trace = work(kernel)
        if profiler and trace.estimated:
            reason = "PyTorch's profiler cannot see the GPU, so `--trace` waits after each line"
            fix = "Use a CUDA build of PyTorch, and stop other profilers, such as Nsight."
            return Verdict("skipped", reason, fix)
        if (verdict := _judge_trace(trace)).status == "pass":
            return verdict
    return Verdict("skipped", f"{verdict.reason}, on a GPU that others use") if shared else verdict


def timer_floor(on_gpu: bool, shared: bool) -> Verdict:
    if on_gpu:
        bare_cuda.create_context()
    readings: list[float] = []
    # Another trial's kernel can delay the wait, so keep reading until such a kernel has ended.
    deadline = time.monotonic() + _FLOOR_TIMEOUT_S
    while len(readings) < 20 or (min(readings) >= _HIGHEST_FLOOR_S and time.monotonic() < deadline):
        with timer() as timing:
            pass
        readings.append(timing.total)
    floor = min(readings)
    reason = f"an empty block reads {format_duration(floor)} on {timing.device}"
    if floor < _HIGHEST_FLOOR_S:
        return Verdict("pass", reason)
    return Verdict("skipped", f"{reason}, which others use") if shared else Verdict("fail", reason)
