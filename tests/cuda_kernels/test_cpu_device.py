"""The CPU device behaves as a device does: a queue, a pool and a compiler."""

import ctypes
import os
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nbgpu import kernels
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.capture import KINDS
from nbgpu.hardware import host
from nbgpu.kernels import selection
from nbgpu.kernels.cpu import cache
from nbgpu.kernels.cpu.adapter import Adapter
from nbgpu.kernels.cpu.device import CpuDevice
from nbgpu.units import MIB

pytestmark = pytest.mark.needs("ziglang")

STEP = kernels.Kernel(
    "__global__ void step(unsigned* x, unsigned k) { x[blockIdx.x] = x[blockIdx.x] * 3 + k; }",
    "step",
)
WAIT_FOR = kernels.Kernel("__global__ void wait(volatile int* gate) { while (!*gate) {} }", "wait")


@pytest.fixture
def adapter(monkeypatch):
    """A fresh CPU device, exactly as it ships."""
    device = CpuDevice()
    monkeypatch.setattr(selection, "current", lambda: device)
    kernels.spin(0)
    return Adapter(device)


def held(adapter):
    [pool] = adapter.pools()
    assert pool.device == CPU
    return pool.in_use / MIB, pool.reserved / MIB


def test_calls_return_at_once_and_get_waits(adapter):
    generator = kernels.Generator()

    def work():
        x = generator.normal((2, 3, 40, 40))
        y = kernels.conv2d(x[..., ::2], kernels.zeros((8, 3, 3, 3)), mode="same")
        return generator.binomial(1, 0.5, 9), y.copy()

    work()[1].get()
    gate = kernels.zeros(1, "int32")
    opener = gate._finished()
    WAIT_FOR(1, 1, (gate,))
    _, y = work()  # it would never return if it waited
    assert adapter._device.stream.unfinished()
    opener[0] = 1
    y.get()
    assert not adapter._device.stream.unfinished()


def test_launches_run_in_order_even_past_a_full_queue(adapter):
    x, expected = kernels.zeros(100, "uint32"), 0
    STEP(100, 1, (x, 0))
    kernels.spin(0.3)
    for k in range(3000):
        STEP(100, 1, (x, k))
        expected = (expected * 3 + k) % 2**32
    assert (x.get() == expected).all()


def test_the_queue_needs_no_help_from_python(adapter):
    kernels.spin(0.05)
    kernels.spin(0.05)
    ctypes.PyDLL(None).usleep(1_000_000)  # keeps the GIL
    assert not adapter._device.stream.unfinished()


def test_a_recording_has_each_launch_copy_and_wait(adapter):
    x = kernels.zeros(4)
    x.get()
    with adapter.record(device=True, memory=False) as recording:
        kernels.spin(0.05)
        kernels.zeros(4).get()
    names = list(recording.texts)
    events = [
        (KINDS[kind], names[name]) for kind, name, *_ in np.reshape(recording.labels, (-1, 5))
    ]
    times = dict(zip(events, np.reshape(recording.times, (-1, 4)), strict=True))
    spin, fill, copy = (("kernel", "spin"), ("fill", "clear"), ("copy", "device to host"))
    assert set(events) == {spin, fill, copy, ("wait", "synchronize")}
    start, end, queued, _ = times[spin]
    assert queued <= start <= end - 0.05 and end <= times[fill][0] <= times[copy][1]


def test_threads_share_the_device(adapter):
    def draws(seed):
        generator = kernels.Generator(seed, substreams=64)
        for size in range(1, 100):
            last = generator.uniform(size * 100).copy()
            adapter.release_cache()
        return last.get().tobytes()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(draws, range(1, 5))) == list(map(draws, range(1, 5)))
    assert held(adapter)[0] == 0


