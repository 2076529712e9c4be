"""`--wait` serves in order of arrival."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

BUSY = [{"pid": 3900001, "mib": 500}]
HOLD = "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; cat"  # until its input closes


def busy(count):
    return {"devices": [{"processes": BUSY}] * count}


@pytest.fixture
def join(run):
    """join(machine, options, place) starts a job, and returns once it stands at that place."""

    def start(host, options, place, *command):
        job = run(host, f"{options} --wait", *command or HOLD)
        assert f"number {place} in the queue" in job.stderr.readline()
        return job

    return start


def gpus(job):
    return job.stdout.readline().strip()


def refusal(run, host, options=""):
    job = run(host, options, "true")
    message = job.communicate()[1]
    assert job.returncode == 75
    return message


def test_five_waiters_are_served_in_order(machine, join, tmp_path):
    host = machine(busy(1))
    jobs = [join(host, "", n + 1, "sh", "-c", f"echo {n} >> order") for n in range(5)]
    host.update(0, processes=[])
    assert [job.wait() for job in jobs] == [0] * 5
    assert (tmp_path / "order").read_text().split() == list("01234")
    assert not list(tmp_path.glob("leases/*.wait.v1"))


def test_a_request_for_two_is_not_overtaken(machine, run, join):
    host = machine(busy(2))
    pair, single = join(host, "-n 2", 1), join(host, "", 2)
    host.update(0, processes=[])
    for options in ("", "--gpu 0", "--wait 500ms"):
        assert "  0  reserved for 2 earlier requests in the queue" in refusal(run, host, options)
    sharer = run(host, "--share", *HOLD)
    out, err = sharer.communicate()
    assert out == "1\n" and "awaited by 2 earlier requests in the queue (first" in err
    host.update(1, processes=[])
    assert gpus(pair) == "0,1"
    assert "number 1 in the queue" in single.stderr.readline()
    pair.stdin.close()
    assert gpus(single) == "0"


def test_a_sharer_prefers_a_gpu_that_nobody_waits_for(machine, run, join):
    host = machine(busy(2))
    join(host, "--gpu 0", 1)
    out, err = run(host, "--share", *HOLD).communicate()
    assert out == "1\n" and "awaited" not in err


def test_a_gpu_that_no_earlier_waiter_could_use_may_be_taken(machine, run, join):
    host = machine({"devices": [{"processes": BUSY}, {"processes": BUSY, "total_mib": 16000}]})
    join(host, "--min-free 40GB", 1), join(host, "--gpu 0", 2)
    small = join(host, "", 3)
    host.update(1, processes=[])
    assert gpus(small) == "1"
    small.communicate()
    assert gpus(run(host, "", *HOLD)) == "1"


def test_a_waiter_that_an_idle_gpu_does_not_satisfy_holds_nobody_up(machine, run, join):
    host = machine({"devices": [{"other_used_mib": 3000}]})
    join(host, "--min-free 78GB", 1)
    assert gpus(run(host, "", *HOLD)) == "0"


def test_killed_and_stopped_waiters_hold_nobody_up(machine, join, tmp_path):
    host = machine(busy(1))
    killed, ended, interrupted, stopped, next_up, last = (join(host, "", n + 1) for n in range(6))
    killed.kill(), ended.terminate(), stopped.send_signal(signal.SIGSTOP)
    interrupted.send_signal(signal.SIGINT)  # a shell's loop would go on after a mere exit status
    assert (ended.wait(), interrupted.wait()) == (143, -signal.SIGINT)
    assert "Traceback" not in interrupted.stderr.read()
    host.update(0, processes=[])
    assert gpus(next_up) == "0"
    stopped.send_signal(signal.SIGCONT)  # and it has its place back
    assert "number 1 in" in stopped.stderr.readline()
    next_up.stdin.close()
    assert gpus(stopped) == "0"
    stopped.stdin.close()
    assert gpus(last) == "0"


def test_a_waiter_wakes_when_the_one_ahead_leaves(fresh, join, until):
    k = fresh(busy(1))
    first = join(k.machine, "", 1)
    k.run("import threading; from nbgpu.binding import waiting")
    for _ in range(3):
        k.fail("%gpu auto --wait 200ms")
    watchers = "sum('nbgpu-behind' in thread.name for thread in threading.enumerate())"
    assert k.value(watchers) == 1
    request = k.start("waiting._POLL_S = (0.01, 1e6)\n%gpu auto --wait")  # behind, it never polls
    until(lambda: "number 2 in the queue" in str(k.client.get_iopub_msg()["content"]))
    first.kill()
    k.machine.update(0, processes=[])
    assert "GPU 0 is cuda:0" in k.finish(request).text
    until(lambda: k.value(watchers) == 0)


def test_the_queue_and_the_leases_outlive_their_folder(machine, run, join, tmp_path, until):
    host = machine(busy(2))
    host.update(1, processes=[])
    assert gpus(run(host, "", *HOLD)) == "1"
    join(host, "", 1), join(host, "", 2)
    folder = tmp_path / "leases"
    names = set(os.listdir(folder))
    folder.rename(tmp_path / "deleted")
    shutil.rmtree(tmp_path / "deleted")
    until(lambda: folder.exists() and set(os.listdir(folder)) == names)
    assert "  1  held by" in refusal(run, host)


DELETIONS = {
    "the folder": lambda folder: shutil.rmtree(folder.rename(folder.with_name("deleted"))),
    "the leases alone": lambda folder: [path.unlink() for path in folder.glob("GPU-*")],
}


@pytest.mark.parametrize("deleted", DELETIONS)
def test_no_deletion_hides_a_holder_from_a_waiter(on, crowd, tmp_path, deleted):
    k = on({"devices": [{}]})
    (holder,), _ = crowd(k.machine, 1)  # a script, which does not take its lease again
    k.run("""
        from nbgpu.binding import binder, request, waiting
        waiting._REBUILD_S = waiting._TRY_ANYWAY_S = 0  # so that no pause can be what protects
        def wait(progress):
            print("waiting", flush=True)
    """)
    request = k.start("binder.fulfil(request.make_request('auto', wait=True), wait)")

    def goes_on_waiting():
        while (message := k.client.get_iopub_msg(timeout=120))["msg_type"] != "stream":
            assert message["msg_type"] not in ("execute_result", "error")

    goes_on_waiting()
    for _ in range(2):
        DELETIONS[deleted](tmp_path / "leases")
        while not list(tmp_path.glob("leases/*.wait.v1")):
            goes_on_waiting()
        for _ in range(3):
            goes_on_waiting()
    assert not list(tmp_path.glob("leases/GPU-*"))
    holder.kill()
    assert "GPU 0 is cuda:0" in k.finish(request).text


def test_a_lease_that_was_taken_again_is_still_seen_in_the_first_file(on, tmp_path):
    k = on({"devices": [{}]})
    k.run("%gpu auto")
    (path,) = tmp_path.glob("leases/GPU-*")
    with path.open("r+") as first:
        shutil.rmtree(path.parent)
        k.run("%gpu")
        assert path.exists()
        with pytest.raises(BlockingIOError):
            fcntl.lockf(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
        k.run("%gpu release")
        fcntl.lockf(first, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("room", [0, 20])
def test_a_ticket_that_cannot_be_written_is_a_refusal(machine, script, tmp_path, room):
    code = f"""
        import resource, nbgpu
        import nbgpu.binding.waiting
        nbgpu.list_devices()
        resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))  # as on a full disk
        try:
            nbgpu.bind(wait=5)
        except nbgpu.BindingError as error:
            print(error)
    """
    printed = script(code, machine(busy(1)))
    assert printed.startswith("Cannot join the queue") and "Set NBGPU_LEASE_DIR" in printed
    assert not list(tmp_path.glob("leases/*"))


def test_a_holder_may_take_more_than_a_waiter_that_waits_for_it(on, join):
    k = on({"devices": [{}, {}]})
    k.run("%gpu auto")
    pair = join(k.machine, "-n 2", 1)
    assert "GPU 1 is" in k.run("%gpu auto -n 2").text
    k.run("%gpu release")
    assert gpus(pair) == "0,1"


def test_a_notebook_sees_its_place_and_nothing_of_it_stays(on, join, until, tmp_path):
    k = on(busy(1))
    first = join(k.machine, "", 1)
    request = k.start("%gpu auto --wait")

    def shown():
        message = k.client.get_iopub_msg(timeout=120)
        return message["content"].get("data", {}).get("text/plain", "")

    until(lambda: "number 2 in the queue" in shown())
    first.kill()
    until(lambda: "number 1 in the queue" in (text := shown()) and "  0  used by" in text)
    k.machine.update(0, processes=[])
    reply = k.finish(request)
    cleared, bound = reply.displays[-2:]
    assert cleared == {} and "GPU 0 is cuda:0" in bound["text/plain"] and reply.stdout == ""


def test_a_time_out_and_ctrl_c_leave_the_queue(on, until, tmp_path):
    k = on(busy(1))
    message = k.fail("%gpu auto --wait 1s").traceback
    assert message.startswith("Gave up after 1 s. No GPU is free.\n  0  used by")
    assert message.endswith("\nTry a longer wait, `%gpu auto --share` or `%gpu cpu`.")
    assert k.fail("%gpu 0 --wait 1ms").traceback.endswith("\nTry a longer wait or `%gpu auto`.")
    request = k.start("%gpu auto --wait")
    until(lambda: list(tmp_path.glob("leases/*.wait.v1")))
    k.interrupt()
    assert k.finish(request).traceback.startswith("Stopped waiting")
    assert k.mask() is None and not list(tmp_path.glob("leases/*.wait.v1"))


def test_ticket_format_1_is_written(machine, join, tmp_path, until):
    host, before = machine(busy(2)), time.time_ns()
    job = join(host, "-n 2", 1)
    (path,) = tmp_path.glob("leases/*")
    arrival = re.fullmatch(r"([0-9]{20})-[0-9a-f]{8}\.wait\.v1", path.name)[1]
    assert before < int(arrival) < time.time_ns() and path.stat().st_mode == 0o100644
    uuids = sorted(gpu["uuid"] for gpu in host.spec["devices"])
    with path.open() as file:
        assert json.load(file) == {"count": 2, "uuids": uuids, "parents": []}
        with pytest.raises(BlockingIOError):
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)
        touched = path.stat().st_mtime_ns
        until(lambda: path.stat().st_mtime_ns > touched)
        job.terminate()
        fcntl.lockf(file, fcntl.LOCK_SH, 1)  # granted when the waiter leaves
    assert not path.exists()


def test_ticket_format_1_is_read_and_damage_is_ignored(on, tmp_path):
    k, folder = on({"devices": [{}]}), tmp_path / "leases"
    folder.mkdir()
    demand = {"count": 1, "uuids": [k.machine.spec["devices"][0]["uuid"]], "parents": []}
    k.run("from nbgpu.binding import queue; queue._STALE_AFTER_S = 1000")  # however slow the test

    def is_reserved():
        reply = k.finish(k.start("%gpu\n%gpu auto\n%gpu release"))
        assert reply.ok or "reserved for an earlier request" in reply.traceback
        return not reply.ok

    def path(number):
        return folder / f"{time.time_ns():020}-{number:08x}.wait.v1"

    os.mkfifo(path(1)), path(2).mkdir(), path(3).symlink_to("/dev/zero")
    (folder / "notes.wait.v1").touch()
    good = json.dumps(demand | {"added later": 1}).encode() + b"  "
    damaged = [b"", b"\xff\0", good[:-9], b"[" * 99999, b"[]", good.replace(b"1,", b"0,", 1)]
    damaged += [json.dumps(demand | {key: None}).encode() for key in demand]
    for_others = [{"parents": [1]}, {"uuids": ["GPU-other"]}, {"count": 2}]
    damaged += [json.dumps(demand | change).encode() for change in for_others]
    with (ticket := path(4)).open("wb") as file:
        os.pwrite(file.fileno(), good, 0)
        assert not is_reserved()  # nobody has it locked
        fcntl.lockf(file, fcntl.LOCK_EX, 1)
        for content in [*damaged, good]:
            file.truncate(0), os.pwrite(file.fileno(), content, 0)
            assert is_reserved() == (content == good), content[:80]
        for offset in (-2000, 2000):  # as of a frozen container
            os.utime(ticket, (time.time() + offset,) * 2)
            assert not is_reserved()
    assert not is_reserved() and not ticket.exists()


TWO_USERS = """
    import os, select, signal, warnings, nbgpu
    from nbgpu.binding import binder, request, waiting
    nbgpu.list_devices()  # loads everything while the installation is still readable
    warnings.simplefilter("error")
    def start(uid, **options):
        read, write = os.pipe()
        if not (pid := os.fork()):
            os.setgid(uid); os.setuid(uid); os.umask(0o077)
            say = lambda text: os.write(write, f"{text}\\n".encode())
            try:
                asked = request.make_request("auto", **options)
                say(binder.fulfil(asked, lambda progress: say(progress.place)).on_gpu)
            except Exception as error:
                say(" ".join(str(error).split()))
            signal.pause()
        os.close(write)
        answers = map(str.strip, open(read))
        print(next(answers))
        return pid, answers
    def end(pid):
        os.kill(pid, signal.SIGKILL); os.waitpid(pid, 0)
    holder, _ = start(60001)
    pair, _ = start(60002, count=2, wait=True)
    end(start(60003)[0])
    single, answers = start(60001, wait=True)
    end(pair)  # its ticket stays, and only its own user may remove it
    print(next(answer for answer in answers if not answer.isdigit()))
    end(single), end(holder)
