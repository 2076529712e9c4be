"""The `%gpu` table."""

import os

from nbgpu.binding.device import Device, details, lease_holder, own_file
from nbgpu.binding.inventory import QueueEntry, Survey
from nbgpu.hardware.gpu import Process
from nbgpu.report import text
from nbgpu.report.blocks import (
    BLUE,
    FAINT,
    GREEN,
    GREY,
    ORANGE,
    Badge,
    Blocks,
    Cell,
    Gauge,
    Muted,
    Paragraph,
    Strong,
    Table,
    Words,
)
from nbgpu.result import layout
from nbgpu.units import GIB, UNKNOWN, format_age, format_size, plain, plural

_HEADER = ("GPU", "Name", "Memory", "Used", "Load", "Temp", "State", "Who")
_MOST_GRAPHICS_LISTED = 3
_STATE_COLOURS = {"mine": BLUE, "free": GREEN, "busy": ORANGE, "reserved": ORANGE}


def _line(who: str, aside: str = "") -> Paragraph:
    return Paragraph(Words(who), Muted(aside))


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


def _gauge(device: Device) -> Cell:
    if device.memory_used is None or not device.memory_total:
        return ""
    own, used = (
        (size or 0) / device.memory_total for size in (device.memory_own, device.memory_used)
    )
    return Gauge([(own, BLUE), (used - own, GREY)])


def _process(process: Process, device: Device, leased: bool) -> Paragraph:
    job = device.job(process.pid)
    owner = ": ".join(filter(None, [process.user, plain(process.name or "", 32)]))
    who = own_file(job) or owner or "someone"
    if process.pid == device.own_pid:
        who = "this kernel" if process.pid == os.getpid() else "probably this kernel"
    memory = "memory unknown" if process.memory is None else format_size(process.memory)
    return _line(who, details(job, memory) + (", leased" if leased else ""))


def _occupants(device: Device) -> list[Paragraph]:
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
        lines.append(_line(f"leased by {holder}", details(job)))
    if graphics := [plain(p.name or p.pid, 32) for p in processes if p.kind == "graphics"]:
        more = len(graphics) - _MOST_GRAPHICS_LISTED
        shown = ", ".join(graphics[:_MOST_GRAPHICS_LISTED])
        lines.append(_line(f"graphics: {shown}", f"and {more} more" if more > 0 else ""))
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


def _who(device: Device) -> list[Paragraph]:
    occupants = [] if device.mig_parent else _occupants(device)  # its slices list them
    before, after = [_obstacle(device)], [device.hidden_work, *_remarks(device)]
    return [*map(_line, filter(None, before)), *occupants, *map(_line, filter(None, after))]


def _row(device: Device) -> list[Cell]:
    return [
        Strong(device.label),
        short_name(device),
        _gauge(device),
        _used(device),
        UNKNOWN if device.utilization is None else f"{device.utilization}%",
        UNKNOWN if device.temperature is None else f"{device.temperature} °C",
        Badge(state(device), _STATE_COLOURS.get(state(device), FAINT)),
        _who(device),
    ]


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


def _wants(entry: QueueEntry, survey: Survey) -> str:
    if entry.wanted == len(entry.labels):
        return f"GPU {', '.join(entry.labels)}"
    if all(device.label in entry.labels or device.unusable for device in survey.devices):
        return plural(entry.wanted, "GPU")
    return f"{entry.wanted} of GPUs {', '.join(entry.labels)}"


def _queue(survey: Survey) -> Table:
    rows = []
    for place, entry in enumerate(survey.queue, 1):
        pid = f" (pid {entry.job.pid})" if entry.job.pid else ""
        who = (own_file(entry.job) or entry.user) + pid
        rows.append((str(place), who, _wants(entry, survey), format_age(entry.waited)))
    return Table(("Queue", "Who", "Wants", "Waited"), rows, right=[3])


def tables(survey: Survey) -> Blocks:
    """The GPUs and the queue, without the advice that is for a notebook's cell."""
    if not survey.devices:
        yield Paragraph(f"{survey.why_none[:1].upper()}{survey.why_none[1:]}.")
    yield Table(_HEADER, list(map(_row, survey.devices)), right=(3, 4, 5))
    yield _queue(survey)


def table_text(survey: Survey, width: int | None) -> str:
    return text.render(tables(survey), width)


@layout.register
def _(survey: Survey) -> Blocks:
    yield from tables(survey)
    yield Paragraph(Muted(_footer(survey)))


@layout.register
def _(device: Device) -> Blocks:
    about = f"{short_name(device)}, {_used(device)} used, {state(device)}"
    yield Paragraph(Strong(f"GPU {device.label}:"), Words(about))
