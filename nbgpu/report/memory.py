"""A memory reading as one line a device, and the words that the other memory views share."""

from nbgpu.frameworks.base import CPU
from nbgpu.monitor.usage import DeviceMemory, MemoryUsage
from nbgpu.report.blocks import BLUE, GREY, Bar, Blocks, Paragraph, Strong, Words
from nbgpu.result import layout
from nbgpu.units import format_size

_KINDS = {"shared": "shared with the host", "limited": "the container's limit"}


def title(label: str) -> str:
    return "CPU" if label == CPU else f"GPU {label}"


def subtitle(device: DeviceMemory) -> str:
    """Return the device's name, and what its total is if that is not its own memory."""
    return ", ".join(filter(None, [device.name, _KINDS.get(device.kind)]))


def signed(size: int) -> str:
    return f"{'-' if size < 0 else '+'}{format_size(abs(size))}"


def _figures(device: DeviceMemory) -> str:
    if device.error:
        return f"no reading: {device.error}"
    used, free, total, own = map(format_size, (device.used, device.free, device.total, device.own))
    return f"{used} used, {free} free, {total} total; this kernel {own}"


def _bar(device: DeviceMemory) -> Bar:
    used, total = device.used or 0, device.total or 1
    own = min(device.own or 0, used)
    return Bar([(own / total, BLUE), ((used - own) / total, GREY)])


@layout.register
def _(usage: MemoryUsage) -> Blocks:
    for device in usage:
        name = title(device.label) + (f" ({subtitle(device)})" if subtitle(device) else "")
        label = Words(f"{usage.label}:") if usage.label else ""
        yield Paragraph(_bar(device), label, Strong(f"{name}:"), _figures(device))
    yield Paragraph(usage.note or "")
