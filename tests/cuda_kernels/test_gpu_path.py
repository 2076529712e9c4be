"""The GPU's path, as far as it goes without one: NVIDIA's compiler, and CuPy on the stand-in."""

import re

import pytest
from cuda_kernels.every_kernel import CPU_ONLY, launch_all

from nbgpu.kernels import gpu, program

pytestmark = pytest.mark.cupy


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_every_kernel_compiles_with_nvrtc_and_stays_in_registers(use, monkeypatch, architecture):
    from cupy_backends.cuda.libs import nvrtc

    device, programs = use("gpu-plan"), []
    monkeypatch.setattr(
        "nbgpu.kernels.plan.launcher", lambda _, each: programs.append(each) or (lambda *_: None)
    )
    launch_all()
    assert {each.name for each in programs} | CPU_ONLY == {
        path.stem for path in program.SOURCES.glob("*.cu")
    }
    assert device.tuning is gpu.GpuDevice.tuning
    if architecture != "sm_90":  # a kernel's last variant has its widest tile or type
        programs = {each.name: each for each in dict.fromkeys(programs)}.values()
    for each in set(programs):
        if each.name in CPU_ONLY:
            continue
        unit = nvrtc.createProgram(gpu.compiler_text(each), "kernel.cu", (), ())
        options = [f"-arch={architecture}", "-ftz=true", "--ptxas-options=-v"]
        try:
            nvrtc.compileProgram(unit, [*gpu.compiler_options(each), *options])
        finally:
            log = nvrtc.getProgramLog(unit).rstrip("\0")
            nvrtc.destroyProgram(unit)
            print(each.name, each.defines, log)  # pytest shows it if the compiler objects
        spills = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
        assert set(spills) == {"0"} and "warning" not in log, each.name


def test_every_kernel_launches_through_cupy(script, machine):
    output = script(
        """
        import cupy, standin
        from cuda_kernels.every_kernel import launch_all
        from nbgpu import frameworks, kernels

        y = launch_all(with_blas=False)  # cuBLAS comes with PyTorch
        assert type(y) is cupy.ndarray and kernels.current_device().on_gpu
        assert [adapter.name for adapter in frameworks.loaded(object)] == ["CuPy"]
        print(kernels.current_device(), standin.Machine.attach().counters()["launches"][0])
        """,
        machine({"devices": [{"name": "Card", "kernel_ms": 0.01}]}),
    )
    name, launches = output.rsplit(maxsplit=1)
    assert name == "GPU (Card)" and int(launches) > 60


def test_the_device_follows_the_binding(kernel, machine):
    server = machine({"devices": [{"name": "First"}, {"name": "Second"}]})
    notebook = kernel(server)
    notebook.run("from nbgpu import kernels; import sys")
    assert notebook.value("{'cupy', 'torch'} & set(sys.modules) or None") is None
    assert server.calls(notebook.pid)["cuInit"] == 0
    notebook.run(
        "%gpu cpu\nx = kernels.to_device([1.0, 2.0]); g = kernels.Generator(); g.normal(1)"
    )
    assert notebook.value("kernels.current_device().on_gpu, x.tolist()") == (False, [1, 2])
    assert server.calls(notebook.pid)["cuInit"] == 0

    notebook.run("%gpu 1")
    assert "kernels.to_device(x)" in notebook.fail("kernels.contains_nan(x)").traceback
    notebook.run("x = kernels.to_device(x); y = g.normal(1)")
    assert notebook.value("kernels.current_device().name, x.tolist()") == ("Second", [1, 2])
    assert notebook.value("type(x).__module__, type(y).__module__") == ("cupy", "cupy")
    assert server.counters(notebook.pid)["contexts_created"] == {1: 1}


def test_a_kernel_runs_on_each_gpu_and_takes_only_its_arrays(script, machine):
    script(
        """
        import cupy, pytest, standin
        from nbgpu import kernels

        fill = kernels.Kernel("__global__ void fill(float* x, float a) { *x = a; }", "fill")
        first = kernels.empty(1)
        fill(1, 1, (first, 2))
        with cupy.cuda.Device(1):
            fill(1, 1, (kernels.empty(1), 2))
            with pytest.raises(ValueError, match="not an array on the current device"):
                fill(1, 1, (first, 2))
        assert standin.Machine.attach().counters()["launches"] == {0: 1, 1: 1}
        """,
        machine({"devices": [{}, {}]}),
    )


