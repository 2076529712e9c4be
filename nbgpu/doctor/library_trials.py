"""Trials of the frameworks, the kernels, the lease folder and the widgets. Each runs in a child."""

import importlib.metadata
import os
from importlib.util import find_spec
from typing import Any

from nbgpu import frameworks, log
from nbgpu.binding import leases, state
from nbgpu.doctor.report import Status, Verdict
from nbgpu.errors import UnavailableError
from nbgpu.frameworks import census
from nbgpu.hardware import child, claim

_TOLERANCE = 1e-5
_CUDNN_TOLERANCE = 1e-4  # it may choose Winograd's method or an FFT, which round more
_FIRST_UNIFORMS = (0.7353244530968368, 0.6142074400559068, 0.11007806099951267)  # as published
_TRIAL_LEASE = "doctor"


def framework_gets(module: str, uuid: str) -> Verdict:
    version, why_not, used = census.try_library(module)
    if why_not:
        name = frameworks.adapter(module).name
        fix = f"To use {name} on the GPU, install its build for this driver's CUDA."
        return Verdict(
            "skipped", f"{version} cannot use the GPU: {why_not}" if version else why_not, fix
        )
    if used != [uuid]:
        return Verdict("fail", f"{version} allocates on {', '.join(used) or 'no GPU'}, not {uuid}")
    return Verdict("pass", f"{version} allocates on {uuid}")


def private_names_exist(module: str) -> Verdict:
    try:
        missing = frameworks.missing_private_names(module)
    except Exception as error:
        log.debug("%s cannot be imported", module)
        return Verdict("skipped", f"it fails to import: {' '.join(str(error).split())}")
    if missing:
        return Verdict("fail", f"nbgpu relies on {', '.join(missing)}, which this version lacks")
    return Verdict("pass", "it has every private name that nbgpu relies on")


def _convolution_error(method: str) -> float:
    import numpy as np

    from nbgpu import kernels

    random = np.random.default_rng(0)
    x, w = (random.random(shape, np.float32) for shape in [(2, 5, 19, 23), (7, 5, 3, 3)])
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), axis=(2, 3))
    expected = np.einsum("nchwij,fcij->nfhw", windows, w)
    options: dict[str, Any] = {"method": method}
    got = kernels.conv2d(kernels.to_device(x), kernels.to_device(w), **options).get()
    return float(np.nan_to_num(abs(got - expected).max() / abs(expected).max(), nan=np.inf))


def kernels_agree(uuid: str | None) -> Verdict:
    from nbgpu import kernels

    on_gpu = uuid and find_spec("cupy")
    claim.record((uuid,) if uuid and on_gpu else ())
    if not on_gpu and not find_spec("ziglang"):
        package = "cupy-cuda12x or cupy-cuda13x" if uuid else "ziglang"
        return Verdict("skipped", "nothing here can compile them", f"pip install {package}")
    errors = {method: _convolution_error(method) for method in ("direct", "tiled")}
    draws = kernels.Generator(seed=[12345] * 6, substreams=1).uniform(len(_FIRST_UNIFORMS)).get()
    errors["uniform"] = float(abs(draws - _FIRST_UNIFORMS).max())
    if max(errors.values()) <= _TOLERANCE:  # last, so that a missing cuBLAS hides nothing worse
        errors["gemm"] = _convolution_error("gemm")
    where = kernels.current_device()
    if wrong := [f"{name} by {error:.1g}" for name, error in errors.items() if error > _TOLERANCE]:
        return Verdict("fail", f"wrong on the {where}: {', '.join(wrong)}")
    return Verdict("pass", f"{', '.join(errors)} agree with the reference on the {where}")


def cudnn_convolves(uuid: str) -> Verdict:
    if not find_spec("torch") or not find_spec("cupy"):
        reason = "nbgpu reaches cuDNN through PyTorch and CuPy, which are not both installed"
        return Verdict("skipped", reason, 'Only conv2d(method="torch") needs them.')
    claim.record((uuid,))
    try:
        error = _convolution_error("torch")
    except UnavailableError as missing:
        return Verdict("skipped", str(missing))
    status: Status = "pass" if error <= _CUDNN_TOLERANCE else "fail"
    return Verdict(status, f"a convolution's relative error is {error:.1g}")


def lease_holders() -> list[int | None]:
    return [lease.pid for lease in state.leases.holders(_TRIAL_LEASE) or ()]


def leases_work() -> Verdict:
    if not leases.SUPPORTED:
        return Verdict("skipped", "leases need Linux")
    folder = leases.folder()
    try:
        while not state.leases.take(_TRIAL_LEASE, state.leases.holders(_TRIAL_LEASE) or ()):
            pass  # another doctor took that slot first
    except OSError as error:
        return Verdict("fail", f"{folder} is unusable: {error.strerror or error}")
    if os.getpid() not in child.ask(lease_holders, timeout=20):
        return Verdict("fail", f"another process cannot see a lease in {folder}")
    mode = os.stat(folder).st_mode
    who = "every user" if mode & 0o002 else "its group only" if mode & 0o020 else "its owner only"
    return Verdict("pass", f"{folder} works, for {who}")


def _version(distribution: str) -> str | None:
    return next((d.version for d in importlib.metadata.distributions(name=distribution)), None)


def widgets_match() -> Verdict:
    widgets, front_end = _version("ipywidgets"), _version("jupyterlab_widgets")
    if widgets is None:
        return Verdict("fail", "ipywidgets is not installed")
    if not front_end or not _version("jupyterlab") or _version("google-colab"):
        return Verdict("pass", f"ipywidgets {widgets}; the front end is not in this environment")
    # ipywidgets 8 needs the front end's version 3, which in turn cannot show ipywidgets 7.
    match = (int(widgets.partition(".")[0]) >= 8) == (int(front_end.partition(".")[0]) >= 3)
    verb = "with" if match else "cannot be shown by"
    reason = f"ipywidgets {widgets} {verb} jupyterlab_widgets {front_end}"
    return Verdict("pass" if match else "fail", reason)
