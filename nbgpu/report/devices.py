"""The `%gpu` table."""

import os
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from nbgpu.binding.device import Device, details, format_age, lease_holder, own_file
from nbgpu.binding.inventory import QueueEntry, Survey
from nbgpu.hardware.gpu import Process
from nbgpu.report import markup
from nbgpu.report.markup import Html, escape, muted, plain
from nbgpu.result import as_html, as_text
from nbgpu.units import GIB, UNKNOWN, format_size

_HEADER = ("GPU", "Name", "Memory", "Used", "Load", "Temp", "State", "Who")
_HTML_HEADER = ("GPU", "Name", "Memory", "Load", "State", "Who")  # two figures to a cell
_MOST_LINES_IN_A_ROW = 3  # more go below the table, where they have its whole width
_MOST_GRAPHICS_LISTED = 3
_STATE_COLOURS = {
    "mine": markup.BLUE,
    "free": markup.GREEN,
    "busy": markup.ORANGE,
    "reserved": markup.ORANGE,
}


class _Line(NamedTuple):
    """One line of the "Who" column."""

    text: str
    details: str = ""


def short_name(device: Device) -> str:
    return (device.name or UNKNOWN).removeprefix("NVIDIA ")


def state(device: Device) -> str:
    if device.mine:
        return "mine"
    if device.unusable:
        return "unusable"
    return "busy" if device.busy else "reserved" if device.awaited else "free"


def _used(device: Device) -> str:
    if device.memory_total is None:
        return UNKNOWN
    used = UNKNOWN if device.memory_used is None else f"{device.memory_used / GIB:.1f}"
    return f"{used} / {device.memory_total / GIB:.1f} GiB"


def _fraction(device: Device, size: int | None) -> float:
    return (size or 0) / device.memory_total if device.memory_total else 0


def _process(process: Process, device: Device, leased: bool) -> _Line:
    job = device.job(process.pid)
    owner = ": ".join(filter(None, [process.user, plain(process.name or "", 32)]))
    who = own_file(job) or owner or "someone"
    if process.pid == device.own_pid:
        who = "this kernel" if process.pid == os.getpid() else "probably this kernel"
    memory = "memory unknown" if process.memory is None else format_size(process.memory)
    return _Line(who, details(job, memory) + (", leased" if leased else ""))


def _occupants(device: Device) -> list[_Line]:
    """Return a line for each process that computes on the device or leases it, largest first."""
    processes = sorted(device.processes or (), key=lambda process: -(process.memory or 0))
    lines, idle = [], list(device.leases or ())
    for process in (process for process in processes if process.kind == "compute"):
        # The lease of `nbgpu run` belongs to the command that it has started.
        family = (process.pid, device.job(process.pid).launcher or process.pid)
        leased = any(lease.pid in family for lease in device.leases or ())
        idle = [lease for lease in idle if lease.pid not in family]
        lines.append(_process(process, device, leased))
    for lease in idle:
        job = device.job(lease.pid)
        started_this = job.is_kernel and job.pid in device.parent_pids and not job.notebook
        holder = "this notebook" if started_this else lease_holder(lease, job)
        lines.append(_Line(f"leased by {holder}", details(job)))
    if graphics := [plain(p.name or p.pid, 32) for p in processes if p.kind == "graphics"]:
        more = len(graphics) - _MOST_GRAPHICS_LISTED
        shown = ", ".join(graphics[:_MOST_GRAPHICS_LISTED])
        lines.append(_Line(f"graphics: {shown}", f"and {more} more" if more > 0 else ""))
    return lines


def _obstacle(device: Device) -> str | None:
    """Return why it is unusable or busy, unless the list of occupants says so already."""
    if device.unusable:
        return "in exclusive mode" if device.locked else device.unusable
    return None if device.rivals or device.leases or device.hidden_work else device.busy


def _remarks(device: Device) -> list[str]:
    remarks = []
    if device.processes is None and not device.unusable:
        remarks.append("processes unknown")
    if device.memory_shared:
        remarks.append("memory shared with the host")
    if device.siblings:
        remarks.append(f"shares its memory with {', '.join(s.label for s in device.siblings)}")
    if device.memory_reclaimable >= GIB:
        remarks.append(f"{format_size(device.memory_reclaimable)} is the system's cache")
    elif device.memory_unexplained >= GIB and not device.hidden_work:
        remarks.append(f"{format_size(device.memory_unexplained)} is held by no listed process")
    return remarks


def _who(device: Device) -> list[_Line]:
    occupants = [] if device.mig_parent else _occupants(device)  # its slices list them
    before, after = [_obstacle(device)], [device.hidden_work, *_remarks(device)]
    return [*map(_Line, filter(None, before)), *occupants, *map(_Line, filter(None, after))]


def _figures(device: Device) -> tuple[str, str, str]:
    load = UNKNOWN if device.utilization is None else f"{device.utilization}%"
    heat = UNKNOWN if device.temperature is None else f"{device.temperature} °C"
    return _used(device), load, heat


