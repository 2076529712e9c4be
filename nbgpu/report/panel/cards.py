"""The Memory tab: one card a device. Hovering is plain CSS, so it works while a cell runs."""

import html
from dataclasses import replace

from nbgpu.monitor.sampler import Sampled, Snapshot
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.report.markup import escape, plain, prose
from nbgpu.report.memory import subtitle, title
from nbgpu.report.panel.frame import Frame, load_label, parts, scale_label, warning
from nbgpu.report.timeline import Mark, Segment, clock, gaps, layers, outlines, segments, span
from nbgpu.units import format_size

_COLUMNS_PER_TIP = 6
_FRESH_S = 3


def _place(left: int, right: int, frame: Frame) -> str:
    percent = 100 / frame.window.columns
    return f'style="left:{left * percent:.4g}%;width:{(right - left) * percent:.4g}%"'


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


def _cell_strip(frame: Frame) -> str:
    room = frame.window.columns // (4 if frame.compact else 15)
    groups: list[list[Mark]] = []
    for mark in reversed(frame.marks):  # where labels would crowd, the newest speaks for all
        if groups and mark.right + room > groups[-1][0].right:
            groups[-1].append(mark)
        else:
            groups.append([mark])
    runs = []
    for group in groups:
        cross = "✕" if any(mark.failed for mark in group) else ""
        label = f"<span>{cross}{group[0]._replace(first=group[-1].first).label}</span>"
        for mark in group:
            style = ' class="ng-failed"' if mark.failed else ""
            place = _place(mark.left, mark.right, frame)
            runs.append(f"<i{style} {place}>{label if mark is group[0] else ''}</i>")
    return f'<div class="ng-cells">{"".join(runs)}</div>'


def _tip(segment: Segment, frame: Frame) -> str:
    window = frame.window
    when = f"{clock(window.moment(segment.left))} – {clock(window.moment(segment.right))}"
    ran = [mark for mark in frame.marks if mark.left < segment.right and mark.right > segment.left]
    if ran:
        when += f"  cell {ran[0]._replace(last=ran[-1].last).label}"
    sizes = f"used {format_size(segment.used)}"
    if segment.own is not None:
        sizes = f"this kernel {format_size(segment.own)} · others {format_size(segment.others)}"
    activity = [
        form.format(value)
        for form, value in zip(("load {}%", "{:.0f} W", "{} °C"), segment[5:], strict=True)
        if value is not None
    ]
    text = "\n".join(filter(None, [when, sizes, " · ".join(activity)]))
    middle = round(50 * (segment.left + segment.right) / window.columns)
    zone = f"<i {_place(segment.left, segment.right, frame)}></i>"
    return f'{zone}<u style="--at:{middle}%">{text}</u>'


def _tips(uuid: str, frame: Frame) -> str:
    coarse = replace(frame.window, columns=frame.window.columns // _COLUMNS_PER_TIP)
    return "".join(
        _tip(s._replace(left=s.left * _COLUMNS_PER_TIP, right=s.right * _COLUMNS_PER_TIP), frame)
        for s in segments(frame.tracks[uuid], coarse)
    )


def _chart(name: str, drawn: dict[str, tuple[str, str]], frame: Frame) -> str:
    bands = "".join(f"M{mark.left} 0H{mark.right}V200H{mark.left}" for mark in frame.marks)
    paths = "".join(
        f'<path class="ng-area ng-{style}" d="{area}"/>'
        f'<path class="ng-edge ng-{style}" d="{edge}"/>'
        for style, (area, edge) in drawn.items()
    )
    return (
        f'<svg viewBox="0 0 {frame.window.columns} 200" role="img" aria-label="{name} over time" '
        f'preserveAspectRatio="none"><path class="ng-band" d="{bands}"/>{paths}</svg>'
    )


def _plot(device: Sampled, total: int, frame: Frame) -> str:
    found = frame.segments[device.memory.uuid]
    top = frame.top(device.memory.uuid, total)
    holes = "".join(f"<s {_place(*gap, frame)}></s>" for gap in gaps(found, frame.window))
    return (
        f'<div class="ng-plot">{holes}<div class="ng-sizes{" ng-whole" if top == total else ""}">'
        f"{_chart('Memory', layers(found, top), frame)}"
        f'<span class="ng-scale">{scale_label(top, total)}</span>'
        f'<span class="ng-scale ng-half">{format_size(top / 2)}</span></div>'
        f'<div class="ng-loads"><span>{load_label(device)}</span>'
        f"{_chart('Load', {'load': outlines(found, 'load', 100)}, frame)}</div>"
        f"{_tips(device.memory.uuid, frame)}</div>"
    )


def _axis(frame: Frame) -> str:
    seconds = frame.window.seconds
    ticks = f"−{span(seconds)}", f"−{span(seconds / 2)}", clock(frame.snapshot.time)
    return f'<div class="ng-axis">{"".join(f"<span>{tick}</span>" for tick in ticks)}</div>'


def _split(memory: DeviceMemory, total: int, snapshot: Snapshot) -> str:
    split = parts(memory)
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
    drawn, strip, axis = [], _cell_strip(frame), _axis(frame)
    for device in frame.snapshot.devices:
        memory, body = device.memory, ""
        if total := memory.total:
            body = (
                ("" if device.stale else strip)
                + _plot(device, total, frame)
                + axis
                + _split(memory, total, frame.snapshot)
            )
        state = " ng-stale" if device.stale else ""
        drawn.append(f'<div class="ng-card{state}">{_head(device)}{body}</div>')
    note = frame.snapshot.note
    return (f'<div class="ng-warning">{prose(note)}</div>' if note else "") + (
        f'<div class="ng-cards{" ng-compact" if frame.compact else ""}">{"".join(drawn)}</div>'
    )
