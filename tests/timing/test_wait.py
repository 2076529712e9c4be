"""The wait, on the stand-in driver: what it covers, what it leaves alone, and how it fails."""

import time

import pytest

TWO = {"devices": [{}, {}]}
DRIVERS = pytest.mark.parametrize("spec", [TWO, "old-driver"], ids=["current", "before-12.5"])


@DRIVERS
def test_covers_every_stream_of_every_context(gpu, spec):
    shell = gpu(spec)
    shell.run("""
        %gputime -v default enqueue(200)
        %gputime -v unjoined enqueue(200, FRESH)
        %gputime -v made_inside use(1); enqueue(200, FRESH); use(0)
        before = current()
        %gputime -v second use(1); enqueue(200); use(0)
    """)
    for name in ("default", "unjoined", "made_inside", "second"):
        total, returned, notes = shell.value(f"{name}.total, {name}.returned, ids({name})")
        assert total >= 0.2 and returned < total and "async" in notes
        assert ("first-call" in notes) == (name == "made_inside")
    assert shell.value("current() == before")
    assert shell.value("default.device").startswith("GPU 0 (")
    assert shell.value("second.device") == "GPU 0, GPU 1"
    assert all(shell.machine.counters()["syncs"][device] for device in (0, 1))


def test_covers_a_thread_with_no_context_and_a_context_of_the_users_own(gpu):
    shell = gpu()
    shell.run("%gputime -v bare enqueue(100); cuda.cuCtxSetCurrent(None)")
    assert shell.value("bare.total >= 0.1, current()") == (True, None)
    shell.run("own = made('cuCtxCreate_v2', 0, 0)\n%gputime -v t enqueue(100, FRESH)")
    assert shell.value("t.total >= 0.1 and current() == own.value")


def test_backlog_is_left_out_and_named(gpu):
    shell = gpu()
    shell.run("%gputime pass")  # so that importing nbgpu.timing uses up none of the backlog
    reply = shell.run("began = clock(); enqueue(500)\n%gputime -v t started = clock()")
    assert shell.value("started - began >= 0.5 and t.total < t.backlog < started - began")
    assert "backlog" in shell.value("ids(t)") and "of backlog left out" in reply.text


def test_a_cell_that_waits_itself_reads_the_same(gpu):
    shell = gpu()
    shell.run("%gputime -v t enqueue(200); cuda.cuCtxSynchronize()")
    assert 0.2 <= shell.value("t.returned") <= shell.value("t.total")
    assert "async" not in shell.value("ids(t)")


def test_starts_nothing(gpu):
    shell = gpu(TWO, context=False)
    everything = "%gputime --cold --events -v t pass\n%gputime -r 2 pass\nnbgpu.synchronize()"
    shell.run(everything)
    assert shell.machine.calls()["cuInit"] == shell.machine.calls()["nvmlInit"] == 0
    shell.run(f"cuda.cuInit(0)\n{everything}")
    assert shell.machine.counters()["contexts_created"] == {} and shell.value("t.device") == "CPU"
    shell.run(f"use(1)\n{everything}")
    assert shell.machine.counters()["contexts_created"] == {1: 1}
    assert shell.value("{'cupy', 'torch', 'jax'} & set(__import__('sys').modules) == set()")


def test_binding_still_works_after_a_timing(gpu):
    shell = gpu("server8", context=False)
    shell.run("%gputime pass\n%gpu 3\nuse(0)\n%gputime -v t pass")
    assert shell.value("t.device").startswith("GPU 3 ")


def test_holds_on_to_nothing(gpu):
    shell = gpu()
    shell.run("%gputime --cold -r 3 enqueue(1)")
    calls = shell.machine.calls()
    assert calls["cuDevicePrimaryCtxRetain"] - calls["cuDevicePrimaryCtxRelease"] == 1
    assert calls["cuEventCreate"] == calls["cuEventDestroy"] > 0
    assert calls["cuMemAlloc"] == calls["cuMemFree"] == 1
    assert calls["nvmlInit"] == 1
    assert calls["cuStreamWaitEvent"] == calls["cuLaunchKernel"] == 0


def test_survives_a_reset_inside_the_cell(gpu):
    shell = gpu()
    shell.run("%gputime --cold -v t cuda.cuDevicePrimaryCtxReset(0)\n%gputime pass")
    assert shell.value("t.device") == "CPU"
    assert shell.machine.counters()["contexts_created"] == {0: 1}


def test_the_result_rests_on_synchronize_alone(gpu):
    shell = gpu()
    for call in ("cuEventCreate", "cuCtxRecordEvent", "cuEventQuery"):
        shell.machine.update(faults=[{"call": call, "error": "NotSupported"}])
        shell.run("%gputime -v t enqueue(100, FRESH)")
        assert shell.value("t.total") >= 0.1


