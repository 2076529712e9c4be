"""Each note speaks when its evidence is there, and only then."""

import re
from pathlib import Path
from statistics import median

import pytest

from nbgpu.timing.conditions import Conditions
from nbgpu.timing.notes import RULES, Evidence, annotate
from nbgpu.timing.values import Timing

STEADY = (0.1, 0.101, 0.099) * 4
A100 = Conditions("GPU 0", bandwidth=2e12)
IDLE = Conditions("GPU 1", load=0.09, sampled=2)


def notes(samples=(), seen=(), **fields):
    total = fields.pop("total", median(samples) if samples else 0.1)
    usual = {"returned": total, "backlog": 0, "floor": 1e-5, "first": total if samples else None}
    timing = Timing(total=total, samples=samples, device="GPU 0", **usual | fields)
    evidence = Evidence(**{"wait_cost": 1e-5, "gpus": [A100]} | dict(seen))
    return {note.id: note.text for note in annotate(timing, evidence).notes}


RAISED = [
    ("async", {"returned": 0.001}),
    ("async", {"total": 5e-5, "returned": 5e-6, "loops": 200, "floor": 1e-7}),
    ("backlog", {"backlog": 0.3}),
    ("first-call", {"seen": {"started": ["CUDA on GPU 0"]}}),
    ("first-call", {"seen": {"compile_seconds": 0.08}}),
    ("first-call", {"samples": STEADY, "first": 0.9}),
    ("first-call", {"seen": {"compiled": ["Numba"]}}),
    ("recompiles", {"samples": STEADY, "seen": {"recompiled": [["JAX"], [], ["JAX"]]}}),
    ("never-ran", {"seen": {"never_ran": "generator"}}),
    ("other-thread", {"seen": {"other_thread": True}}),
    ("mostly-idle", {"seen": {"gpus": [IDLE], "seconds": 2}}),
    ("launch-blocking", {"seen": {"launch_blocking": True}}),
    ("followed", {"seen": {"followed": True}}),
    ("shared-gpu", {"seen": {"gpus": [Conditions("GPU 0", neighbours=1)]}}),
    ("throttled", {"seen": {"gpus": [Conditions("GPU 0", slowdowns=("temperature",))]}}),
    ("noisy", {"samples": (0.08, 0.1, 0.12) * 4}),
    ("noisy", {"samples": (*STEADY, 0.9)}),
    ("drift", {"samples": (0.01123,) * 4 + (0.00879,) * 8}),
    ("drift", {"samples": tuple(0.1 + 0.005 * i for i in range(12))}),
    ("below-floor", {"total": 9e-5}),
    ("above-bandwidth", {"bytes": 2.1e11}),
    ("capture", {"seen": {"capturing": True}}),
    ("library-failed", {"seen": {"failures": {"JAX": "AttributeError: moved"}}}),
    ("not-applied", {"seen": {"why_not_cold": "there is no GPU"}}),
]


@pytest.mark.parametrize(("note", "case"), RAISED)
def test_evidence_raises_its_note_and_no_other(note, case):
    assert list(notes(**case)) == [note]


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"samples": STEADY},
        {"returned": 0.09},
        {"total": 1.5e-4, "returned": 1e-6},
        {"backlog": 0.006},
        {"backlog": 0.05, "seen": {"wait_cost": 0.01}},
        {"samples": STEADY, "first": 0.15},
        {"samples": STEADY, "seen": {"started": ["JAX"]}},
        {"samples": (2e-4,) * 5, "first": 8e-4},
        {"samples": (0.05, 0.1, 0.2)},
        {"samples": (0.1,) * 6 + (0.105,) * 6},
        {"samples": STEADY, "seen": {"recompiled": [["JAX"], [], []]}},
        {"seen": {"gpus": [IDLE], "seconds": 1.9}},
        {"seen": {"gpus": [IDLE, Conditions("GPU 0", load=0.9, sampled=2)], "seconds": 2}},
        {"seen": {"gpus": [IDLE, A100], "seconds": 2}},
        {"total": 1.1e-4},
        {"bytes": 1.9e11},
        {"bytes": 3e11, "seen": {"gpus": [A100, A100]}},
        {"bytes": 1e15, "seen": {"gpus": []}},
        {"bytes": 1e15, "seen": {"gpus": [A100, Conditions("cuda:1")]}},
    ],
)
def test_weak_evidence_raises_nothing(case):
    assert notes(**case) == {}


def test_notes_give_the_facts():
    assert "Sample 13 of 13 took 900 ms" in notes((*STEADY, 0.9))["noisy"]
    assert "warming up" in notes((0.2,) * 4 + (0.1,) * 8)["drift"]
    assert "heat" in notes((0.1,) * 8 + (0.2,) * 4)["drift"]
    assert "9% of the last 2 s" in notes(seen={"gpus": [IDLE], "seconds": 60})["mostly-idle"]


