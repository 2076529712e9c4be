"""The history, --compare, and how timings are drawn."""

import base64
import json
import pickle
from dataclasses import replace
from statistics import median

import pytest

import nbgpu
from nbgpu.report.timing import history_html
from nbgpu.timing.recent import LIMIT
from nbgpu.timing.values import Line, Note, Timing

HOSTILE = "<img src=x onerror=alert(1)> $\\frac$ \x1b[31m 卷积"


def timing(*samples, name="a", **fields):
    total = median(samples)
    samples = samples if len(samples) > 1 else ()
    fields = {"device": "CPU", "name": name, "samples": samples} | fields
    return Timing(total=total, returned=total, backlog=0, **fields)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ((1, 2, 3, 4, 5), (2, 3, 4, 5, 6), True),
        ((1.00,) * 5, (1.01,) * 5, True),
        ((1, 2, 3, 4, 5), (7, 8, 9, 10, 11), False),
        ((1,), (2,), None),
        ((1,), (1.01,), True),
    ],
)
def test_within_noise(one, other, expected):
    assert nbgpu.compare(timing(*one), timing(*other)).within_noise[1] is expected
    assert nbgpu.compare(timing(*other), timing(*one)).within_noise[1] is expected


def test_the_table_gives_speed_ups_against_the_first():
    base, fast, slow, same = (timing(*[t] * 5) for t in (0.1, 0.025, 0.25, 0.101))
    rows = str(nbgpu.compare(base, fast, slow, same, timing(0.05))).splitlines()
    verdicts = ["baseline", "4.00× faster", "2.50× slower", "within noise", "(noise unknown)"]
    assert all(verdict in row for verdict, row in zip(verdicts, rows[1:6], strict=True))
    assert "-r 5" in rows[-1]


def test_text_from_outside_stays_text():
    from nbgpu.report import comparison_plot

    lines, notes = (Line(1, HOSTILE, 1, 1),), (Note("throttled", HOSTILE),)
    named = timing(1, name=HOSTILE, device=HOSTILE, lines=lines, notes=notes)
    comparison = nbgpu.compare(named, timing(0), timing(1e-6, 2e-6))
    unnamed = timing(0, name=None, source=HOSTILE)
    for html in (named._repr_html_(), comparison._repr_html_(), history_html([named, unnamed])):
        assert "<img" not in html and "&lt;img" in html
    assert "\x1b" not in f"{named}{comparison}"
    assert comparison_plot.png(comparison).startswith(b"\x89PNG")
    assert pickle.loads(pickle.dumps(comparison)) == comparison


def test_the_history_table_has_the_newest_first():
    html = history_html([timing(1, name="older"), timing(2, name=None, source="newer()")])
    assert html.index("newer()") < html.index("older")


def test_compare_shows_a_table_and_a_plot_and_leaves_pyplot_alone(kernel):
    shell = kernel()
    assert "No timing has a name" in shell.fail("%gputime --compare").traceback
    shell.run("""
        import sys, time
        %gputime -r 5 --name slow time.sleep(0.04)
        %gputime --name 'very quick' time.sleep(1e-9)
        %gputime -r 5 --name 'very quick' time.sleep(0.002)
    """)
    table, plot = shell.run("%gputime --compare").displays
    assert "× faster" in table["text/html"] and "1 run" not in table["text/plain"]
    assert base64.b64decode(plot["image/png"]).startswith(b"\x89PNG")
    assert not shell.value("'matplotlib.pyplot' in sys.modules")

    shell.run("""
        import matplotlib.pyplot as plt
        plt.switch_backend("agg")
        plt.rcParams["text.usetex"] = True
        figure, before = plt.figure(), dict(plt.rcParams)
        %gputime --compare 'very quick' slow -v c
        untouched = plt.get_fignums() == [figure.number] and dict(plt.rcParams) == before
    """)
    assert shell.value("untouched and c.speedups[0] == 1 > c.speedups[1]")
    assert "Did you mean `slow`?" in shell.fail("%gputime --compare solw").traceback
    assert "do not go together" in shell.fail("%gputime --compare -r 3").traceback
    assert shell.run("%gputime -q --compare").displays == []


