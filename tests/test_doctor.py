"""Each check passes on a sound machine, and fails when its fault is injected."""

import json
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from nbgpu.doctor import examination
from nbgpu.hardware.bare_cuda import SPIN_PTX

DRIVER_CHECKS = ("driver", "GPU", "probe", "CUDA identity", "process memory", "wait", "timer floor")
# Hidden where they are beside the point, since each costs seconds.
LIBRARIES = ("cupy", "torch", "jax", "numba", "tensorflow", "ziglang")
_COMMAND = """
import sys
from nbgpu.cli import main
from nbgpu.doctor import examination
examination._BUDGET_S = examination._FAIR_TIMEOUT_S = 170  # the tests' machine may be crowded
status = main(["doctor", "--json"])
assert "IPython" not in sys.modules
sys.exit(status)
"""
_HIDE = """
import importlib.util
find_spec = importlib.util.find_spec
importlib.util.find_spec = lambda name, *rest: None if name in {!r} else find_spec(name, *rest)
"""


@pytest.fixture
def doctor(environment, tmp_path):
    """Runs the command. Gives {check: its JSON}, having checked the exit status against them."""

    def run(machine=None, libraries=(), **variables):
        hidden = [name for name in LIBRARIES if name not in libraries]
        (tmp_path / "nbgpu_hide.py").write_text(_HIDE.format(hidden))
        done = subprocess.run(
            [sys.executable, "-c", f"import nbgpu_hide\n{_COMMAND}"],
            env=environment(machine, **variables),
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.stderr == ""
        checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
        assert done.returncode == bool(failed(checks))
        assert all(checks[name]["fix"] for name in failed(checks))
        return checks

    return run


def failed(checks):
    return {name for name, check in checks.items() if check["status"] == "fail"}


def test_a_sound_machine_with_no_gpu(doctor):
    checks = doctor()
    assert not failed(checks)
    assert (checks["kernels"]["status"], checks["wait"]["status"]) == ("pass", "skipped")


@pytest.mark.parametrize(
    ("spec", "gpu"), [("server8", 3), ("workstation", 2), ("mig", "0/1"), ("old-driver", 1)]
)
def test_the_driver_checks_pass_on_a_free_gpu(doctor, machine, spec, gpu):
    host = machine(spec)
    checks = doctor(host)
    assert {checks[name]["status"] for name in DRIVER_CHECKS} == {"pass"}
    # A driver that cannot be asked whether it is idle may leave the verdict in doubt.
    assert checks["trace"]["status"] in ("pass", "skipped" if spec == "old-driver" else "pass")
    assert set(host.counters()["contexts_created"]) == {gpu}


@pytest.mark.parametrize(
    ("quirk", "check"),
    [
        ("count_starts_cuda", "probe"),
        ("ignores_order", "CUDA identity"),
        ("uncharged_allocations", "process memory"),
        ("sync_skips_non_blocking", "wait"),
    ],
)
def test_a_driver_that_breaks_an_assumption(doctor, machine, quirk, check):
    checks = doctor(machine("workstation"), STANDIN_QUIRK=quirk)
    assert failed(checks) & set(DRIVER_CHECKS) == {check}


def test_a_trace_that_misses_the_kernel_fails_unless_the_gpu_is_shared(script, machine):
    code = """
        from nbgpu.doctor import driver_trials
        driver_trials._TRACE_ATTEMPTS = 1
        for shared in (False, True):
            print(*driver_trials.trace_matches_work(False, shared)[:2])
    """
    found = script(code, machine("single"), STANDIN_QUIRK="sync_skips_non_blocking").splitlines()
    assert [line.partition(" kernel")[0] for line in found] == [
        f"{status} the line that launched a 100 ms" for status in ("fail", "skipped")
    ]


def test_a_slow_wait_fails_the_floor(doctor, machine):
    slow = machine({"devices": [{}], "faults": [{"call": "cuCtxSynchronize", "delay_ms": 3}]})
    assert failed(doctor(slow)) & set(DRIVER_CHECKS) == {"timer floor"}


def test_a_slow_wait_on_a_shared_gpu_proves_nothing(script, machine):
    slow = machine({"devices": [{}], "faults": [{"call": "cuCtxSynchronize", "delay_ms": 3}]})
    code = "from nbgpu.doctor.driver_trials import *; print(timer_floor(True, shared=True).status)"
    assert script(code, slow) == "skipped\n"


@pytest.mark.parametrize(("slow", "status"), [(False, "fail"), (True, "skipped")])
def test_only_a_quick_trial_fails_by_timing_out(monkeypatch, slow, status):
    monkeypatch.setattr(examination, "_FAIR_TIMEOUT_S", 0.1)
    trial = examination._Trial("sleeper", time.sleep, (100,), "", slow=slow)
    assert examination._run(trial, None, timeout=0.2).status == status


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("broken-driver", "driver/library version mismatch"),
        ("lost-gpu", "GPU 1 does not answer"),
        ({"devices": [{}], "faults": [{"call": "cuInit", "error": "Unknown"}]}, "does not start"),
        ({"devices": [{}], "faults": [{"call": "cuInit", "error": "NoDevice"}]}, "offers none"),
    ],
)
def test_a_broken_driver_is_named(doctor, machine, spec, cause):
    checks = doctor(machine(spec))
    assert failed(checks) == {"driver"} and cause in checks["driver"]["reason"]


