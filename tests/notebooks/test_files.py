"""What is committed: the notebooks with their outputs, the script that makes those, and binder/."""

import builtins
import json
import re
import shutil
import subprocess
import symtable
import sys
from pathlib import Path

import pytest
from IPython.core.inputtransformer2 import TransformerManager

import nbgpu
from nbgpu import kernels

ROOT = Path(__file__).parents[2]


def assert_ready_to_read(path):
    text = path.read_text(encoding="utf-8")
    code = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert re.search(r"come from: [CG]PU \(", text)
    assert len(text) < 600_000
    assert "vnd.jupyter.widget" not in text
    assert '"stderr"' not in text
    assert "✓ Correct.\\n" not in text
    assert not re.search(r"[\s\"'(]/(home|root|tmp|usr|work|Users)/", text)


def test_outputs_are_stored_and_clean(notebooks, name):
    assert_ready_to_read(notebooks[name].path)


def test_only_public_names_are_used(notebooks, name):
    cells = notebooks[name].cells
    code = "\n".join(cell.source if cell.is_code else "".join(cell.listings) for cell in cells)
    assert set(re.findall(r"\bnbgpu\.(\w+)", code)) <= set(nbgpu.__all__)
    assert set(re.findall(r"\bkernels\.(\w+)", code)) <= set(kernels.__all__)
    assert set(re.findall(r"from nbgpu import (.*)", code)) <= {"kernels"}


def global_names(cell):
    """Return the names that a cell defines, and those that it needs."""
    body = re.sub(r"\A%%(writefile(?s:.*)|.*)", "", cell.source)  # a file has names of its own
    top = symtable.symtable(TransformerManager().transform_cell(body), "cell", "exec")
    defined = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    needed, tables = set(), [top]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        needed |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
    return defined, needed - defined


def test_a_folded_cell_says_to_run_it_and_may_be_skipped(notebooks, name):
    known = {*vars(builtins), "get_ipython", "display"}
    for cell in notebooks[name].code:
        defined, needed = global_names(cell)
        assert needed <= known, cell.source
        if cell.folded:
            assert cell.source.startswith("# Run this cell to ")
        else:
            known |= defined


def test_links_lead_to_notebooks(notebooks, name):
    links = re.findall(
        r"\]\((.*?)\)", "".join(c.source for c in notebooks[name].cells if not c.is_code)
    )
    assert all((ROOT / "notebooks" / link).is_file() for link in links)


def test_each_timing_lesson_has_every_step(notebooks):
    prose = "\n".join(c.source for c in notebooks["timing-pitfalls"].cells if not c.is_code)
    lessons = [part for part in prose.split("\n## ") if part[0].isdigit()]
    steps = "Predict", "Measure naively", "Measure properly", "Explain", "# CuPy", "# PyTorch"
    assert len(lessons) == 8
    for lesson in lessons:
        assert re.search(".*".join([*steps, "### Exercise", "<details>"]), lesson, re.S), lesson


@pytest.fixture
def regenerate(environment):
    def run(path):
        command = [sys.executable, ROOT / "scripts/notebooks", path]
        return subprocess.run(command, env=environment(), capture_output=True, text=True)

    return run


@pytest.mark.needs("nbclient", "ziglang")
def test_one_command_regenerates_the_outputs(notebooks, regenerate, tmp_path):
    stale = tmp_path / "tour.ipynb"
    cells = notebooks["tour"].json["cells"]
    panel = next(index for index, cell in enumerate(cells) if cell["source"] == ["%gpumem"])
    start = json.dumps(notebooks["tour"].json | {"cells": cells[: panel + 1]})
    stale.write_text(start.replace("come from: CPU", "came from: CPU"))
    done = regenerate(stale)
    assert done.returncode == 0, done.stderr
    assert_ready_to_read(stale)


@pytest.mark.needs("nbclient")
def test_a_failing_notebook_is_left_as_it_was(notebooks, regenerate, tmp_path):
    broken = tmp_path / "tour.ipynb"
    contents = notebooks["tour"].path.read_bytes().replace(b"%load_ext nbgpu", b"1 / 0")
    broken.write_bytes(contents)
    done = regenerate(broken)
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr
    assert broken.read_bytes() == contents


@pytest.mark.needs("nbclient")
def test_a_notebook_that_lacks_a_library_says_what_to_install(notebooks, regenerate, tmp_path):
    path = tmp_path / "training.ipynb"
    contents = (
        notebooks["training-step"].path.read_bytes().replace(b"import torch", b"import absent")
    )
    path.write_bytes(contents)
    done = regenerate(path)
    assert done.returncode == 0, done.stderr
    assert "skipped. This notebook needs PyTorch. Run `%pip install torch`" in done.stdout
    assert path.read_bytes() == contents


@pytest.mark.needs("repo2docker")
def test_binder_copies_the_repository_then_installs_it(tmp_path):
    shutil.copytree(ROOT / "binder", tmp_path / "binder")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    options = ["--no-build", "--user-id", "1000", "--user-name", "jovyan"]
    command = [sys.executable, "-m", "repo2docker", *options, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "python=3.12" in done.stdout + done.stderr
    steps = [
        r"COPY \S+ src/ ",
        r'pip install .*-r "binder/requirements.txt"',
        r"RUN \./binder/postBuild",
    ]
    places = [re.search(step, done.stdout).start() for step in steps]
    assert places == sorted(places)
