"""The Memory tab: one card a device."""

import html

from nbgpu.monitor.sampler import Sampled, Snapshot
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.report.html import escape, prose
from nbgpu.report.memory import subtitle, title
from nbgpu.report.panel.explanations import sentences
from nbgpu.report.panel.frame import Frame, is_compact, parts, warning
from nbgpu.report.timeline import clock
from nbgpu.units import format_size, plain

_FRESH_S = 3


def _head(device: Sampled) -> str:
    memory, trouble = device.memory, warning(device)
    name = subtitle(memory).removeprefix("NVIDIA ")
    badge = '<span class="ng-badge">bound</span>' if device.bound else ""
    figure = f"<b>{format_size(memory.used)}</b> of {format_size(memory.total)}"
    return (
        f'<div class="ng-head"><b>{escape(title(memory.label))}</b>{badge}'
        f'<span class="ng-name" title="{html.escape(plain(name))}">{escape(name)}</span>'
        f'<span class="ng-figure">{figure if memory.total else ""}</span></div>'
        + (f'<div class="ng-warning">⚠ {escape(trouble)}</div>' if trouble else "")
    )


def _split(memory: DeviceMemory, snapshot: Snapshot) -> str:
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
    asked = snapshot.pools_time
    if memory.in_use is not None and asked and snapshot.time - asked > _FRESH_S:
        keys += f'<span class="ng-date">in use and cached as of {clock(asked)}</span>'
    return f'<div class="ng-bar">{bar}</div><div class="ng-keys">{keys}</div>'


def cards(frame: Frame) -> str:
    snapshot, drawn = frame.snapshot, ""
    for device in snapshot.devices:
        body = _head(device)
        if chart := frame.charts.get(device.memory.uuid):
            body += f'<div class="ng-plot">{chart.svg}{chart.tips}</div>'
            body += _split(device.memory, snapshot)
        drawn += f'<div class="ng-card{" ng-stale" if device.stale else ""}">{body}</div>'
    note = f'<div class="ng-warning">{prose(snapshot.note)}</div>' if snapshot.note else ""
    for found, sentence in zip(snapshot.explanations, sentences(snapshot), strict=True):
        note += (
            f'<div class="ng-warning{"" if found.running else " ng-past"}">{prose(sentence)}</div>'
        )
    return f'{note}<div class="ng-cards{" ng-compact" * is_compact(snapshot)}">{drawn}</div>'
