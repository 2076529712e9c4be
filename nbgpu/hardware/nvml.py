"""Readings from NVML. A call that fails costs one field or one device, and is tried afresh."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import pynvml

from nbgpu import log
from nbgpu.errors import DriverError
from nbgpu.hardware import host
from nbgpu.hardware.gpu import ComputeMode, Gpu, Process
from nbgpu.hardware.processes import name_and_user
from nbgpu.units import GIB, plain

NO_PERMISSION = "this process may not open it"

_INIT_FAULTS = {  # the cause and the fix
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "its libraries and its kernel module are different versions "
        "(driver/library version mismatch), as after an upgrade",
        "Restart the machine.",
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "its kernel module is not loaded",
        "Restart the machine or reinstall the driver.",
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: (
        "this user has no permission to open /dev/nvidia*",
        "Ask the administrator for access.",
    ),
    pynvml.NVML_ERROR_UNKNOWN: (
        "NVML gives an unknown error, as in a container that has lost access to its GPUs",
        "Restart the container.",
    ),
}
_FIRST_DRIVER_WITH_SEVERAL_SLICES = 570
_COMPUTE_MODES: dict[int, ComputeMode] = {0: "default", 2: "prohibited", 3: "exclusive"}
_PROCESS_LISTS: dict[str, Literal["compute", "graphics"]] = {
    "Graphics": "graphics",
    "MPSCompute": "compute",
    "Compute": "compute",  # last, so that a process that does both counts as computing
}
_DESKTOP_PROGRAM_SIZE = GIB
_SLOWDOWNS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power brake",
}


class Memory(NamedTuple):
    total: int
    used: int
    free: int
    shared: bool = False


class Activity(NamedTuple):
    """How hard a device works, for all of its processes."""

    load: int | None = None  # percent: of the time that a GPU ran kernels, or of the host's cores
    power: float | None = None  # watts
    temperature: int | None = None  # °C


class LoadSample(NamedTuple):
    start: float  # as time.time()
    end: float
    load: int  # percent of that time in which a kernel of any process ran


class Neighbours(NamedTuple):
    processes: int
    unlisted_memory: int  # of further processes, which the driver does not list


_session_pid: int | None = None
_last_seen: dict[int, list[Gpu]] = {}  # by index, so that a GPU that is lost keeps its identity

# A child that was forked while another thread held pynvml's lock would hang in nvmlInit.
if hasattr(os, "register_at_fork") and (_lock := getattr(pynvml, "libLoadLock", None)):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def start() -> bool:
    """Start this process's NVML session, unless it is open. Return False if there is no NVML.

    Starting takes up to seconds on real drivers, so the session is never closed. A forked child
    starts its own. Raises DriverError if the driver is broken.
    """
    global _session_pid
    # The count fails once another library has shut NVML down more often than it started it.
    if _session_pid == os.getpid() and _ask("nvmlDeviceGetCount") is not None:
        return True
    try:
        pynvml.nvmlInit()
    except Exception as error:
        log.debug("nvmlInit failed")
        code = getattr(error, "value", None)
        if code == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return False
        if code == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not host.has_nvidia_card():
            return False  # clusters install one image on nodes with and without cards
        cause, fix = _INIT_FAULTS.get(code, (f"NVML says {str(error)!r}", "Run `nbgpu doctor`."))
        raise DriverError(f"The NVIDIA driver is not working: {cause}.", advice=fix) from None
    _session_pid = os.getpid()
    return True


def _ask(function: str, *arguments: Any, **options: Any) -> Any:
    """Return pynvml's answer or None. It raises more than NVMLError, and older ones lack calls."""
    try:
        answer = getattr(pynvml, function)(*arguments, **options)
        return answer.decode() if isinstance(answer, bytes) else answer
    except Exception:
        log.debug("%s failed", function)
        return None


def _running(api: str, handle: Any) -> list[Any] | None:
    for version in ("", "_v2"):  # drivers before R510 lack the current version
        found = _ask(f"nvmlDeviceGet{api}RunningProcesses{version}", handle)
        if found is not None:
            return list(found)
    return None


