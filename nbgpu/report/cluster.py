"""A cluster's placement, memory and timing, each as a headline and a table."""

from nbgpu.cluster.values import ClusterMemory, ClusterTiming, Placement, WorkerStatus, WorkerTiming
from nbgpu.report.blocks import BLUE, Blocks, Cell, Gauge, Paragraph, Table, Words
from nbgpu.report.devices import short_name
from nbgpu.result import layout
from nbgpu.units import UNKNOWN, format_duration, format_size


def _worker_row(worker: WorkerStatus) -> tuple[str, ...]:
    if worker.error:
        return worker.address, UNKNOWN, UNKNOWN, worker.error
    gpus = ", ".join(f"{d.label} ({short_name(d)})" for d in worker.devices if d.mine)
    if worker.placed_by_dask_cuda:
        gpus = "left as dask-cuda placed it"
    gpus = gpus or ("none: runs on the CPU" if worker.bound else "not bound")
    return worker.name, worker.host, gpus, " ".join(worker.notes)


@layout.register
def _(placement: Placement) -> Blocks:
    if not placement.workers:
        yield Paragraph("The cluster has no workers yet.")
    yield Table(("Worker", "Host", "GPU", ""), list(map(_worker_row, placement.workers)))


@layout.register
def _(memory: ClusterMemory) -> Blocks:
    rows: list[tuple[Cell, ...]] = []
    for host, device in memory.devices:
        sizes = device.memory_used, device.memory_free, device.memory_total
        share = Gauge([(sizes[0] / sizes[2], BLUE)]) if sizes[0] is not None and sizes[2] else ""
        names = [
            w.name
            for w in memory.workers
            if any(d.mine and d.uuid == device.uuid for d in w.devices)
        ]
        who = device.error or ", ".join(names)
        rows.append((host, device.label, short_name(device), share, *map(format_size, sizes), who))
    without_gpus = {
        worker.host or worker.address: worker.error or " ".join(worker.notes) or "no NVIDIA GPU"
        for worker in memory.workers
        if not worker.devices
    }
    rows += [(where, *[""] * 6, why) for where, why in without_gpus.items()]
    yield Paragraph(Words(memory.label or ""))
    header = "Host", "GPU", "Name", "", "Used", "Free", "Total", "Workers"
    yield Table(header, rows, right=(4, 5, 6))


def _timing_row(worker: WorkerTiming, total: float) -> tuple[Cell, ...]:
    if worker.error or worker.finished is None:
        return worker.name or worker.address, "", "", "", worker.error or "idle"
    share = Gauge([(worker.finished / total, BLUE)])
    return worker.name, f"{worker.tasks:,}", format_duration(worker.finished), share, ""


@layout.register
def _(timing: ClusterTiming) -> Blocks:
    total, returned, backlog = map(format_duration, (timing.total, timing.returned, timing.backlog))
    headline = f"{total} on {timing.device}"
    if timing.unfinished:
        headline = f"No total: no live worker is running {timing.unfinished} of its futures"
    elif timing.workers and timing.workers[0].finished:
        headline += f"; the slowest was worker {timing.workers[0].name}"
    headline += f". Python returned after {returned}. Left out: {backlog} of waiting beforehand."
    yield Paragraph(Words(headline))
    rows = [_timing_row(worker, timing.total) for worker in timing.workers]
    yield Table(("Worker", "Tasks", "Finished", "", ""), rows, right=(1, 2))
