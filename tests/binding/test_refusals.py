"""A refusal says what is in the way, and what its caller can type."""

import pickle

import pytest

from nbgpu import BindingError, NoFreeGpuError

BUSY = {"processes": [{"pid": 3900001, "mib": 500}]}


def test_one_line_for_each_gpu_then_advice_in_the_callers_spelling(fresh):
    k = fresh({"devices": [BUSY, {"compute_mode": "prohibited"}]})
    cause = "No GPU is free.\n  0  used by python (pid 3900001, 500 MiB)\n"
    cause += "  1  in prohibited compute mode\n"
    assert k.fail("%gpu auto").traceback == (
        f"{cause}Try `%gpu auto --wait`, `%gpu auto --share` or `%gpu cpu`."
    )
    assert k.fail("nbgpu.bind()").traceback == (
        f'{cause}Try `nbgpu.bind(wait=True)`, `nbgpu.bind(share=True)` or `nbgpu.bind("cpu")`.'
    )
    for line in ("auto -n 3 --wait", "auto --min-free 81GB --wait", "1 --wait"):
        failure = k.fail(f"%gpu {line}")
        assert failure.error_name == "BindingError" and "wait" not in failure.traceback
    k.offered()
    assert "run `%gpu auto` before" in k.fail("%gpu auto").traceback
    for call in ("", "9", "'atuo'", "[0, 1], count=3", "min_free='81GB'"):
        assert "%gpu" not in k.fail(f"nbgpu.bind({call})").traceback


def test_the_mask_is_named_where_it_is_in_the_way(on):
    k = on({"devices": [BUSY, {}, {}]}, CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert "CUDA_VISIBLE_DEVICES=0 allows only GPU 0. Free, but hidden by it: 1, 2." in (
        k.fail("%gpu auto").traceback
    )
    k.run("%env CUDA_VISIBLE_DEVICES=2")
    assert k.fail("%gpu cuda:0").traceback.endswith("Try `%gpu 2` or `%gpu auto`.")
    assert k.fail("%gpu 1").traceback.endswith("Try `%gpu auto`.")
    k.run("%env CUDA_VISIBLE_DEVICES=-1")
    assert "A plain `nbgpu.bind()`" in k.fail("nbgpu.bind(require=True)").traceback


@pytest.mark.parametrize("mask", [None, "0,1"])
def test_once_cuda_has_started_the_way_to_another_gpu_is_a_restart(fresh, mask):
    k = fresh({"devices": [{}, {}]}, CUDA_VISIBLE_DEVICES=mask, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    k.run("%gpu 0")
    k.offered()
    for change in (BUSY, {"faults": [{"call": "nvmlDevice*", "device": 0, "error": "GpuIsLost"}]}):
        k.machine.update(0, **change) if change is BUSY else k.machine.update(**change)
        message = k.fail("%gpu auto").traceback
        assert "CUDA has already started" in message and "Restart the kernel" in message
        assert "CUDA_VISIBLE_DEVICES" not in message and "%gpu cpu" not in message


def test_advice_after_cuda_has_started_can_be_followed(fresh):
    k = fresh(
        {"devices": [BUSY, {}, {}]}, CUDA_VISIBLE_DEVICES="0,1", CUDA_DEVICE_ORDER="PCI_BUS_ID"
    )
    k.offered()
    message = k.fail("%gpu auto -n 2 --switch").traceback
    assert "Try `%gpu auto --switch`, `%gpu auto -n 2 --switch --wait` or" in message
    assert "hidden by it: 2" in message and "Restart" not in message  # which would not help


def test_a_broken_driver_names_the_way_to_the_cpu(on):
    k = on("broken-driver")
    assert k.fail("%gpu auto").traceback.endswith("use `%gpu cpu`.")
    assert k.fail("nbgpu.bind()").traceback.endswith('use `nbgpu.bind("cpu")`.')


def test_a_script_is_not_called_a_kernel(machine, script):
    printed = script("import nbgpu; print(nbgpu.bind())", machine("single"))
    assert printed.startswith("GPU 0 is cuda:0 in this process (")


def test_a_limit_above_the_gpus_size_is_not_called_a_cap(on):
    k = on("single")
    text = k.run("%gpu auto --limit 900GB -v b").text
    assert "Nothing is capped: the limit of 900 GiB is more than the GPU's 80.0 GiB" in text
    assert "capped at" not in text and k.value("b.limit, b.capped") == (None, ())


@pytest.mark.parametrize("kind", [BindingError, NoFreeGpuError])
def test_cause_and_advice_survive_the_trip_from_a_worker(kind):
    error = pickle.loads(pickle.dumps(kind("It broke.", advice="Try again.")))
    assert (error.cause, error.advice, str(error)) == (
        "It broke.",
        "Try again.",
        "It broke. Try again.",
    )


def test_advice_keeps_what_the_request_needs(on):
    k = on({"devices": [BUSY, {"total_mib": 16000}]})
    advice = "Try `%gpu auto --min-free 40GB --wait`, `%gpu auto --min-free 40GB --share`, a"
    assert advice in k.fail("%gpu auto --min-free 40GB").traceback
    assert "GPU 0 is" in k.run("%gpu auto --min-free 40GB --share").text
    message = k.fail("nbgpu.bind(count=2, min_free='20.5g', share=True)").traceback
    assert 'Try `nbgpu.bind(min_free="20.5GB", share=True)`' in message


def test_a_smaller_gpus_smaller_cap_is_said(on):
    k = on({"devices": [{}, {"total_mib": 8192}, {}]})
    text = k.run("%gpu 0,1 --limit 20GB").text
    assert "On GPU 1, which is smaller, JAX is capped at 2.0 GiB" in text and "On GPU 0" not in text
    assert k.value("float(os.environ['XLA_PYTHON_CLIENT_MEM_FRACTION'])") == 2 / 8
    assert "smaller" not in k.run("%gpu 0,2 --limit 20GB").text
