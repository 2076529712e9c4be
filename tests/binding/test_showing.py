import json
import os

import pytest

from nbgpu.frameworks import census
from nbgpu.hardware import host


def row(reply, label):
    return next(line for line in reply.text.splitlines() if line.split()[0] == label)


def test_the_table_says_who_is_where_and_why(on):
    table = on("server8").run("%gpu")
    for fact in ("█████████░", "69.9 / 80.0 GiB", "97%", "71 °C", "busy", "pid 3900101, 69.5 GiB"):
        assert fact in row(table, "0")
    assert "exclusive mode" in row(table, "5") and "prohibited" in row(table, "7")
    assert row(table, "3").endswith("free")


def test_unknown_is_not_zero(on):
    k = on({"process_memory": False, "devices": [{"processes": [{"pid": 3900001, "mib": 9}]}]})
    k.machine.update(faults=[{"call": "nvmlDeviceGetUtil*", "error": "NotSupported"}])
    assert "memory unknown" in k.run("%gpu").text
    assert k.value("[(d.utilization, d.temperature) for d in nbgpu.list_devices()]") == [(None, 33)]


def test_an_undecodable_name_costs_only_the_name(on):
    k = on("single")
    k.machine._state.config.devices[0].name = b"\xf8\x95\xa0"
    assert k.value("[(d.name, d.memory_total) for d in nbgpu.list_devices()]") == [(None, 80 << 30)]
    assert "GPU 0 is cuda:0" in k.run("%gpu auto").text


def test_process_names_stay_text(on):
    name = "<img src=x onerror=f()>\x1b[2J"
    k = on({"devices": [{"processes": [{"pid": 3900001, "name": name}]}]})
    table, warning = k.run("%gpu"), k.run("%gpu 0")
    for html in (table.html, warning.html):
        assert "&lt;img" in html and "<img" not in html
    assert "\x1b" not in table.text + warning.text
    assert "?[2J" in k.fail("%gpu auto").traceback


@pytest.mark.cupy
@pytest.mark.torch
@pytest.mark.needs("jax")
def test_info_finds_out_in_child_processes(on):
    k = on("server8")
    text = k.run("%gpu info -v info").text
    info = json.loads(k.value("info.to_json()"))
    assert (info["driver"], info["cuda"], info["cpu_cores"]) == (
        "580.65.06",
        "13.0",
        host.usable_cores(),
    )
    assert info["devices"][0]["compute_capability"] == [8, 0]
    usable = {library["name"]: library["usable"] for library in info["frameworks"]}
    assert (usable["CuPy"], usable["PyTorch"], usable["JAX"]) == (True, True, False)
    assert info["cudnn"]["usable"] and info["cudnn"]["version"].startswith("9.")
    assert "cannot use a GPU: it finds only the CPU" in text
    assert not k.value("{'cupy', 'torch', 'jax'} & set(sys.modules) or None")
    assert k.machine.calls(k.pid)["cuInit"] == 0
    assert set(k.machine.counters()["contexts_created"]) == {3}


@pytest.mark.torch
def test_a_cudnn_too_new_for_the_driver_is_not_usable():
    assert "built for CUDA 13" in census.cudnn(os.environ, None, "12.4").why_not


def test_info_names_a_failed_import_and_passes_over_a_bare_folder(script, tmp_path):
    (tmp_path / "site" / "tensorflow").mkdir(parents=True)
    (tmp_path / "site" / "numba.py").write_text("raise ImportError('needs\\n another NumPy')")
    code = """
        import nbgpu
        from nbgpu import frameworks
        frameworks.LIBRARIES = ("numba", "tensorflow")
        print([library.why_not for library in nbgpu.system_info().frameworks])
    """
    printed = script(code, PYTHONPATH=tmp_path / "site")
    assert printed == "['it fails to import: needs another NumPy']\n"


def test_a_child_finds_an_nbgpu_that_came_from_the_working_folder(script):
    code = """
        import os, sys
        from nbgpu.hardware import child, claim
        sys.path[:] = [entry for entry in sys.path if not os.path.isdir(f"{entry}/nbgpu")]
        print(child.ask(claim.bound, timeout=60))
    """
    assert script(code) == "None\n"


def test_info_survives_a_broken_driver(on):
    k = on("broken-driver")
    k.run("from nbgpu import frameworks\nframeworks.LIBRARIES = ('cupy',)  # the others take long")
    text = k.run("%gpu info").text
    assert "version mismatch" in text and host.cpu_name() in text


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": 1 << 30,
                "job/memory.current": 3 << 28,
                "job/memory.stat": f"inactive_file {1 << 28}",
                "job/step/memory.max": "max",
                "job/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/gone\n3:cpu,cpuacct:/gone",
            {
                "memory/memory.limit_in_bytes": 1 << 30,
                "memory/memory.usage_in_bytes": 1 << 29,
                "cpu,cpuacct/cpu.cfs_quota_us": 100000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_host_figures_obey_cgroup_limits(tmp_path, monkeypatch, membership, files):
    for name, content in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    memory = host.memory()
    assert (memory.total, memory.used, memory.limited) == (1 << 30, 1 << 29, True)
    assert host.usable_cores() == 1
