"""The notebooks through real CuPy and PyTorch, on the stand-in driver.

Kernels take time there but compute nothing. So this shows that the calls are right, and how
streams and pools behave. It says nothing of a GPU's speed.
"""

import re

import pytest
from notebooks.answers import CORRECT

pytestmark = pytest.mark.needs("scipy")

PRELUDE = """
    %config GpuMagic.defaults = "--share --limit 1GB"
    from nbgpu.kernels.gpu import GpuDevice
    GpuDevice.has_blas = False  # so gemm multiplies with the tiled kernel
"""
# At a GPU's sizes the host's reference takes half a minute, and the run on the CPU has tested it.
NO_REFERENCE = """
    import numpy, scipy.signal
    scipy.signal.fftconvolve = lambda x, w, *_, **__: numpy.ones(
        (len(w), 1, *numpy.subtract(x.shape[2:], w.shape[2:]) + 1)
    )
"""


@pytest.fixture
def run_all(kernel, machine, notebooks, tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")  # for cuDNN

    def run(name, where="single"):
        started = kernel(machine(where))
        started.run(PRELUDE + NO_REFERENCE * (name == "convolution"))
        replies = notebooks[name].run(started)
        for cell, reply in replies.items():
            if "raises-exception" in cell.tags:
                assert reply.error_name == "OutOfMemoryError"
            else:
                assert reply.ok, reply.traceback
        assert any("come from: GPU (NVIDIA A100" in reply.text for reply in replies.values())
        return lambda heading: "\n".join(replies[c].text for c in notebooks[name].section(heading))

    return run


@pytest.mark.cupy
@pytest.mark.parametrize("name", ["convolution", "sampling", "kernel-bugs"])
def test_it_runs_within_a_class_limit(run_all, name):
    run_all(name)


@pytest.mark.cupy
def test_the_tour_finds_its_memory_where_the_driver_does_not_say_whose_it_is(run_all):
    text = run_all("tour", "container")("watch the memory")
    assert re.search(r"batches +128 MiB.*Returned 256 MiB", text, re.S)


@pytest.mark.cupy
def test_the_gpu_only_lessons(run_all):
    text = run_all("timing-pitfalls")

    def milliseconds(heading):
        return [float(each) for each in re.findall(r"([\d.]+) ms", text(heading))]

    _, right_stream = milliseconds("wrong stream")
    assert right_stream >= 99.9  # floors only, since a busy machine can add any time
    *_, blocking_launches, blocking_loop = milliseconds("CUDA_LAUNCH_BLOCKING")
    assert blocking_launches >= 200
    assert blocking_loop >= 400
    assert "<Figure" in text("L2")
    assert "not-applied" not in text("L2")
    assert "[shared-gpu]" in text("neighbours")


@pytest.mark.cupy
def test_a_timer_may_wait_as_the_cupy_listings_do(kernel, machine, notebooks):
    started, notebook = kernel(machine("single")), notebooks["timing-pitfalls"]
    notebook.run(started, notebook.section("Timing pitfalls"))
    started.run("import cupy as cp")
    (solution,), check = notebook.tagged("solution")[1].listings, notebook.tagged("check")[1]
    waits = "Device().synchronize()", "Stream.null.synchronize()", "runtime.deviceSynchronize()"
    for wait in (*(f"cp.cuda.{each}" for each in waits), "x[0].item()", "float(x[0])"):
        started.run(solution.replace("nbgpu.synchronize()", wait))
        assert started.run(check.source).stdout == f"{CORRECT}\n", wait


@pytest.mark.cupy
def test_memory_hides_in_the_same_places(run_all):
    text = run_all("memory-pitfalls")
    assert re.search(r"the output cache +128 MiB", text("`Out`"))
    assert re.search(r"the last traceback +128 MiB", text("traceback"))
    taken = [int(size) for size in re.findall(r"([+-]\d+) MiB used", text("Sharing"))]
    assert taken[0] == taken[3] == 0
    assert taken[1] == taken[2] > 384


@pytest.mark.cupy
@pytest.mark.torch
def test_the_training_step_runs_within_a_class_limit(kernel, machine, notebooks):
    started, notebook = kernel(machine("single")), notebooks["training-step"]
    started.run(PRELUDE)
    replies = notebook.run(started)
    assert [reply.traceback for reply in replies.values() if not reply.ok] == []
    text = "\n".join(reply.text for reply in replies.values())
    assert re.search(r"Stalls\n(.*\n)+?.*text_loop.py:30 +\d+ .*\.item\(\)", text)
    assert re.search(r"(?m)^in a step +host +device", text)
    assert "Each step keeps 2.2 MiB" in text
    full, mixed = map(int, re.findall(r"batch_size = (\d+)` is the largest", text))
    assert 1.25 < mixed / full < 2


@pytest.mark.parametrize(
    "library",
    [
        pytest.param("CuPy", marks=pytest.mark.cupy),
        pytest.param("PyTorch", marks=pytest.mark.torch),
    ],
)
def test_the_plain_listings_run(kernel, machine, notebooks, library):
    started = kernel(machine("single"), load=False)
    for name, fewest in (("timing-pitfalls", 9), ("memory-pitfalls", 2)):
        listings = [listing for cell in notebooks[name].cells for listing in cell.listings]
        parts = [part for each in listings for part in re.split(r"(?m)^(?=# PyTorch)", each)]
        own = [part for part in parts if part.startswith(f"# {library}")]
        assert len(own) >= fewest
        for part in own:
            started.run(part)
