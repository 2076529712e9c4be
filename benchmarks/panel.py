"""What the live panel costs a kernel: for each cell, during a busy cell, when idle and at rest.

It watches this machine's GPUs, or else the host. For eight stand-in GPUs:

    PYTHONPATH=tests python -m standin run server8 python benchmarks/panel.py

The peer is a kernel without the panel, in the same run. No browser is attached.
"""

import argparse
import ctypes
import importlib.util
import json
import os
import random
import statistics
import sys
import tempfile
import threading
import time
import tracemalloc
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from printing import text_table

import nbgpu
from nbgpu.hardware import host
from nbgpu.monitor.history import History
from nbgpu.monitor.sampler import Sampled, Snapshot
from nbgpu.monitor.sources import Reading, Source
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.report.panel.cards import cards
from nbgpu.report.panel.frame import compose
from nbgpu.units import GIB, MIB, format_duration, format_size

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

ON_STANDIN = "STANDIN_STATE" in os.environ
PEER, RESTING = "no panel", "panel at rest"
SETUPS = {
    PEER: "",
    "panel": "%gpumem",
    "tracking": "%gpumem track on",
    "panel and tracking": "%gpumem\n%gpumem track on",
    RESTING: "%config GpuMemMagic.rest_after = 0\n%gpumem",
}
CHANGE = """
import random, standin
standin.Machine.attach().update(0, other_used_mib=random.randrange(4000))
"""
SETTLE_S = 3  # the panel samples faster for a moment after a cell
# Throughput varies between rounds by more than the panel costs. So this also takes the processor
# time of all other threads, as a share of the time that passed. Only then can they hold the GIL.
LOOP = """
import time
def run(step, seconds):
    clocks = time.perf_counter, time.process_time, time.thread_time
    began, steps = [clock() for clock in clocks], 0
    while time.perf_counter() < began[0] + seconds:
        step()
        steps += 1
    passed, process, thread = (clock() - start for clock, start in zip(clocks, began))
    print(passed / steps, thread / steps, (process - thread) / passed)
def step():
    sum(i for i in range(10_000))
"""
# A small model, whose every step waits for Python. It leaks, so that there is something to say.
TRAINING = """
import models, torch
torch.set_num_threads(1)
torch.autograd.set_multithreading_enabled(False)  # or its thread would count as the panel's
model, kept = models.ConvNet().cuda(), []
def step():
    models.train(model, steps=20)
    kept.append(torch.empty(2 << 20, dtype=torch.uint8, device="cuda"))
step()
"""


def run_all(kernel, cell, count):
    """Queue cells at once, as Run All does. nbconvert takes the same path.

    Return each one's time, CPU time and bytes.
    """
    began, before = time.perf_counter(), processor_seconds(kernel.pid)
    replies = [kernel.finish(request) for request in [kernel.start(cell) for _ in range(count)]]
    seconds, work = time.perf_counter() - began, processor_seconds(kernel.pid) - before
    sent = sum(len(json.dumps(each["content"])) for reply in replies for each in reply.messages)
    return seconds / count, work / count, sent / count


def cell_costs(kernels, kind, cell, count, rounds):
    busy = {name: kernel for name, kernel in kernels.items() if name != RESTING}
    runs = [{name: run_all(k, cell, count) for name, k in busy.items()} for _ in range(rounds)]
    rows = [[f"{count} {kind} cells", "a cell", "ratio", "added", "CPU added", "sent"]]
    for name in busy:
        seconds, _, sent = map(statistics.median, zip(*(run[name] for run in runs), strict=True))
        ratio = statistics.median(run[name][0] / run[PEER][0] for run in runs)
        added = [statistics.median(run[name][i] - run[PEER][i] for run in runs) for i in (0, 1)]
        figures = *(f"{each * 1000:.1f} ms" for each in added), format_size(round(sent))
        rows.append([name, format_duration(seconds), f"{ratio:.2f}", *figures])
    return rows


def processor_seconds(pid):
    """Read another process's clock. psutil counts in steps of 10 ms, which is too coarse here."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


@contextmanager
def churning():
    """Change every GPU's use four times a second, which makes each drawing as costly as can be."""
    import standin

    machine, done, noise = standin.Machine.attach(), threading.Event(), random.Random(0)
    devices = machine.spec["devices"]

    def churn():
        while not done.wait(0.25):
            for device in devices:
                device["processes"] = [{"pid": 3900101, "mib": noise.randrange(20_000)}]
            machine.update(devices=devices)

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def idle_costs(kernels, heading, seconds):
    names = PEER, "panel", RESTING
    time.sleep(SETTLE_S)
    before = {name: processor_seconds(kernels[name].pid) for name in names}
    time.sleep(seconds)
    used = {name: processor_seconds(kernels[name].pid) - before[name] for name in names}
    return [[heading, "core used"], *([name, f"{used[name] / seconds:.3%}"] for name in names)]


