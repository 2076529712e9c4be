"""What measuring a long cell costs, beside the plain cell and torch.profiler with a schedule.

Usage: python benchmarks/long_cells.py [--quick] [CELL ...]

Each kind of cell has a process of its own, with a real IPython shell, in which the contenders take
turns. Times are until the output is rendered. Memory is the resident set, so this needs Linux.
"""

import argparse
import gc
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from time import perf_counter

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from nbgpu.hardware import host
from nbgpu.units import format_duration as duration

TORCH = """
import torch
torch.set_num_threads(1)
device = "cuda" if torch.cuda.is_available() else "cpu"
"""
GENERATE = f"""{TORCH}
from transformers import GPT2Config, GPT2LMHeadModel
sizes = dict(n_layer=6, n_embd=128, n_head=4, n_positions=2048, vocab_size=1000)
net = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).to(device).eval()
def work(n, tick=None):
    hook = tick and net.register_forward_hook(lambda *_: tick())
    net.generate(torch.ones(1, 4, dtype=torch.long, device=device), max_new_tokens=n)
    hook and hook.remove()
"""
STEPS = f"""{TORCH}
net = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(4)]).to(device)
optimizer, x = torch.optim.AdamW(net.parameters()), torch.ones(32, 64, device=device)
def work(n, tick=int):
    for _ in range(n):
        net(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        tick()
"""
JAX = """
import jax
step, start = jax.jit(lambda x: x * 0.5 + 1), jax.numpy.ones(8)
def work(n):
    x = start
    for _ in range(n):
        x = step(x)
    x.block_until_ready()
"""
PYTHON = f"""{TORCH}
def work(n):
    total = 0
    for i in range(n):
        total += i * i
"""
# The set-up, the usual size, the magic and what it needs.
CELLS = {
    "generate": (GENERATE, 200, "gputime --trace", "transformers"),
    "steps": (STEPS, 5000, "gputime --trace", "torch"),
    "steps-memory": (STEPS, 6000, "gpumem --lines", "torch"),
    "jax": (JAX, 100_000, "gputime --trace", "jax"),
    "python-memory": (PYTHON, 200_000, "gpumem --lines", "torch"),
}
PEER = """
schedule = torch.profiler.schedule(wait=5, warmup=1, active=3, repeat=1)
with torch.profiler.profile(schedule=schedule, record_shapes=True, profile_memory={}) as profile:
    work({}, profile.step)
print(profile.key_averages().table(row_limit=8))
"""


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(shell, cell):
    """Return the seconds, the MiB added at the peak, and those not given back."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, began = mebibytes("VmRSS"), perf_counter()
    with capture_output():
        shell.run_cell(cell, store_history=True).raise_error()
    seconds, peak = perf_counter() - began, mebibytes("VmHWM")
    gc.collect()
    return seconds, peak - before, mebibytes("VmRSS") - before


def race(name, factors, rounds):
    setup, usual, magic, _ = CELLS[name]
    shell = InteractiveShell.instance()
    measure(shell, f"%load_ext nbgpu\n{setup}\nwork({usual // 100})")
    for size in (round(usual * factor) for factor in factors):
        cells = {"plain": f"work({size})", "nbgpu": f"%%{magic}\nwork({size})"}
        if "tick" in setup:
            cells["torch.profiler"] = PEER.format("gpumem" in magic, size)
        runs = [[measure(shell, cell) for cell in cells.values()] for _ in range(rounds)]
        print(f"\n{name}, {size:,} times, %%{magic}")
        plain = median(each[0][0] for each in runs)
        for contender, found in zip(cells, zip(*runs, strict=True), strict=True):
            times, peaks, kept = zip(*found, strict=True)
            met = median(times) <= 1.1 * plain + 2 and max(peaks) < 200
            print(
                f"  {contender:15}{duration(median(times)):>8} {median(times) / plain:7.2f}×"
                f"  +{max(peaks):.0f} MiB at most, {sum(kept):.0f} kept",
                ("(met)" if met else "(MISSED)") * (contender == "nbgpu"),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="a fifth of the usual size, once")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("cells", nargs="*", metavar="CELL", help=", ".join(CELLS))
    options = parser.parse_args()
    if len(options.cells) == 1:
        race(*options.cells, *(([0.2], 1) if options.quick else ([1, 10], options.rounds)))
        return
    print(f"Host: {host.cpu_name()}. The target is 1.1 times the plain time plus 2 s, and 200 MiB.")
    flags = ["--quick"] * options.quick + [f"--rounds={options.rounds}"]
    for name in options.cells or CELLS:
        if find_spec(CELLS[name][3]):
            subprocess.run([sys.executable, __file__, *flags, name], check=True)
        else:
            print(f"\n{name} needs {CELLS[name][3]}, which is not installed.")


if __name__ == "__main__":
    main()
