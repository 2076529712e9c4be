import collections
import fcntl
import os
import signal
import struct

import pytest


def idle(count):
    return {"devices": [{}] * count}


def test_12_starters_get_12_gpus_and_a_killed_one_frees_its_own(machine, crowd):
    host = machine(idle(12))
    people, picks = crowd(host, 12)
    assert sorted(int(label) for (label,) in picks) == list(range(12))
    assert host.counters()["contexts_created"] == {}
    assert crowd(host, 1)[1] == [[]]
    people[5].kill()
    people[5].wait()
    assert crowd(host, 1)[1] == [picks[5]]


def test_10_sharers_spread_over_4_gpus(machine, crowd):
    _, picks = crowd(machine(idle(4)), 10, share=True)
    assert sorted(collections.Counter(label for (label,) in picks).values()) == [2, 2, 3, 3]


def test_rivals_for_several_gpus_get_all_or_none(machine, crowd):
    host = machine(idle(7))
    _, picks = crowd(host, 5, count=3)
    assert sorted(map(len, picks)) == [0, 0, 0, 3, 3]
    _, last = crowd(host, 1)
    assert len({label for pick in picks + last for label in pick}) == 7


def test_a_lease_dies_with_its_kernel_though_a_forked_child_lives(fresh, crowd, cleanup):
    k = fresh("single")
    k.run("%gpu auto")  # apart, because from 3.12 on Python warns of the fork
    k.run("import time\nif not (child := os.fork()): time.sleep(200); os._exit(0)")
    cleanup.callback(os.kill, k.value("child"), signal.SIGKILL)
    k.run("%gpu")  # reading the leases must not drop its own
    assert crowd(k.machine, 1)[1] == [[]]
    k.manager.provisioner.process.kill()
    k.manager.provisioner.process.wait()
    assert crowd(k.machine, 1)[1] == [["0"]]


def test_a_stopped_holder_hangs_nobody(on, crowd):
    k = on(idle(1))
    (holder,), _ = crowd(k.machine, 1)
    holder.send_signal(signal.SIGSTOP)
    assert f"pid {holder.pid}," in k.fail("%gpu auto").traceback
    assert f"pid {holder.pid}," in k.run("%gpu").text
    assert "shared with 1 other" in k.run("%gpu auto --share").text


def test_a_parent_lends_its_gpu_only_to_children_that_inherit_the_binding(on):
    k = on(idle(2), CUDA_VISIBLE_DEVICES="0,1")
    k.run("""
        import subprocess
        before = dict(os.environ)
        def childs_gpu(env):
            code = "import nbgpu; print(nbgpu.bind().devices[0].index)"
            return int(subprocess.check_output([sys.executable, "-c", code], env=env))
        %gpu 0
    """)
    assert k.value("childs_gpu(os.environ), childs_gpu(before)") == (0, 1)


def test_two_gpus_called_0_do_not_collide(machine, crowd):
    for digit in "12":
        job = machine({"devices": [{"uuid": f"GPU-{digit * 8}-0000-0000-0000-000000000000"}]})
        assert crowd(job, 1)[1] == [["0"]]


def lease_files(kernel, tmp_path):
    return [tmp_path / "leases" / f"{gpu['uuid']}.v1" for gpu in kernel.machine.spec["devices"]]


def write_locks(file):
    """Return {offset: (length, pid)} of the other processes' write locks."""
    layout, found = struct.Struct("hhqqi4x"), {}
    for offset in range(1024):
        question = layout.pack(fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0)
        kind, _, start, length, pid = layout.unpack(fcntl.fcntl(file, fcntl.F_GETLK, question))
        if kind == fcntl.F_WRLCK:
            found[start] = length, pid
    return found


def test_format_1_is_written(on, tmp_path):
    k = on(idle(1))
    k.run("umask = os.umask(0o077)\n%gpu auto\nos.umask(umask)")
    (path,) = lease_files(k, tmp_path)
    assert list(path.parent.iterdir()) == [path] and path.parent.stat().st_mode == 0o41777
    assert (path.stat().st_size, path.stat().st_mode) == (0, 0o100666)
    with path.open("r+") as file:
        assert write_locks(file) == {0: (1, k.pid)}
        k.run("%gpu release")
        assert write_locks(file) == {} and path.exists()
        for offset in (0, 2):
            fcntl.lockf(file, fcntl.LOCK_EX, 1, offset)
        k.run("%gpu auto --share")
        assert write_locks(file) == {1: (1, k.pid)}  # the lowest free byte


