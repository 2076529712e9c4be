"""What a comparison says of two runs, on made-up recordings, so that no load can change it."""

import _thread
import json
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest

import nbgpu
from nbgpu.analysis.trace import analyse
from nbgpu.frameworks.capture import Capture
from nbgpu.hardware import host
from nbgpu.memory.change import MemoryChange
from nbgpu.record.assembly import combine
from nbgpu.record.recording import Cover, Recording, Track
from nbgpu.record.source import Line
from nbgpu.record.stacks import Place
from nbgpu.units import MIB

TRIALS = 60


def looping(lines, delayed=None, first=1, **more):
    """Return the trace of a loop. `lines` has each line's seconds in every step."""
    seconds = np.column_stack(list(lines.values()))
    edges = np.append(0, np.cumsum(seconds))
    places = [Place((Line(f"<cell {first}>", first + n, code),)) for n, code in enumerate(lines)]
    at = np.tile(np.arange(len(lines)) + 1, len(seconds))
    return analyse(
        Recording(
            span=edges[-1],
            places=[Place(), *places],
            log=Track(edges[:-1], at, np.ones(len(at))),
            host=[0, *seconds.sum(axis=0)],
            hits=[0, *[len(seconds)] * len(lines)],
            step_ends=edges[len(lines) :: len(lines)],
            delayed=np.zeros(0) if delayed is None else delayed,
            **more,
            windows=Cover([0], edges[-1:]),
            events=combine([(Capture(""), 0, 0)], np.asarray),
            source="a test",
        )
    )


def busy(draw, seconds, load):
    """Each step is like the one before, and the run has a load and a speed of its own."""
    wander = np.zeros(draw.integers(12, 60))
    for step in range(1, len(wander)):
        wander[step] = 0.7 * wander[step - 1] + draw.normal(0, 0.02)
    own = seconds * (1 + wander + draw.normal(0, 0.02))
    delay = own * draw.uniform(0, load) * draw.uniform(0.7, 1.3, len(own))
    whole = own + 1.05 * delay
    return looping({"step()": whole}, delay / whole)


@pytest.mark.parametrize(
    ("load", "change", "least"),
    [(3, 1, 0.95), (0, 1, 0.95), (0, 1.2, 0.8), (0.2, 1.2, 0.7)],
)
def test_the_same_code_is_within_the_noise_and_a_fifth_more_is_not(load, change, least):
    draw = np.random.default_rng(0)
    pairs = ((busy(draw, 0.1, load), busy(draw, 0.1 * change, load)) for _ in range(TRIALS))
    verdicts = [nbgpu.compare(*pair).within_noise[1] for pair in pairs]
    assert verdicts.count(change == 1) >= least * TRIALS


def test_a_wait_for_a_core_is_named_and_is_no_change():
    crowded = looping({"step()": [0.2] * 20}, np.full(20, 0.5))
    text = str(nbgpu.compare(looping({"step()": [0.1] * 20}), crowded))
    assert text.startswith("Within the noise: 100 ms and 200 ms a step.")
    assert "waited 0 s and 100 ms for a CPU core" in text


def test_a_wait_of_a_librarys_thread_hides_a_change_and_never_makes_one():
    alone = looping({"step()": [0.1] * 20})
    text = str(nbgpu.compare(alone, looping({"step()": [0.2] * 20}, workers_delayed=0.5)))
    assert text.startswith("Within the noise") and "waited 0 s and 100 ms for a CPU core" in text
    unhindered = looping({"step()": [0.096] * 20}, workers_delayed=0.9)
    assert nbgpu.compare(alone, unhindered).within_noise[1]
    assert nbgpu.compare(alone, looping({"step()": [0.2] * 20})).within_noise[1] is False


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the wait for a core")
def test_a_librarys_threads_are_those_that_python_does_not_know():
    ids, running, done = [], threading.Barrier(3), threading.Event()

    def wait():
        ids.append(str(threading.get_native_id()))
        running.wait()
        done.wait()

    _thread.start_new_thread(wait, ())
    (known := threading.Thread(target=wait)).start()
    running.wait()
    found = host.worker_delays()
    done.set()
    assert set(ids) - set(found) == {str(known.native_id)}


def test_a_large_change_is_told_at_any_load():
    crowded = looping({"step()": [0.8] * 20}, np.full(20, 0.9))
    assert nbgpu.compare(crowded, looping({"step()": [0.03] * 20})).within_noise[1] is False


