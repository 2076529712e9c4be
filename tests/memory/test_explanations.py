"""What the panel says of a running cell, on scripted readings and then in a real kernel."""

import random
import re
from collections import deque

import pytest

from nbgpu.monitor.explainer import Rising, Run, StackSample, Starved
from nbgpu.monitor.sampler import Snapshot
from nbgpu.monitor.sources import Activity, Reading
from nbgpu.record.source import Line
from nbgpu.report.panel.explanations import sentences
from nbgpu.units import GIB, MIB

TOTAL = 80 * GIB
READ = Line("/data/dataset.py", 31, "Image.open(path)", "__getitem__", in_cell=False)
STEP = Line("<cell>", 2, "loss.backward()")
DECODE = Line("/site-packages/PIL/Image.py", 0, "", "load", in_cell=False)


def play(
    seconds, load=0, own=GIB, others=0, set_up=False, background=0, device="GPU-0", library=True
):
    """Each figure is a constant, or a function of time. Return the run, and all that it said."""

    def at(figure, now):
        return figure(now) if callable(figure) else figure

    def reading(now):
        mine = at(own, now)
        used, activity = round((mine or 0) + at(others, now)), Activity(at(load, now))
        return {device: Reading(now, TOTAL, used, TOTAL - used, mine, True, activity=activity)}

    run, said = Run(reading(0), {device: deque([background])}), []
    run.calls_library = library
    for tick in range(1, 4 * seconds):
        now = tick / 4
        run.stacks.append(StackSample(now, 0.25, READ if tick % 5 else STEP, None, at(set_up, now)))
        run.add(reading(now), now)
        said += [found.symptom for found in run.explanations()]
    return run, said


def words(run, ended=False):
    return sentences(Snapshot(0, (), explanations=tuple(run.explanations(ended=ended))))


def test_a_starved_gpu_is_named_with_the_place_in_the_present_and_then_the_past():
    run, _ = play(70, load=18)
    place = "in dataset.py:31, `__getitem__`."
    assert words(run)[0].endswith(f"keeps the GPU 18% busy. 80% of its time is {place}")
    assert words(run, True)[0].endswith(f"kept the GPU 18% busy. 80% of its time was {place}")


@pytest.mark.parametrize(
    ("samples", "ending"),
    [
        ([(STEP, DECODE)] * 3 + [(STEP, None)], "`loss.backward()`, mostly in `load` of Image.py."),
        ([(STEP, DECODE), (STEP, None)], "100% of its time is in line 2, `loss.backward()`."),
        ([(STEP._replace(number=n), None) for n in (1, 2, 3)], "keeps the GPU 40% busy."),
        ([(None, None)], "keeps the GPU 40% busy."),  # it awaits something
    ],
)
def test_a_place_is_named_only_if_it_stands_out(samples, ending):
    run, _ = play(14, load=40)
    run.stacks.clear()
    run.stacks.extend(StackSample(15, 1, *sample) for sample in samples)
    run.add({"GPU-0": Reading(16, TOTAL, GIB, 0, GIB, True, activity=Activity(40))}, 16)
    assert words(run)[0].endswith(ending)


@pytest.mark.parametrize(
    ("script", "load"),
    [
        ({"seconds": 14, "load": 18}, 18),
        ({"seconds": 14, "load": 18, "library": False}, 18),  # one that nbgpu does not know
        ({"seconds": 14, "load": 18, "background": 90}, 18),  # the panel began just after work
        ({"seconds": 70, "load": lambda t: 100 * (t % 10 < 1)}, 10),  # slow steps
        ({"seconds": 30, "load": 18, "others": 9 * GIB}, 18),  # an idle neighbour
        ({"seconds": 30, "load": 18, "others": GIB, "background": 3}, 18),  # a desktop
        ({"seconds": 30, "load": 18, "own": None, "others": GIB}, 18),  # a container
        ({"seconds": 70, "load": 18, "set_up": lambda t: t < 50}, 18),  # after a compile
    ],
)
def test_starvation_is_found(script, load):
    ((_, found, _),) = play(**script)[0].explanations()
    assert (type(found), round(found.load), found.line) == (Starved, load, READ)


