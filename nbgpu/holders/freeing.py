"""Gives back the memory that nothing but tracebacks, outputs and caches hold."""

import gc
from collections.abc import Callable, Collection
from dataclasses import dataclass
from math import inf
from types import FrameType

from nbgpu import frameworks, log
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.pools import Pooled
from nbgpu.holders import leftovers
from nbgpu.holders.results import MemoryHolders
from nbgpu.holders.roots import Roots, module_globals
from nbgpu.holders.search import BUDGET_S, find_holders
from nbgpu.holders.tally import Search, run
from nbgpu.holders.walk import Arrays, Budget, Walker, never_entered
from nbgpu.monitor.cuda_state import in_use, read_pools
from nbgpu.monitor.usage import MemoryUsage, memory_usage
from nbgpu.result import Result
from nbgpu.units import MIB


@dataclass(frozen=True)
class FreedMemory(Result):
    _view = "holders"

    returned: int  # bytes that went back to the devices
    cached: int  # bytes that a pool would not give back, which its library can still reuse
    usage: MemoryUsage  # afterwards
    traceback_dropped: bool = False
    outputs_dropped: int = 0
    reusable: int = 0  # bytes that are no longer in use, yet stayed in their pool
    measured: bool = True  # if not, memory was too short for a reading, and more was returned
    holders: MemoryHolders | None = None  # of what is still in use, if nothing came back


class _Holdings:
    def __init__(self) -> None:
        self.usage = memory_usage()
        self.own = {device.uuid: device.own for device in self.usage}
        self.pools = [pool for pool in read_pools() if pool.device in self.own]

    def reserved(self, uuid: str) -> int:
        return sum(pool.reserved or 0 for pool in self.pools if pool.device == uuid)


def _returned(uuid: str, before: _Holdings, after: _Holdings) -> int:
    """Return the larger of two drops: in the pools' reserves, and in the driver's figure."""
    # The host drops out of the reading once its pool is empty.
    first, last = before.own[uuid], after.own.get(uuid)
    own = 0 if first is None or last is None else first - last
    return max(0, before.reserved(uuid) - after.reserved(uuid), own)


def _stray_frames(roots: Roots, devices: Collection[str]) -> list[FrameType]:
    """Return the ended calls that hold arrays and that surely no variable leads to.

    Libraries keep tracebacks by accident, as CuPy does while its first one is printed. An error
    that the user kept in a variable is theirs, so this search has no budget.
    """
    frames, opaque = leftovers.ended_calls(), never_entered(roots.opaque)
    held = Search("", None, frames)
    run([held], Walker(Arrays(devices), Budget(BUDGET_S), opaque), 1)
    if held.complete and held.size < MIB:
        return []
    del held
    in_modules = [each for _, names in module_globals(only_own=True) for each in names.values()]
    variables = Search("", None, [*roots.variables.values(), *in_modules])
    walker = Walker(Arrays(()), Budget(inf), opaque)
    run([variables], walker, 1)
    return [frame for frame in frames if variables.complete and id(frame) not in walker.owners]


def free(forget: Callable[[], tuple[bool, int]], roots: Callable[[], Roots]) -> FreedMemory:
    """`forget` drops the last error and the outputs, and says if there was one, and how many."""
    before = _Holdings()
    had_error, outputs = forget()
    gc.collect()
    with log.suppressed("looking for earlier tracebacks", MemoryError):
        if had_error and (frames := _stray_frames(roots(), {CPU, *before.own})):
            leftovers.clear(frames)
            del frames
            gc.collect()
    frameworks.ask(frameworks.loaded(Pooled), lambda adapter: adapter.release_cache())
    after = _Holdings()
    returned = sum(_returned(uuid, before, after) for uuid in before.own)
    cached = sum(device.cached or 0 for device in after.usage)
    reusable = max(0, in_use(before.pools) - in_use(after.pools) - returned)
    in_vain = not returned and not reusable and in_use(after.pools) >= MIB
    holders = find_holders(roots(), devices=after.usage.devices) if in_vain else None
    return FreedMemory(returned, cached, after.usage, had_error, outputs, reusable, holders=holders)
