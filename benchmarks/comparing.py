"""How often a comparison tells the same code apart, and how often it finds a change of 20%.

Usage: python benchmarks/comparing.py [--quick] [--neighbours N]

Each trial traces a loop, the same loop with more steps, and one with a fifth more work in a step.
Meanwhile N other processes each compute or rest for a random time, so that the load drifts.
"""

import argparse
import multiprocessing
import os
import random
import time
from statistics import median

import numpy as np
from printing import text_table

import nbgpu
from nbgpu.hardware import host

STEPS, MORE_STEPS, PARTS = 20, 30, 5
VALUES = np.linspace(0, 1, 100_000)


def neighbour(seed):
    draw = random.Random(seed)
    while True:
        until = time.perf_counter() + draw.uniform(0.2, 3)
        while time.perf_counter() < until:
            pass
        time.sleep(draw.uniform(0.2, 3))


def computing(parts):
    for _ in range(2 * parts):
        np.sin(VALUES)


def waiting(parts):
    """The host launches briefly and then waits, as it does for a device or a disk."""
    for _ in range(parts):
        np.sin(VALUES[:20_000])
    time.sleep(0.005 * parts)


def training():
    import torch

    net = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 512))
    optimizer, batch = torch.optim.SGD(net.parameters(), 1e-6), torch.randn(32, 512)

    def step(parts):
        for _ in range(parts):
            net(batch).square().mean().backward()
            optimizer.step()

    return step


def run(step, parts, steps):
    with nbgpu.timer(trace=True) as timing:
        for _ in range(steps):
            step(parts)
            nbgpu.step()
    return timing


def trial(step):
    return run(step, PARTS, STEPS), run(step, PARTS, MORE_STEPS), run(step, PARTS + 1, STEPS)


def row(name, step, trials):
    same, found, reversed_, delayed = 0, 0, 0, []
    for _ in range(trials):
        comparison = nbgpu.compare(*trial(step))
        same += comparison.within_noise[1] is True
        told = comparison.within_noise[2] is False
        found += told and comparison.speedups[2] < 1
        reversed_ += told and comparison.speedups[2] > 1
        delayed += [each.delay / each.median for each in comparison.times]
    counts = (f"{count} of {trials}" for count in (same, found, reversed_))
    return [name, f"{median(delayed):.0%}", *counts]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="fewer trials")
    parser.add_argument("--neighbours", type=int, default=os.cpu_count(), help="default: the cores")
    options = parser.parse_args()
    for seed in range(options.neighbours):
        multiprocessing.Process(target=neighbour, args=(seed,), daemon=True).start()
    loops = {"NumPy computes": computing, "the host waits": waiting}
    try:
        loops["PyTorch trains on the CPU"] = training()
    except ImportError:
        print("PyTorch is not installed, so there is no training loop.")
    rows = [row(name, step, 2 if options.quick else 40) for name, step in loops.items()]
    header = [
        "step",
        "without a core",
        "same: in noise",
        "20% more: slower",
        "20% more: faster",
    ]
    print(f"Host: {host.cpu_name()}, {os.cpu_count()} cores, {options.neighbours} neighbours")
    print(text_table([header, *rows], right=range(1, 5)))
    print("The target for the same code is 19 of 20.")


if __name__ == "__main__":
    main()
