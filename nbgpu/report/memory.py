"""A memory reading as one line a device, and the words that the other memory views share."""

from nbgpu.frameworks.base import CPU
from nbgpu.monitor.usage import DeviceMemory, MemoryUsage
from nbgpu.report import markup
from nbgpu.report.markup import Html, plain
from nbgpu.result import as_html, as_text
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


@as_text.register
def _text(usage: MemoryUsage) -> str:
    prefix = f"{usage.label}: " if usage.label else ""
    lines = [
        f"{prefix}{title(device.label)}{f' ({subtitle(device)})' if subtitle(device) else ''}: "
        + _figures(device)
        for device in usage
    ]
    return "\n".join(map(plain, filter(None, [*lines, usage.note])))


def _row(device: DeviceMemory) -> list[object]:
    name = Html(f"<b>{markup.escape(title(device.label))}</b> {markup.muted(subtitle(device))}")
    if not device.total:
        return [name, markup.muted(_figures(device)), "", "", "", ""]
    own = min(device.own or 0, device.used or 0)
    parts = [(own, markup.BLUE), ((device.used or 0) - own, markup.GREY)]
    bar = markup.bar((size / device.total, paint) for size, paint in parts)
    return [name, bar, *map(format_size, (device.used, device.free, device.total, device.own))]


@as_html.register
def _html(usage: MemoryUsage) -> str:
    header = [usage.label or "", "", "Used", "Free", "Total", "This kernel"]
    table = markup.html_table([header, *map(_row, usage)], right=range(2, 6))
    return markup.block(table, markup.prose(usage.note or ""))
