"""How long loading and picking take. Run it on a GPU server, or on the stand-in:

PYTHONPATH=tests python -m standin run server8 python benchmarks/startup.py
"""

import statistics
import subprocess
import sys

import nbgpu

ROUNDS = 21
SHELL = "from IPython import InteractiveShell; shell = InteractiveShell.instance()"
# label: (untimed set-up, timed code)
CASES = {
    "%load_ext nbgpu": (SHELL, "shell.run_line_magic('load_ext', 'nbgpu')"),
    "%load_ext autoreload": (SHELL, "shell.run_line_magic('load_ext', 'autoreload')"),
    "import nbgpu; bind()": ("", "import nbgpu; nbgpu.bind()"),
    "import nvitop; select_devices()": (
        "",
        "import nvitop; nvitop.select_devices(min_count=1, max_count=1)",
    ),
}


def seconds(setup: str, timed: str) -> float:
    clock = "from time import perf_counter as now; began = now()"
    code = "\n".join([setup, clock, timed, "print(now() - began)"])
    return float(subprocess.check_output([sys.executable, "-I", "-c", code], text=True))


def main() -> None:
    rounds = [[seconds(*case) for case in CASES.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"{len(nbgpu.list_devices())} GPUs; medians of {ROUNDS} interleaved fresh processes")
    for number, (label, median) in enumerate(zip(CASES, medians, strict=True)):
        ratio = "" if number % 2 else f"  {median / medians[number + 1]:.2f}× the next line"
        print(f"{label:34}{median * 1e3:7.1f} ms{ratio}")


if __name__ == "__main__":
    main()