def loop_costs(kernels, heading, seconds, rounds):
    names, rows = (PEER, "panel"), [[heading, "time", "its CPU time", "other threads", "explained"]]
    replies = [[kernels[n].run(f"run(step, {seconds})") for n in names] for _ in range(rounds)]
    runs = [[list(map(float, reply.stdout.split())) for reply in pair] for pair in replies]
    for index, name in enumerate(names):
        ratios = [statistics.median(run[index][i] / run[0][i] for run in runs) for i in (0, 1)]
        others = statistics.median(run[index][2] for run in runs)
        said = sum("kept" in pair[index].text for pair in replies)
        rows.append([name, *(f"{r:.3f}×" for r in ratios), f"{others:.2%}", f"{said} of {rounds}"])
    return rows


def kernel_tables(quick, has_gpu):
    import harness

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        kernels = {}
        for name in (PEER, "panel", RESTING) if quick else SETUPS:
            kernel = harness.Kernel(os.environ | {"IPYTHONDIR": folder}, folder)
            kernels[name] = stack.enter_context(closing(kernel))
            kernel.run(f"%load_ext nbgpu\n{LOOP}\n{SETUPS[name]}")
        yield cell_costs(kernels, "empty", "pass", *((30, 3) if quick else (100, 7)))
        yield idle_costs(kernels, "idle", 4 if quick else 24)
        yield loop_costs(kernels, "a Python loop", 1 if quick else 5, 1)
        if ON_STANDIN and not quick:
            yield cell_costs(kernels, "changing", CHANGE, 100, 3)
            with churning():
                yield idle_costs(kernels, "idle, every GPU changing", 24)
        if has_gpu and importlib.util.find_spec("torch") and not quick:
            for name in (PEER, "panel"):
                kernels[name].run(f"import sys; sys.path.append({sys.path[0]!r})\n{TRAINING}")
            yield loop_costs(kernels, "a training loop", 30, 3)


def simulated_day():
    """Feed eight GPUs a reading a second, each different, with a cell every ten seconds."""
    gpus = [Source(f"GPU-{i}", str(i), "simulated") for i in range(8)]
    history, noise, total, spike = History(), random.Random(0), 80 * GIB, 79 * GIB
    rows = [["simulated time", "history's memory", "message, whole span", "1 s peak drawn"]]
    tracemalloc.start()
    for second in range(1, 24 * 3600 + 1):
        for gpu in gpus:
            used = spike if second == 1800 else noise.randrange(20 * GIB, 60 * GIB, 2 * MIB)
            history.add(gpu, Reading(second, total, used, total - used, used // 2, True))
        if second % 10 == 0:
            history.begin_cell(second // 10, second)
        if second / 3600 in (1, 6, 24):
            held = tracemalloc.get_traced_memory()[0]
            now = [
                DeviceMemory(g.uuid, g.label, g.name, total, used, total - used, 0) for g in gpus
            ]
            snapshot = Snapshot(second, tuple(Sampled(device, second) for device in now))
            frame = compose(snapshot, history, second)
            drawn = all(any(s.used == spike for s in c.segments) for c in frame.charts.values())
            sizes = held, len(cards(frame).encode())
            rows.append([f"{second // 3600} h", *map(format_size, sizes), "yes" if drawn else "NO"])
            del frame
    tracemalloc.stop()
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="short rounds, without tracking")
    parser.add_argument("--day", action="store_true", help="the history's size over a day instead")
    options = parser.parse_args()
    if options.day:
        tables = [simulated_day()]
    elif sys.platform == "linux" and importlib.util.find_spec("ipykernel"):
        names = [device.name for device in nbgpu.memory_usage()]
        driver = ", on the stand-in driver" if ON_STANDIN else ""
        print(f"{host.cpu_name()}, watching {len(names)} × {names[0]}{driver}")
        tables = kernel_tables(options.quick, names != ["Host RAM"])
    else:
        print("Left out: this needs Linux and ipykernel.")
        return
    for table in tables:
        print(f"\n{text_table(table, right=range(1, 6))}", flush=True)


if __name__ == "__main__":
    main()
