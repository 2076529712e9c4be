"""Gives back the memory that nothing but tracebacks, outputs and caches hold."""

import gc
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import cast

from nbgpu import frameworks
from nbgpu.memory import tracebacks
from nbgpu.memory.holders import BUDGET_S, walker_for
from nbgpu.memory.roots import EARLIER, TRACEBACK, Roots, forget_outputs, main_namespace, roots_of
from nbgpu.memory.usage import DeviceMemory, MemoryUsage, memory_usage
from nbgpu.result import Result


@dataclass(frozen=True)
class FreedMemory(Result):
    _view = "holders"

    returned: int  # bytes that went back to the devices
    cached: int  # bytes that a pool would not give back, which its library can still reuse
    usage: MemoryUsage  # afterwards
    traceback_dropped: bool = False
    outputs_dropped: int = 0


def _returned(before: DeviceMemory, after: DeviceMemory) -> int:
    """Either figure can miss a part: the pools know their own, and the driver may not tell."""
    pooled = [(device.in_use or 0) + (device.cached or 0) for device in (before, after)]
    own = 0 if before.own is None or after.own is None else before.own - after.own
    return max(0, pooled[0] - pooled[1], own)


def _drop_tracebacks(roots: Roots) -> bool:
    if TRACEBACK not in roots.leftovers:
        return False
    # An error that the user kept in a variable is theirs, with all that it holds.
    theirs = walker_for(roots, BUDGET_S, ()).walk(list(roots.variables.values())).seen
    frames = cast(list[FrameType], roots.leftovers[EARLIER])
    tracebacks.clear(frame for frame in frames if id(frame) not in theirs)
    tracebacks.forget_last()
    return True


def free(namespace: Mapping[str, object]) -> FreedMemory:
    before = {device.uuid: device for device in memory_usage()}
    traceback_dropped = _drop_tracebacks(roots_of(namespace))
    outputs_dropped = forget_outputs(namespace)
    gc.collect()
    for adapter in frameworks.loaded():
        with suppress(Exception):  # what a broken library keeps shows in the result
            adapter.release_cache()
    usage = memory_usage()
    after = {device.uuid: device for device in usage}
    # The host drops out of the reading once its pool is empty.
    gone = {uuid: DeviceMemory(uuid, device.label) for uuid, device in before.items()}
    returned = sum(_returned(device, (gone | after)[uuid]) for uuid, device in before.items())
    cached = sum(device.cached or 0 for device in usage)
    return FreedMemory(returned, cached, usage, traceback_dropped, outputs_dropped)


def free_memory() -> FreedMemory:
    """Drop the last traceback and a notebook's output cache, and empty the libraries' caches.

    No variable is touched.
    """
    return free(main_namespace())