def test_history_is_bounded_and_keeps_names(cpu):
    cpu.run(f"""
        with nbgpu.timer(name="block"): pass
        nbgpu.benchmark(int, budget="1ms", name="call")
        for i in range({LIMIT}):
            %gputime -q x = i
        %gputime -q --name last y = 1
        with nbgpu.timer(): pass
        kept = nbgpu.timing.history()
        %gputime -q -v c --compare block call last
    """)
    assert cpu.value("len(kept), kept[0].source, kept[0].name") == (LIMIT, "x = i", None)
    assert cpu.value("kept[-1].source, kept[-1].name, len(c.timings)") == ("y = 1", "last", 3)


def test_a_name_whose_last_timing_failed_says_so(cpu):
    cpu.run("%gputime --name good pass\n%gputime --name bad pass")
    cpu.fail("%gputime --name bad 1 / 0")
    cpu.fail("%gputime --name good -r 0 pass")  # it never ran, so the earlier timing stands
    cpu.fail("with nbgpu.timer(name='block'): {}[1]")
    text = cpu.run("%gputime --compare good bad block -v c").text
    assert "raised ZeroDivisionError" in text and "raised KeyError" in text
    errors = cpu.value("[(row['name'], row['error']) for row in c.to_records()]")
    assert errors == [("good", None), ("bad", "ZeroDivisionError"), ("block", "KeyError")]
    assert "Time the code again" in cpu.fail("%gputime --compare bad").traceback
    assert "failed" not in cpu.run("%gputime --name bad pass\n%gputime --compare good bad").text


def test_a_timing_goes_into_json_with_its_samples_device_and_versions(gpu):
    shell = gpu()
    shell.run("import json, numpy\n%gputime -r 3 --bytes 8 -v t enqueue(1)")
    saved = json.loads(shell.value("json.dumps(t.to_dict())"))
    assert saved["samples"] == shell.value("list(t.samples)") and saved["cpu"]
    assert saved["bytes_per_second"] == 8 / saved["total"] and "A100" in saved["gpus"][0]
    assert saved["versions"]["numpy"] == shell.value("numpy.__version__")
    assert {"python", "nbgpu"} < set(saved["versions"])


def test_records_are_flat_rows_with_the_same_columns():
    pair = timing(1, 2, 3, 4, 5, name="slow"), timing(0.5, name="fast")
    rows = replace(nbgpu.compare(*pair), failed=(("broken", "KeyError"),)).to_records()
    figures = [(row["total"], row["iqr"], row["samples"], row["speedup"]) for row in rows]
    assert figures == [(3, 2, 5, 1), (0.5, None, 0, 6), (None,) * 4]
    assert list(rows[0]) == list(rows[1]) == list(rows[2])


def test_the_plot_keeps_long_names_distinct_and_an_outlier_at_its_edge():
    from nbgpu.report import comparison_plot

    names = [f"resnet50-channels-last-autocast-bf16-batch-size-{size}" for size in (64, 128)]
    pair = timing(1, 1, 1, 1, 900, name=names[0]), timing(*[2] * 5, name=names[1])
    axes = comparison_plot._draw(nbgpu.compare(*pair)).axes[0]
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert [label.rpartition("-")[2] for label in labels] == ["64", "128"]
    assert all(label.startswith("resnet50") and len(label) <= 28 for label in labels)
    assert 2 < axes.get_xlim()[1] < 4
    assert [text.get_text() for text in axes.texts] == ["1 up to 15 min"]


def test_a_comparisons_figure_can_be_saved(tmp_path):
    comparison = nbgpu.compare(timing(1, 2, 3), timing(2, name="b"))
    comparison.save(tmp_path / "figure.PDF")
    assert (tmp_path / "figure.PDF").read_bytes().startswith(b"%PDF")
    for path, message in [("figure.doc", "ends in .pdf"), ("no/figure.svg", "Cannot write")]:
        with pytest.raises(nbgpu.UsageError, match=message):
            comparison.save(tmp_path / path)
