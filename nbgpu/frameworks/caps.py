"""Caps on the libraries' memory pools.

Libraries that have not started yet, here or in a child process, are capped through environment
variables; those that have started are capped through their own calls.
"""

import importlib.util
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from nbgpu.hardware import cuda

_TORCH_READS_FRACTION = (2, 10)  # older releases refuse to start on an option they do not know
_TORCH_FRACTION = "per_process_memory_fraction"
_JAX_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
# Without these, JAX takes three quarters of a GPU at first use and TensorFlow all of it.
NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}

_torch_caps: dict[int, int | None] = {}  # by ordinal; None lifts a cap


@dataclass
class Caps:
    ordinals: Sequence[int]
    variables: dict[str, str] = field(default_factory=dict)
    capped: list[str] = field(default_factory=list)
    uncapped: dict[str, str] = field(default_factory=dict)  # library: why


def _installed(module: str) -> bool:
    return module in sys.modules or importlib.util.find_spec(module) is not None


def _torch_version() -> tuple[int, ...]:
    import importlib.metadata  # slow to import, and needed only with a limit

    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("torch"))[:2]))
    except importlib.metadata.PackageNotFoundError:
        return ()


def jax_has_started() -> bool:
    from nbgpu.frameworks import jax_queue  # a plain binding never needs it

    return "jax" in sys.modules and jax_queue.started(sys.modules["jax"])


def no_preallocation(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add. The user's own values stand."""
    return {name: value for name, value in NO_PREALLOCATION.items() if name not in env}


def _cap_started_cupy(ordinals: Sequence[int], size: int | None) -> str | None:
    cupy, driver = sys.modules.get("cupy"), cuda.started()
    if cupy is None:
        return None
    pool = cupy.get_default_memory_pool()
    if cupy.cuda.get_allocator() != pool.malloc:
        return "it does not use its default pool"
    for ordinal in ordinals if driver else ():
        active = driver is not None and driver.has_context(ordinal)
        with cuda.current_context(ordinal) if active else nullcontext():
            if cupy.cuda.runtime.getDevice() != ordinal:
                return f"run this line again once cuda:{ordinal} is in use"
            pool.set_limit(size=size or 0)
    return None


def _apply_torch_caps() -> None:
    torch_cuda = sys.modules["torch"].cuda
    while _torch_caps:
        ordinal, size = _torch_caps.popitem()
        if ordinal < torch_cuda.device_count():
            total = torch_cuda.get_device_properties(ordinal).total_memory
            torch_cuda.set_per_process_memory_fraction(min(1.0, (size or total) / total), ordinal)


def _cap_imported_torch(ordinals: Sequence[int], size: int | None) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not torch.version.cuda:
        return False
    if not size and not torch.cuda.is_initialized():
        _torch_caps.clear()
    else:
        _torch_caps.update(dict.fromkeys(ordinals, size))
        torch.cuda._lazy_call(_apply_torch_caps)  # now if started, else when it starts
    return True


def _cap_torch(
    ordinals: Sequence[int], size: int, fraction: str | None, env: Mapping[str, str], caps: Caps
) -> str | None:
    name = "PYTORCH_CUDA_ALLOC_CONF"
    if name not in env and "PYTORCH_ALLOC_CONF" in env:
        name = "PYTORCH_ALLOC_CONF"
    options = env.get(name, "")
    if _TORCH_FRACTION in options:
        return f"your own {name} stands"
    by_variable = fraction and _torch_version() >= _TORCH_READS_FRACTION
    if by_variable:
        caps.variables[name] = f"{options},{_TORCH_FRACTION}:{fraction}".lstrip(",")
    if _cap_imported_torch(ordinals, size) or by_variable:
        return None
    return "import it, then run this line again"


def _cap_jax(fraction: str | None, env: Mapping[str, str], caps: Caps) -> str | None:
    if own := next((name for name in _JAX_FRACTIONS if env.get(name)), None):
        return f"your own {own} stands"
    if fraction is None:
        return "the GPU's size is unknown"
    # The older name, which every release reads. Setting both is an error.
    caps.variables[_JAX_FRACTIONS[1]] = fraction
    if env.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform":
        return "its platform allocator has no pool"
    return "it has already started" if jax_has_started() else None


def cap(ordinals: Sequence[int], size: int, total: int | None, env: Mapping[str, str]) -> Caps:
    """Cap each pool at `size` bytes. The caller sets the returned variables."""
    caps = Caps(ordinals, no_preallocation(env))
    fraction = f"{max(1e-6, min(1, size / total)):.6f}" if total else None
    if "CUPY_GPU_MEMORY_LIMIT" in env:
        cupy: str | None = "your own CUPY_GPU_MEMORY_LIMIT stands"
    else:
        caps.variables["CUPY_GPU_MEMORY_LIMIT"] = str(size)
        cupy = _cap_started_cupy(ordinals, size)
    outcomes = {
        "CuPy": cupy,
        "PyTorch": _cap_torch(ordinals, size, fraction, env, caps),
        "JAX": _cap_jax(fraction, env, caps),
        "TensorFlow": "it has only its own set_logical_device_configuration",
    }
    for name, why_not in outcomes.items():
        if _installed(name.replace("PyTorch", "torch").lower()):
            if why_not:
                caps.uncapped[name] = why_not
            else:
                caps.capped.append(name)
    return caps


def lift(caps: Caps) -> None:
    """Undo `cap` in the libraries that have started. JAX keeps the pool it started with."""
    if "CuPy" in caps.capped:
        _cap_started_cupy(caps.ordinals, None)
    if "PyTorch" in caps.capped:
        _cap_imported_torch(caps.ordinals, None)