def _only_draws(entry: Any) -> bool:
    """Return whether a process that both draws and computes is just a program on the desktop.

    Windows lists most programs so, with the memory of none. Linux lists those that use Vulkan.
    """
    if entry.usedGpuMemory is None:
        return True
    small = entry.usedGpuMemory < _DESKTOP_PROGRAM_SIZE
    return small and "python" not in (name_and_user(entry.pid)[0] or "")


@dataclass(frozen=True)
class Probe:
    """Reads one device. A forked child must find its own probes."""

    gpu: Gpu  # the fields that never change
    handle: Any = None  # None if the device failed, as calls on such a handle have crashed

    def _get(self, what: str, *arguments: Any, **options: Any) -> Any:
        if self.handle is None:
            return None
        return _ask(f"nvmlDeviceGet{what}", self.handle, *arguments, **options)

    def memory(self) -> Memory | None:
        if self.handle is None:
            return None
        try:
            # The first version counts the driver's reserve as used.
            info = self._get("MemoryInfo", version=getattr(pynvml, "nvmlMemory_v2", None))
            info = info or pynvml.nvmlDeviceGetMemoryInfo(self.handle)
        except pynvml.NVMLError as error:
            log.debug("GPU %s gave no memory reading", self.gpu.label)
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED or self.gpu.mig_parent:
                return None
            shared = host.memory()
            return Memory(shared.total, shared.used, shared.free, shared=True)
        return Memory(info.total, info.used, info.free)

    def processes(self) -> tuple[Process, ...] | None:
        """Return who is on the device, without names, which cost more to look up."""
        if self.handle is None:
            return None
        lists = {api: _running(api, self.handle) for api in _PROCESS_LISTS}
        found = {
            entry.pid: Process(entry.pid, kind, entry.usedGpuMemory)
            for api, kind in _PROCESS_LISTS.items()
            for entry in lists[api] or ()
        }
        for entry in lists["Graphics"] or ():
            if found[entry.pid].kind == "compute" and _only_draws(entry):
                found[entry.pid] = Process(entry.pid, "graphics", entry.usedGpuMemory)
        return tuple(found.values()) if found or lists["Compute"] is not None else None

    def slowdowns(self) -> tuple[str, ...]:
        """Return why the clocks are held down now. Being idle is no such reason."""
        bits = self._get("CurrentClocksEventReasons") or self._get("CurrentClocksThrottleReasons")
        return tuple(dict.fromkeys(why for bit, why in _SLOWDOWNS.items() if bit & (bits or 0)))

    def clocks_mhz(self) -> tuple[int | None, int | None]:
        """Return the multiprocessors' current and highest clock."""
        sm = pynvml.NVML_CLOCK_SM
        return self._get("ClockInfo", sm), self._get("MaxClockInfo", sm)

    def activity(self) -> Activity:
        """Return load, power and temperature now. This lists no processes, so it is cheap."""
        power = self._get("PowerUsage")  # milliwatts
        return Activity(
            getattr(self._get("UtilizationRates"), "gpu", None),
            power and power / 1000,
            self._get("Temperature", pynvml.NVML_TEMPERATURE_GPU),
        )

    def load_samples(self, start: float, end: float) -> list[LoadSample]:
        """Return the driver's load samples that lie wholly between two values of time.time().

        The driver keeps only its latest samples, so they may cover just the end of a long span.
        The list is empty for a span shorter than a sample, and where there are none, as on MIG.
        """
        _, kept = self._get("Samples", pynvml.NVML_GPU_UTILIZATION_SAMPLES, 0) or (None, ())
        ends = sorted((sample.timeStamp / 1e6, sample.sampleValue.uiVal) for sample in kept)
        samples = (LoadSample(before[0], *after) for before, after in pairwise(ends))
        return [sample for sample in samples if start <= sample.start < sample.end <= end]

    def neighbours(self) -> Neighbours:
        """Return who else computes on a device on which this process has a context."""
        gpu = self.read()
        listed = [p for p in gpu.processes or () if p.kind == "compute" and not p.is_mps_server]
        if not listed:  # not even this process, so the unlisted memory may be its own
            return Neighbours(0, 0)
        # One of them is this process. In a container the pids cannot say which.
        return Neighbours(len(listed) - 1, gpu.unlisted_work(own_context=True))

    def read(self) -> Gpu:
        total, used, free, shared = self.memory() or (None, None, None, False)
        processes, display = self.processes(), self._get("DisplayActive")
        return replace(
            self.gpu,
            memory_total=total,
            memory_used=used,
            memory_free=free,
            memory_shared=shared,
            utilization=getattr(self._get("UtilizationRates"), "gpu", None),
            temperature=self._get("Temperature", pynvml.NVML_TEMPERATURE_GPU),
            processes=processes and tuple(map(named, processes)),
            compute_mode=_COMPUTE_MODES.get(self._get("ComputeMode")),
            display=None if display is None else bool(display),
        )


