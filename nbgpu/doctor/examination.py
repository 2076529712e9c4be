"""Which trials run, on which GPU, and within what time."""

import os
import platform
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from nbgpu.binding import environment, inventory, leases, mask
from nbgpu.binding.acquire import acquire
from nbgpu.binding.device import Device
from nbgpu.binding.request import Request
from nbgpu.doctor import driver_trials, library_trials
from nbgpu.doctor.report import Check, Report, Verdict
from nbgpu.errors import NbgpuError
from nbgpu.frameworks import census
from nbgpu.hardware import child, claim, cuda, host
from nbgpu.version import __version__

_BUDGET_S = 55
_FAIR_TIMEOUT_S = 15  # a trial that outlasts this has hung
_MOST_AT_ONCE = 3  # each has a context of several hundred MiB
_REPORT_IT = "Please report this, with the output of `nbgpu doctor --json`."
_BY_UUID = f"Set {mask.MASK} to the GPU's UUID before starting Python. {_REPORT_IT}"


class _Trial(NamedTuple):
    name: str
    function: Callable[..., Verdict]
    arguments: tuple[object, ...]
    fix: str
    needs_gpu: bool = True


def _trials(uuid: str | None) -> Iterator[_Trial]:
    """The quick ones come first, so that a slow framework cannot use up their time."""
    drivers, libraries = driver_trials, library_trials
    yield _Trial("probe", drivers.probe_is_harmless, (), _BY_UUID)
    yield _Trial("CUDA identity", drivers.cuda_gets, (uuid,), _BY_UUID)
    fix = f"Do not trust this kernel's share in `%gpumem`. {_REPORT_IT}"
    yield _Trial("process memory", drivers.memory_follows, (uuid,), fix)
    fix = f"Synchronize with your framework's own call. {_REPORT_IT}"
    yield _Trial("wait", drivers.wait_covers_side_stream, (), fix)
    fix = "Time short work with `-r`, and try again when the machine is quieter."
    yield _Trial("timer floor", drivers.timer_floor, (bool(uuid),), fix, needs_gpu=False)
    fix = "Set NBGPU_LEASE_DIR to a local folder that every user can write to (mode 1777)."
    yield _Trial("leases", libraries.leases_work, (), fix, needs_gpu=False)
    fix = "pip install --upgrade ipywidgets jupyterlab_widgets"
    yield _Trial("widgets", libraries.widgets_match, (), fix, needs_gpu=False)
    fix = f"If a library is missing, install the CUDA toolkit that CuPy needs. {_REPORT_IT}"
    yield _Trial(
        "kernels", libraries.kernels_agree, (uuid,), fix if uuid else _REPORT_IT, needs_gpu=False
    )
    for module in census.installed():
        name = f"{census.NAMES[module]} identity"
        yield _Trial(name, libraries.framework_gets, (module, uuid), _BY_UUID)
    fix = "Reinstall PyTorch, and take other copies of cuDNN off LD_LIBRARY_PATH."
    yield _Trial("cuDNN", libraries.cudnn_convolves, (uuid,), fix)


def _run(trial: _Trial, env: Mapping[str, str], timeout: float) -> Check:
    try:
        verdict = Verdict(*child.ask(trial.function, *trial.arguments, timeout=timeout, env=env))
    except child.ChildError as error:
        verdict = Verdict("fail", str(error))
        if isinstance(error, child.ChildTimeoutError) and timeout < _FAIR_TIMEOUT_S:
            verdict = Verdict("skipped", "the minute was up", "Run it again: caches are warm now.")
    fix = verdict.fix or (trial.fix if verdict.status == "fail" else None)
    return Check(trial.name, verdict.status, verdict.reason, fix)


def _borrow_gpu(stack: ExitStack) -> tuple[Device, dict[str, str]]:
    """Return the bound GPU, or lease a free one, and the variables that give it to a child."""
    env, devices = environment.inherited(), inventory.list_devices()
    in_use = cuda.active_devices().values()
    devices = [d for d in devices if not (d.compute_mode == "exclusive" and d.uuid in in_use)]
    stack.callback(leases.keep_only, claim.bound() or ())
    device = next((d for d in devices if d.mine), None) or acquire(devices, Request("auto"))[0][0]
    entry = mask.entries(inventory.list_devices(), env)[device.uuid or ""]
    return device, mask.variables([entry], env)


def _find_gpu(driver: Check, stack: ExitStack) -> tuple[Check, Device | None, dict[str, str]]:
    why, fix = "the driver check did not pass", None
    if driver.status == "skipped":
        why = driver.reason
    elif mask.hides_all(environment.inherited()):
        why = f"{mask.MASK} hides every GPU"
    elif driver.status == "pass":
        try:
            device, variables = _borrow_gpu(stack)
            return (
                Check("GPU", "pass", f"testing on GPU {device.label}, {device.name}"),
                device,
                variables,
            )
        except NbgpuError as error:
            why = str(error).partition("\nTry ")[0]
            fix = "Run `%gpu auto --share`, then `%gpu doctor`, to test on a busy one."
    return Check("GPU", "skipped", why, fix), None, {mask.MASK: mask.HIDE_ALL}


def examine() -> Report:
    """Run every check, in child processes, within a minute. This process's CUDA is untouched."""
    deadline = time.monotonic() + _BUDGET_S
    first = _Trial("driver", driver_trials.driver_answers, (), "Check that `nvidia-smi` works.")
    driver = _run(first, os.environ, _FAIR_TIMEOUT_S)
    with ExitStack() as stack:
        gpu, device, variables = _find_gpu(driver, stack)
        env = dict(os.environ) | variables

        def run(trial: _Trial) -> Check:
            if trial.needs_gpu and device is None:
                return Check(trial.name, "skipped", "there is no GPU to test on")
            return _run(trial, env, max(0, deadline - time.monotonic()))

        exclusive = device is not None and device.compute_mode == "exclusive"
        at_once = 1 if exclusive else min(_MOST_AT_ONCE, host.usable_cores())
        with ThreadPoolExecutor(at_once) as threads:
            checks = tuple(threads.map(run, _trials(device.uuid if device else None)))
    return Report(
        __version__, platform.python_version(), platform.platform(), (driver, gpu, *checks)
    )
