"""The checker, on every shipped kernel with the GPU's tile sizes and launch shapes."""

import numpy as np
import pytest
from cuda_kernels.every_kernel import CPU_ONLY, launch_all

from nbgpu import kernels
from nbgpu.kernels import checker, plan, program
from nbgpu.kernels.conv import tiled


@pytest.fixture
def reports(use, monkeypatch):
    """Check each launch before it runs, and collect the reports."""
    use("gpu-plan")
    collected, launcher = [], plan.launcher

    def checking(device, each):
        def launch(grid, block, arguments):
            given = each.signature.parameters, arguments
            collected.append(checker.compiled(each).check(device, grid, block, *given))
            launcher(device, each)(grid, block, arguments)

        return launch

    monkeypatch.setattr(plan, "launcher", checking)
    return collected


@pytest.mark.timeout(900)
def test_no_shipped_kernel_has_a_fault(reports):
    launch_all()
    assert not "\n".join(str(report) for report in reports if not report.ok)
    shipped = {path.stem for path in program.SOURCES.glob("*.cu")}
    assert {report.name for report in reports} | CPU_ONLY == shipped


def test_a_barrier_taken_out_of_the_tiled_kernel_would_be_found(reports, monkeypatch):
    def careless(name, **defines):
        source = program.source(name).replace("__syncthreads();  // all is written", "//")
        return program.Program(source, name, defines)

    monkeypatch.setattr(tiled, "shipped", careless)
    kernels.conv2d(kernels.zeros((1, 2, 7, 13)), kernels.zeros((1, 2, 2, 6)), method="tiled")
    faults = {(report.name, fault.kind) for report in reports for fault in report.faults}
    assert ("conv_tiled", "race") in faults


def test_the_fast_kernels_use_memory_well(reports):
    x, w = kernels.zeros((2, 16, 32, 32)), kernels.zeros((32, 16, 3, 3))
    for method in ("tiled", "winograd"):
        y = kernels.conv2d(x, w, padding=1, method=method)
        kernels.conv2d_grad_weight(y, x, w.shape, padding=1, method=method)
    kernels.conv2d(x, kernels.zeros((16, 1, 3, 3)), padding=1, groups=16)
    kernels.Generator(substreams=256).uniform(2**15)

    def excess(name, space):
        """Transactions, over the fewest that could move the same bytes."""
        lines = [line for each in reports if each.name == name for line in each.accesses]
        counts = [(line.transactions, line.fewest) for line in lines if line.space == space]
        return np.divide(*np.sum(counts, axis=0))

    # Rows that start between two sectors cost five transactions in place of four.
    for name in (
        "conv_tiled",
        "conv_tiled_grad_weight",
        "winograd_multiply",
        "winograd_grad_weight",
    ):
        assert excess(name, "global") < 1.3 and excess(name, "shared") == 1, name
    assert excess("conv_depthwise", "global") < 1.3
    assert excess("uniform", "global") == 1
