"""Each notebook runs once on the CPU device. Then: does it show what its text says?

Only what no load can change is asked here: values, counts, bytes, and times that have a floor.
The claims about speed are in test_stored_outputs.py.
"""

import os
import re
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from notebooks.answers import ANSWERS, CORRECT
from notebooks.conftest import seconds

import harness

pytestmark = pytest.mark.needs("scipy", "ziglang")


class Lesson:
    """A notebook after Run All, with its kernel still there."""

    def __init__(self, notebook, kernel):
        self.notebook, self.kernel, self.value = notebook, kernel, kernel.value
        self.replies = notebook.run(kernel)
        process = psutil.Process(kernel.pid)
        self.cpu_seconds, self.children = sum(process.cpu_times()[:4]), process.children()
        status = Path(f"/proc/{kernel.pid}/status")
        peak = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
        self.peak_bytes = int(peak[1]) * 1024 if peak else process.memory_info().rss

    def texts(self, heading):
        return [self.replies[cell].text for cell in self.notebook.section(heading)]


@pytest.fixture(scope="module")
def lesson(notebooks, tmp_path_factory):
    lessons = {}
    with ExitStack() as stack:

        def get(name):
            if name == "training-step" and not find_spec("torch"):
                pytest.skip("needs PyTorch")
            if name not in lessons:
                folder = tmp_path_factory.mktemp(name)
                own = {"IPYTHONDIR": str(folder), "NBGPU_LEASE_DIR": str(folder / "leases")}
                kernel = harness.Kernel(os.environ | own | {"CUDA_VISIBLE_DEVICES": ""}, folder)
                stack.callback(kernel.close)
                lessons[name] = Lesson(notebooks[name], kernel)
            return lessons[name]

        yield get


def test_run_all_fails_only_where_it_means_to(lesson, name):
    for cell, reply in lesson(name).replies.items():
        assert reply.ok != ("raises-exception" in cell.tags), f"{cell.source}\n{reply.traceback}"
        assert not reply.stderr, cell.source


def test_it_fits_two_cores_and_a_gigabyte(lesson, name):
    assert lesson(name).cpu_seconds < 2 * 60  # load stretches the wall clock, but not this
    assert lesson(name).peak_bytes < 1e9
    assert lesson(name).children == []


def test_no_starter_passes(lesson, name):
    done = lesson(name)
    checks = done.notebook.tagged("check")
    assert len(checks) == len(done.notebook.tagged("exercise")) == len(ANSWERS.get(name, ()))
    for check in checks:
        assert done.replies[check].stdout.startswith("✗ Not yet. "), check.heading


def test_the_tour_waits_for_the_device(lesson):
    assert seconds(lesson("tour").texts("time the work")[2], after=" total") >= 0.2


def test_the_tour_finds_the_line_at_the_peak(lesson):
    assert re.search(r"\+8.0 MiB +264 MiB +kept = ", lesson("tour").texts("watch the memory")[-1])


def test_winograds_four_products_give_both_outputs(lesson):
    (text,) = lesson("convolution").texts("Winograd")
    plainly, winograd = (line.split()[1:] for line in text.splitlines())
    assert plainly == winograd


def test_every_method_is_right_and_winograd_rounds_more(lesson):
    text = lesson("convolution").texts("Race")[1]
    errors = dict(re.findall(r"(\w+) +right: largest error (\S+)", text))
    assert list(errors) == lesson("convolution").value("methods")
    assert 1e-4 > float(errors["winograd"]) > float(errors["tiled"])


def test_convolution_methods_differ_in_memory(lesson):
    value = lesson("convolution").value
    assert value("float(peaks['gemm'][-1] / peaks['tiled'][-1])") > 20
    assert value("bool((peaks['gemm'] >= matrix).all())")


def test_the_filter_is_learned_back(lesson):
    assert lesson("convolution").value("float(abs(guess - secret).max())") < 0.01


def test_raw_states_are_related_and_seeds_and_jumped_streams_are_not(lesson):
    gaps = "[float(np.median(abs(2 * a % 1 - b))) for a, b in drawn.values()]"
    _, states, seeds, jumped = lesson("sampling").value(gaps)
    assert states < 1e-3 < 0.2 < min(seeds, jumped)


def test_the_dreamt_pixels_have_their_exact_chances(lesson):
    assert "Chance explains that." in lesson("sampling").texts("Ancestral")[-1]


def test_histograms_stay_in_their_band(lesson):
    spreads = lesson("sampling").value("[float(each.std()) for each in deviations.values()]")
    assert spreads == pytest.approx([1, 1, 1], abs=0.35)


def test_a_half_precision_sum_stalls_unless_rounded_stochastically(lesson):
    value = lesson("sampling").value
    assert value("float(nearest[-1])") == 256
    assert value("float(stochastic[-1].astype(float).mean())") == pytest.approx(500, abs=5)


def test_lines_charges_the_work_to_the_line_that_queued_it(lesson):
    *_, lines, _ = lesson("timing-pitfalls").texts("innocent")
    assert seconds(lines, after=" +queues work +kernels.spin") >= 0.3


def test_the_check_for_nan_makes_the_host_and_the_device_take_turns(lesson):
    _, compared, *_ = lesson("timing-pitfalls").texts("Hidden")
    assert seconds(compared, r"(?m)^checked +") >= 10 * (0.02 + 0.02)


