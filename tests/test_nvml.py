"""Readings from NVML, and the one session that they share."""

import ast

import pytest

START = """
        import os, time
        import pynvml, standin
        from nbgpu.hardware import cuda, discovery, nvml
        calls = lambda: standin.Machine.attach().calls(os.getpid())
"""


def test_each_process_starts_one_session(machine, script):
    code = """
        for _ in range(20):
            nvml.read_gpus()
        if not os.fork():
            print(len(nvml.read_gpus()), calls()["nvmlInit"], flush=True)
            os._exit(0)
        os.wait()
        print(calls()["nvmlInit"], calls()["nvmlShutdown"])
        pynvml.nvmlShutdown()  # as a library might, without having started it
        print(len(nvml.read_gpus()))
    """
    assert script(START + code, machine("server8")).splitlines() == ["8 1", "1 0", "8"]


def test_a_fork_while_another_thread_is_inside_pynvml(machine, script):
    code = """
        import signal, threading
        pynvml.libLoadLock.acquire()
        threading.Timer(0.3, pynvml.libLoadLock.release).start()
        if not os.fork():
            signal.alarm(60)  # so that a child that hangs is not left behind
            print(len(nvml.read_gpus()), flush=True)
            os._exit(0)
        os.wait()
        print(len(nvml.read_gpus()))
    """
    assert script(START + code, machine("server8")).split() == ["8", "8"]


def test_activity_lists_no_processes_and_loses_only_what_fails(machine, script):
    m = machine("server8")
    m.update(faults=[{"call": "nvmlDeviceGetPowerUsage", "device": 1, "error": "NotSupported"}])
    found = script(START + "        print([tuple(p.activity()) for p in nvml.probes()[:2]])", m)
    assert ast.literal_eval(found) == [(97, 388, 71), (94, None, 68)]
    assert not m.calls()["nvmlDeviceGetComputeRunningProcesses"]


def test_load_samples_cover_the_span_that_is_asked_for(machine, script):
    code = """
        driver = discovery.start_cuda()
        with cuda.current_context(0):
            standin.enqueue(2000)
            begun = time.time()
            driver.call("cuCtxSynchronize")
        ended = time.time()
        time.sleep(0.5)
        whole, split, *_ = nvml.probes()
        spans = [(begun - 1, ended + 0.5), (ended, ended + 0.5), (ended, ended + 0.05)]
        loads = [[sample.load for sample in whole.load_samples(*span)] for span in spans]
        print((*loads, split.load_samples(0, ended)))
    """
    m = machine({"devices": [{"sample_ms": 100}, {"mig": [{}]}]})
    around, after, too_short, on_mig = ast.literal_eval(
        script(START + code, m, CUDA_VISIBLE_DEVICES=0)
    )
    assert sum(around) == pytest.approx(2000, abs=2)  # a percent of 100 ms is 1 ms
    assert set(after) == {0}
    assert too_short == on_mig == []
