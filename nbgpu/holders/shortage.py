"""The facts that help after an out-of-memory error."""

from dataclasses import dataclass, replace

from nbgpu.frameworks import out_of_memory
from nbgpu.frameworks.base import CPU
from nbgpu.hardware import claim
from nbgpu.holders import leftovers
from nbgpu.holders.results import MemoryHolders
from nbgpu.holders.roots import Roots
from nbgpu.holders.search import find_holders
from nbgpu.monitor.cuda_state import read_cuda_state
from nbgpu.monitor.sources import HOST
from nbgpu.monitor.usage import DeviceMemory, measure, memory_usage
from nbgpu.record.stacks import Place, Reader
from nbgpu.result import Result


@dataclass(frozen=True)
class Shortage(Result):
    _view = "holders"

    devices: tuple[DeviceMemory, ...]
    holders: MemoryHolders
    limit: int | None  # the binding's cap on each pool
    requested: int | None
    place: Place
    pool: out_of_memory.Pool


def shortage(error: BaseException, roots: Roots) -> Shortage:
    seen, on_host = read_cuda_state(), out_of_memory.ran_out(error) == "host"
    gpus = [] if on_host else [device for device in memory_usage() if device.uuid != CPU]
    # With no context anywhere, making one is what failed, on CUDA's first device.
    involved = seen.contexts or (seen.visible or ())[:1]
    devices = tuple([gpu for gpu in gpus if gpu.uuid in involved] or gpus)
    limit = claim.limit() if devices else None
    devices = devices or measure([HOST], seen)
    holders = find_holders(replace(roots, errors=[error, *roots.errors]), devices=devices)
    calls = leftovers.calls(error)
    place = Reader().place_of((f.f_code, f.f_globals.get("__name__"), n, None) for f, n in calls)
    requested, pool = out_of_memory.requested(error), out_of_memory.pool_then(error)
    return Shortage(devices, holders, limit, requested, place, pool)
