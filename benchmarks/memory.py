"""What `%%gpumem`, `%gpumem vars` and `%gpumem free` cost, each beside a peer in the same run.

    python benchmarks/memory.py [--quick] [allocations | lines | searches]

With no GPU, the first two need the stand-in driver, whose figures are host costs only:

    PYTHONPATH=tests python -m standin run single python benchmarks/memory.py

Times are the processor time of all threads, the least of several rounds, and include reading the
result. The peer for `--lines` is pytorch_memlab, if it is installed.
"""

import argparse
import gc
import sys
import time
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
from printing import text_table

import nbgpu
from nbgpu.hardware import host
from nbgpu.holders import Roots, find_holders
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.units import GIB, format_duration, format_size


def seconds(function, *arguments):
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


def least(cases, rounds):
    """Run the cases in turn, so that a busy spell affects them all."""
    times = [[seconds(case) for case in cases.values()] for _ in range(rounds)]
    return dict(zip(cases, map(min, zip(*times, strict=True)), strict=True))


def on_gpu(name):
    """Return a library, if it is installed and has a GPU."""
    library = import_module(name) if find_spec(name) else None
    if library and library.cuda.is_available():
        return library
    print(f"{name} with a GPU is missing, so its rows are left out.")
    return None


@contextmanager
def pytorchs_recording(torch, context):
    memory = torch.cuda.memory
    memory._record_memory_history(context=context, stacks="python")
    yield
    memory._snapshot()
    memory._record_memory_history(None)


def allocations(quick):
    count, rounds = (10_000, 2) if quick else (200_000, 5)
    rows = [[f"{count:,} allocations, each freed", "each", "added", "peak"]]

    def compare(take, cases):
        exact = {}

        def case(label, around):
            def run():
                with around() as tracked:
                    for _ in range(count):
                        take()
                exact[label] = exact.get(label, True) and getattr(tracked, "exact", None)

            return run

        times = least({label: case(label, around) for label, around in cases.items()}, rounds)
        plain = next(iter(times.values()))
        for label, spent in times.items():
            added = f"{(spent - plain) / count * 1e6:+.2f} µs" if spent is not plain else ""
            peak = {True: "exact", False: "LOWER BOUND", None: ""}[exact[label]]
            rows.append([label, format_duration(spent / count), added, peak])

    if torch := on_gpu("torch"):

        def tracked_after(size):
            torch.cuda.reset_peak_memory_stats()
            torch.empty(size, dtype=torch.uint8, device="cuda")
            return nbgpu.track_memory()

        cases = {
            "PyTorch": nullcontext,
            "  %%gpumem, a cell that runs again": lambda: tracked_after(1024),
            "  %%gpumem, below an earlier record": lambda: tracked_after(GIB // 2),
            "  PyTorch's recording, no stacks": lambda: pytorchs_recording(torch, None),
        }
        device = torch.device("cuda")
        compare(lambda: torch.empty(256, device=device), cases)
    if cupy := on_gpu("cupy"):
        cases = {"CuPy": nullcontext, "  %%gpumem": nbgpu.track_memory}
        cases["  a hook that does nothing"] = cupy.cuda.MemoryHook
        compare(lambda: cupy.empty(256, "f4"), cases)
    return rows


def lines(quick):
    steps, rounds = (100, 2) if quick else (2000, 3)
    rows = [[f"{steps:,} turns of a loop of three lines", "each line", "of --lines"]]
    if not (torch := on_gpu("torch")):
        return rows

    def loop():
        for _ in range(steps):
            hidden = torch.empty(2**20, device="cuda")
            hidden = [hidden, torch.empty(2**18, device="cuda")]

    def by_line():
        with nbgpu.track_memory(lines=True) as tracked:
            loop()
        assert tracked.exact and str(tracked)

    def recorded():
        with pytorchs_recording(torch, "all"):
            loop()

    def memlab():
        with import_module("pytorch_memlab").LineProfiler(loop) as profiler:
            loop()
        str(profiler.display())

    cases = {"%%gpumem --lines": by_line, "not measured": loop}
    cases["PyTorch's recording with stacks, not added up"] = recorded
    if find_spec("pytorch_memlab"):
        cases["pytorch_memlab"] = memlab
    else:
        print("pytorch_memlab is missing, so its row is left out.")
    times = least(cases, rounds)
    ours = times["%%gpumem --lines"]
    return rows + [
        [label, format_duration(spent / steps / 3), f"{spent / ours:.2f}x"]
        for label, spent in times.items()
    ]


def with_memory(function):
    """Return a call's result, its time, and how far the resident set rose."""
    with nbgpu.track_memory() as tracked:
        began = time.thread_time()
        result = function()
        spent = time.thread_time() - began
    rise = [device.peak - device.start for device in tracked.devices if device.uuid == "cpu"]
    return result, spent, format_size(rise[0]) if rise else "unknown"


def searches(quick):
    rows = [["call", "variables", "time", "more RAM", "gc.collect()", "result"]]

    def search(label, variables):
        devices = [DeviceMemory("cpu", "cpu")]
        found, spent, rise = with_memory(lambda: find_holders(Roots(variables), devices=devices))
        whole = "complete" if found.sharing_complete else "sizes complete, sharing cut short"
        result = "stopped early" if found.unfinished else whole
        rows.append(["vars", label, format_duration(spent), rise, "", result])

    for scale in (1,) if quick else (1, 10):
        arrays = [np.empty(1) for _ in range(6000 * scale)]
        objects = {f"o{n}": SimpleNamespace(arrays=list(arrays)) for n in range(30)}
        search(f"{len(arrays):,} arrays shared by 30 objects", objects)
        del objects, arrays[2000 * scale :]
        lists = {f"list{n}": list(arrays) for n in range(300)}
        search(f"{len(arrays):,} arrays shared by 300 lists", lists)
        del lists, arrays

        gc.disable()  # or making the rows takes longer than all the rest
        variables = globals()
        variables["table"] = [[number] for number in range(10**6 * scale)]
        gc.enable()
        label = f"{10**6 * scale:,} rows"
        search(label, {"table": variables["table"]})
        gc.collect()
        sys.last_value = ValueError("as after any error")
        collecting = seconds(gc.collect)
        _, spent, rise = with_memory(nbgpu.free_memory)
        figures = format_duration(spent), rise, format_duration(collecting)
        rows.append(["free", label, *figures, f"{spent / collecting:.1f}x gc.collect()"])
        del variables["table"]
    return rows


if __name__ == "__main__":
    tables = {table.__name__: table for table in (searches, allocations, lines)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", nargs="?", choices=tables)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    names = ", ".join(device.name for device in nbgpu.memory_usage() if device.kind == "gpu")
    print(f"Host: {host.cpu_name()}. The driver's GPUs: {names or 'none'}.")
    for table in [tables[options.table]] if options.table else tables.values():
        if len(rows := table(options.quick)) > 1:
            print(f"\n{text_table(rows)}", flush=True)
