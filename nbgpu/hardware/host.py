"""The host: its memory, processors and cards, within a container's limits."""

import ctypes
import math
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from nbgpu import log

# As text: importing pathlib would add a twentieth to the time that binding takes.
CGROUP_ROOT = "/sys/fs/cgroup"
CGROUP_MEMBERSHIP = "/proc/self/cgroup"
PCI_DEVICES = "/sys/bus/pci/devices"
WSL_GPU = "/dev/dxg"
_SLOWEST_CLOCK_MHZ = 100  # a smaller reading is in some other unit


@dataclass(frozen=True)
class HostMemory:
    total: int
    free: int  # available, so reclaimable caches count as free
    own: int  # this process's resident set
    limited: bool  # whether the total is a container's or a job's limit

    @property
    def used(self) -> int:
        return self.total - self.free


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path), errors="replace") as file:
            return file.read().strip()
    except OSError:  # usual: which files exist depends on the system and its cgroup version
        return ""


def _cgroups(controller: str) -> Iterator[str]:
    """Yield this process's cgroup and its ancestors: a limit on any of them applies."""
    for line in _read(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = path.strip("/").split("/")
            for depth in range(len(parts) + 1):
                yield os.path.join(CGROUP_ROOT, controllers, *parts[:depth])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yield (limit, used) for each limited cgroup, of version 2 or 1."""
    for group in _cgroups("memory"):
        limit = _read(group, "memory.max") or _read(group, "memory.limit_in_bytes")
        if not limit.isdigit():
            continue
        used = _read(group, "memory.current") or _read(group, "memory.usage_in_bytes")
        stat = dict(line.split()[:2] for line in _read(group, "memory.stat").splitlines())
        reclaimable = stat.get("total_inactive_file") or stat.get("inactive_file") or 0
        yield int(limit), max(0, int(used or 0) - int(reclaimable))


def _psutil() -> Any:
    import psutil  # at first use: it would add a fifth to the time that binding takes

    return psutil


@cache
def _process(pid: int) -> Any:
    return _psutil().Process(pid)


def resident() -> int:
    """Return the bytes of this process's resident set."""
    return int(_process(os.getpid()).memory_info().rss)


def memory() -> HostMemory:
    system, own = _psutil().virtual_memory(), resident()
    limit, used = min(_memory_limits(), default=(system.total, 0))
    if limit < system.total:
        return HostMemory(limit, max(0, min(limit - used, system.available)), own, limited=True)
    return HostMemory(system.total, system.available, own, limited=False)


def usable_cores() -> int:
    """Return how many cores this process may keep busy, by affinity and cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroups("cpu"):
        quota = _read(group, "cpu.max").split() or [
            _read(group, f"cpu.cfs_{part}_us") for part in ("quota", "period")
        ]
        if all(part.isdigit() for part in quota):
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, min(limits))


def run_delay(thread: str = "/proc/thread-self") -> float:
    """Return for how many seconds a thread has been ready with no core free. Linux only."""
    figures = _read(thread, "schedstat").split()
    return int(figures[1]) * 1e-9 if figures else 0.0


def worker_delays() -> dict[str, float]:
    """Return the run delay of each thread that Python did not start, such as OpenMP's."""
    tasks = "/proc/self/task"
    found = os.listdir(tasks) if sys.platform == "linux" else []
    pythons = {str(thread.native_id) for thread in threading.enumerate()}
    return {each: run_delay(f"{tasks}/{each}") for each in found if each not in pythons}


@cache
def cpu_name() -> str:
    if sys.platform == "darwin":
        with log.suppressed("sysctl", OSError, subprocess.CalledProcessError):
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
    for line in _read("/proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    import platform  # here, since binding would otherwise spend time on loading it

    return platform.processor() or platform.machine()


def cpu_clock_mhz() -> float | None:
    with log.suppressed("reading the CPU clock"):  # some platforms and VMs have none
        if clock := _psutil().cpu_freq():
            mhz = clock.max or clock.current
            return mhz if mhz >= _SLOWEST_CLOCK_MHZ else None
    return None


def has_nvidia_card() -> bool:
    """Return whether an NVIDIA display or 3D controller is on the bus, whatever the driver says."""
    return any(
        _read(PCI_DEVICES, card, "vendor") == "0x10de"
        and _read(PCI_DEVICES, card, "class").startswith("0x03")
        for card in (os.listdir(PCI_DEVICES) if os.path.isdir(PCI_DEVICES) else ())
    )


def cpu_times() -> tuple[float, float]:
    """Return the busy and the total seconds since the host started, summed over its cores."""
    times = _psutil().cpu_times()._asdict()
    # Linux counts a guest's time in `user` and `nice` as well.
    total = sum(times.values()) - times.get("guest", 0) - times.get("guest_nice", 0)
    return total - times["idle"] - times.get("iowait", 0), total


def is_wsl() -> bool:
    return os.path.exists(WSL_GPU)


def trim_heap() -> None:
    """Have glibc give freed memory back to the system, which it seldom does by itself."""
    with log.suppressed("trimming the heap", AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
