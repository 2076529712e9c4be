"""The facts that help after an out-of-memory error."""

from dataclasses import dataclass

from nbgpu.frameworks.base import CPU
from nbgpu.hardware import claim
from nbgpu.holders.results import MemoryHolders
from nbgpu.holders.roots import Roots
from nbgpu.holders.search import find_holders
from nbgpu.monitor.cuda_state import read_cuda_state
from nbgpu.monitor.sources import HOST
from nbgpu.monitor.usage import DeviceMemory, measure, memory_usage
from nbgpu.result import Result


@dataclass(frozen=True)
class Shortage(Result):
    _view = "holders"

    devices: tuple[DeviceMemory, ...]
    holders: MemoryHolders
    limit: int | None = None  # the binding's cap on each pool


def shortage(roots: Roots, *, on_host: bool) -> Shortage:
    seen = read_cuda_state()
    gpus = [] if on_host else [device for device in memory_usage() if device.uuid != CPU]
    # With no context anywhere, making one is what failed, on CUDA's first device.
    involved = seen.contexts or (seen.visible or ())[:1]
    devices = tuple([gpu for gpu in gpus if gpu.uuid in involved] or gpus)
    limit = claim.limit() if devices else None
    devices = devices or measure([HOST], seen)
    return Shortage(devices, find_holders(roots, devices=devices), limit)
