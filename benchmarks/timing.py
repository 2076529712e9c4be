"""How near %%gputime and its peers come to work of known length, and what an empty cell reads.

Runs real CuPy and PyTorch in a real kernel on the stand-in driver, so it measures the timers'
own logic and overhead, and says nothing about any GPU.

Usage: python benchmarks/timing.py [--quick]
"""

import argparse
import importlib.metadata
import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from printing import text_table

import harness
import standin
from nbgpu.hardware import host
from nbgpu.units import format_duration
from standin import build, setup_cupy

LENGTHS_MS = (1, 10, 100)
TRIES = 15
# PyTorch's own kernels take no time on the stand-in, so `enqueue` puts work on its streams.
SETUP = {
    "CuPy": """
        import cupy
        side, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Device(1)
        def works(ms):
            name = f"standin_us_{ms * 1000}"
            kernel = cupy.RawKernel(f'extern "C" __global__ void {name}() {{}}', name)
            def default(): kernel((1,), (1,), ())
            def unjoined(): kernel((1,), (1,), (), stream=side)
            def other():
                with second: default()
            return default, unjoined, other
    """,
    "PyTorch": """
        import ctypes, torch, torch.utils.benchmark
        enqueue = ctypes.CDLL("libcuda.so.1").standinEnqueueWork
        enqueue.argtypes = [ctypes.c_void_p, ctypes.c_double, ctypes.c_int]
        torch.empty(1, device="cuda")
        side = torch.cuda.Stream()
        def works(ms):
            def default(): enqueue(0, ms, 0)
            def unjoined(): enqueue(side.cuda_stream, ms, 0)
            def other():
                with torch.cuda.device(1): enqueue(0, ms, 0)
            return default, unjoined, other
    """,
}
PLACES = ("default stream", "unjoined stream", "second device")


def once(kernel, statement):
    """Return the median total, and the median time that Python took to launch the work."""

    def times():
        kernel.run(f"%%gputime -q -v t\n{statement}")
        return kernel.value("t.total, t.returned")

    return map(median, zip(*(times() for _ in range(TRIES)), strict=True))


def repeated(kernel, statement):
    kernel.run(f"%gputime -q -r {TRIES} -v t {statement}")
    return kernel.value("t.total")


def timeit(kernel, statement, loops):
    kernel.run(f"t = %timeit -q -o -n {loops} -r 3 {statement}")
    return median(kernel.value("t.timings"))


def gpu_timeit(kernel, statement, loops):
    kernel.run("%load_ext cupyx.profiler")
    shown = kernel.run(f"%%gpu_timeit -n {loops} -w 1\n{statement}").text
    return float(re.search(r"GPU-0:\s*([\d.]+) us", shown)[1]) / 1e6


def torch_timer(kernel, statement, loops):
    timer = f"torch.utils.benchmark.Timer({statement!r}, globals=globals())"
    return kernel.value(f"{timer}.timeit({loops}).median")


PEERS = {"CuPy": ("%gpu_timeit", gpu_timeit), "PyTorch": ("torch.utils.benchmark", torch_timer)}


def measure(kernel, library, statement, loops):
    kernel.run(f"{statement}\nnbgpu.synchronize()")
    total, launch = once(kernel, statement)
    ours = [total, repeated(kernel, statement)]
    theirs = []
    for peer in (timeit, PEERS[library][1]):
        theirs.append(peer(kernel, statement, loops))
        kernel.run("nbgpu.synchronize()")
    return ours, theirs, format_duration(launch)


def table(kernel, library, lengths_ms):
    kernel.run("%load_ext nbgpu\nimport nbgpu")
    kernel.run(SETUP[library])
    kernel.run("works(1)[0]()")
    rows = [[library, "%%gputime", "with -r", "%timeit", PEERS[library][0], "launch", "target"]]
    for statement in ("pass", "a = 1; b = 2"):
        ours, theirs, launch = measure(kernel, library, statement, loops=1000)
        met = "met" if ours[0] < 30e-6 and ours[1] < 1e-6 else "MISSED"
        rows.append(
            [statement, *map(format_duration, ours + theirs), launch, f"30 µs, 1 µs: {met}"]
        )
    for index, place in enumerate(PLACES):
        for ms in lengths_ms:
            kernel.run(f"work = works({ms})[{index}]")
            ours, theirs, launch = measure(kernel, library, "work()", loops=5)
            true = ms / 1000
            met = "met" if all(abs(t - true) <= 0.01 * true + 30e-6 for t in ours) else "MISSED"
            ratios = [f"{seconds / true:.4f}×" for seconds in ours + theirs]
            rows.append([f"{ms} ms, {place}", *ratios, launch, f"1% + 30 µs: {met}"])
    return text_table(rows, right=range(1, 6))


def why_not(library):
    if library == "CuPy":
        return None if setup_cupy.is_set_up() else "scripts/test has not prepared it"
    found = all(
        any(importlib.metadata.distributions(name=n)) for n in ("torch", "nvidia-cudnn-cu13")
    )
    return None if found else "it needs a CUDA 13 build"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="only CuPy, and work of 10 ms")
    quick = parser.parse_args().quick
    print(f"Device: the stand-in driver (no GPU), on {host.cpu_name()}")
    print("Ratios are the reading over the work's true length.")
    print("A single run includes Python's own time to launch the work, shown as launch.")
    for library in ["CuPy"] if quick else SETUP:
        if reason := why_not(library) or build.why_not():
            print(f"\n{library} is left out: {reason}")
            continue
        with (
            standin.Machine({"devices": [{}] * 8}) as machine,
            tempfile.TemporaryDirectory() as folder,
            closing(harness.Kernel(machine.env | {"IPYTHONDIR": folder}, folder)) as kernel,
        ):
            print(f"\n{table(kernel, library, (10,) if quick else LENGTHS_MS)}", flush=True)


if __name__ == "__main__":
    main()
