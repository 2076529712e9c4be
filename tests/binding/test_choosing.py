"""Each pick is judged by the UUID that CUDA then offers."""

import pytest

BUSY = {"processes": [{"pid": 3900001, "mib": 500}]}
MPS = {"pid": 3900002, "mib": 30, "name": "nvidia-cuda-mps-server"}
BOTH = {"pid": 3900004, "kind": "both"}  # listed as drawing and as computing
DENIED = {"call": "nvmlDeviceGetHandleByIndex", "device": 0, "error": "NoPermission"}
NO_NVML = [{"call": "nvmlInit", "error": "LibraryNotFound"}]


@pytest.mark.parametrize(
    ("spec", "expected", "integer"),
    [
        ("server8", 3, True),
        ("single", 0, True),
        ("workstation", 2, True),
        ("container", 1, True),
        ("old-driver", 1, True),
        ("unified", 0, True),
        ("wsl", 0, True),
        ("lost-gpu", 2, False),
        ("mig", "0/1", False),
        ({"devices": [BUSY, {"reserved_mib": 1024}]}, 1, True),
        ({"devices": [{"other_used_mib": 50000}, {"display": True}]}, 1, True),
        ({"devices": [BUSY, {"compute_mode": "exclusive", "processes": [MPS]}]}, 1, False),
        ({"devices": [{"processes": [MPS, {"pid": 3900003, "kind": "mps"}]}, {}]}, 1, False),
        ({"devices": [{"processes": [MPS], "utilization": 80}, {"display": True}]}, 1, False),
        ({"devices": [{"processes": [BOTH]}]}, 0, True),
        ({"devices": [{"processes": [BOTH | {"mib": 51}]}]}, 0, True),
        ({"devices": [{"processes": [BOTH | {"mib": 4000}]}, {"display": True}]}, 1, True),
        ({"devices": [{}, {}], "faults": [DENIED]}, 1, False),
        ({"devices": [{"integrated": True}], "faults": NO_NVML}, 0, True),
    ],
)
def test_auto_binds_and_lists_on_every_machine(on, fresh, spec, expected, integer):
    k = fresh(spec) if spec == "old-driver" else on(spec)
    assert f"GPU {expected} is cuda:0 in this kernel" in k.run("%gpu auto").text
    table = k.run("%gpu")
    (mine,) = [row for row in table.text.splitlines() if " mine" in row]
    assert mine.split()[0] == str(expected)
    assert "<table" in table.html
    assert k.mask().isdigit() == integer
    assert k.machine.calls(k.pid)["cuInit"] == 0
    assert k.offered() == [expected]
    assert k.run("pass").stderr == ""


def test_a_small_python_that_draws_and_computes_is_no_desktop_program(on):
    k = on({"devices": [{}]})
    k.machine.update(0, processes=[BOTH | {"pid": k.pid, "mib": 400}])
    assert k.value("nbgpu.list_devices()[0].processes[0].kind") == "compute"


@pytest.mark.parametrize("uuid", ["real(handle)[4:]", "pynvml._nvmlCheckReturn(3)"])
def test_a_jetson_is_described_by_cuda(on, uuid):
    """Its NVML starts, but gives a UUID without its prefix, or none."""
    k = on({"devices": [{"integrated": True}]})
    k.run("import pynvml\nreal = pynvml.nvmlDeviceGetUUID")
    k.run(f"pynvml.nvmlDeviceGetUUID = lambda handle: {uuid}")
    assert "memory shared with the host" in k.run("%gpu auto").text
    assert k.offered() == [0]
    assert k.run("%gpu auto").stderr == ""


def test_the_deprecated_pynvml_gives_bytes_and_lacks_the_second_memory_call(on):
    k = on("server8")
    k.run("""
        import pynvml
        del pynvml.nvmlMemory_v2
        for name in ("nvmlDeviceGetUUID", "nvmlDeviceGetName", "nvmlSystemGetProcessName"):
            setattr(pynvml, name, getattr(pynvml, name).__wrapped__)
    """)
    assert "(NVIDIA A100-SXM4-80GB, 79.2 GiB free)" in k.run("%gpu auto").text
    assert k.offered() == [3]


@pytest.mark.parametrize("error", ["GpuIsLost", "Unknown"])
def test_a_failed_handle_is_never_used(fresh, error):
    k = fresh({"devices": [{}, {}], "faults": [DENIED | {"call": "nvmlDevice*", "error": error}]})
    k.run("%gpu auto")
    calls = k.machine.calls(k.pid)
    assert (calls["nvmlDeviceGetName"], calls["nvmlDeviceGetMemoryInfo"]) == (1, 1)
    assert k.offered() == [1]


def test_a_card_without_a_driver_is_not_called_no_gpu(on):
    k = on({"devices": [], "faults": NO_NVML})
    k.run("from nbgpu.hardware import host\nhost.has_nvidia_card = lambda: True")
    for line in ("%gpu", "%gpu auto"):
        assert "NVIDIA card has no driver" in k.run(line).text