def named(process: Process) -> Process:
    name, user = name_and_user(process.pid)
    if name is None:
        name = os.path.basename(_ask("nvmlSystemGetProcessName", process.pid) or "") or None
    return replace(process, name=name and plain(name), user=user)


def _slices(parent: Probe) -> Iterator[Probe]:
    branch = (_ask("nvmlSystemGetDriverVersion") or "").partition(".")[0]
    alone = not branch.isdigit() or int(branch) < _FIRST_DRIVER_WITH_SEVERAL_SLICES
    for slot in range(parent._get("MaxMigDeviceCount") or 0):
        if handle := parent._get("MigDeviceHandleByIndex", slot):
            get = Probe(parent.gpu, handle)._get
            instance = get("GpuInstanceId")
            gpu = replace(
                parent.gpu,
                uuid=get("UUID"),
                name=get("Name"),
                mig_parent=False,
                mig_slot=slot,
                mig_instance=instance,
                mig_alone=alone,
                mig_alias=f"MIG-{parent.gpu.uuid}/{instance}/{get('ComputeInstanceId')}",
            )
            yield Probe(gpu, handle)


def _open(index: int) -> list[Probe]:
    """Return a GPU and its slices. A Jetson's NVML gives none: only CUDA can describe it."""
    try:
        # By index, because a lookup by UUID fails for every GPU once one is lost.
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
    except Exception as error:
        log.debug("GPU %d cannot be opened", index)
        code = getattr(error, "value", None)
        if code == pynvml.NVML_ERROR_NOT_SUPPORTED:
            return []
        denied = code == pynvml.NVML_ERROR_NO_PERMISSION  # a scheduler gave it to another job
        why = NO_PERMISSION if denied else str(error)
        return [Probe(replace(gpu, error=why)) for gpu in _last_seen.get(index, [Gpu(index)])]
    uuid = uuid.decode() if isinstance(uuid, bytes) else uuid
    if not uuid.startswith("GPU-"):
        return []
    get = Probe(Gpu(index), handle)._get
    bus = getattr(get("PciInfo"), "busId", None)
    gpu = Gpu(
        index,
        uuid,
        get("Name"),
        compute_capability=get("CudaComputeCapability"),
        wddm=host.is_wsl() or get("CurrentDriverModel") == pynvml.NVML_DRIVER_WDDM,
        numa_node=get("NumaNodeId") not in (None, -1),
        pci_bus_id=bus.decode() if isinstance(bus, bytes) else bus,
        mig_parent=bool((get("MigMode") or [0])[0]),
    )
    whole = Probe(gpu, handle)
    found = [whole, *(_slices(whole) if gpu.mig_parent else ())]
    _last_seen[index] = [probe.gpu for probe in found]
    return found


def probes() -> list[Probe]:
    """Return every GPU, each followed by its MIG slices, or nothing if there is no NVML.

    Raises DriverError if the driver is broken.
    """
    if not start():
        return []
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        cause = f"NVML cannot count the GPUs: {error}."
        raise DriverError(cause, advice="Run `nbgpu doctor`.") from None
    return [probe for index in range(count) for probe in _open(index)]


def read_gpus() -> list[Gpu] | None:
    """Return a full reading of every device, or None if the machine has no NVML."""
    return [probe.read() for probe in probes()] if start() else None


def versions() -> tuple[str | None, str | None]:
    """Return the driver's version, and the newest CUDA that it runs."""
    if not start():
        return None, None
    cuda = _ask("nvmlSystemGetCudaDriverVersion")
    return _ask("nvmlSystemGetDriverVersion"), cuda and f"{cuda // 1000}.{cuda % 1000 // 10}"


def module_file() -> str:
    """Return where pynvml came from: a deprecated package of that name has shadowed NVIDIA's."""
    return str(pynvml.__file__)