def test_what_cannot_be_tested_is_skipped(doctor, machine):
    faults = [
        {"call": "nvmlDeviceGetHandleByIndex", "device": 0, "error": "NoPermission"},
        {"call": "cuModuleLoadData", "error": "JitCompilerNotFound"},
    ]
    checks = doctor(machine({"devices": [{}, {}], "pid_offset": 5000000, "faults": faults}))
    statuses = [checks[name]["status"] for name in ("driver", "GPU", "process memory", "wait")]
    assert statuses == ["pass", "pass", "skipped", "skipped"]
    full = machine({"devices": [{"other_used_mib": 81000}]})
    assert "room for another process" in doctor(full)["GPU"]["reason"]
    busy = machine({"devices": [{"other_used_mib": 70000}]})
    assert "No GPU is free" in doctor(busy)["GPU"]["reason"]
    assert busy.counters()["contexts_created"] == {}


@pytest.mark.cupy
@pytest.mark.torch
def test_frameworks_and_kernels(doctor, machine):
    identities = {"CuPy identity", "PyTorch identity"}
    checks = doctor(machine("workstation"), libraries=("cupy", "torch"))
    assert {checks[name]["status"] for name in identities} == {"pass"}
    assert {checks[f"{name} internals"]["status"] for name in ("CuPy", "PyTorch")} == {"pass"}
    assert checks["PyTorch trace"]["status"] == "pass"
    assert checks["PyTorch trace"]["reason"].startswith("PyTorch's profiler charged")
    # The stand-in runs no kernel and no cuDNN, which is the very fault that these look for.
    assert failed(checks) == {"kernels", "cuDNN"}
    assert "wrong on the GPU" in checks["kernels"]["reason"]
    astray = doctor(machine("workstation"), ("cupy", "torch"), STANDIN_QUIRK="ignores_order")
    assert identities <= failed(astray)


def test_an_unusable_lease_folder_and_mismatched_packages(doctor, tmp_path):
    (tmp_path / "leases").touch()
    versions = {
        "ipywidgets": "7.7.1",
        "jupyterlab_widgets": "3.0.0",
        "jupyterlab": "4.0.0",
        "pynvml": "11.5.0",
    }
    for name, version in versions.items():
        folder = tmp_path / "site" / f"{name}-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    assert failed(doctor(PYTHONPATH=tmp_path / "site")) == {"leases", "widgets", "driver"}


def test_a_private_name_that_has_moved_is_found(doctor, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "jax.py").write_text("__version__ = '99'")
    (tmp_path / "site" / "numba.py").write_text("raise ImportError('needs another NumPy')")
    checks = doctor(libraries=["jax", "numba"], PYTHONPATH=tmp_path / "site")
    assert failed(checks) == {"JAX internals"} and "jax._src" in checks["JAX internals"]["reason"]
    assert checks["Numba internals"]["reason"] == "it fails to import: needs another NumPy"


@pytest.mark.cpu_torch
def test_any_pytorch_has_the_private_names(script):
    code = """
        from nbgpu.doctor import library_trials
        print(*library_trials.private_names_exist("torch")[:2])
    """
    assert script(code).startswith("pass")


def test_the_magic_uses_the_bound_gpu_and_leaves_the_kernel_alone(kernel, machine):
    server = machine("server8")
    k = kernel(server)
    reply = k.run("%gpu 6\n%gpu doctor")
    assert "testing on GPU 6" in reply.text and "<table" in reply.html
    assert server.calls(k.pid)["cuInit"] == 0
    assert "held by another notebook" in kernel(server).run("%gpu 6").text


@pytest.mark.torch
def test_the_spin_kernel_assembles(tmp_path):
    assembler = next(Path(find_spec("triton").origin).parent.glob("**/bin/ptxas"))
    (tmp_path / "spin.ptx").write_bytes(SPIN_PTX)
    subprocess.run(
        [assembler, "-arch=sm_90", "spin.ptx", "-o", "spin.cubin"], cwd=tmp_path, check=True
    )
    assert b"spin" in (tmp_path / "spin.cubin").read_bytes()


@pytest.mark.gpu
def test_real_hardware(doctor):
    checks = doctor(libraries=LIBRARIES)
    assert not failed(checks) and checks["wait"]["status"] == checks["trace"]["status"] == "pass"