def test_no_gpu_binds_the_cpu_and_says_so(on):
    k = on({"devices": []})
    assert k.run("%gpu auto -v b").text == "Running on the CPU: this machine has no NVIDIA GPU."
    assert k.value("b.on_gpu, b.devices, nbgpu.list_devices()") == (False, (), [])
    assert k.mask() is None
    for line in ("%gpu auto --require", "%gpu 0"):
        assert "A GPU is required, but this machine has no NVIDIA GPU" in k.fail(line).traceback


def test_a_broken_driver_is_an_error_that_is_not_remembered(on):
    k = on("broken-driver")
    for line in ("%gpu auto", "%gpu"):
        failure = k.fail(line)
        assert failure.error_name == "DriverError"
        assert "driver/library version mismatch" in failure.traceback
        assert "\n" not in failure.traceback
    for error, cause in (("NoPermission", "no permission"), ("Unknown", "lost access")):
        k.machine.update(faults=[{"call": "nvmlInit", "error": error}])
        assert cause in k.fail("%gpu auto").traceback
    assert "Running on the CPU" in k.run("%gpu cpu").text
    k.machine.update(faults=[])
    k.run("%gpu auto")
    assert k.offered() == [0]


def test_broken_cuda_without_nvml_is_not_no_gpu(on):
    k = on({"devices": [{}], "faults": [*NO_NVML, {"call": "cuInit", "error": "Unknown"}]})
    assert "CUDA does not start" in k.fail("%gpu auto").traceback


def test_a_machine_whose_only_gpu_is_lost_is_not_no_gpu(on):
    k = on(
        {"devices": [{}], "faults": [{"call": "nvmlDevice*", "device": 0, "error": "GpuIsLost"}]}
    )
    assert "0  not answering (GPU is lost)" in k.fail("%gpu auto").traceback


def test_a_named_gpu_is_bound_even_if_busy(on):
    k = on("server8")
    for line, cause in (("%gpu 7", "prohibited"), ("%gpu 5", "exclusive mode")):
        assert cause in k.fail(line).traceback
    text = k.run("%gpu 6, cuda:2  # the first is the default").text
    assert "GPU 6 is cuda:0" in text and "GPU 2 is cuda:1" in text
    assert "Warning: GPU 2 is used by python (pid 3900230, 59.4 GiB)." in text
    assert k.offered() == [6, 2]


def test_mig_slices_by_label_and_uuid(on):
    k = on("mig")
    assert "split into MIG slices" in k.fail("%gpu 0").traceback
    assert "GPU 0/2" in k.run("%gpu 0/2").text
    k.run(f"%gpu {k.machine.spec['devices'][0]['mig'][1]['uuid'][:12]}")
    assert k.offered() == ["0/1"]


def test_nonsense_is_one_line_and_changes_nothing(on):
    k = on("server8")
    k.run("%gpu AUTO --min-free 20 GiB")
    for line, cause in {
        "99": "There is no GPU 99",
        "auto -n 0": "whole number",
        "0,0": "named twice",
        "0,gpu0": "named twice",
        "auto --min-free 20": "no unit",
        "auto --wait soon": "duration",
        "atuo": "Did you mean `auto`?",
        "auto --shar": "Did you mean `--share`?",
        "auto 2": "does not take '2'",
        "--share": "go with `%gpu auto`",
        "GPU-zz": "There is no GPU",
        "auto -v 1x": "variable",
        "auto 'open": "quote is not closed",
    }.items():
        message = k.fail(f"%gpu {line}").traceback
        assert cause in message and "\n" not in message, line
    assert "2 can be had" in k.fail("%gpu auto -n 3").traceback
    assert k.offered() == [3]


def test_site_defaults_apply_until_overridden(on):
    k = on({"devices": [BUSY]})
    k.run("%config GpuMagic.defaults = '--share --limit 4GB'")
    assert "No GPU is free" in k.fail("%gpu auto --no-share").traceback
    assert "busy" in k.run("%gpu").text
    k.run("%gpu auto -v a\n%gpu auto --limit 1GB -v b")
    assert k.value("a.limit, b.limit") == (4 << 30, 1 << 30)
    k.run("%config GpuMagic.defaults = '--shar'")
    assert "In GpuMagic.defaults" in k.fail("%gpu auto").traceback


def test_binding_leaves_slow_imports_for_later(machine, script):
    code = """
        import sys
        before = set(sys.modules)
        import nbgpu
        nbgpu.bind()
        slow = {"psutil", "numpy", "logging", "json", "pathlib", "nbgpu.frameworks.base"}
        print(slow & set(sys.modules) - before)
    """
    assert script(code, machine("server8")) == "set()\n"


@pytest.mark.gpu
def test_real_cuda_offers_the_bound_gpu(script):
    script("""
        import nbgpu
        from nbgpu.hardware import cuda, discovery
        (device,) = nbgpu.bind(share=True, require=True).devices
        assert cuda.started() is None
        discovery.start_cuda()
        assert cuda.visible_uuids() == (device.uuid,)
    """)
