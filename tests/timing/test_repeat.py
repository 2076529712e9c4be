"""-r, -n, --budget, --cold and --lines."""

import time

import pytest

import nbgpu
from nbgpu import quiet
from nbgpu.record import wait
from nbgpu.timing import repeat, stopwatch


class Clock:
    """Moves only when the timed function works, and by a nanosecond for each reading."""

    now = 0.0

    def read(self):
        self.now += 1e-9
        return self.now

    def work(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (repeat, stopwatch):
        monkeypatch.setattr(module, "perf_counter", clock.read)
    # Earlier tests may have started a device in this process, whose wait has the real clock.
    nothing = wait.Waited(0, None, (), {}, {}, False, ())
    monkeypatch.setattr(stopwatch, "wait", lambda where: nothing)
    return clock


def test_samples_are_kept_in_order_with_the_first_run_apart(clock):
    lengths = iter([0.3, 9, 9] + [ms / 1000 for ms in (5, 1, 4, 2, 3) for _ in range(3)])

    def work():
        clock.work(next(lengths))

    timing = nbgpu.benchmark(work, samples=5, loops=3, warmup=2)
    assert (timing.loops, timing.runs, timing.source, list(lengths)) == (3, 18, "work", [])
    assert timing.samples == pytest.approx((0.005, 0.001, 0.004, 0.002, 0.003))
    assert (timing.first, timing.total, timing.iqr) == pytest.approx((0.3, 0.003, 0.002))
    assert "first-call" in [note.id for note in timing.notes]


def test_warm_up_goes_by_duration(clock):
    def work():  # slow for its first 150 ms, like a GPU that is raising its clocks
        clock.work(0.03 if clock.now < 0.15 else 0.001)

    assert nbgpu.benchmark(work, samples=3, loops=1).samples == pytest.approx([0.001] * 3, 1e-3)
    assert clock.now == pytest.approx(0.03 + 0.2 + 0.003, abs=0.002)


def test_loops_suit_the_work(clock):
    def loops(seconds, **options):
        return nbgpu.benchmark(lambda: clock.work(seconds), samples=2, **options).loops

    assert (loops(1e-4), loops(1e-4, warmup=0), loops(1e-4, warmup=3)) == (100, 100, 100)
    assert loops(0.02) == 1


def test_one_delayed_trial_does_not_shorten_the_samples(clock):
    timing = nbgpu.benchmark(lambda: clock.work(0.1 if 0.15 < clock.now < 0.2 else 1e-3), samples=2)
    assert timing.loops == 10


def test_a_slow_function_is_not_called_more_than_it_must_be(clock):
    assert nbgpu.benchmark(lambda: clock.work(0.21), samples=2).runs == 3


def test_the_budget_ends_sampling(clock):
    timing = nbgpu.benchmark(lambda: clock.work(0.01), samples=10_000, budget="405ms")
    assert timing.runs == 1 + 40 and len(timing.samples) == 29
    assert len(nbgpu.benchmark(lambda: clock.work(0.05), budget=0.001).samples) == 1
    assert len(nbgpu.benchmark(lambda: clock.work(1e-3)).samples) == 20
    assert len(nbgpu.benchmark(lambda: clock.work(5)).samples) == 3


@pytest.mark.parametrize(("option", "runs"), [("--warmup 0", 7), ("--warmup 4", 11), ("", None)])
def test_the_output_says_how_often_the_cell_ran(cpu, option, runs):
    reply = cpu.run(f"%gputime -r 3 -n 2 {option} runs.append(time.sleep(0.001))")
    assert f"ran {cpu.value('len(runs)')} times in all" in reply.text
    assert runs in (None, cpu.value("len(runs)"))


@pytest.mark.parametrize(
    ("statement", "shown"),
    [
        ("print('a\\nb')", ["a", "b", "(printed 21 times, shown once)"]),
        (
            "runs.append(print(len(runs)))",
            [*map(str, range(11)), "(more lines from the repeats, not shown: 10)"],
        ),
        ("pass", []),
    ],
)
def test_a_repeated_print_shows_once(cpu, statement, shown):
    cpu.run("import sys; stdout = sys.stdout")
    assert cpu.run(f"%gputime -r 4 -n 5 --warmup 0 {statement}").stdout.splitlines() == shown
    assert cpu.fail("%gputime -r 3 print('before'); 1 / 0").stdout == "before\n"
    assert cpu.value("sys.stdout is stdout")


def test_a_repeated_print_to_stderr_shows_once(cpu):
    cpu.run("import sys; stderr = sys.stderr")
    reply = cpu.run("%gputime -r 4 -n 5 --warmup 0 print('a', file=sys.stderr)")
    assert (reply.stdout, reply.stderr) == ("", "a\n(printed 21 times, shown once)\n")
    assert cpu.value("sys.stderr is stderr")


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
    shell.run("%gputime -r 3 -n 50 --warmup 0 -v t enqueue(2)")
    assert shell.value("min(t.samples)") >= 0.002 and "async" in shell.value("ids(t)")


def test_cold_flushes_outside_the_span_with_a_buffer_sized_from_the_device(gpu):
    shell = gpu({"devices": [{"total_mib": 1000, "reserved_mib": 0, "context_mib": 900}]})
    shell.machine.update(faults=[{"call": "cuMemsetD8", "delay_ms": 100}])
    reply = shell.run("began = []\n%gputime --cold -r 3 -v t began.append(clock()); enqueue(1)")
    assert shell.value("t.cold, t.loops, t.total >= 0.001") == (True, 1, True)
    assert shell.value("began[-1] - began[-2] - t.samples[-2]") >= 0.09  # between two samples
    assert shell.machine.calls()["cuMemsetD8"] >= 4 and "L2 flushed" in reply.text
    shell.machine.update(0, other_used_mib=30)  # leaves less than twice the 40 MiB cache
    assert "leave out `--cold`" in shell.fail("%gputime --cold ran = True").traceback
    assert not shell.value("'ran' in dir()")


def test_lines_give_each_statement_its_own_work(gpu):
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
    (*_, launch_naive, launch_true), _, (*_, read_true) = lines
    assert launch_naive < 0.2 <= launch_true and read_true < launch_true
    assert "queues work" in reply.text and "queues work" in reply.html and reply.results == ["0"]


def test_lines_run_the_cell_once(cpu):
    cpu.run("n, gone = 1, 2")
    reply = cpu.run("%%gputime --lines\nn += 1\nruns.append(n)\ndel gone\n%who_ls int;")
    assert cpu.value("runs, 'gone' in dir()") == ([2], False)
    assert "%who_ls" in reply.text and "queues" not in reply.text