def test_the_pool_caches_and_gives_back(adapter):
    x = kernels.empty(8 * MIB, "uint8")
    view = x[5:7]
    assert adapter.storages(x) == adapter.storages(view) and isinstance(x, adapter.array_types())
    del x
    assert held(adapter) == (8, 8)
    del view
    assert held(adapter) == (0, 8)
    with adapter.watch_peak() as outer:
        kernels.empty(3 * MIB)
        with adapter.watch_peak() as inner:
            kept = kernels.empty(2 * MIB)
    assert (outer.peaks, inner.peaks) == ({CPU: 12 * MIB}, {CPU: 8 * MIB})
    assert held(adapter) == (kept.nbytes / MIB, 20)
    resident = host.memory().own
    adapter.release_cache()
    assert held(adapter) == (8, 8) and resident - host.memory().own >= 10 * MIB


def test_queued_work_keeps_its_memory(adapter):
    x = kernels.to_device(np.arange(MIB))
    x.copy().get()
    kernels.spin(0.2)
    y = x.copy()
    del x
    adapter.release_cache()
    assert (y.get() == np.arange(MIB)).all()
    kernels.spin(0.2)
    z = y.copy()
    del y
    kernels.to_device(np.zeros(MIB, np.int64))  # takes the block that the copy has yet to read
    assert (z.get() == np.arange(MIB)).all()


def test_a_short_pool_empties_its_cache_before_it_gives_up(adapter, monkeypatch):
    def memory():
        return host.HostMemory(164 * MIB, int((164 - held(adapter)[1]) * MIB), 0, limited=True)

    monkeypatch.setattr(host, "memory", memory)
    kernels.empty(60 * MIB, "uint8")
    kept = kernels.empty(70 * MIB, "uint8")
    assert held(adapter) == (70, 70)
    with pytest.raises(MemoryError, match=r"no room for 40\.0 MiB on the CPU"):
        kernels.empty(40 * MIB, "uint8")
    assert held(adapter) == (kept.nbytes / MIB, 70)


def test_the_magics_see_it(kernel):
    notebook = kernel()
    notebook.run("from nbgpu import kernels; kernels.spin(0)")
    notebook.run("%%gputime -v timing\nkernels.spin(0.5)")
    total, returned = notebook.value("timing.total, timing.returned")
    assert total >= 0.5 and returned < total
    salted = f"__global__ void first() {{}} // {time.time_ns()}"
    first = notebook.run(f"%%gputime\nkernels.Kernel({salted!r}, 'first')(1, 1)")
    assert "of compiling" in first.text
    notebook.run("%%gpumem -v change\nx = kernels.zeros(2**22); kernels.zeros(2**23); None")
    assert notebook.value("change.delta, change.peak") == (16 * MIB, 48 * MIB)
    assert "16.0 MiB" in notebook.run("%gpumem vars").text

    notebook.run("def hoard():\n    y = kernels.zeros(2**24)\n    kernels.zeros(2**45)")
    assert notebook.fail("hoard()").error_name == "OutOfMemoryError"
    notebook.run("%gpumem free\nfrom nbgpu import frameworks")
    pools = "[(p.in_use, p.reserved) for each in frameworks.loaded(object) for p in each.pools()]"
    assert notebook.value(pools) == [(16 * MIB, 16 * MIB)]


def test_ctrl_c_ends_the_wait_and_not_the_work(kernel):
    notebook = kernel()
    notebook.run("from nbgpu import kernels; x = kernels.zeros(1); kernels.spin(0)")
    notebook.run("kernels.spin(600)")
    for cell in ("x.get()", "%gputime pass", "while True: kernels.spin(0)"):
        request = notebook.start(cell)
        time.sleep(0.7)
        notebook.interrupt()
        assert notebook.finish(request).error_name == "KeyboardInterrupt"


def test_exit_with_work_queued_is_prompt_and_clean(script):
    output = script(
        """
        from nbgpu import kernels
        x = kernels.zeros((8, 16, 64, 64))
        w = kernels.zeros((64, 16, 9, 9))
        for _ in range(300):
            kernels.conv2d(x, w, method="direct")
        kernels.spin(3600)
        print("queued")
        """
    )
    assert output == "queued\n"


