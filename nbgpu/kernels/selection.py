"""Which device a call runs on. It is decided at each call, so that it follows the binding."""

import ctypes
import os
import threading
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from nbgpu import frameworks
from nbgpu.errors import DriverError
from nbgpu.hardware import claim, cuda, host
from nbgpu.kernels.cpu.adapter import Adapter
from nbgpu.kernels.cpu.device import CpuDevice
from nbgpu.kernels.device import Device
from nbgpu.kernels.gpu import GpuDevice

# CUDA_ERROR_STUB_LIBRARY is a toolkit's placeholder for a driver, and CUDA_ERROR_NO_DEVICE.
_NO_GPU_CODES = (34, 100)

_starting = threading.Lock()
_cpu: CpuDevice | None = None


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    on_gpu: bool

    def __str__(self) -> str:
        return f"{'GPU' if self.on_gpu else 'CPU'} ({self.name})"


@cache  # CUDA fixes its devices when it starts
def _gpu_is_usable() -> bool:
    if find_spec("cupy") is None:
        return False
    try:
        driver = cuda.Driver(ctypes.CDLL(cuda.LIBRARY))
    except OSError:
        return False
    code = driver.library.cuInit(0)
    if code and code not in _NO_GPU_CODES:
        raise DriverError(
            f"The NVIDIA driver does not work: {driver.error('cuInit', code)}\n"
            "Try `%gpu doctor`, or `%gpu cpu` to run the kernels on the CPU."
        )
    return not code and driver.device_count() > 0


def _on_gpu() -> bool:
    bound = claim.bound()
    return _gpu_is_usable() if bound is None else bool(bound)


@cache
def _gpu() -> GpuDevice:
    return GpuDevice()


def _start_cpu() -> CpuDevice:
    global _cpu
    with _starting:
        if _cpu is None:
            _cpu = CpuDevice()
            frameworks.register(Adapter(_cpu))
        return _cpu


def current() -> Device:
    return _gpu() if _on_gpu() else _cpu or _start_cpu()


def current_device() -> DeviceInfo:
    """Return the `name` of the device that kernels run on now, and whether it is `on_gpu`."""
    return DeviceInfo(_gpu().name(), True) if _on_gpu() else DeviceInfo(host.cpu_name(), False)


def _unlock_in_child() -> None:
    global _starting
    _starting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
