"""Thinning, the segments that are drawn from the samples, and the exports."""

import base64
import random
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbgpu.monitor.history import SAMPLES_KEPT, CellRun, Gap, History, Sample, Track
from nbgpu.monitor.sampler import Sampled, Snapshot
from nbgpu.monitor.sources import Activity, Reading, Source
from nbgpu.monitor.usage import DeviceMemory
from nbgpu.report.memory_plot import figure
from nbgpu.report.panel import cards, still
from nbgpu.report.panel.chart import outlines
from nbgpu.report.panel.frame import compose, figures
from nbgpu.report.timeline import Segment, Step, Window, gaps, marks, scale, segments
from nbgpu.units import GIB, MIB

DAY = 24 * 3600
HOSTILE = "<img src=x onerror=alert(1)> $\\bad{ & $\x1b"
GPU = Source("GPU-1", "0", HOSTILE)


def add(history, moment, used, own, load=None):
    reading = Reading(moment, 10_000, used, 10_000 - used, own, True, activity=Activity(load))
    history.add(GPU, reading)


def frame_at(history, moment, seconds):
    device = DeviceMemory(GPU.uuid, GPU.label, GPU.name, 10_000, 3000, 7000, 1000)
    return compose(Snapshot(moment, (Sampled(device, moment),)), history, seconds)


