"""Compile the libraries into the cache, once for each version of the sources."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import headers, layout
from .tools import CXX, cache_dir, digest, once

SOURCES = Path(__file__).resolve().parent / "src"
# -Wmissing-declarations: every exported function must be one that a header declares.
FLAGS = "-std=c++20 -O1 -g1 -fPIC -Wall -Werror=missing-declarations -Wno-deprecated-declarations"
# source folder: (library, exported symbols, libraries it needs)
LIBRARIES = {
    "state": ("libstandin.so", "*", []),
    "nvml": ("libnvidia-ml.so.1", "nvml*", ["libstandin.so"]),
    "cuda": ("libcuda.so.1", "cu*; standin*", ["libstandin.so"]),
    "runtime": ("libstandin-runtime.so", "cuda*; __cuda*; standin*", []),
    "math": ("libstandin-math.so", "cublas*; cudnn*", ["libstandin-runtime.so"]),
    "cupti": ("libstandin-cupti.so", "cupti*; standin*", []),
}
PRELOADED = ["runtime", "math", "cupti"]
WITH_PYTORCH = ["math", "cupti"]


def parts():
    """Return the source folders that can be built in this environment."""
    return [part for part in LIBRARIES if headers.pytorch_includes() or part not in WITH_PYTORCH]


def why_not():
    """Return why the libraries cannot be built here, or None."""
    if sys.platform != "linux":
        return "the stand-in driver needs Linux"
    return None if shutil.which(CXX) else f"the stand-in driver needs {CXX}"


def _generate(folder):
    """Write the state layout, and the lists of errors and functions in NVIDIA's headers."""
    (folder / "layout.h").write_text(layout.header())
    for api, result_type in {"nvml": "nvmlReturn_t", "cuda": "CUresult"}.items():
        errors = headers.constants(f"{api}.h", f"{api.upper()}_(?=ERROR_|SUCCESS)")
        rows = [f'{{{code}, "{name}"}},\n' for name, code in errors.items()]
        (folder / f"{api}_errors.inc").write_text("".join(rows))
        text = subprocess.check_output([CXX, "-E", headers.include_dir() / f"{api}.h"], text=True)
        names = sorted(set(re.findall(rf"\b{result_type}\s+(\w+)\s*\(", text)))
        (folder / f"{api}_functions.inc").write_text("".join(f"FUNCTION({n})\n" for n in names))


def _generate_for_pytorch(folder):
    """Write CUPTI's number for each function, and the functions that take a library's handle."""
    cuda, cudnn = headers.pytorch_includes()
    text = "".join((cuda / f"cupti_{api}_cbid.h").read_text() for api in ("runtime", "driver"))
    found = re.findall(r"_TRACE_CBID_(cu\w+?)(?:_v\d{4,})?\s*=\s*(\d+)", text)
    rows = [f'{{"{name}", {number}}},\n' for name, number in found]
    (folder / "callback_ids.inc").write_text("".join(rows))

    text = "".join(path.read_text() for path in [cuda / "cublas_api.h", *cudnn.glob("cudnn*.h")])
    found = set(re.findall(r"\b((cublas|cudnn)\w+)\s*\(\s*\2Handle_t\s+handle", text))
    found.discard(("cublasGetVersion_v2", "cublas"))  # it is called without a handle
    rows = [f"FUNCTION({library}, {name})\n" for name, library in sorted(found)]
    (folder / "math_functions.inc").write_text("".join(rows))


def _compile(folder):
    _generate(folder)
    if headers.pytorch_includes():
        _generate_for_pytorch(folder)

    def one(source):
        part = source.parent.name
        theirs = headers.pytorch_includes() if part in WITH_PYTORCH else []
        includes = [f"-I{folder}", f"-I{SOURCES}"]
        includes += [f"-isystem{path}" for path in [*theirs, headers.include_dir()]]
        output = folder / f"{part}-{source.stem}.o"
        subprocess.run([CXX, *FLAGS.split(), *includes, "-c", source, "-o", output], check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(one, [s for part in parts() for s in SOURCES.glob(f"{part}/*.cpp")]))


def _link(objects, folder, missing):
    for part in parts():
        library, exported, needs = LIBRARIES[part]
        hidden = "".join(f"{name}; " for name in missing)
        script = folder / f"{part}.map"
        rest = "" if exported == "*" else f"local: {hidden}*;"
        script.write_text(f"{{ global: {exported}; {rest} }};\n")
        options = f"-soname,{library},--version-script,{script},-Bsymbolic,--as-needed"
        inputs = [*sorted(objects.glob(f"{part}-*.o")), *(folder / name for name in needs)]
        command = [CXX, "-shared", f"-Wl,{options},-z,defs,-z,nodelete,-rpath,$ORIGIN", *inputs]
        if (
            part in PRELOADED
        ):  # the system's libstdc++ must not displace a newer one of the client's
            command.append("-static-libstdc++")
        subprocess.run([*command, "-ldl", "-pthread", "-o", folder / library], check=True)


def build(missing=()):
    """Return a folder holding the libraries, linked without the symbols in missing."""
    files = [path.read_bytes() for path in sorted(SOURCES.glob("*/*"))]
    includes = headers.include_dir(), headers.pytorch_includes()
    key = digest(files, layout.header(), includes, CXX, FLAGS, Path(__file__).read_bytes())
    objects = cache_dir() / f"build-{key}"
    with once(objects) as needed:
        if needed:
            _compile(objects)
    folder = objects / f"lib-{digest(sorted(missing))}"
    with once(folder) as needed:
        if needed:
            _link(objects, folder, missing)
    return folder