def test_nvml_is_outside_the_span_and_may_fail(gpu):
    shell = gpu()
    shell.machine.update(faults=[{"call": "nvmlDeviceGetClockInfo", "delay_ms": 400}])
    shell.run("began = clock()\n%gputime -v t enqueue(10)\nwhole = clock() - began")
    readings = shell.machine.calls()["nvmlDeviceGetClockInfo"]
    assert readings and shell.value("whole - t.total") >= 0.4
    shell = gpu()  # NVML starts once in each process
    shell.machine.update(faults=[{"call": "nvmlInit", "error": "Unknown"}])
    shell.run("%gputime -v t enqueue(10)")
    assert shell.value("t.device, t.total >= 0.01") == ("cuda:0", True)


@DRIVERS
@pytest.mark.parametrize("option", ["", "--cold"])
def test_ctrl_c_ends_the_wait(gpu, spec, option):
    shell = gpu(spec)
    shell.run("%gputime --cold pass")
    for cell in (f"%gputime {option} -v t enqueue(3_600_000, FRESH)", "%gputime -v t ran = True"):
        request = shell.start(cell)
        time.sleep(0.7)
        shell.interrupt()
        reply = shell.finish(request)
        assert reply.error_name == "KeyboardInterrupt" and not reply.displays
        assert "still working" in reply.traceback
    assert "has not run" in reply.traceback
    assert shell.value("'t' in dir(), 'ran' in dir(), current() is None") == (False, False, False)


def test_unloading_ends_the_helper_thread(gpu):
    shell = gpu("old-driver")
    helpers = "[t.name for t in __import__('threading').enumerate()].count('nbgpu-wait')"
    shell.run("%gputime -r 3 enqueue(1)")
    assert shell.value(helpers) == 1
    shell.run("%unload_ext nbgpu")
    assert shell.value(helpers) == 0


@DRIVERS
def test_a_device_error_is_named_and_placed(gpu, spec):
    shell = gpu(spec)
    inside = shell.fail("%gputime -v t enqueue(50, FRESH, error='IllegalAddress')")
    before = shell.fail("%gputime -v t ran = True")
    for reply in (inside, before):
        assert reply.error_name == "DeviceError" and not reply.displays
        assert "CUDA_ERROR_ILLEGAL_ADDRESS (700)" in reply.traceback
        assert "restart the kernel" in reply.traceback and "Traceback" not in reply.traceback
    assert "in the timed code" in inside.traceback and "queued earlier" in before.traceback
    assert shell.value("'t' in dir(), 'ran' in dir(), nbgpu.timing.history()") == (False, False, [])
    assert shell.fail("nbgpu.synchronize()").error_name == "DeviceError"


def test_the_cells_own_exception_is_never_hidden(gpu):
    reply = gpu().fail("%gputime enqueue(0, error='Assert'); 1 / 0")
    assert reply.error_name == "ZeroDivisionError"


CAPTURE = """
def begin(stream): assert cuda.cuStreamBeginCapture_v2(stream, 0) == 0
def end(stream): return cuda.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))
blocking, hidden = made("cuStreamCreate", 0), made("cuStreamCreate", 1)
"""


def test_a_capture_survives(gpu):
    shell = gpu()
    shell.run(CAPTURE)
    assert shell.run("%gputime -v whole begin(hidden); end(hidden)").results == ["0"]
    shell.run("%gputime -v opened begin(blocking)")
    for cell in ("nbgpu.synchronize()", "%gputime -r 2 pass", "%gputime --cold pass"):
        assert "End the capture first" in shell.fail(cell).traceback
    assert shell.run("%gputime -v closed end(blocking)").results == ["0"]
    noted = shell.value("['capture' in ids(t) for t in (whole, opened, closed)]")
    assert noted == [False, True, True] and "first-call" not in shell.value("ids(closed)")


@DRIVERS
def test_a_capture_that_cannot_be_seen_is_explained(gpu, spec):
    shell = gpu(spec)
    shell.run(CAPTURE)
    message = shell.fail("%gputime begin(hidden)").traceback
    assert "(900)" in message and "capture again" in message


@pytest.mark.cupy
def test_a_capture_on_the_current_stream_survives(gpu):
    shell = gpu()
    shell.run(f"{CAPTURE}\nimport cupy\ns = cupy.cuda.Stream(non_blocking=True).use()")
    shell.run("%gputime -v t begin(ctypes.c_void_p(s.ptr))")
    assert shell.value("ids(t)[0], end(ctypes.c_void_p(s.ptr))") == ("capture", 0)


def test_timer_and_synchronize_in_a_plain_script(script, machine):
    code = """
        import ctypes, pickle, sys, time, nbgpu, standin
        cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        cuda.cuCtxSetCurrent(context)
        with nbgpu.timer() as t:
            standin.enqueue(200, standin.FRESH)
            assert not hasattr(t, "total")
        assert isinstance(t, nbgpu.Timing) and t.returned < t.total >= 0.2
        assert pickle.loads(pickle.dumps(t)) == t
        began = time.perf_counter()
        standin.enqueue(100)
        nbgpu.synchronize()
        assert time.perf_counter() - began >= 0.1
        print(t, "IPython" in sys.modules)
    """
    shown = script(code, machine("single"))
    assert "waited for GPU 0" in shown and shown.endswith("False\n")