@pytest.mark.parametrize(
    ("suffix", "offset", "counts"),
    [(".v1", 0, True), (".v1", 1023, True), (".v1", 1024, False), (".v2", 0, False)],
)
def test_format_1_is_read(on, tmp_path, suffix, offset, counts):
    k = on(idle(2))
    path = lease_files(k, tmp_path)[0].with_suffix(suffix)
    path.parent.mkdir()
    holders = "[lease.pid for lease in nbgpu.list_devices()[0].leases]"
    with path.open("w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 1, offset)
        assert k.value(holders) == [os.getpid()] * counts
        assert f"GPU {int(counts)} is" in k.run("%gpu auto\n%gpu release").text
    assert k.value(holders) == []


JUNK = {
    "symlink": lambda path, other: path.symlink_to(other),
    "dangling symlink": lambda path, other: path.symlink_to(other.with_name("new")),
    "hard link": lambda path, other: os.link(other, path),
    "fifo": lambda path, other: os.mkfifo(path),
    "folder": lambda path, other: path.mkdir(),
}


@pytest.mark.parametrize("junk", JUNK)
def test_junk_costs_one_lease_and_touches_nothing_else(on, tmp_path, junk):
    k, outside = on(idle(2)), tmp_path / "outside" / "file"
    for folder in (outside.parent, tmp_path / "leases"):
        folder.mkdir()
    outside.write_text("kept")
    JUNK[junk](lease_files(k, tmp_path)[0], outside)
    before = outside.stat().st_mtime_ns, outside.stat().st_mode
    assert "GPU 1 is" in k.run("%gpu auto").text
    assert "Delete that file" in k.fail("%gpu auto -n 2 --wait").traceback
    assert "Others cannot see that GPU 0 is taken" in k.run("%gpu 0").text
    assert (outside.stat().st_mtime_ns, outside.stat().st_mode) == before
    assert list(outside.parent.iterdir()) == [outside]


@pytest.mark.parametrize("kind", ["file", "symlink"])
def test_an_unusable_folder_refuses_what_only_leases_could_get_right(on, tmp_path, kind):
    (tmp_path / "elsewhere").mkdir()
    folder = tmp_path / "leases"
    folder.touch() if kind == "file" else folder.symlink_to(tmp_path / "elsewhere")
    k = on(idle(2))
    for line in ("auto", "auto --share", "auto --wait", "0 --wait"):
        failure = k.fail(f"%gpu {line}")
        assert (failure.error_name, k.mask()) == ("BindingError", None)
        assert "Set NBGPU_LEASE_DIR" in failure.traceback and "`%gpu 0` needs" in failure.traceback
    assert "Others cannot see that GPU 0 is taken" in k.run("%gpu 0").text
    assert "Warning" not in k.run("%gpu release\n%env NBGPU_LEASE_DIR=usable\n%gpu auto").text
    k = on(idle(1))  # a laptop
    assert "Cannot lease GPU 0" in k.fail("%gpu auto --wait").traceback
    assert "Others cannot see that GPU 0 is taken" in k.run("%gpu auto").text
    assert not list((tmp_path / "elsewhere").iterdir())


# Everything is loaded first, since the installation may be readable by root alone.
AS_A_USER = """
    import os, shlex, sys, nbgpu
    from nbgpu import cli
    from nbgpu.binding import command, waiting
    repr(nbgpu.list_devices()), str(nbgpu.bind("cpu")), nbgpu.release(), cli.make_parser()
    sys.stderr = sys.stdout
    os.setgid(60001); os.setuid(60001)
    print(cli.main(["run", "--wait", "--", "echo", "it ran"]))
"""


def test_roots_own_folder_is_refused_with_the_fix(machine, script, public_leases):
    host = machine(idle(2))
    folder = public_leases(host)
    folder.mkdir(), folder.chmod(0o755)
    fix = f"{folder} is unusable (Permission denied). Run `sudo chmod 1777 {folder}`"
    free = script(AS_A_USER, host, NBGPU_LEASE_DIR=folder)
    assert f"Cannot lease GPU 0: {fix}" in free and free.endswith("\n125\n")
    host.update(devices=[{"processes": [{"pid": 3900001}]}])
    busy = script(AS_A_USER, host, NBGPU_LEASE_DIR=folder)
    assert f"Cannot join the queue: {fix}" in busy and busy.endswith("\n125\n")
    host.update(0, processes=[]), folder.chmod(0o1777)
    assert script(AS_A_USER, host, NBGPU_LEASE_DIR=folder).endswith("\nit ran\n")


def test_leases_work_between_unix_users(machine, script, public_leases):
    host = machine(idle(2))
    code = """
        import os, signal, warnings, nbgpu
        nbgpu.list_devices()  # loads everything while the installation is still readable
        warnings.simplefilter("error")
        def bind_as(uid, **options):
            read, write = os.pipe()
            if not (pid := os.fork()):
                os.setgid(uid); os.setuid(uid); os.umask(0o077)
                try:
                    answer = nbgpu.bind(**options).devices[0].label
                except Exception as error:
                    answer = type(error).__name__
                os.write(write, answer.encode())
                signal.pause()
            print(os.read(read, 100).decode(), flush=True)
            return pid
        def end(pid):
            os.kill(pid, signal.SIGKILL); os.waitpid(pid, 0)
        first, *rest = bind_as(60001), bind_as(60002), bind_as(60002)
        end(first)
        for pid in [*rest, bind_as(60002)]:
            end(pid)
    """
    printed = script(code, host, NBGPU_LEASE_DIR=public_leases(host))
    assert printed.split() == ["0", "1", "NoFreeGpuError", "0"]
