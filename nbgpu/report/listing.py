"""What the `nbgpu` command prints: the table or JSON, once or every second."""

import json
import shutil
import sys
import time
from typing import Any

from nbgpu import log
from nbgpu.binding.device import Device
from nbgpu.binding.inventory import QueueEntry, Survey, survey_for_command
from nbgpu.errors import DriverError
from nbgpu.hardware.processes import Job
from nbgpu.report.devices import state, table_text
from nbgpu.version import __version__

_WATCH_S = 1
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"
_DEVICE_KEYS = (
    *("index", "label", "uuid", "name", "compute_capability", "compute_mode"),
    *("memory_total", "memory_used", "memory_free", "utilization", "temperature"),
    *("mine", "busy", "unusable"),
)


def _job(job: Job) -> dict[str, Any]:
    age = None if job.age is None else round(job.age, 1)
    return {"running_for": age, "notebook": job.notebook, "script": job.script}


def _device(device: Device) -> dict[str, Any]:
    record = {key: getattr(device, key) for key in _DEVICE_KEYS} | {"state": state(device)}
    record["shares_memory_with"] = [sibling.label for sibling in device.siblings]
    for key, found in (("processes", device.processes), ("leases", device.leases)):
        record[key] = found and [vars(each) | _job(device.job(each.pid)) for each in found]
    return record


def _request(entry: QueueEntry) -> dict[str, Any]:
    who = {"pid": entry.job.pid or None, "user": entry.user} | _job(entry.job)
    return who | {"count": entry.wanted, "gpus": entry.labels, "waited": round(entry.waited, 1)}


def _record(survey: Survey) -> dict[str, Any]:
    return {
        "nbgpu": __version__,
        "time": time.time(),
        "devices": list(map(_device, survey.devices)),
        "queue": list(map(_request, survey.queue)),
        "why_no_gpu": survey.why_none or None,
    }


def _table(survey: Survey) -> str:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    return table_text(survey, width)


def _frame(as_json: bool) -> str:
    """Return one reading for `--watch`, which outlasts a driver that fails for a while."""
    try:
        survey = survey_for_command()
    except DriverError as error:
        log.debug("the GPUs cannot be listed")
        survey = Survey((), on_cpu=False, why_none=error.cause.rstrip("."))
    if as_json:
        return json.dumps(_record(survey))
    return f"{time.strftime('%H:%M:%S')}  Ctrl-C stops.\n{_table(survey)}\n"


def _redraw(frame: str) -> str:
    """Return what draws over the screen. A line too many would scroll the top out of sight."""
    width, height = shutil.get_terminal_size()
    lines = [
        line[n : n + width] for line in frame.splitlines() for n in range(0, len(line) or 1, width)
    ]
    if len(lines) >= height:
        lines[height - 2 :] = [f"({len(lines) - height + 2} more lines: enlarge the window)"]
    return _HOME + "".join(f"{_CLEAR_LINE}{line}\n" for line in lines) + _CLEAR_BELOW


def show(*, as_json: bool = False, watch: bool = False) -> None:
    """Print the GPUs and who is on them. With `watch`, go on until Ctrl-C."""
    if not watch:
        survey = survey_for_command()
        print(json.dumps(_record(survey), indent=2) if as_json else _table(survey))
        return
    while True:
        frame = _frame(as_json)
        sys.stdout.write(_redraw(frame) if sys.stdout.isatty() and not as_json else f"{frame}\n")
        sys.stdout.flush()
        time.sleep(_WATCH_S)