def test_every_note_is_tested_and_has_a_section():
    page = (Path(__file__).parents[2] / "docs" / "timing.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^### `(.+)`$", page, re.M)) == set(RULES) == set(dict(RAISED))


def test_an_empty_cell_is_below_the_floor_and_real_work_is_not(gpu):
    shell = gpu()
    shell.run("empty = []\nfor _ in range(3):\n    %gputime -v t pass\n    empty += ids(t)")
    shell.run("%gputime -v t enqueue(200)")
    assert "below-floor" in shell.value("empty")
    assert set(shell.value("ids(t)")) - {"backlog"} == {"async"}


@pytest.mark.parametrize("value", ["1", "0"])
def test_launch_blocking(gpu, value):
    shell = gpu(context=False, CUDA_LAUNCH_BLOCKING=value)
    shell.run("%gputime -v host pass\nuse(0)\n%gputime -v t pass")
    raised = shell.value("['launch-blocking' in ids(timing) for timing in (host, t)]")
    assert raised == [False, value == "1"]


@pytest.mark.parametrize("spec", ["single", "container"])
def test_shared_gpu_counts_only_other_processes_that_compute(gpu, spec):
    shell = gpu(spec)
    bystanders = [
        {"pid": 3900001, "kind": "graphics"},
        {"pid": 3900002, "name": "nvidia-cuda-mps-server"},
    ]
    shell.machine.update(0, processes=bystanders)
    assert "shared-gpu" not in shell.run("%gputime pass").text
    shell.machine.update(0, processes=[*bystanders, {"pid": 3900003}])
    assert "[shared-gpu] GPU 0 has 1 other process," in shell.run("%gputime pass").text


def test_throttling_is_noted_and_costs_no_samples(gpu):
    shell = gpu()
    shell.machine.update(0, throttle_reasons=["gpu_idle"], sm_clock_mhz=210)
    assert "throttled" not in shell.run("%gputime pass").text
    shell.machine.update(0, throttle_reasons=["sw_power_cap"], sm_clock_mhz=900)
    assert "900 of 1410 MHz (power cap)" in shell.run("%gputime -r 5 -v t enqueue(1)").text
    assert shell.value("len(t.samples)") == 5
    assert not [call for call in shell.machine.calls() if call.startswith("nvmlDeviceSet")]


def test_the_bandwidth_is_the_cards(gpu):
    shell = gpu()
    assert "at most 2.04 TB/s" in shell.run("%gputime --bytes 1e13 enqueue(10)").text
    assert "above-bandwidth" not in shell.run("%gputime --bytes 2e10 enqueue(10)").text


def test_gpu_options_say_when_they_do_not_apply(cpu):
    text = cpu.run("%gputime --cold --events -v t pass").text
    assert "`--cold` and `--events` did nothing: no CUDA device" in text and "flushed" not in text
    assert cpu.value("t.cold, t.event_interval") == (False, None)


def test_a_mostly_idle_gpu_points_to_the_trace_and_a_busy_one_does_not(gpu):
    shell = gpu()
    shell.run("%gputime -v busy enqueue(2100)")
    text = shell.run("%gputime for _ in range(21): enqueue(10); time.sleep(0.1)").text
    assert re.search(
        r"\[mostly-idle] GPU 0 was busy [12]?\d% of the time. `%%gputime --trace`", text
    )
    assert "mostly-idle" not in shell.value("ids(busy)")


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("(x for x in runs)", "generator"),
        ("waiting", "coroutine"),
        ("stream()", "generator"),
        ("started", None),
        ("list(x for x in runs)", None),
    ],
)
def test_a_value_that_never_ran(cpu, statement, kind):
    cpu.run("""
        async def later(): pass
        async def stream():
            yield 1
        waiting, started = later(), (x for x in "ab")
        next(started)
    """)
    text = cpu.run(f"%gputime {statement}").text
    cpu.run("waiting.close()")
    assert re.findall(r"\[never-ran] The value is a (\w+)", text) == ([kind] if kind else [])


def test_a_thread_that_keeps_launching_is_noted_and_one_that_sleeps_is_not(gpu):
    shell = gpu()
    shell.run("""
        import threading
        stop = threading.Event()
        def launch():
            use(0)
            while not stop.is_set():
                enqueue(30)
                cuda.cuCtxSynchronize()
        threading.Thread(target=lambda: stop.wait()).start()
        %gputime -v quiet enqueue(5)
        %gputime -v noisy threading.Thread(target=launch).start(); time.sleep(0.05)
        stop.set()
    """)
    assert shell.value("['other-thread' in ids(t) for t in (quiet, noisy)]") == [False, True]
