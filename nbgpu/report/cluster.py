"""A cluster's placement, memory and timing, each as a headline and a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from nbgpu.cluster.values import ClusterMemory, ClusterTiming, Placement, WorkerStatus, WorkerTiming
from nbgpu.report import markup
from nbgpu.report.devices import short_name
from nbgpu.result import as_html, as_text
from nbgpu.units import UNKNOWN, format_duration, format_size


class _Page(NamedTuple):
    headline: str
    rows: Sequence[Sequence[object]]  # a float is a share, drawn as a bar
    right: Sequence[int] = ()


def _worker_row(worker: WorkerStatus) -> tuple[str, ...]:
    if worker.error:
        return worker.address, UNKNOWN, UNKNOWN, worker.error
    gpus = ", ".join(f"{d.label} ({short_name(d)})" for d in worker.devices if d.mine)
    if worker.placed_by_dask_cuda:
        gpus = "left as dask-cuda placed it"
    gpus = gpus or ("none: runs on the CPU" if worker.bound else "not bound")
    return worker.name, worker.host, gpus, " ".join(worker.notes)


def _placement(placement: Placement) -> _Page:
    headline = "" if placement.workers else "The cluster has no workers yet."
    return _Page(headline, [("Worker", "Host", "GPU", ""), *map(_worker_row, placement.workers)])


def _memory(memory: ClusterMemory) -> _Page:
    rows: list[Sequence[object]] = [("Host", "GPU", "Name", "", "Used", "Free", "Total", "Workers")]
    for host, device in memory.devices:
        sizes = device.memory_used, device.memory_free, device.memory_total
        share = sizes[0] / sizes[2] if sizes[0] is not None and sizes[2] else ""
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
    return _Page(memory.label or "", rows, right=(4, 5, 6))


def _timing_row(worker: WorkerTiming, total: float) -> tuple[object, ...]:
    if worker.error or worker.finished is None:
        return worker.name or worker.address, "", "", "", worker.error or "idle"
    return worker.name, worker.tasks, format_duration(worker.finished), worker.finished / total, ""


def _timing(timing: ClusterTiming) -> _Page:
    total, returned, backlog = map(format_duration, (timing.total, timing.returned, timing.backlog))
    headline = f"{total} on {timing.device}"
    if timing.unfinished:
        headline = f"No total: no live worker is running {timing.unfinished} of its futures"
    elif timing.workers and timing.workers[0].finished:
        headline += f"; the slowest was worker {timing.workers[0].name}"
    headline += f". Python returned after {returned}. Left out: {backlog} of waiting beforehand."
    rows = [_timing_row(worker, timing.total) for worker in timing.workers]
    return _Page(headline, [("Worker", "Tasks", "Finished", "", ""), *rows], right=(1, 2))


def _register(kind: type, describe: Any) -> None:
    def table(page: _Page, draw: Any, bar: Any) -> str:
        rows = [[bar(c) if isinstance(c, float) else c for c in row] for row in page.rows]
        return draw(rows, page.right) if len(rows) > 1 else ""

    def text(value: object) -> str:
        page = describe(value)
        body = table(page, markup.text_table, markup.text_bar)
        return f"{markup.plain(page.headline)}\n{body}".strip()

    def html(value: object) -> str:
        page = describe(value)
        body = table(page, markup.html_table, lambda share: markup.bar([(share, markup.BLUE)]))
        return markup.block(page.headline, body)

    as_text.register(kind, text)
    as_html.register(kind, html)


_register(Placement, _placement)
_register(ClusterMemory, _memory)
_register(ClusterTiming, _timing)
