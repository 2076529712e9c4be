"""What `read_trace` costs beside `json.load`, and what a million events cost.

Usage: python benchmarks/trace_files.py [--quick] [--file TRACE.json.gz]

Without --file it reads made-up events, laid out as in the files of PyTorch's profiler.
"""

import argparse
import gzip
import json
import tempfile
import tracemalloc
from pathlib import Path
from statistics import median
from time import process_time

import nbgpu
from nbgpu.hardware import host
from nbgpu.units import format_duration, format_size


def cpu_seconds(function):
    began = process_time()
    function()
    return process_time() - began


def reading(rounds, file):
    def load():
        with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as opened:
            json.load(opened)

    runs = [(cpu_seconds(lambda: nbgpu.read_trace(file)), cpu_seconds(load)) for _ in range(rounds)]
    ours, theirs = (format_duration(median(each)) for each in zip(*runs, strict=True))
    print(f"\nReading {file.name}, in CPU time: read_trace {ours}, json.load {theirs}")
    print(f"ratio {median(one / other for one, other in runs):.2f}× (target 1.3)")


def many_events(count, file):
    """Each kernel comes with its operator and its launch, as in PyTorch's files."""
    entry = '{"ph":"X","cat":"%s","name":"%s","pid":0,"tid":%d,"ts":%d,"dur":%d,"args":{"correlation":%d}}'  # noqa: E501
    with file.open("w") as out:
        out.write('{"traceEvents": [{}')
        for i in range(1, count // 3 + 2):
            out.write("," + entry % ("cpu_op", f"aten::op{i % 50}", 1, 20 * i, 15, 0))
            out.write("," + entry % ("cuda_runtime", "cudaLaunchKernel", 1, 20 * i + 5, 5, i))
            out.write("," + entry % ("kernel", f"kernel{i % 50}", 7 + i % 3, 20 * i + 12, 4, i))
        out.write("]}")
    tracemalloc.start()
    trace = nbgpu.read_trace(file)
    output = len(trace._repr_html_().encode()) + len(str(trace).encode())
    kept, peak = map(format_size, tracemalloc.get_traced_memory())
    tracemalloc.stop()
    met = "met" if output < 300_000 else "MISSED"
    print(f"\n{count:,} events, in a file of {format_size(file.stat().st_size)}")
    print(f"output {output / 1000:.0f} KB (target 300: {met}); memory {peak} at most, {kept} kept")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="fewer rounds and events")
    parser.add_argument("--file", type=Path, help="a file from PyTorch's profiler, to read")
    options = parser.parse_args()
    print(f"Host: {host.cpu_name()}. Ratios are medians over rounds.")
    with tempfile.TemporaryDirectory() as folder:
        many_events(30_000 if options.quick else 1_000_000, many := Path(folder, "many.json"))
        reading(3 if options.quick else 7, options.file or many)


if __name__ == "__main__":
    main()
