"""Which device a call runs on. It is decided at each call, so that it follows the binding."""

import os
import threading
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from nbgpu import frameworks
from nbgpu.errors import DriverError
from nbgpu.hardware import claim, cuda, discovery, host
from nbgpu.kernels.cpu.adapter import Adapter
from nbgpu.kernels.cpu.device import CpuDevice
from nbgpu.kernels.device import Backend
from nbgpu.kernels.gpu import GpuDevice

lock = threading.RLock()  # for what threads must do in turn: starting a device, or a draw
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
        return discovery.start_cuda() is not None
    except cuda.CudaError as error:
        raise DriverError(
            f"The NVIDIA driver does not work: {error}\n"
            "Try `%gpu doctor`, or `%gpu cpu` to run the kernels on the CPU."
        ) from None


def _on_gpu() -> bool:
    bound = claim.bound()
    return _gpu_is_usable() if bound is None else bool(bound)


@cache
def _gpu() -> GpuDevice:
    return GpuDevice()


def _start_cpu() -> CpuDevice:
    global _cpu
    with lock:
        if _cpu is None:
            _cpu = CpuDevice()
            frameworks.register(Adapter(_cpu))
        return _cpu


def current() -> Backend:
    return _gpu() if _on_gpu() else _cpu or _start_cpu()


def current_device() -> DeviceInfo:
    """Return the `name` of the device that kernels run on now, and whether it is `on_gpu`."""
    return DeviceInfo(_gpu().name(), True) if _on_gpu() else DeviceInfo(host.cpu_name(), False)


def _unlock_in_child() -> None:
    global lock
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
