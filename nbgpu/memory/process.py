"""What the whole process holds, and how much more it may take."""

import sys
from collections.abc import Collection
from typing import NamedTuple

from nbgpu import frameworks
from nbgpu.analysis.ledger import PROCESS
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.pools import Pooled, PoolStats
from nbgpu.hardware import host
from nbgpu.monitor.usage import DeviceMemory


class Room(NamedTuple):
    size: int  # that arrays may fill, with those that exist
    capped: bool  # by a library's limit, and not by what is free


def resident_record() -> int:
    """Return the most host memory that this process ever held, or 0 where nothing counts it."""
    if sys.platform == "win32":
        return 0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def resident() -> PoolStats:
    return PoolStats(PROCESS, CPU, host.resident(), None, resident_record())


def room_on(device: DeviceMemory, in_use: int, libraries: Collection[str]) -> Room | None:
    """Other processes keep what they have now."""
    if device.free is None:
        return None
    size = device.free + in_use + (device.cached or 0)
    if device.uuid == CPU:
        return Room(size, False)
    there = [each for each in frameworks.loaded(Pooled) if each.name in libraries]
    limits = frameworks.ask(there, lambda adapter: adapter.limit(device.uuid))
    limit = min(filter(None, limits.values()), default=size)
    return Room(min(size, limit), limit < size)
