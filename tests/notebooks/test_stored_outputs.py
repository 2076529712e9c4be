"""The committed outputs show the speeds that the text speaks of.

A live run's speed depends on the machine's load, and a committed one's does not. If one of these
fails, run `scripts/notebooks` again on a quiet machine. If it still fails, the lesson is wrong.
"""

import re

import pytest
from notebooks.conftest import seconds


@pytest.fixture
def stored(notebooks):
    return lambda name, heading: [cell.stored for cell in notebooks[name].section(heading)]


def numbers(text, after=""):
    return [float(each.replace(",", "")) for each in re.findall(rf"(\d[\d,]*\.?\d*){after}", text)]


def row(text, name):
    return seconds(text, rf"(?m)^{name} +")


def test_the_tour_catches_time_out(stored):
    _, naive, proper, *_ = stored("tour", "time the work")
    assert seconds(proper, after=" total") >= 0.2 > 10 * seconds(naive, "Wall time: ")


def test_the_tour_finds_the_line_that_starves_the_device(stored):
    assert re.search(r"1\. .*waited .*sleep", stored("tour", "time the work")[3])


def test_tiles_pay_and_winograd_pays_in_wide_layers(stored):
    _, _, compared, widths, _ = stored("convolution", "Race")
    assert row(compared, "direct") > 5 * row(compared, "tiled")
    assert numbers(widths)[-1] > numbers(widths)[2]


def test_sampling_breaks_even(stored):
    _, normal = stored("sampling", "faster than")[0].splitlines()
    assert numbers(normal, " times")[0] < 0.3 < 1 < numbers(normal, " at best")[0]


def test_the_impossible_speed_up(stored):
    naive, proper, _ = stored("timing-pitfalls", "impossible")
    assert seconds(proper, after=" total") > 10 * seconds(naive, "kernel ")


def test_the_innocent_cell(stored):
    guilty, innocent, proper, _, traced = stored("timing-pitfalls", "innocent")
    others = seconds(guilty, "Wall time: "), seconds(proper, after=" total")
    assert seconds(innocent, "Wall time: ") > 20 * max(others)
    assert "[backlog]" in proper
    assert seconds(traced, r"(?s)Stalls.*?", r" +first = x") > 0.25


def test_the_first_call(stored):
    naive, proper, _ = stored("timing-pitfalls", "first call")
    assert seconds(naive, after=" total") > 20 * seconds(proper, after=" a loop")


def test_hidden_synchronization(stored):
    naive, proper, _, in_turns, overlapped = stored("timing-pitfalls", "Hidden")
    assert re.search(r"(?s)host-bound.*Stalls.* 10 .*contains_nan", in_turns)
    assert "device-bound" in overlapped
    assert "Stalls" not in overlapped
    # Losing all overlap can only double a loop, so the wide ratio is in the check's cost.
    checked, unchecked = row(proper, "checked"), row(proper, "unchecked")
    assert checked > 1.5 * unchecked
    assert checked - unchecked > 5 * seconds(naive)


def test_many_tiny_launches(stored):
    _, compared = stored("timing-pitfalls", "tiny")
    assert row(compared, "rows") > 20 * row(compared, "whole")


def test_each_step_towards_a_fair_comparison_costs_speed_up(stored):
    _, text, _ = stored("timing-pitfalls", "fair")
    published, same_dtype, with_copies, small = numbers(text, " times")
    assert published > 1.3 * same_dtype > 1.3**2 * with_copies > 10 * small
    assert small < 0.5


def test_neighbours(stored):
    assert numbers(stored("timing-pitfalls", "neighbours")[1], " times as slow")[0] > 1.5


def test_the_flawed_benchmark(stored):
    naive, proper = stored("timing-pitfalls", "flawed")
    assert numbers(naive, " times")[0] > 3
    assert "within the noise" in proper


def test_a_neighbours_pool_is_out_of_reach(stored):
    (text,) = stored("memory-pitfalls", "Sharing")
    assert int(re.search(r"after we free ours +([+-]\d+)", text)[1]) > 384 / 2


def test_the_loop_starves_then_stalls_then_keeps_the_device_busy(stored):
    starved, stalled, compared = (
        stored("training-step", heading)[-1] for heading in ("starved", "stall", "Before and")
    )
    assert re.search(r"host-bound.*\n +1\. .*waited .* in slow_batch", starved)
    assert re.search(r"\d\. .*for a result.*\.item\(\)", stalled)
    assert row(compared, "after.json") < 0.025 < 0.035 <= seconds(stalled, "steps of ")
    assert row(compared, "before.json") > 2 * row(compared, "after.json")


def test_backward_is_the_longest_phase(stored):
    text = stored("training-step", "Inside")[-1]
    assert row(text, "backward") > row(text, "forward") > row(text, "optimizer")