def test_gpu_cells_say_that_they_are_skipped(lesson):
    done = lesson("timing-pitfalls")
    said = [done.replies[cell].text for cell in done.notebook.tagged("gpu-only")]
    assert len(said) >= 3
    assert all(text.startswith("Skipped: this needs a GPU") for text in said)


def test_the_pool_keeps_what_is_deleted(lesson):
    bars = "[((s.in_use or 0) // MIB, (s.cached or 0) // MIB) for s in steps.values()]"
    expected = [(128, 0), (0, 128), (128, 0), (192, 128), (0, 320), (0, 0)]
    assert lesson("memory-pitfalls").value(bars) == expected


@pytest.mark.parametrize(
    ("heading", "holder"), [("`Out`", "the output cache"), ("traceback", "the last traceback")]
)
def test_a_leftover_holds_an_array(lesson, heading, holder):
    *_, listed, freed = lesson("memory-pitfalls").texts(heading)
    assert re.search(rf"{holder} +128 MiB", listed)
    assert re.search(r"Returned 1(2[89]|3\d) MiB", freed)  # on the host, other garbage counts too


def test_chunks_lower_the_peak(lesson):
    peaks = lesson("memory-pitfalls").value("peaks")
    assert peaks == sorted(peaks, reverse=True)
    assert peaks[0] > 5 * peaks[-1]


def test_a_neighbour_with_no_arrays_keeps_its_pool(lesson):
    assert "0 MiB in use, 384 MiB cached" in lesson("memory-pitfalls").texts("Sharing")[0]


def test_the_imported_loop_has_steps_and_a_stall_in_each(lesson):
    starved = lesson("training-step").texts("starved")[-1]
    stalled = lesson("training-step").texts("stall")[-1]
    assert "30 steps of" in starved
    assert re.search(r"text_loop.py:17 +480 .* tokens = ", starved)
    assert re.search(r"Stalls\n(.*\n)+.*text_loop.py:30 +30 .*\.item\(\)", stalled)
    assert seconds(stalled, "steps of ") >= 0.015 + 0.02


def test_the_saved_runs_are_compared_by_their_steps(lesson):
    compared = lesson("training-step").texts("Before and after")[-1]
    assert seconds(compared, r"(?m)^before.json +") >= 0.015 + 0.02
    assert re.search(r"after.json .* of 45 steps", compared)


def test_a_pytorch_loop_has_phases_and_layers_with_no_marks(lesson):
    text = lesson("training-step").texts("Inside")[-1]
    assert re.search(r"30 steps of.*\nforward .*\nbackward .*\noptimizer .*blocks", text, re.S)


def test_validation_losses_leak_and_hold_more_than_all_the_rest(lesson):
    measured, opened = lesson("training-step").texts("A leak")
    assert re.search(r"Each step keeps 2\.\d MiB.*`trainer.validation_losses`", measured, re.S)
    assert re.search(r"trainer.validation_losses +4\d\.\d MiB .*saved activations", opened)


def test_the_peak_is_in_backward_and_is_mostly_activations(lesson):
    (text,) = lesson("training-step").texts("peak is made of")
    assert re.search(r"in backward at tiny_gpt.py:44.*\nAt the peak: activations", text)
    assert "Each step keeps" not in text


def test_mixed_precision_fits_more_but_not_twice_as_much(lesson):
    _, *fits = lesson("training-step").texts("largest batch")
    full, mixed = (int(re.search(r"`batch_size = (\d+)`", text)[1]) for text in fits)
    assert 1.25 < mixed / full < 2


@pytest.mark.parametrize(
    ("heading", "shown"),
    [
        ("overrun", r"answer is right: True.*Out of bounds on line 4"),
        ("overrun", r"changed in the other array: 24"),
        ("A race", r"adds up to 256.*Race on line 4"),
        ("barrier", r"answer is right: True.*Race on line 7"),
        ("Uncoalesced", r"no faults.* 32 +uncoalesced"),
        ("Bank", r"no faults.*5 +shared +128 +128 .* 32 +bank conflicts"),
        ("shuffles", r"Race on line 7.*one warp"),
    ],
)
def test_each_kernel_bug_hides_from_a_launch_and_not_from_check(lesson, heading, shown):
    assert re.search(shown, "\n".join(lesson("kernel-bugs").texts(heading)), re.S)


# Last, since answers change the notebooks' variables.
@pytest.mark.parametrize(
    ("title", "exercise"),
    [(title, index + 1) for title, each in ANSWERS.items() for index in range(len(each))],
)
def test_each_answer_gets_its_verdict_and_the_solution_still_passes(lesson, title, exercise):
    done, answers = lesson(title), ANSWERS[title][exercise - 1]
    solution, check = (done.notebook.tagged(tag)[exercise - 1] for tag in ("solution", "check"))
    (solution,) = solution.listings
    # The solution comes once, last, and so meets what all the answers have left behind.
    tries = [*((answer.code(solution), answer.verdict) for answer in answers), (solution, CORRECT)]
    misjudged = []
    for code, verdict in tries:
        done.kernel.run(code)
        reply = done.kernel.finish(done.kernel.start(check.source))
        if not re.search(verdict, reply.stdout) or reply.stderr:
            said = reply.stdout + reply.stderr + reply.traceback
            misjudged.append(f"{code}\nwanted: {verdict}\ngot: {said}")
    assert not misjudged, "\n\n".join(misjudged)