def test_errors_on_a_gpu_are_short(kernel, machine):
    notebook = kernel(machine("single"))
    notebook.run("%gpu auto\nfrom nbgpu import kernels\nx = kernels.zeros((1, 1, 9, 9))")
    broken = notebook.fail(r"kernels.Kernel('\n\n__global__ void k() { oops; }', 'k')(1, 1)")
    assert broken.error_name == "CompileError" and "kernel.cu(3): error" in broken.traceback
    full = notebook.fail("kernels.empty(2**40)")
    assert full.error_name == "OutOfMemoryError" and "no room for 4.0 TiB" in full.traceback
    notebook.run("import cupy\ndef fail(*args, **options): raise cause\ncupy.matmul = fail")
    for cause, words in (("ImportError", '"cupy-cuda13x[ctk]"'), ("RuntimeError", "cuBLAS failed")):
        cell = f"cause = {cause}('libnvrtc.so'); kernels.conv2d(x, x, method='gemm')"
        text = notebook.fail(cell).traceback
        assert words in text and "cuBLAS" in text and "method='tiled'" in text


def test_a_bound_gpu_without_cupy_says_what_to_install(script, machine):
    output = script(
        """
        import sys, nbgpu
        from nbgpu import kernels

        sys.modules["cupy"] = None
        assert not kernels.current_device().on_gpu
        nbgpu.bind("auto")
        try:
            kernels.zeros(1)
        except nbgpu.UnavailableError as error:
            print(error)
        """,
        machine("single"),
    )
    assert re.fullmatch(r".*need CuPy.\nRun `pip install .*cupy-cuda13x.*%gpu cpu.*\n", output)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"cuda_version": 12040}, "built for a newer CUDA than the driver runs"),
        ({"devices": [{"name": "V100", "compute_capability": [7, 0]}]}, "not support the V100"),
    ],
)
def test_the_wrong_cupy_is_named_with_the_right_one(script, machine, spec, cause):
    output = script(
        """
        from nbgpu import UnavailableError, kernels

        try:
            kernels.spin(0)
        except UnavailableError as error:
            print(error)
        """,
        machine({"devices": [{}]} | spec),
    )
    assert cause in output
    assert '`pip uninstall cupy-cuda13x`, then `pip install -U "cupy-cuda12x[ctk]"`' in output


def test_unbound_with_every_gpu_hidden_is_the_cpu(script, machine):
    code = "from nbgpu import kernels; print(kernels.current_device())"
    assert script(code, machine("single"), CUDA_VISIBLE_DEVICES="").startswith("CPU")


def test_a_broken_driver_is_an_error_and_not_the_cpu(kernel, machine):
    notebook = kernel(machine("broken-driver"))
    reply = notebook.fail("from nbgpu import kernels; kernels.zeros(1)")
    assert reply.error_name == "DriverError" and "DRIVER_MISMATCH" in reply.traceback


@pytest.mark.torch
def test_torch_borrows_arrays_on_cupys_stream_and_without_tf32(script, machine):
    # A function that looks around takes conv2d's place.
    script(
        """
        from unittest.mock import Mock
        import cupy, pytest, torch
        from nbgpu import DeviceError, UnavailableError, kernels

        def conv2d(x, w, *options):
            seen.update(
                x=x.data_ptr(),
                stream=torch.cuda.current_stream().cuda_stream,
                precision=torch.backends.cudnn.conv.fp32_precision,
            )
            y = torch.empty((1, 1, 7, 7), device=x.device)
            seen["y"] = y.data_ptr()
            return y

        x, w = kernels.empty((1, 1, 9, 9)), kernels.empty((1, 1, 3, 3))
        torch.conv2d = Mock(side_effect=RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"))
        with pytest.raises(DeviceError, match=r"PyTorch failed \\(cuDNN error.*method='tiled'"):
            kernels.conv2d(x, w, method="torch")

        torch.conv2d, seen = conv2d, {}
        for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
            with stream:
                y = kernels.conv2d(x, w, method="torch")
            assert type(y) is cupy.ndarray and y.shape == (1, 1, 7, 7)
            assert seen == dict(x=x.data.ptr, stream=stream.ptr, precision="ieee", y=y.data.ptr)
            assert torch.cuda.memory_allocated() > 0
        assert torch.backends.cudnn.allow_tf32 and torch.cuda.current_stream().cuda_stream == 0
        del y
        assert torch.cuda.memory_allocated() == 0

        torch.backends.cudnn.enabled = False
        with pytest.raises(UnavailableError, match="needs cuDNN"):
            kernels.conv2d(x, w, method="torch")
        """,
        machine("single"),
    )
