"""Whether each installed library can use a GPU. The libraries are imported in child processes."""

import ctypes
import importlib.util
import os
import sys
import textwrap
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from nbgpu.errors import UnavailableError
from nbgpu.frameworks.caps import NO_PREALLOCATION
from nbgpu.hardware import child, cuda

NAMES = {
    "cupy": "CuPy",
    "torch": "PyTorch",
    "jax": "JAX",
    "tensorflow": "TensorFlow",
    "numba": "Numba",
}
NOT_INSTALLED = "not installed"
TIMEOUT_S = 50
_LONGEST_REASON = 180


@dataclass(frozen=True)
class Library:
    name: str
    version: str | None
    usable: bool  # on a GPU
    why_not: str | None = None


def _start_cupy(cupy: Any) -> object:
    return cupy.ones(1)  # a kernel, since a library may allocate on a GPU that it cannot run on


def _start_torch(torch: Any) -> object:
    if torch.backends.mps.is_available():
        return torch.ones(1, device="mps")
    if not (torch.version.cuda or torch.version.hip):
        raise UnavailableError("this build has no CUDA support")
    return torch.ones(1, device="cuda")


def _start_jax(jax: Any) -> object:
    if (backend := jax.default_backend().upper()) in ("CPU", "TPU"):
        raise UnavailableError(f"it finds only the {backend}; its CUDA plugin may be missing")
    return jax.device_put(0.0)


def _start_tensorflow(tf: Any) -> object:
    if not tf.config.list_physical_devices("GPU"):
        built = tf.test.is_built_with_cuda()
        raise UnavailableError("it finds no GPU" if built else "this build has no CUDA support")
    with tf.device("GPU:0"):
        return tf.identity(0.0)


def _start_numba(_numba: Any) -> object:
    return import_module("numba.cuda").device_array(1)


_STARTERS: dict[str, Callable[[Any], object]] = {
    "cupy": _start_cupy,
    "torch": _start_torch,
    "jax": _start_jax,
    "tensorflow": _start_tensorflow,
    "numba": _start_numba,
}


def _in_brief(error: Exception) -> str:
    return textwrap.shorten(str(error), _LONGEST_REASON, placeholder="…") or type(error).__name__


def try_library(module: str) -> tuple[str | None, str | None, list[str]]:
    """In a child: return the version, why it cannot use a GPU, and the UUIDs that it then uses."""
    os.environ.update(NO_PREALLOCATION)
    try:
        library = import_module(module)
    except Exception as error:
        return None, f"it fails to import: {_in_brief(error)}", []
    try:
        _kept_alive = _STARTERS[module](library)
    except Exception as error:
        return library.__version__, _in_brief(error), []
    return library.__version__, None, list(cuda.active_devices().values())


def _cudnn_candidates() -> list[str]:
    """Return the copies in Python wheels, then the names of the system's."""
    patterns = ("nvidia/*/lib/libcudnn.so.*", "torch/lib/libcudnn.so.*", "*/lib/cudnn64_*.dll")
    wheels = [str(path) for folder in sys.path for p in patterns for path in Path(folder).glob(p)]
    return [*wheels, "libcudnn.so.9", "libcudnn.so.8", "cudnn64_9.dll", "cudnn64_8.dll"]


def _cudnn_versions() -> tuple[str | None, int]:
    """Return cuDNN's version, and the major version of the CUDA that it was built for."""
    for candidate in _cudnn_candidates():
        try:
            library = ctypes.CDLL(candidate)
        except OSError:
            continue
        number = library.cudnnGetVersion()
        major, rest = divmod(number, 10000 if number >= 90000 else 1000)
        return f"{major}.{rest // 100}.{rest % 100}", library.cudnnGetCudartVersion() // 1000
    return None, 0


def cudnn(env: Mapping[str, str], no_gpu: str | None, newest_cuda: str | None) -> Library:
    """`no_gpu` says why no GPU can be used here, if none can."""
    try:
        version, built_for = child.ask(_cudnn_versions, timeout=TIMEOUT_S, env=env)
    except child.ChildError as error:
        return Library("cuDNN", None, False, f"it does not load: {error}")
    why_not = no_gpu if version else NOT_INSTALLED
    if why_not is None and newest_cuda and built_for > int(newest_cuda.partition(".")[0]):
        why_not = f"it is built for CUDA {built_for}, and the driver runs only up to {newest_cuda}"
    return Library("cuDNN", version, why_not is None, why_not)


def installed() -> list[str]:
    def found(module: str) -> bool:
        # A bare folder of that name, as an uninstall may leave, has no origin.
        return bool(getattr(importlib.util.find_spec(module), "origin", None))

    return [module for module in NAMES if sys.modules.get(module) or found(module)]


def _library(module: str, env: Mapping[str, str], no_gpu: str | None) -> Library:
    try:
        version, why_not, _ = child.ask(try_library, module, timeout=TIMEOUT_S, env=env)
    except child.ChildError as error:
        version, why_not = None, str(error)
    if version and why_not:
        why_not = no_gpu or why_not  # the library's own words would blame the driver's version
    return Library(NAMES[module], version, why_not is None, why_not)


def libraries(env: Mapping[str, str], no_gpu: str | None, at_once: int) -> tuple[Library, ...]:
    """Try each installed library, this many at a time."""
    with ThreadPoolExecutor(at_once) as threads:
        return tuple(threads.map(lambda module: _library(module, env, no_gpu), installed()))
