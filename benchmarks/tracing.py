"""What `--trace` and `read_trace` cost beside their peers, and what a million events cost.

Usage: python benchmarks/tracing.py [--quick] [--file TRACE.json.gz]

The training step runs on the GPU if PyTorch has one, and otherwise on the CPU. Without --file,
`read_trace` reads a file that PyTorch's profiler writes for that step. The target for reading is
meant for a large file, of 100,000 events or more.
"""

import argparse
import gzip
import json
import random
import tempfile
import tracemalloc
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import perf_counter, process_time

import nbgpu
from nbgpu.frameworks.torch.profiler import stderr_logged
from nbgpu.hardware import host
from nbgpu.report.markup import text_table
from nbgpu.units import format_duration, format_size

STEPS = 3


def side_by_side(contenders, rounds):
    """Return each contender's figures in each round. They take turns, in a shuffled order."""
    results, order = {name: [] for name in contenders}, list(contenders)
    for _ in range(rounds):
        random.shuffle(order)
        for name in order:
            results[name].append(contenders[name]())
    return results


def ratio(ours, theirs, target):
    found = median(one / other for one, other in zip(ours, theirs, strict=True))
    return f"{found:.2f}× (target {target}: {'met' if found <= target else 'MISSED'})"


def training(rounds, file):
    """Time a small transformer's steps under each tool, and leave the peer's trace in `file`."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(8, 32, 128, device=device)

    def steps():
        began = perf_counter()
        for _ in range(STEPS):
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
        return perf_counter() - began

    def plain():
        return (steps(),) * 2

    def ours():
        began = perf_counter()
        with nbgpu.timer(trace=True) as timing:
            inside = steps()
        timing._repr_html_()
        return inside, perf_counter() - began

    def theirs():
        began = perf_counter()
        with stderr_logged(), torch.profiler.profile() as profile:
            inside = steps()
        profile.key_averages().table(row_limit=8)
        whole = perf_counter() - began
        profile.export_chrome_trace(str(file))
        return inside, whole

    contenders = {"no tool": plain, "--trace": ours, "torch.profiler": theirs}
    side_by_side(contenders, 1)  # imports and first allocations
    results = {
        name: list(zip(*runs, strict=True))
        for name, runs in side_by_side(contenders, rounds).items()
    }
    rows = [["", "the steps", "until the table is ready"]]
    rows += [[name, *(format_duration(median(c)) for c in cs)] for name, cs in results.items()]
    pairs = zip(results["--trace"], results["torch.profiler"], strict=True)
    rows.append(["ratio", *(ratio(*pair, 1.15) for pair in pairs)])
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU, one thread"
    print(f"\n{STEPS} training steps of a 4-layer transformer on {where}\n{text_table(rows)}")


def cpu_seconds(function):
    began = process_time()
    function()
    return process_time() - began


def reading(rounds, file):
    def load():
        with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as opened:
            json.load(opened)

    contenders = {"read_trace": lambda: nbgpu.read_trace(file).verdict, "json.load": load}
    timed = {name: lambda f=f: cpu_seconds(f) for name, f in contenders.items()}
    results = side_by_side(timed, rounds)
    rows = [[name, format_duration(median(seconds))] for name, seconds in results.items()]
    rows.append(["ratio", ratio(*results.values(), 1.3)])
    print(f"\nReading {file.name}, in CPU time\n{text_table(rows)}")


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
        own = Path(folder, "steps.json")
        if find_spec("torch"):
            training(3 if options.quick else 15, own)
        else:
            print("\nPyTorch is not installed, so there is no training step to trace.")
        if options.file or own.exists():
            reading(3 if options.quick else 7, options.file or own)
        many_events(30_000 if options.quick else 1_000_000, Path(folder, "many.json"))


if __name__ == "__main__":
    main()
