"""Binding again, and binding after CUDA has started."""

import os

import pytest

NEIGHBOUR = [{"pid": 3900001, "mib": 60000}]


def test_run_all_keeps_the_binding(fresh):
    k = fresh("server8")
    k.run("%gpu auto")
    k.machine.update(3, processes=NEIGHBOUR)
    assert "GPU 3 is cuda:0" in k.run("%gpu auto").text
    assert k.offered() == [3]
    assert "GPU 3 is cuda:0" in k.run("%gpu auto").text
    assert "Too late" in k.fail("%gpu 6").traceback
    assert "Too late" in k.fail("%gpu cpu").traceback
    assert "until the kernel restarts" in k.run("%gpu release").text
    assert k.mask() is None
    k.run("%gpu 3")
    assert k.mask() == "3"


def test_lateness_is_seen_at_the_driver(fresh):
    k = fresh("server8")
    k.run("ctypes.CDLL('libcuda.so.1')\n%gpu auto\n%gpu release")  # loaded is not started
    k.offered()
    k.run("before = dict(os.environ)")
    assert "Restart the kernel" in k.fail("%gpu auto").traceback
    assert "cannot switch device" in k.fail("%gpu auto --switch").traceback
    assert k.value("dict(os.environ) == before")
    assert k.value("nbgpu.binding.state.leases._held") == {}


def test_a_mask_changed_after_binding_is_reported_once(fresh):
    k = fresh("server8")
    k.run("%gpu auto\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'")
    warning = k.run("cuda_offers();").stderr
    assert f"CUDA started on {k.machine.spec['devices'][0]['uuid']}" in warning
    assert k.run("pass").stderr == ""
    assert " mine" not in k.run("%gpu").text


@pytest.mark.cupy
@pytest.mark.parametrize(
    "quirk", [{}, {"pid_offset": 5000000}, {"list_clients": False}, {"process_memory": False}]
)
def test_late_on_one_gpu_succeeds_even_with_its_memory_in_use(fresh, quirk):
    k = fresh({"devices": [{}]} | quirk)
    k.run("import cupy\nx = cupy.empty(60 << 30, 'u1')")
    assert "Warning" not in k.run("%gpu auto").text
    assert ("this kernel (pid" in k.run("%gpu").text) == quirk.get("list_clients", True)
    k.run("%gpu release")
    k.machine.update(0, processes=[{"pid": 3900001, "mib": 500}, {"pid": 3900002, "mib": 500}])
    assert "No GPU is free" in k.fail("%gpu auto").traceback


@pytest.mark.cupy
def test_a_host_pid_that_exists_in_the_container_too_is_still_this_kernel(fresh):
    k = fresh("single")
    k.machine.update(pid_offset=os.getpid() - k.pid)
    k.run("import cupy\nx = cupy.empty(1)")
    assert "probably this kernel" in k.run("%gpu auto\n%gpu").text


@pytest.mark.cupy
def test_cupy_imported_first_still_lands_on_the_bound_gpu(fresh):
    k = fresh("server8")
    k.run("import cupy\n%gpu\n%gpu auto\nx = cupy.zeros(10)")
    assert k.machine.counters()["contexts_created"] == {3: 1}


@pytest.mark.torch
def test_torch_may_count_the_gpus_but_is_available_makes_it_too_late(fresh):
    k = fresh("server8")
    k.run("import torch\ntorch.cuda.device_count()\n%gpu auto -n 2")
    assert k.value("torch.cuda.device_count()") == 2
    k.run("%gpu release\nimport functools")
    k.run("torch.cuda.device_count = functools.cache(torch.cuda.device_count)  # as up to 2.3")
    assert k.value("torch.cuda.device_count()") == 8
    k.run("%gpu auto")
    assert k.value("torch.cuda.device_count()") == 1
    k.run("%gpu release\ntorch.cuda.is_available()")
    assert not k.value("torch.cuda.is_initialized()")
    assert "Too late" in k.fail("%gpu auto").traceback
    assert k.mask() is None


@pytest.mark.cupy
@pytest.mark.torch
@pytest.mark.needs("jax")
def test_switch_moves_those_that_can_and_names_the_rest(fresh):
    k = fresh("workstation")
    k.run("import cupy, jax, torch\ncupy.cuda.runtime.getDeviceCount()")
    for _ in range(2):
        text = k.run("%gpu auto --switch").text
        assert "GPU 2 is cuda:1" in text and "Switched CuPy and PyTorch" in text
        assert "JAX cannot switch" in text
    k.run("x = cupy.zeros(4)\ny = torch.empty(4, device='cuda')")
    assert k.machine.counters()["contexts_created"] == {2: 1}