QUIET = {
    "busy": {"load": 95},
    "a download": {},
    "no load is known": {"load": None},
    "a model is placed, and then a download": {"load": lambda t: 30 * (t < 3)},
    "a warm-up": {"load": lambda t: 20 if t < 8 else 95},
    "a download between two bursts": {"load": lambda t: 100 * (t < 2 or t > 40)},
    "a checkpoint now and then": {"load": lambda t: 95 * (t % 60 > 15)},
    "a compile that tunes kernels": {"load": 10, "set_up": True},
    "weights being loaded": {"load": 10, "own": lambda t: GIB + t * 200 * MIB, "set_up": True},
    "a neighbour's work": {"load": 18, "others": GIB, "background": 18},
    "a neighbour that arrives": {"load": lambda t: 18 * (t > 9), "others": lambda t: GIB * (t > 8)},
    "a neighbour that starts work beside our plain Python": {
        "load": 18,
        "others": GIB,
        "library": False,
    },
    "a thread that was at work before the cell": {"load": 18, "background": 18, "library": False},
    "not our GPU": {"load": 18, "own": 0, "others": lambda t: t * 100 * MIB},
    "the host": {"load": 18, "own": lambda t: GIB + t * 100 * MIB, "device": "cpu"},
    "a neighbour's leak": {"load": 95, "others": lambda t: t * 100 * MIB},
    "a pool that levels off": {"load": 95, "own": lambda t: round(GIB * (9 - 8 * 0.8**t))},
    "one new model": {"load": 95, "own": lambda t: GIB * (1 + 20 * (t > 50))},
    "peaks that grow": {"load": 95, "own": lambda t: GIB + (t % 2 < 1) * t * 100 * MIB},
    "noise": {"load": 95, "own": lambda t: GIB + random.Random(t).randrange(GIB)},
}


@pytest.mark.parametrize("case", QUIET)
def test_no_alarm(case):
    assert play(200, **QUIET[case])[1] == []


@pytest.mark.parametrize(("mib_a_minute", "seconds"), [(6000, 30), (10, 400)])
def test_a_rising_floor_gives_its_rate_and_when_the_peaks_reach_the_top(mib_a_minute, seconds):
    rate = mib_a_minute * MIB / 60

    def own(now):  # in a pool's steps, under each step's activations
        return GIB + now * rate // (2 * MIB) * 2 * MIB + (now % 1 < 0.5) * 30 * GIB

    run, _ = play(seconds, load=95, own=own)
    ((_, found, _),) = run.explanations()
    assert found.rate == pytest.approx(rate, rel=0.1)
    assert found.full_in == pytest.approx(49 * GIB / rate - seconds, rel=0.1)
    assert re.search(r"this kernel's memory keeps rising, by .* a minute.* full in", words(run)[0])


def test_in_a_container_a_rise_is_not_called_this_kernels():
    run, _ = play(30, load=95, own=None, others=lambda t: GIB + t * 100 * MIB)
    assert "the memory of all processes keeps rising, by 5.9 GiB a minute" in words(run)[0]


@pytest.mark.parametrize(
    ("script", "stays"),
    [
        ({"load": lambda t: 18 * (t < 40)}, [Starved]),  # it ends by saving
        ({"load": lambda t: 18 if t < 160 else 95}, [Starved]),  # or by evaluating
        ({"load": lambda t: 18 if t < 30 else 95}, []),
        ({"load": 95, "own": lambda t: GIB + min(t, 150) * 100 * MIB}, [Rising]),
        ({"load": 95, "own": lambda t: GIB + min(t, 30) * 100 * MIB}, []),
    ],
)
def test_a_symptom_that_has_passed_stays_with_its_cell_unless_it_was_a_warm_up(script, stays):
    run, said = play(200, **script)
    assert said and run.explanations() == []
    assert [type(found.symptom) for found in run.explanations(ended=True)] == stays


@pytest.mark.cupy
def test_a_kernel_is_silent_while_it_imports_and_then_blames_the_users_module(kernel, machine):
    notebook = kernel(machine("single"))
    (notebook.folder / "slow.py").write_text("import __main__\n__main__.wait_for_samples(30)")
    (notebook.folder / "dataset.py").write_text("import time\ndef read():\n    time.sleep(0.1)")
    notebook.run("""
        import cupy, dataset, random, standin, time
        from nbgpu.monitor import explainer, symptoms
        symptoms.LOAD_WINDOWS_S, explainer._JUDGE_S = [3], 0
        random.seed(1); state = random.getstate()
        x = cupy.empty(1 << 30, "u1")
        %gpumem
        panel = get_ipython().magics_manager.registry["GpuMemMagic"]._watching._panel
        said = lambda: panel._sampler.snapshot().explanations
        def wait_for_samples(samples):
            standin.Machine.attach().update(0, utilization=18)
            while len(panel._sampler._explainer._run.stacks) < samples:
                assert not said()
                time.sleep(0.05)
    """)
    cell = "import slow\nwhile starve and not said():\n    dataset.read()"
    notebook.run("starve = True")
    kept = r"Cell \[4\] kept the GPU 18% busy. \d+% of its time was in dataset.py:3, `read`"
    assert re.search(kept, notebook.run(cell).text)
    assert re.search(kept, notebook.run("starve = False; panel.refresh()\n%gpumem").text)
    assert "busy" not in notebook.run(cell).text and notebook.value("said()") == ()
    assert notebook.value("random.getstate() == state")