def test_lines_are_matched_by_source_in_runs_of_any_length_with_a_slow_start():
    before = looping({"read()": [3] + [0.3] * 9, "step()": [0.1] * 10})
    after = looping({"step()": [5] + [0.1] * 49}, first=7)
    comparison = nbgpu.compare(before, after)
    assert comparison.summary == "4.00× faster a step: `read()` took 300 ms, and is gone."
    changes = {each.name: each.change for each in comparison.differences if "line" in each.by}
    assert changes == pytest.approx({"read()": -0.3, "step()": 0})
    assert [row["step"] for row in comparison.to_records()] == pytest.approx([0.4, 0.1])


def test_a_pause_that_steady_steps_leave_out_is_told_too():
    before = looping({"log()": [0, 0, 0, 0, 1] * 8, "step()": [0.1] * 40})
    comparison = nbgpu.compare(before, looping({"step()": [0.1] * 40}))
    assert comparison.within_noise[1] and "the average step fell from 305 ms" in comparison.summary
    assert [each.id for each in comparison.went] == ["host"] and not comparison.came


def test_a_short_last_step_hides_no_change():
    before, after = looping({"a()": [0.3] * 9 + [0.05]}), looping({"a()": [0.1] * 20})
    assert nbgpu.compare(before, after).within_noise[1] is False


def test_too_few_steps_ask_for_more_and_not_for_repeats():
    text = str(nbgpu.compare(looping({"a()": [1] * 4}), looping({"a()": [2] * 4})))
    assert "noise unknown" in text and "run more steps" in text and "-r" not in text


def profiled(path, loading, kernel=100_000, steps=12, card="Tesla T4", inputs=("float", [8, 64])):
    """Write what PyTorch's profiler would for a loop. Times are in µs, and `loading` repeats."""
    events, now = [], 0

    def add(category, name, start, length, thread=1, **args):
        place = {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": thread}
        events.append(place | {"ts": start, "dur": length, "args": args})

    for step in range(steps):
        wait = loading[step % len(loading)]
        add("user_annotation", f"ProfilerStep#{step}", now, wait + kernel + 20)
        add("user_annotation", "enumerate(DataLoader)#__next__", now, wait)
        now += wait
        add("cpu_op", "aten::mm", now, 9, **{"Input Dims": inputs[1:], "Input type": inputs[:1]})
        add("cuda_runtime", "cudaLaunchKernel", now + 2, 4, correlation=step + 1)
        add("kernel", "gemm", now + 10, kernel, 7, correlation=step + 1)
        now += kernel + 20
    path.write_text(json.dumps({"deviceProperties": [{"name": card}], "traceEvents": events}))
    return path


def test_the_profilers_own_files_are_explained(tmp_path):
    before = profiled(tmp_path / "before.json", [321_000])
    after = profiled(tmp_path / "after.json", [2000], steps=30)
    comparison = nbgpu.compare(before, after)
    assert comparison.summary == "4.13× faster a step: the wait for data fell from 321 ms to 2 ms."
    assert [each.id for each in comparison.went] == ["data"] and not comparison.context
    assert "New: It waited 321 ms a step for data" in str(nbgpu.compare(after, before))

    other = profiled(tmp_path / "other.json", [2000], 50_000, 12, "L4", ("c10::Half", [16, 64]))
    comparison = nbgpu.compare(after, other)
    assert "`aten::mm` fell from 100 ms to 50 ms" in comparison.summary
    assert dict(comparison.context) == {
        "GPU": ("Tesla T4", "L4"),
        "dtype": ("float32", "float16"),
        "batch shape": ("8×64", "16×64"),
    }
    three = nbgpu.compare(before, after, other)
    assert not (three.summary or three.differences) and "8.09× faster" in str(three)


def test_batches_that_come_in_bursts_count_by_their_mean(tmp_path):
    two = profiled(tmp_path / "two.json", [10, 800_000], 10_000, steps=41)
    four = profiled(tmp_path / "four.json", [10, 10, 10, 800_000], 10_000, steps=41)
    comparison = nbgpu.compare(two, four)
    assert comparison.within_noise[1] is False
    assert comparison.speedups[1] == pytest.approx(2, rel=0.05)


def test_the_peak_is_explained_by_role_and_a_leak_that_went_is_named():
    roles = {"weights": 10 * MIB, "activations": 90 * MIB}
    before = MemoryChange((), 0, 100 * MIB, True, roles=roles, growth=MIB)
    after = replace(before, peak=40 * MIB, roles=roles | {"activations": 30 * MIB}, growth=0)
    assert nbgpu.compare(before, after).summary == (
        "The peak fell from 100 MiB to 40.0 MiB, with activations from 90.0 MiB to 30.0 MiB. "
        "Memory no longer grows by 1.0 MiB a step."
    )
    assert nbgpu.compare(before, before).summary == "The peak is unchanged."
    with pytest.raises(nbgpu.UsageError, match="Cannot compare this list"):
        nbgpu.compare([before, after])