"""


def test_the_queue_works_between_unix_users(machine, script, public_leases):
    host = machine({"devices": [{}, {}]})
    printed = script(TWO_USERS, host, NBGPU_LEASE_DIR=public_leases(host)).splitlines()
    assert "1 reserved for an earlier request in the queue (60002, pid" in printed.pop(2)
    assert printed == ["True", "1", "2", "True"]


def test_a_bind_with_nobody_waiting_imports_nothing_of_the_queue(machine, script):
    code = "import sys, nbgpu; nbgpu.bind(); print(*sys.modules)"
    loaded = script(code, machine("single")).split()
    assert not {"nbgpu.binding.queue", "nbgpu.binding.waiting"} & set(loaded)


def test_the_stress_run_keeps_gpus_apart_and_the_order(machine, environment):
    benchmark = Path(__file__).parents[2] / "benchmarks" / "fair_queue.py"
    command = [sys.executable, benchmark, "--stress", "12"]
    env = environment(machine({"devices": [{}] * 4}))
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 on one GPU together, 0 lost, 0 out of order" in done.stdout


def test_a_script_sees_its_place_too(on, join):
    k = on(busy(1))
    join(k.machine, "", 1)
    k.run("from nbgpu.binding import queue; queue._STALE_AFTER_S = 1000")  # however slow the test
    request = k.start("nbgpu.bind(wait=True)")
    while (message := k.client.get_iopub_msg(timeout=120))["msg_type"] != "stream":
        pass
    assert message["content"]["name"] == "stderr"
    assert message["content"]["text"].startswith("nbgpu: Waiting for a GPU: number 2 in the queue.")
    k.interrupt()
    assert k.finish(request).error_name == "KeyboardInterrupt"


FORKED = """
    import os, signal, nbgpu
    from nbgpu.binding import binder, request
    nbgpu.bind()
    children = []
    for _ in range(4):
        read, write = os.pipe()
        if not (pid := os.fork()):
            say = lambda text: os.write(write, f"{text}\\n".encode())
            asked = request.make_request("auto", wait=True)
            say(binder.fulfil(asked, lambda progress: say(progress.place)).on_gpu)
            signal.pause()
        children.append((pid, answers := open(read)))
        print(answers.readline().strip())
    for pid, _ in children:
        os.kill(pid, signal.SIGKILL)
"""


def test_forked_children_queue_for_their_parents_gpu(machine, script):
    assert script(FORKED, machine("single")).split() == ["True", "1", "2", "3"]


def test_a_waiter_that_can_start_no_thread_leaks_no_file(machine, script, join):
    code = """
        import os, threading, nbgpu
        from nbgpu.binding import queue
        queue._STALE_AFTER_S = 1000
        def refuse(thread):
            print("refused")
            raise RuntimeError("can't start new thread")
        threading.Thread.start = refuse
        folder, waiters = os.open("leases", os.O_RDONLY), queue.waiting()
        before = os.listdir("/proc/self/fd")
        queue.sleep_behind(folder, waiters, 0)
        print(os.listdir("/proc/self/fd") == before)
    """
    host = machine(busy(1))
    join(host, "", 1)
    assert script(code, host).split() == ["refused", "True"]
