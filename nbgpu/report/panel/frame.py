"""Everything that one drawing of the panel shows."""

import math
from typing import NamedTuple

from nbgpu.monitor.history import History, Track
from nbgpu.monitor.sampler import Sampled, Snapshot
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.report.panel.chart import Chart
from nbgpu.report.timeline import Window, clock, marks
from nbgpu.units import MIB, format_size

_AUTO_S = (30, 60, 120, 300, 600)


class Part(NamedTuple):
    style: str
    name: str
    size: int


class Frame(NamedTuple):
    """The charts may be a little older than the figures, and give their own time."""

    snapshot: Snapshot
    window: Window
    charts: dict[str, Chart]  # by UUID, for the devices that have a reading


def is_compact(snapshot: Snapshot) -> bool:
    return len(snapshot.devices) > 2


def compose(snapshot: Snapshot, history: History, seconds: float | None) -> Frame:
    """With no length given, the window grows with the history, up to ten minutes."""
    if seconds is None:
        age = snapshot.time - history.began
        seconds = next((length for length in _AUTO_S if age <= length), _AUTO_S[-1])
    compact = is_compact(snapshot)
    window = Window.ending(snapshot.time, seconds, 120 if compact else 240)
    tracks, empty = history.tracks(window.start), Track("", None, [], [])
    cells = marks(history.cells(window.start), window, 20 if compact else 40)
    charts = {
        uuid: Chart(device, tracks.get(uuid, empty), cells, window, snapshot.time, compact)
        for device in snapshot.devices
        if device.memory.total and (uuid := device.memory.uuid)
    }
    return Frame(snapshot, window, charts)


def figures(snapshot: Snapshot) -> list[object]:
    """Return a value that differs between two snapshots if they would read differently.

    Load counts in steps of ten points, as it never holds still. An idle GPU's 0 is its own step.
    """
    found: list[object] = [snapshot.cell_running, snapshot.note, snapshot.explanations]
    for device in snapshot.devices:
        memory = device.memory
        sizes = memory.used, memory.own, memory.in_use, memory.cached
        load = device.load and math.ceil(device.load / 10)
        found += [memory.uuid, memory.error, device.stale, device.bound, load]
        found += [size and format_size(size // MIB * MIB) for size in sizes]
    return found


def parts(device: DeviceMemory) -> list[Part]:
    """Split what is used, as far as it is known."""
    used, own, pooled = device.used or 0, device.own, device.in_use is not None
    pools = [Part("own", "in use", device.in_use or 0)]
    if device.cached is not None:
        pools.append(Part("cached", "cached", device.cached))
    in_pools = sum(part.size for part in pools)
    if own is None:
        if pooled:
            return [*pools, Part("unknown", "others and overhead", max(0, used - in_pools))]
        return [Part("unknown", "used, by whom is unknown", used)]
    mine = [Part("own", "this kernel", own)]
    if pooled:
        mine = [*pools, Part("rest", "rest of this kernel", max(0, own - in_pools))]
    return [*mine, Part("others", "others", device.others or 0)]


def warning(device: Sampled) -> str:
    if device.time is None:
        return f"no reading: {device.memory.error}"
    return f"stale, last read at {clock(device.time)}" if device.stale else ""