def test_a_day_stays_small_and_keeps_its_short_peaks():
    history, noise, kept, drawn = History(), random.Random(1), {}, {}
    spikes = {5001: (9000, 10), 5003: (5000, 4999), 170_001: (9999, 9998)}
    for tick in range(1, 4 * DAY + 1):
        add(
            history,
            tick / 4,
            *spikes.get(tick, (noise.randrange(2000, 3000), noise.randrange(999))),
        )
        if tick % 40 == 0:
            history.begin_cell(tick // 40, tick / 4)
        if tick in (2000, DAY, 4 * DAY):
            kept[tick] = len(history.tracks()[GPU.uuid].samples)
            drawn[tick] = len(cards.cards(frame_at(history, tick / 4, tick / 4)))
    samples = history.tracks()[GPU.uuid].samples
    assert all(SAMPLES_KEPT - 8 < count <= SAMPLES_KEPT for count in kept.values())
    assert max(drawn.values()) < 20_000
    assert {(tick / 4, *spike) for tick, spike in spikes.items()} <= {
        (sample.time, sample.used, sample.own) for sample in samples
    }
    assert samples == sorted(samples)
    found = frame_at(history, DAY, DAY).charts[GPU.uuid].segments
    assert {9000, 9999} <= {segment.used for segment in found}
    assert all(a.right == b.left for a, b in pairwise(found)), "thinning must leave no gap"


def test_a_clock_that_is_set_back_keeps_the_order():
    history = History()
    for moment in (10, 11, 5, 12):
        add(history, moment, 1, 0)
    assert [sample.time for sample in history.tracks()[GPU.uuid].samples] == [10, 11, 11, 12]


@given(st.lists(st.tuples(st.floats(0, 8), st.integers(0, 5), st.none() | st.integers(0, 5))))
def test_steps_never_overlap_and_never_hide_a_sample(readings):
    samples, moment = [], 0
    for gap, used, own in readings:
        moment += gap
        samples.append(Sample(moment, 9, used, own))
    samples = [sample for sample in samples if sample.time < 60]
    silences = [Gap(a.time, b.time) for a, b in pairwise(samples) if b.time - a.time > 5]
    for window in (Window(0, 60, 12), Window(0, 60, 240)):
        found = segments(Track("0", None, samples, silences), window)
        assert all(a.left < a.right <= b.left for a, b in pairwise(found))
        for sample in samples:
            (segment,) = [s for s in found if s.left <= window.column(sample.time) < s.right]
            assert segment.used >= sample.used
            assert segment.own is None or segment.own >= sample.own


def test_a_silence_or_an_interruption_stays_a_gap_however_old_it_is():
    history, window = History(), Window(0, 60, 60)
    for moment in (0, 1, 2, 40, 41, 44, 45, *range(70, 9000)):
        if moment == 44:
            history.interrupt()
        add(history, moment, 5, 1)
        if moment == 45:
            found = segments(history.tracks()[GPU.uuid], window)
            assert gaps(found, window) == [(3, 40), (42, 44), (46, 60)]
    assert history.tracks()[GPU.uuid].gaps == [(2, 40), (41, 44), (45, 70)]


def test_a_gap_is_drawn_after_the_reading_that_began_it_is_thinned_away():
    history, window = History(), Window(0, 1000, 1000)
    for moment in (0, 1, 2, 3, *range(900, 4000)):
        add(history, moment, 9 if moment == 0 else 5, 1)
    track = history.tracks()[GPU.uuid]
    assert [sample.time for sample in track.samples[:2]] == [0, 903]
    assert gaps(segments(track, window), window) == [(4, 903)]


def test_a_gpu_that_falls_idle_is_a_change_and_a_wobble_of_its_load_is_not():
    def at(load):
        return figures(Snapshot(0, (Sampled(DeviceMemory(GPU.uuid, GPU.label), 0, load=load),)))

    assert at(None) != at(0) != at(9) == at(7) != at(25)


def test_a_starved_gpu_keeps_its_mean_load_when_thinned_and_drawn():
    history = History()
    for tick in range(8000):  # it works a quarter of the time, and holds the most memory then
        add(history, tick / 4, *((9000, 9000, 100) if tick % 4 == 0 else (10, 10, 0)))
    found = segments(history.tracks()[GPU.uuid], Window(0, 2000, 100))
    assert {(segment.used, segment.load) for segment in found[:50]} == {(9000, 25)}


@pytest.mark.parametrize(
    ("peak", "top"), [(0, 64 * MIB), (2 * GIB, 3 * GIB), (25 * GIB, 32 * GIB), (70 * GIB, 80 * GIB)]
)
def test_the_scale_fits_the_data(peak, top):
    assert scale([Segment(0, 1, peak, 0, peak)], 80 * GIB) == top


def test_among_many_gpus_only_this_kernels_are_magnified():
    history, shares = History(), {"others": 0, "ours": GIB, "unknown": None}
    for name, own in shares.items():
        history.add(Source(name, name), Reading(1, 80 * GIB, 2 * GIB, 78 * GIB, own, True))
    devices = tuple(Sampled(DeviceMemory(name, name, total=80 * GIB), 1) for name in shares)
    many, alone = (compose(Snapshot(1, shown), history, 60) for shown in (devices, devices[:1]))
    assert [many.charts[name].top // GIB for name in shares] == [80, 3, 3]
    assert alone.charts["others"].top == 3 * GIB


def test_the_picture_of_eight_gpus_has_whole_captions():
    sizes = {"total": 80 * GIB, "used": 61 * GIB, "free": 19 * GIB, "own": 31 * GIB}
    pools = {"in_use": 20 * GIB, "cached": 10 * GIB}
    gpus = [DeviceMemory(f"GPU-{i}", str(i), "A100", **sizes, **pools) for i in range(8)]
    frame = compose(Snapshot(9, tuple(Sampled(gpu, 1, True) for gpu in gpus)), History(), 60)
    texts = list(ElementTree.fromstring(still.picture(frame)).itertext())
    for words in ("rest of this kernel 1.0 GiB", "others 30.0 GiB", "free 19.0 GiB", "stale"):
        assert sum(words in text for text in texts) == 8
    assert max(map(len, texts[:-1])) < 62


def test_outlines():
    found = [Step(0, 2, 50), Step(2, 3, 100), Step(5, 6, 100)]
    assert outlines(found, 100) == (
        "M0 200V100H2V0H3V200M5 200V0H6V200",
        "M0 100H2V0H3M5 0H6",
    )
    assert outlines([], 100) == ("", "")


def test_crowded_cells_share_a_mark():
    cells = [CellRun(1, 0, 0.1), CellRun(2, 0.2, 0.3, failed=True), CellRun(3, 30)]
    found = marks(cells, Window(0, 60, 60), 20)
    assert [(mark.label, mark.left, mark.right, mark.failed) for mark in found] == [
        ("[1–2]", 0, 1, True),
        ("[3]", 30, 60, False),
    ]


def test_a_devices_name_stays_text_in_every_drawing():
    history = History()
    for moment in range(5):
        add(history, moment, 3000, None if moment == 2 else 1000)
    frame = frame_at(history, 5, 60)
    assert "<img" not in cards.cards(frame)
    svg = base64.b64decode(
        still.bundle(frame, still.Place("x"))["text/html"].split("base64,")[1].split('"')[0]
    )
    assert "<img src=x onerror" in "".join(ElementTree.fromstring(svg).itertext())
    drawn = figure(history, [GPU.uuid])
    assert drawn._repr_png_().startswith(b"\x89PNG")
    assert {text.get_text() for text in drawn.legends[0].texts} == {
        "this kernel",
        "others",
        "used, by whom is unknown",
        "total",
    }


@pytest.mark.cupy
@pytest.mark.needs("pandas")
def test_history_goes_into_pandas_and_plot_draws_it(kernel, machine):
    gpu = {"utilization": 37, "power_w": 250, "temperature_c": 61}
    gpu["processes"] = [{"pid": 3900101, "mib": 1024}]
    notebook = kernel(machine({"devices": [gpu]}))
    notebook.run("import cupy, json, nbgpu, pandas, sys\n%gpumem track on")
    notebook.run("x = cupy.empty(2**32, 'u1')")
    notebook.run("%gpumem track off")
    notebook.run("table = pandas.DataFrame(json.loads(json.dumps(nbgpu.memory_history())))")
    columns = ["time", "uuid", "label", "cell", "total", "used", "own", "others"]
    assert notebook.value("list(table)") == [*columns, "load", "power", "temperature"]
    assert notebook.value("table.iloc[0, -3:].astype(int).tolist()") == [37, 250, 61]
    assert notebook.value("int(table[table.cell == 3].own.max()) >> 30") == 4
    assert notebook.value("set(table.others.dropna().astype(int))") == {2**30}

    (shown,) = notebook.run("%gpumem plot -v figure").displays
    assert "image/png" in shown
    assert notebook.value("figure.axes[0].get_title('left')").startswith("GPU 0")
    assert notebook.value("int(pandas.Series(figure.axes[1].lines[0].get_ydata()).max())") == 37
    assert not notebook.value("'matplotlib.pyplot' in sys.modules")


def test_a_child_forked_while_the_history_is_locked_can_use_it(script):
    code = """
        import os, signal, nbgpu
        from nbgpu.monitor.history import HISTORY
        with HISTORY._lock:
            if (child := os.fork()) == 0:
                signal.alarm(60)
                nbgpu.memory_usage()
                os._exit(len(nbgpu.memory_history()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert script(code).strip() == "1"
