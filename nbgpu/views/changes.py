"""The change and the peak over a cell, as one line a device."""

from nbgpu.memory.tracking import DeviceChange, MemoryChange
from nbgpu.result import as_html, as_text
from nbgpu.units import MIB, format_size
from nbgpu.views.markup import Html, block, escape, muted, plain
from nbgpu.views.memory import signed, title

_NOTICEABLE = 16 * MIB
_UNKNOWN = (
    "The change is unknown: the driver gives no figure for this kernel, "
    "and no library with a memory pool was used."
)


def _parts(change: DeviceChange) -> tuple[str, str, str]:
    """Return the device, the figures, and what they count."""
    bound = "" if change.exact else "at least "
    figures = f"{signed(change.delta)}, peak {bound}{format_size(change.peak)}"
    detail = [f"{' and '.join(change.libraries)} arrays" if change.libraries else "whole process"]
    if change.start:
        detail.append(f"{format_size(change.start)} at the start")
    if change.process_delta is not None and abs(change.process_delta - change.delta) >= _NOTICEABLE:
        detail.append(f"whole process {signed(change.process_delta)}")
    return title(change.label), figures, "; ".join(detail)


def _lines(change: MemoryChange) -> list[tuple[str, str, str]]:
    if len(change.devices) > 1 and not change.peak:
        return [("GPUs", "+0 B", "this kernel was not seen on any")]
    return list(map(_parts, change.devices))


@as_text.register
def _text(change: MemoryChange) -> str:
    lines = [plain(f"{name}: {figures} ({detail})") for name, figures, detail in _lines(change)]
    return "\n".join(lines) or _UNKNOWN


@as_html.register
def _html(change: MemoryChange) -> str:
    lines: list[str] = [
        Html(f"{escape(name)}: <b>{escape(figures)}</b> {muted(f'({detail})')}")
        for name, figures, detail in _lines(change)
    ]
    return block(*lines or [_UNKNOWN])
