"""Rebuild the one CuPy module that cannot reach the stand-in libraries.

CuPy's wheels link NVIDIA's runtime statically into cupy_backends.cuda.api.runtime, and that
runtime works only with NVIDIA's driver. This compiles the module's unchanged source, from CuPy's
sdist, against NVIDIA's shared libcudart instead, in front of which the stand-in can be preloaded.
"""

import json
import os
import re
import shutil
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from . import headers
from .tools import CXX, cache_dir, digest, once, pip, quietly

CUPY = "cupy-cuda13x>=14,<15"
TOOLKIT = ["nvidia-cuda-runtime==13.0.*", "nvidia-cuda-nvrtc==13.0.*"]
MODULE = "cupy_backends/cuda/api/runtime"
DESCRIBE = """
import importlib.metadata, json, sysconfig as s
print(json.dumps([importlib.metadata.version("cupy-cuda13x"), s.get_path("platlib"),
                  s.get_path("include"), s.get_config_var("EXT_SUFFIX")]))
"""
# The directives and constants are those of install/cupy_builder/_command.py in the sdist.
CYTHON = f"""-m cython --cplus -3 -I . {MODULE}.pyx
    -X embedsignature=True,c_api_binop_methods=True,binding=False,freethreading_compatible=True
    -E CUPY_USE_CUDA_PYTHON=False,CUPY_CUDA_VERSION=13000,CUPY_HIP_VERSION=0"""


def _unpack_sdist(python, version, scratch):
    stub = dict(os.environ, CUPY_INSTALL_USE_STUB="1")  # lets pip read metadata without CUDA
    download = ["download", "--no-deps", "--no-binary=cupy", f"cupy=={version}", "-d", scratch]
    pip(*download, python=python, env=stub)
    with tarfile.open(scratch / f"cupy-{version}.tar.gz") as archive:
        archive.extractall(scratch, filter="data")
    return scratch / f"cupy-{version}"


def _compile(python, version, site, include, output):
    with tempfile.TemporaryDirectory() as folder:
        source = _unpack_sdist(python, version, Path(folder))
        cython = re.search(r'"(Cython[^"]*)"', (source / "pyproject.toml").read_text())[1]
        pip("install", "--target", f"{folder}/tools", cython, python=python)
        tools = dict(os.environ, PYTHONPATH=f"{folder}/tools")
        quietly([python, *CYTHON.split()], cwd=source, env=tools)
        flags = [
            "-std=c++17",
            "-O1",
            "-shared",
            "-fPIC",
            f"-I{include}",
            f"-I{headers.include_dir()}",
        ]
        link = [
            f"{site}/nvidia/cu13/lib/libcudart.so.13",
            "-Wl,-rpath,$ORIGIN/../../../nvidia/cu13/lib",
        ]
        quietly([CXX, *flags, f"{MODULE}.cpp", *link, "-o", output], cwd=source)


def is_set_up():
    """Return whether this environment's CuPy uses the shared libcudart."""
    modules = Path(sysconfig.get_path("platlib")).glob(f"{MODULE}.*.so")
    return any(
        b"$ORIGIN/../../../nvidia/cu13/lib\0" in m.read_bytes()
        and b"libcudart.so.13" in m.read_bytes()
        for m in modules
    )


def setup_cupy(venv):
    """Install CuPy in the virtual environment if need be, and put the rebuilt module in place."""
    python = str(Path(venv).absolute() / "bin" / "python")
    pip("install", CUPY, *TOOLKIT, python=python)
    version, site, include, suffix = json.loads(quietly([python, "-I", "-c", DESCRIBE]))
    key = digest(suffix, CYTHON, TOOLKIT)
    folder = cache_dir() / f"cupy-{version}-{key}"
    with once(folder) as needed:
        if needed:
            _compile(python, version, site, include, folder / "runtime.so")
    target = Path(site, MODULE + suffix)
    # Renamed into place: the old file may be in use, or be a hard link into an installer's cache.
    Path(shutil.copy(folder / "runtime.so", f"{target}.new")).replace(target)
    return target
