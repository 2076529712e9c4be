"""The Memory tab: one card a device."""

import html
from functools import lru_cache

from nbgpu.monitor.usage import DeviceMemory
from nbgpu.report.html import escape, prose
from nbgpu.report.memory import subtitle, title
from nbgpu.report.panel.explanations import sentences
from nbgpu.report.panel.frame import Frame, is_compact, parts, warning
from nbgpu.report.timeline import clock
from nbgpu.units import format_size, plain

_FRESH_S = 3


@lru_cache  # here and below, since a cell seldom changes more than one of many GPUs
def _head(memory: DeviceMemory, bound: bool, trouble: str) -> str:
    name = subtitle(memory).removeprefix("NVIDIA ")
    badge = '<span class="ng-badge">bound</span>' if bound else ""
    figure = f"<b>{format_size(memory.used)}</b> of {format_size(memory.total)}"
    return (
        f'<div class="ng-head"><b>{escape(title(memory.label))}</b>{badge}'
        f'<span class="ng-name" title="{html.escape(plain(name))}">{escape(name)}</span>'
        f'<span class="ng-figure">{figure if memory.total else ""}</span></div>'
        + (f'<div class="ng-warning">⚠ {escape(trouble)}</div>' if trouble else "")
    )


@lru_cache
def _split(memory: DeviceMemory, asked: float | None) -> str:
    split, total = parts(memory), memory.total or 1
    bar = "".join(
        f'<i class="ng-{part.style}" style="width:{100 * part.size / total:.2f}%"></i>'
        for part in split
        if part.size
    )
    keys = "".join(
        f'<span><i class="ng-{style}"></i>{name} <b>{format_size(size)}</b></span>'
        for style, name, size in (*split, ("free", "free", memory.free))
    )
    if memory.in_use is not None and asked:
        keys += f'<span class="ng-date">in use and cached as of {clock(asked)}</span>'
    return f'<div class="ng-bar">{bar}</div><div class="ng-keys">{keys}</div>'


def cards(frame: Frame) -> str:
    snapshot, drawn = frame.snapshot, ""
    old = snapshot.pools_time and snapshot.time - snapshot.pools_time > _FRESH_S
    for device in snapshot.devices:
        body = _head(device.memory, device.bound, warning(device))
        if chart := frame.charts.get(device.memory.uuid):
            body += f'<div class="ng-plot">{chart.svg}{chart.tips}</div>'
            body += _split(device.memory, snapshot.pools_time if old else None)
        drawn += f'<div class="ng-card{" ng-stale" if device.stale else ""}">{body}</div>'
    note = f'<div class="ng-warning">{prose(snapshot.note)}</div>' if snapshot.note else ""
    for found, sentence in zip(snapshot.explanations, sentences(snapshot), strict=True):
        style = "ng-warning" if found.running else "ng-warning ng-past"
        note += f'<div class="{style}">{prose(sentence)}</div>'
    return f'{note}<div class="ng-cards{" ng-compact" * is_compact(snapshot)}">{drawn}</div>'
