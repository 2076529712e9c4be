"""The causes that `--trace` and TraceML name in the tests' exam, and what each adds to a step.

Usage: python benchmarks/findings.py [--quick] [PLANT ...]

Both watch Hugging Face's Trainer on the stand-in driver, so no figure is a GPU's. The stand-in
needs Linux, g++ and the CUDA 13 build of PyTorch.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import exam

import standin

STEPS = 24  # TraceML wants 20 to be sure
PACED_STEPS, PACED_MS = 300, 20


def paced():
    """Return a training whose steps take the host some 20 ms, and a list of their figures."""
    import exam.runs

    train, ends = exam.runs.trainer("none", PACED_STEPS), []
    exam.runs.WORK_MS = 0

    def after_step():
        # Work and not sleep, which would hide what a tool's threads take.
        began = time.thread_time()
        for _ in range(turns):
            sum(range(1000))
        ends.append((time.perf_counter(), time.thread_time() - began))

    turns = int(os.environ["TURNS"])
    train.__self__.model.after_step = after_step
    return train, ends


def child(tool, plants):
    """Train with each plant in this process, and print what is known of it here."""
    import exam.runs
    import torch

    import nbgpu

    sys.path.append("site-packages")
    os.environ.pop("LOCAL_RANK", None)  # from TraceML's launcher; the stand-in has no NCCL
    for device in (1, 0):
        torch.ones(1, device=device) + 1
    for plant in plants:
        train, ends = paced() if plant == "paced" else (exam.runs.trainer(plant, STEPS), [])
        found = {}
        if tool == "nbgpu":
            with nbgpu.timer(trace=True) as timing:
                train()
            found = {each.id: each.text for each in timing.trace.findings}
        else:
            train()
        # A shared core's speed drifts, so a step is counted in units of its own fixed work.
        step = ends and (ends[-1][0] - ends[99][0]) / sum(work for _, work in ends[100:])
        Path(f"{plant}.json").write_text(json.dumps([found, step]))


def run(tool, plants, env):
    """Return for each plant what the tool said, and the time of a step."""
    with tempfile.TemporaryDirectory() as name:
        folder, arguments = Path(name), [f"--child={tool}", *plants]
        (folder / "site-packages").mkdir()
        (folder / "site-packages" / "installed.py").write_text(exam.INSTALLED)
        command = [sys.executable, __file__, *arguments]
        if tool == "TraceML":
            command = [Path(sys.executable).with_name("traceml"), "run", __file__, "--args"]
            command += arguments
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        results = [json.loads((folder / f"{plant}.json").read_text()) for plant in plants]
        for summary in folder.glob("logs/*/final_summary.txt"):
            lines = summary.read_text().splitlines()
            results[0][0] = next(line.strip("| ") for line in lines if "Verdict" in line)
        return results


def causes(plants, env):
    for plant, (found, _) in zip(plants, run("nbgpu", plants, env), strict=True):
        id, place, others = exam.CAUSES[plant]
        right = set(found) - set(others) == {id} - {None} and place in found.get(id, "")
        ((verdict, _),) = run("TraceML", [plant], env)
        ours = ", ".join(found) or "nothing"
        print(f"{plant:14} nbgpu: {ours:24} {'right' if right else 'WRONG'}   TraceML: {verdict}")


def cost(rounds, env):
    began = time.process_time()
    for _ in range(5000):
        sum(range(1000))
    env = env | {"TURNS": str(round(PACED_MS * 5 / (time.process_time() - began)))}
    tools = "plain", "nbgpu", "TraceML"
    runs = [[run(tool, ["paced"], env)[0][1] for tool in tools] for _ in range(rounds)]
    print("\nA step after the 100th, over a plain one: the median, and each round")
    for column, tool in enumerate(tools):
        ratios = [each[column] / each[0] for each in runs]
        print(f"{tool:8} {median(ratios):.3f} ", *(f"{each:.3f}" for each in ratios))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="two plants and one round")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("plants", nargs="*", help=f"{', '.join(exam.CAUSES)} or paced")
    options = parser.parse_args()
    if options.child:
        child(options.child, options.plants)
        return
    plants = options.plants or [*list(exam.CAUSES)[: 2 if options.quick else None], "paced"]
    with standin.Machine({"devices": [{}, {}]}) as machine:
        if planted := [each for each in plants if each != "paced"]:
            causes(planted, machine.env)
        if "paced" in plants:
            cost(1 if options.quick else 3, machine.env)


if __name__ == "__main__":
    main()