def test_a_forked_child_has_a_device_of_its_own(script):
    output = script(
        """
        import multiprocessing, nbgpu
        from nbgpu import kernels

        def child():
            print(kernels.to_device([1, 2]).copy().tolist(), end=" ")
            try:
                print(x.copy().tolist(), flush=True)
            except nbgpu.DeviceError as error:
                print("forked while the device was busy" in str(error), flush=True)

        x = kernels.to_device([3, 4])
        for seconds in (0, 600):
            x.copy().get()
            if seconds:
                kernels.spin(seconds)
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
        """
    )
    assert output == "[1, 2] [3, 4]\n[1, 2] True\n"


def test_a_crash_elsewhere_is_still_a_crash(environment):
    code = (
        "import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "from nbgpu import kernels; kernels.zeros(1).get(); ctypes.string_at(8)"
    )
    for options, report in (([], False), (["-X", "faulthandler"], True)):
        done = subprocess.run(
            [sys.executable, *options, "-c", code],
            env=environment(),
            capture_output=True,
            timeout=120,
        )
        assert (done.returncode, b"Segmentation fault" in done.stderr) == (-11, report)


def test_a_missing_compiler_is_one_line(script):
    output = script(
        """
        import sys, nbgpu
        from nbgpu import kernels
        sys.modules["ziglang"] = None
        try:
            kernels.zeros(1)
        except nbgpu.UnavailableError as error:
            print(error)
        """
    )
    assert output == "Kernels on the CPU need a compiler: `pip install ziglang`.\n"


def test_simultaneous_processes_share_one_private_cache(script, tmp_path):
    code = "from nbgpu import kernels; print(kernels.zeros(2).tolist())"
    with ThreadPoolExecutor(3) as threads:
        outputs = threads.map(lambda _: script(code, XDG_CACHE_HOME=tmp_path), range(3))
        assert set(outputs) == {"[0.0, 0.0]\n"}
    folder = tmp_path / "nbgpu" / "kernels"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    built = {path: path.stat().st_ino for path in folder.iterdir() if path.name != "zig"}
    assert [path.suffix for path in built] == [".so"] * 2

    damaged, sound = built
    whole = damaged.stat().st_size
    os.truncate(damaged, whole // 2)  # loading this would end Python with SIGBUS
    assert script(code, XDG_CACHE_HOME=tmp_path) == "[0.0, 0.0]\n"
    assert {path.stat().st_size for path in folder.glob("*.so")} == {whole, sound.stat().st_size}
    assert sound.stat().st_ino == built[sound]


def test_only_new_source_compiles_and_old_libraries_go(adapter, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "KEPT", 2)
    seen = []
    for salt in "aabc":
        kernels.Kernel(f"__global__ void nothing() {{}} // {salt}", "nothing")(1, 1)
        seen.append({(path, path.stat().st_ino) for path in cache.folder().glob("*.so")})
    assert seen[0] == seen[1] < seen[2] and len(seen[3]) == 2 and not seen[0] & seen[3]


@pytest.mark.parametrize("fault", ["open", "link", "file", "foreign"])
def test_a_cache_that_others_control_is_not_used(monkeypatch, tmp_path, caplog, fault):
    caplog.set_level("DEBUG", "nbgpu")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    usual = cache.folder()
    assert usual == tmp_path / "nbgpu" / "kernels"
    if fault == "open":
        usual.chmod(0o777)
    elif fault == "foreign":
        monkeypatch.setattr(os, "getuid", lambda: usual.stat().st_uid + 1)
    else:
        usual.rmdir()
        usual.symlink_to(tmp_path) if fault == "link" else usual.touch()
    assert tmp_path not in cache.folder().parents and str(usual) in caplog.text
    assert stat.S_IMODE(cache.folder().stat().st_mode) == 0o700
