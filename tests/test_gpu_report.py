"""scripts/gpu-report, in a small checkout whose parts pass, fail and hang."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import harness
import nbgpu

SCRIPT = Path(__file__).parents[1] / "scripts" / "gpu-report"
MAIN = "if __name__ == '__main__':\n    "


def notebook(source):
    stale = {"output_type": "stream", "name": "stdout", "text": "from another machine"}
    cell = {"cell_type": "code", "metadata": {}, "execution_count": 1, "outputs": [stale]}
    cells = [cell | {"source": source}, cell | {"source": "print(6 * 7)"}]
    return json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells})


@pytest.fixture
def report(tmp_path, environment):
    def run(files, *arguments, machine=None, limit=450):
        script = SCRIPT.read_text().replace("LIMIT_S = 450", f"LIMIT_S = {limit}")
        for name, text in (files | {"scripts/gpu-report": script}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, "scripts/gpu-report", *arguments]
        env = environment(machine)
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def results(done):
    return {line[:30].strip(): line[31:43].strip() for line in done.stdout.splitlines()[2:-1]}


def test_it_carries_on_past_a_failure_and_a_hang(report, tmp_path):
    files = {
        "benchmarks/a.py": MAIN + "raise SystemExit('no peer')",
        "benchmarks/b.py": MAIN + "print('started'); __import__('time').sleep(600)",
        "benchmarks/c.py": MAIN + "print(__import__('sys').argv[1])",
        "benchmarks/findings.py": MAIN + "raise SystemExit('only for the stand-in')",
        "benchmarks/shared.py": "raise SystemExit('not a script')",
    }
    done = report(files, "out", "--only", "benchmarks", limit=15)
    assert done.returncode == 1 and "no GPU" in done.stdout and "no peer" in done.stdout
    assert list(results(done).values()) == ["fail", "out of time", "pass"]
    log = (tmp_path / "out" / "benchmarks.txt").read_text()
    assert "started" in log and "--quick" in log
    assert (tmp_path / "out" / "summary.txt").read_text() in done.stdout


@pytest.mark.needs("nbclient")
def test_notebooks_come_back_with_this_machines_outputs_only(report, tmp_path):
    files = {"notebooks/bad.ipynb": notebook("1 / 0"), "notebooks/good.ipynb": notebook("pass")}
    files["notebooks/lacking.ipynb"] = notebook("import not_installed")
    done = report(files, "--only", "notebooks")
    assert results(done) == {"bad.ipynb": "fail", "good.ipynb": "pass", "lacking.ipynb": "skipped"}
    with zipfile.ZipFile(tmp_path / "gpu-report" / "notebooks.zip") as archive:
        assert b"42" in archive.read("good.ipynb")
        assert b"another machine" not in archive.read("bad.ipynb")


def test_a_rehearsal_says_so_and_counts_the_gpu_tests(report, machine):
    tests = "import pytest\n" + "".join(
        f"@pytest.mark.{mark}\ndef test_{name}(): assert {name == 'good'}\n"
        for mark, name in (("gpu", "good"), ("gpu", "bad"), ("cpu", "other"))
    )
    done = report({"tests/test_it.py": tests}, "--only", "tests", machine=machine("single"))
    assert "rehearsal on the stand-in" in done.stdout and "1 failed, 1 passed" in done.stdout


@pytest.mark.torch
def test_the_training_part_agrees_with_pytorch_on_the_stand_in(machine, environment, tmp_path):
    program, trace = [Path(__file__).with_name("train.py")], tmp_path / "training.json.gz"
    output = harness.run_script(str(trace), environment(machine("single")), tmp_path, program)
    assert "of PyTorch's figures, peak 100.0%" in output.splitlines()[-1]
    assert nbgpu.read_trace(trace).steps.count == 20


def test_a_folder_that_cannot_be_written_is_one_message(report):
    done = report({}, "scripts/gpu-report")
    assert done.returncode == 2 and done.stderr.startswith("Cannot write the report")