def _text_table(devices: Sequence[Device], width: int | None) -> str:
    """Where "Who" would run past `width`, its lines go below their GPU's row instead."""
    rows, occupants = [_HEADER[:-1]], [[_HEADER[-1]]]
    for device in devices:
        used = device.memory_used
        bar = "" if used is None else markup.text_bar(_fraction(device, used))
        rows.append((device.label, short_name(device), bar, *_figures(device), state(device)))
        occupants.append([plain(" ".join(line)).rstrip() for line in _who(device)])
    figures = markup.text_table(rows, (3, 4, 5)).splitlines()
    column = max(map(len, figures)) + 2
    lines = [
        (row.ljust(column) + who).rstrip()
        for first, names in zip(figures, occupants, strict=True)
        for row, who in zip_longest([first], names, fillvalue="")
    ]
    if width and max(map(len, lines)) > width:
        lines, indent = figures[:1], " " * figures[0].index("Name")
        for row, names in zip(figures[1:], occupants[1:], strict=True):
            lines += [row, *(indent + who for who in names)]
    return "\n".join(lines)


def unbroken(*lines: str) -> Html:
    """Return lines that never wrap, so that a narrow pane scrolls instead."""
    return Html(f'<span style="white-space:nowrap">{"<br>".join(map(escape, lines))}</span>')


def _html_lines(lines: Sequence[_Line]) -> Html:
    """The column takes what room is left. Details that do not fit move below the name, whole."""

    def one(line: _Line) -> str:
        aside = f' <span style="display:inline-block;{markup.MUTED}">{escape(line.details)}</span>'
        style = "min-width:16em;padding:1px 0;overflow-wrap:anywhere"
        return f'<div style="{style}">{escape(line.text)}{aside if line.details else ""}</div>'

    return Html("".join(map(one, lines)))


def _html_label(device: Device) -> Html:
    return Html(f"<b>{escape(device.label)}</b>")


def _html_row(device: Device, who: Sequence[_Line]) -> tuple[str, ...]:
    own = _fraction(device, device.memory_own)
    others = _fraction(device, device.memory_used) - own
    bar = markup.bar([(own, markup.BLUE), (others, markup.GREY)], width="100%")
    used, load, heat = _figures(device)
    shown = Html("<b>mine</b>") if device.mine else state(device)
    return (
        _html_label(device),
        Html(f'<div style="width:max-content;max-width:10em">{escape(short_name(device))}</div>'),
        used if device.memory_used is None else Html(f"<div>{escape(used)}</div>{bar}"),
        load if device.temperature is None else Html(f"<div>{escape(load)}</div>{muted(heat)}"),
        markup.badge(shown, _STATE_COLOURS.get(state(device), markup.FAINT)),
        _html_lines(who),
    )


def _footer(survey: Survey) -> str:
    if survey.on_cpu:
        return "This kernel is bound to the CPU."
    if not survey.devices or any(device.mine for device in survey.devices):
        return ""
    if survey.too_late:
        return (
            "Not bound, and CUDA has already started. Restart the kernel and bind first, "
            "or use `%gpu auto --switch`."
        )
    return "Not bound. `%gpu auto` takes the best free GPU."


def _no_gpu(survey: Survey) -> str:
    return f"{survey.why_none[:1].upper()}{survey.why_none[1:]}."


def _wants(entry: QueueEntry, survey: Survey) -> str:
    if entry.wanted == len(entry.labels):
        return f"GPU {', '.join(entry.labels)}"
    if all(device.label in entry.labels or device.unusable for device in survey.devices):
        return markup.plural(entry.wanted, "GPU")
    return f"{entry.wanted} of GPUs {', '.join(entry.labels)}"


def _queue_rows(survey: Survey) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("Queue", "Who", "Wants", "Waited")]
    for place, entry in enumerate(survey.queue, 1):
        pid = f" (pid {entry.job.pid})" if entry.job.pid else ""
        who = (own_file(entry.job) or entry.user) + pid
        rows.append((str(place), who, _wants(entry, survey), format_age(entry.waited)))
    return rows


def table_text(survey: Survey, width: int | None = None) -> str:
    if not survey.devices:
        return _no_gpu(survey)
    table = _text_table(survey.devices, width)
    return f"{table}\n\n{markup.text_table(_queue_rows(survey), (3,))}" if survey.queue else table


def table_html(survey: Survey) -> Html:
    if not survey.devices:
        return markup.block(_no_gpu(survey))
    rows: list[tuple[str, ...]] = [_HTML_HEADER]
    crowds = []
    for device in survey.devices:
        if len(who := _who(device)) > _MOST_LINES_IN_A_ROW:
            crowds.append((_html_label(device), _html_lines(who)))
            who = [_Line("listed below")]
        rows.append(_html_row(device, who))
    below = [markup.html_table([("GPU", "Who"), *crowds])] if crowds else []
    below += [markup.html_table(_queue_rows(survey), (3,))] if survey.queue else []
    spaced = "".join(f'<div style="margin-top:10px">{table}</div>' for table in below)
    return Html(markup.html_table(rows, (2, 3)) + spaced)


@as_text.register
def _survey_text(survey: Survey) -> str:
    return f"{table_text(survey)}\n{_footer(survey)}".rstrip()


@as_html.register
def _survey_html(survey: Survey) -> str:
    return table_html(survey) + muted(markup.prose(_footer(survey)))


@as_text.register
def _device_text(device: Device) -> str:
    return plain(f"GPU {device.label}: {short_name(device)}, {_used(device)} used, {state(device)}")


@as_html.register
def _device_html(device: Device) -> str:
    return table_html(Survey((device,), on_cpu=False))
