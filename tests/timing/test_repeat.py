"""-r, -n, --budget, --cold and --lines."""

import time
from statistics import median

import pytest

import nbgpu
from nbgpu import quiet
from nbgpu.timing import repeat


def test_samples_are_kept_in_order_with_the_first_run_apart():
    calls = []

    def work():
        calls.append(time.perf_counter())
        time.sleep(0.3 if len(calls) == 1 else 0.002)

    timing = nbgpu.benchmark(work, samples=7, loops=3)
    assert (len(timing.samples), timing.loops, timing.source) == (7, 3, "work")
    assert timing.first >= 0.3 and min(timing.samples) >= 0.002 and timing.total < 0.1
    assert timing.total == pytest.approx(median(timing.samples)) and timing.iqr >= 0
    assert "first-call" in [note.id for note in timing.notes]
    assert calls[-21] - calls[1] >= 0.18  # the warm-up


def test_warm_up_goes_by_duration():
    began = []

    def work():  # slow for its first 150 ms, like a GPU that is raising its clocks
        began.append(time.perf_counter())
        time.sleep(0.03 if began[-1] - began[0] < 0.15 else 0.001)

    assert nbgpu.benchmark(work, samples=3, loops=1).total < 0.03


def test_loops_suit_the_work():
    assert nbgpu.benchmark(lambda: None, samples=2).loops > 1000
    assert nbgpu.benchmark(lambda: time.sleep(0.02), samples=2).loops == 1


def test_a_slow_function_is_not_called_more_than_it_must_be():
    calls = []
    nbgpu.benchmark(lambda: calls.append(time.sleep(0.21)), samples=2)
    assert len(calls) == 3


def test_the_budget_ends_sampling():
    began = time.perf_counter()
    timing = nbgpu.benchmark(lambda: time.sleep(0.01), samples=10_000, budget="400ms")
    assert 0.2 < time.perf_counter() - began < 5 and 1 < len(timing.samples) <= 30
    assert len(nbgpu.benchmark(lambda: time.sleep(0.05), budget=0.001).samples) == 1
    assert len(nbgpu.benchmark(lambda: None).samples) in repeat.DEFAULT_SAMPLES


def test_background_threads_stay_out():
    def allowed():
        with quiet.background_turn() as turn:
            return turn

    turns = []
    nbgpu.benchmark(lambda: turns.append(allowed()), budget="10ms")
    with pytest.raises(KeyError), nbgpu.timer():
        turns.append(allowed())
        raise KeyError
    assert set(turns) == {False} and allowed()


def test_a_repeated_cell_is_compiled_once_and_stays_itself(cpu):
    cpu.run("import sys; codes = set()")
    reply = cpu.run("%%gputime -r 4 -n 2 -v t\ncodes.add(id(sys._getframe().f_code))\nx = 6\nx * 7")
    assert reply.results == ["42"] and cpu.value("len(codes), x") == (1, 6)
    for words in ("a loop (median)", "IQR", "4 samples of 2 loops", "first run", "caches warm"):
        assert words in reply.text and words in reply.html


def test_progress_shows_on_long_runs_only_and_goes_away(cpu):
    assert "Sampling" not in cpu.run("%gputime --budget 10ms pass").text
    shown = [b["text/plain"] for b in cpu.run("%gputime -r 15 time.sleep(0.1)").displays]
    assert shown[0].startswith("Sampling: ") and shown[-2] == ""


def test_ctrl_c_ends_a_benchmark(cpu):
    request = cpu.start("%gputime -q --budget 5m pass")
    time.sleep(1.3)
    cpu.interrupt()
    reply = cpu.finish(request)
    assert reply.error_name == "KeyboardInterrupt" and not reply.displays


def test_device_work_is_timed_per_loop(gpu):
    shell = gpu()
    shell.run("%gputime -r 9 -v t enqueue(1)")
    assert 0.001 <= shell.value("min(t.samples)") < 0.002 and shell.value("t.loops") > 1
    assert "async" in shell.value("ids(t)")


def test_cold_flushes_outside_the_span_with_a_buffer_sized_from_the_device(gpu):
    shell = gpu({"devices": [{"total_mib": 1000, "reserved_mib": 0, "context_mib": 900}]})
    shell.machine.update(faults=[{"call": "cuMemsetD8", "delay_ms": 100}])
    reply = shell.run("%gputime --cold -r 3 -v t enqueue(1)")
    assert shell.value("t.cold, t.loops") == (True, 1) and 0.001 <= shell.value("t.total") < 0.1
    assert shell.machine.calls()["cuMemsetD8"] >= 4 and "L2 flushed" in reply.text
    shell.machine.update(0, other_used_mib=30)  # leaves less than twice the 40 MiB cache
    assert "leave out `--cold`" in shell.fail("%gputime --cold ran = True").traceback
    assert not shell.value("'ran' in dir()")


def test_lines_show_who_pays_for_whom(gpu):
    shell = gpu()
    reply = shell.run("""
        %%gputime --lines -v t
        enqueue(200)
        for i in range(2):
            x = i
        cuda.cuCtxSynchronize()
    """)
    lines = shell.value("[(l.number, l.source, l.naive, l.true) for l in t.lines]")
    assert [line[:2] for line in lines] == [
        (2, "enqueue(200)"),
        (3, "for i in range(2): x = i"),
        (5, "cuda.cuCtxSynchronize()"),
    ]
    (*_, launch_naive, launch_true), _, (*_, read_naive, read_true) = lines
    assert launch_naive < 0.1 < read_naive and read_true < 0.1 < 0.2 <= launch_true
    assert "pays for line 2" in reply.text and "pays for line 2" in reply.html
    assert "ran twice" in reply.text and reply.results == ["0"]


def test_lines_start_both_runs_from_the_same_variables(cpu):
    cpu.run("n, gone = 1, 2")
    reply = cpu.run("%%gputime --lines\nn += 1\nglobal n\ndel gone\n%who_ls int;")
    assert cpu.value("n, 'gone' in dir()") == (2, False)
    assert "%who_ls" in reply.text and "pays" not in reply.text
    cpu.run("%%gputime --lines\nruns.append('fresh' in dir())\nfresh = 1")
    assert cpu.value("runs, fresh") == ([False, False], 1)
