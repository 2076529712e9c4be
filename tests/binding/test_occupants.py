"""Who holds what: in the table, in refusals, and from the `nbgpu` command."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from nbgpu.binding.device import Device
from nbgpu.binding.inventory import Survey
from nbgpu.hardware import processes
from nbgpu.hardware.gpu import Process
from nbgpu.report import devices, listing
from nbgpu.units import format_age

COMMAND = [sys.executable, "-m", "nbgpu"]
AGE = r"running for \d+ (s|min)"
COMPUTE = "from nbgpu.hardware import bare_cuda; bare_cuda.create_context()"


def row(text, label):
    return next(line for line in text.splitlines() if line.split()[0] == label)


@pytest.fixture
def start(environment, tmp_path, cleanup):
    """start(machine, *arguments, NAME=value) gives a Python process that runs until the end."""

    def run(machine, *arguments, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = environment(machine, **variables)
        process = subprocess.Popen([sys.executable, *arguments], env=env, cwd=tmp_path, **pipes)
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process

    return run


def test_your_forgotten_notebook_is_named(machine, kernel):
    host = machine("single")
    forgotten, k = kernel(host, JPY_SESSION_NAME="/home/me/<b>sweep.ipynb"), kernel(host)
    forgotten.run("%gpu auto")
    who = rf"your notebook <b>sweep\.ipynb \(pid {forgotten.pid}, "
    assert re.search(rf"held by {who}{AGE}\)", k.fail("%gpu auto").traceback)
    forgotten.run(COMPUTE)
    table = k.run("%gpu")
    assert re.search(rf"{who}416 MiB, {AGE}\), leased", table.text)
    assert "&lt;b&gt;sweep" in table.html and "/home/me" not in table.text
    assert "used by your notebook" in k.fail("%gpu auto").traceback


@pytest.mark.parametrize(
    ("session", "notebook"),
    [
        ("a b/größe.ipynb", "größe.ipynb"),
        ("/home/ada/fit-jvsc-0d3c5b1e-77aa.ipynb", "fit.ipynb"),
        ("\x1b[2J.ipynb", "?[2J.ipynb"),
        ("/home/ada/0d3c5b1e-77aa", None),
    ],
)
def test_file_names_are_given_to_their_own_user_only(start, monkeypatch, session, notebook):
    code = "print(flush=True); input()"
    process = start(None, "-c", code, "--config=c.py", "x/train.py", JPY_SESSION_NAME=session)
    process.stdout.readline()
    job = processes.describe_job(process.pid)
    assert (job.notebook, job.script, job.is_kernel) == (notebook, "train.py", False)
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    job = processes.describe_job(process.pid)
    assert (job.notebook, job.script) == (None, None) and job.age is not None


def test_linux_gives_what_psutil_gives():
    ours, theirs = processes._from_proc(os.getpid()), processes._from_psutil(os.getpid())
    assert ours[:4] == theirs[:4]
    assert ours.age == pytest.approx(theirs.age, abs=30)
    assert processes.ancestors()[0] == os.getppid()
    assert processes.ancestors(2**30) == []


def test_ages_are_rounded_down():
    ages = [format_age(seconds) for seconds in (0.9, 119, 120, 7199, 7200, 3.9 * 86400)]
    assert ages == ["0 s", "119 s", "2 min", "119 min", "2 hours", "3 days"]


def test_a_launcher_and_its_command_are_one_holder(machine, start, script, tmp_path):
    host = machine("single")
    (tmp_path / "train.py").write_text(f"{COMPUTE}; import os; print(os.getpid()); input()")
    launch = "import nbgpu, os, sys; nbgpu.bind(); os.system(f'{sys.executable} -u train.py')"
    pid = start(host, "-c", launch).stdout.readline().strip()
    _, only = script("from nbgpu.report import listing; listing.show()", host).splitlines()
    assert re.search(rf"busy +your script train\.py \(pid {pid}, 416 MiB, {AGE}\), leased$", only)


def test_the_command_in_a_bound_notebook_sees_what_the_notebook_sees(fresh):
    k = fresh("server8", JPY_SESSION_NAME="fit.ipynb", CUDA_VISIBLE_DEVICES="0,3,6")
    command = f"!COLUMNS=200 {' '.join(COMMAND)}"
    text = k.run(f"%gpu auto\n{command}").stdout
    assert " mine " in row(text, "3") and "your notebook fit.ipynb" in row(text, "3")
    assert row(text, "6").rstrip().endswith("free")
    assert "outside this job's CUDA_VISIBLE_DEVICES" in row(text, "1")
    text = k.run(f"%gpu cpu\n{command}").stdout
    assert [row(text, label).split()[-1] for label in "36"] == ["free", "free"]
    assert " unusable " in row(text, "1")


def test_json_and_watching(machine, start):
    host = machine("server8")
    record = json.load(start(host, *COMMAND[1:], "--json").stdout)
    assert [device["state"] for device in record["devices"]][2:6] == [
        *("busy", "free", "busy", "unusable")
    ]
    assert record["devices"][2]["processes"] == [
        {"pid": 3900230, "kind": "compute", "memory": 60800 << 20, "name": "python", "user": None}
        | {"running_for": None, "notebook": None, "script": None}
    ]
    watcher = start(host, *COMMAND[1:], "--watch", "--json")
    readings = map(json.loads, watcher.stdout)
    assert next(readings)["devices"][2]["state"] == "busy"
    host.update(faults=[{"call": "nvml*", "error": "Unknown"}])
    assert "lost access" in next(r["why_no_gpu"] for r in readings if not r["devices"])
    host.update(2, processes=[])
    host.update(faults=[])
    assert any(r["devices"] and r["devices"][2]["state"] == "free" for r in readings)
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait() == 130


def test_the_queue_is_shown_in_order(on, start, tmp_path):
    k = on({"devices": [{}, {"processes": [{"pid": 3900001}]}, {"processes": [{"pid": 3900002}]}]})
    (tmp_path / "pair.py").write_text("import nbgpu; nbgpu.bind(count=2, wait=True)")
    k.run("import nbgpu.binding")
    waiters = []
    for arguments in (["pair.py"], ["-c", "import nbgpu; nbgpu.bind(2, wait=True)"]):
        waiters.append(start(k.machine, *arguments).pid)
        while len(k.value("[entry.user for entry in nbgpu.binding.survey().queue]")) < len(waiters):
            time.sleep(0.05)
    table = k.run("%gpu")
    assert row(table.text, "0").endswith("reserved") and "pair.py" in table.html
    first, second = table.text.partition("Queue")[2].splitlines()[1:3]
    assert re.fullmatch(rf"1 +your script pair\.py \(pid {waiters[0]}\) +2 GPUs +\d+ \w+", first)
    assert re.fullmatch(rf"2 +\S+ \(pid {waiters[1]}\) +GPU 2 +\d+ \w+", second)
    queue = json.load(start(k.machine, *COMMAND[1:], "--json").stdout)["queue"]
    assert [(r["pid"], r["count"], r["gpus"]) for r in queue] == [
        (waiters[0], 2, ["0", "1", "2"]),
        (waiters[1], 1, ["2"]),
    ]


def test_a_terminal_is_redrawn_without_scrolling(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("LINES", "5")
    lines = re.sub(r"\x1b\[.", "", listing._redraw("a" * 50 + "\nb\nc\nd\n")).splitlines()
    assert lines == ["a" * 40, "a" * 10, "b", "(2 more lines: enlarge the window)"]


def learners(count):
    users = [f"learner-{number:02}" for number in range(count)]
    computing = tuple(
        Process(3900100 + n, "compute", 3 << 30, "python3.12", user) for n, user in enumerate(users)
    )
    jobs = tuple(processes.Job(process.pid, 9000, True) for process in computing)
    figures = {"memory_total": 80 << 30, "memory_used": 21 << 30, "utilization": 100}
    device = Device(0, "GPU-0", "NVIDIA A100-SXM4-80GB", processes=computing, jobs=jobs, **figures)
    return users, Survey((device,), on_cpu=False)


def test_everybody_is_listed():
    users, survey = learners(7)
    assert all(user in str(survey) and user in survey._repr_html_() for user in users)


def test_in_a_narrow_terminal_the_occupants_go_below_their_gpu():
    users, survey = learners(7)
    assert len(devices.table_text(survey, 160).splitlines()) == 8
    header, figures, *occupants = devices.table_text(survey, 80).splitlines()
    assert max(map(len, [header, figures, *occupants])) <= 80 and "Who" not in header
    assert [line.partition(":")[0] for line in occupants] == [f"     {user}" for user in users]


@pytest.mark.gpu
def test_a_real_holder_is_named_and_makes_its_gpu_busy(start, tmp_path):
    bind = "import nbgpu; print(nbgpu.bind(share=True, require=True).devices[0].uuid)"
    (tmp_path / "hold.py").write_text(f"{bind}; {COMPUTE}; print(); input()")
    holder = start(None, "-u", "hold.py")
    uuid, _ = holder.stdout.readline().strip(), holder.stdout.readline()
    listed = json.load(start(None, *COMMAND[1:], "--json").stdout)["devices"]
    (device,) = (device for device in listed if device["uuid"] == uuid)
    assert device["busy"] and device["memory_used"] > 0
    assert (holder.pid, "hold.py") in [(x["pid"], x["script"]) for x in device["leases"]]


@pytest.mark.skipif(sys.platform != "linux", reason="others add variables of their own")
def test_a_parents_environment_can_be_given_to_a_child():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["/bin/sh", "-c", "echo; read _"], env={"A": "b=c"}, **pipes) as child:
        child.stdout.readline()
        assert processes.initial_environment(child.pid) == {"A": "b=c"}  # posix_spawn refuses ""


def test_the_command_does_not_call_its_own_notebook_another(on):
    k = on("single", JPY_SESSION_NAME=None)
    assert "leased by this notebook (pid" in k.run("%gpu auto\n!{sys.executable} -m nbgpu").text
