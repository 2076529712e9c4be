"""Find NVIDIA's public headers, installing them from PyPI into the cache if need be."""

import functools
import os
import re
import sys
import tempfile
from pathlib import Path

from .tools import cache_dir, pip

PACKAGES = ["nvidia-nvml-dev", "nvidia-cuda-runtime", "nvidia-cuda-crt", "nvidia-cuda-profiler-api"]
VERSION = "13.0"


@functools.cache
def include_dir():
    """Return a folder with cuda.h, cuda_runtime_api.h and nvml.h."""
    if "STANDIN_INCLUDE" in os.environ:
        return Path(os.environ["STANDIN_INCLUDE"])
    target = cache_dir() / f"include-{VERSION}"
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=cache_dir()) as scratch:
            pip(
                "install",
                "--no-deps",
                "--target",
                scratch,
                *(f"{p}=={VERSION}.*" for p in PACKAGES),
            )
            try:
                Path(scratch, "nvidia/cu13/include").rename(target)
            except OSError:
                if not target.exists():  # otherwise another process got there first
                    raise
    return target


@functools.cache
def pytorch_includes():
    """Return the folders with the headers of CUPTI, cuBLAS and cuDNN, which come with PyTorch."""
    for entry in sys.path:
        cuda, cudnn = (Path(entry, "nvidia", name, "include") for name in ("cu13", "cudnn"))
        if all(map(Path.exists, [cuda / "cupti.h", cuda / "cublas_v2.h", cudnn / "cudnn.h"])):
            return [cuda, cudnn]
    return []


@functools.cache
def constants(header, prefix):
    """Return the header's enumerators that start with prefix, as {name: value}."""
    text = (include_dir() / header).read_text(errors="replace")
    return {n: int(v) for n, v in re.findall(rf"^\s*({prefix}\w+)\s*=\s*(\d+)\b", text, re.M)}


def error_code(api, error):
    """Turn a number, "GpuIsLost" or "NVML_ERROR_GPU_IS_LOST" into the API's error code."""
    if isinstance(error, int):
        return error
    header, prefix = ("nvml.h", "NVML_ERROR_") if api == "nvml" else ("cuda.h", "CUDA_ERROR_")

    def squash(name):
        return name.removeprefix(prefix).replace("_", "").lower()

    for name, value in constants(header, prefix).items():
        if squash(name) == squash(error):
            return value
    raise ValueError(f"{header} has no error called {error!r}")
