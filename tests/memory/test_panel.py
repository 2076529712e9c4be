"""The panel as the kernel sees it: threads, driver calls, and what is sent to the front end."""

import base64
import queue
import re
import time

import pytest

from nbgpu.units import GIB

WIDGET = "application/vnd.jupyter.widget-view+json"
UPDATE = "update_display_data"
THREADS = "sorted(t.name for t in __import__('threading').enumerate() if 'nbgpu' in t.name)"
PANEL = "get_ipython().magics_manager.registry['GpuMemMagic']._watching._panel"


def text_of(html):
    return " ".join(re.sub(r"<u .*?</u>|<[^>]*>", " ", html, flags=re.S).split())


def shown(notebook):
    """Return the Memory tab's text, without running a cell, which would refresh it."""
    return text_of(notebook.value(f"{PANEL}._cards.value"))


def picture(html):
    return base64.b64decode(re.findall('base64,([^"]*)', html)[-1]).decode()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def frames(reply):
    states = [m["content"].get("data", {}).get("state", {}) for m in reply.messages]
    return [state["value"] for state in states if "ng-cards" in str(state.get("value"))]


@pytest.fixture
def live(kernel):
    def start(machine=None):
        notebook = kernel(machine)
        notebook.run("import nbgpu, time\n%gpumem")
        return notebook

    return start


def test_with_no_gpu_it_shows_the_host(live):
    notebook = live()
    pattern = r"CPU Host RAM.* load \d+% .* this kernel [\d.]+ MiB others"
    eventually(lambda: re.match(pattern, shown(notebook)))


def test_one_panel_however_often_it_is_shown(kernel):
    notebook = kernel()
    first = notebook.run("%gpumem").displays[0][WIDGET]
    for _ in range(3):
        assert notebook.run("%gpumem").displays[0][WIDGET] == first
    assert notebook.value(THREADS).count("nbgpu-panel") == 1


def test_stop_leaves_a_picture_and_no_thread_or_widget_and_it_can_start_again(live):
    notebook = live()
    reply = notebook.run("%gpumem stop")
    assert "<img" in reply.html and not any(WIDGET in bundle for bundle in reply.displays)
    assert notebook.value(THREADS) == []
    notebook.run("import gc, ipywidgets")
    widgets = "[o for o in gc.get_objects() if issubclass(type(o), ipywidgets.Widget)]"
    assert notebook.value(f"[str(type(widget)) for widget in {widgets} if widget.comm]") == []
    assert "not running" in notebook.run("%gpumem stop").text
    notebook.run("%gpumem")
    assert "Host RAM" in shown(notebook)


def test_a_burst_of_cells_is_drawn_when_a_figure_changes_and_always_on_colab(live, machine):
    def refreshed(cell):
        reply = notebook.run(cell)
        assert not reply.stderr
        return bool(frames(reply)) and "data:image/svg+xml" in reply.html

    single = machine("single")
    notebook = live(single)
    notebook.run("import sys; from nbgpu.report.panel import widgets; widgets._BURST_SHARE = 1e-12")
    # The panel's thread may draw "Cell running" during a cell, which then needs a refresh.
    assert not all(refreshed("pass") for _ in range(10))
    for mib in (1024, 2048, 3072):
        change = f"update(0, processes=[dict(pid=3900101, mib={mib})])"
        assert refreshed(f"import standin; standin.Machine.attach().{change}")
    notebook.run("sys.modules['google.colab'] = sys")
    assert all(refreshed("pass") for _ in range(10))


def test_a_burst_of_cells_keeps_its_charts_until_the_thread_catches_up(live, machine):
    notebook = live(machine("single"))
    notebook.run(f"""
        import standin
        from nbgpu.report.panel import widgets
        widgets._BURST_SHARE = 1e-12  # as if the cells below took no time
        {PANEL}._keep_up = lambda: None
    """)
    for gib in range(1, 6):
        reply = notebook.run(f"standin.Machine.attach().update(0, other_used_mib={gib} << 10)")
        assert f"{gib}.0 GiB used" in reply.text and "64.0 MiB (total" in picture(reply.html)
    notebook.client.execute(f"del {PANEL}._keep_up", silent=True)
    while (message := notebook.client.get_iopub_msg(timeout=60))["msg_type"] != UPDATE:
        pass
    assert "6.0 GiB (total" in picture(message["content"]["data"]["text/html"])


def test_a_change_that_only_the_live_panel_has_shown_is_saved_by_the_next_cell(live, machine):
    single = machine("single")
    notebook = live(single)
    notebook.run("from nbgpu.report.panel import widgets; widgets._BURST_SHARE = 1e-12")
    eventually(lambda: not notebook.value(f"{PANEL}._charts_behind"))
    single.update(0, other_used_mib=2048)
    eventually(lambda: "others 2.0 GiB" in shown(notebook))
    assert "2.0 GiB used" in notebook.run("pass").text


def test_at_rest_it_sends_nothing_and_asks_the_driver_nothing_until_a_cell_runs(live, machine):
    single = machine("single")
    notebook = live(single)
    notebook.run("%config GpuMemMagic.rest_after = 0.5")
    eventually(lambda: notebook.value(f"'ng-resting' in {PANEL}.widget._dom_classes"))
    notebook.finish(notebook.client.execute("", silent=True))  # takes the messages so far
    calls = single.calls(notebook.pid)
    with pytest.raises(queue.Empty):
        notebook.client.get_iopub_msg(timeout=3)
    assert single.calls(notebook.pid) == calls
    assert "resting until" in notebook.value(f"[{PANEL}.redraw(), {PANEL}._status.value][1]")
    notebook.run("%config GpuMemMagic.rest_after = 600")
    single.update(0, processes=[{"pid": 3900101, "mib": 2048}])
    eventually(lambda: "others 2.0 GiB" in shown(notebook))
    tracks = "nbgpu.monitor.history.HISTORY.tracks().values()"
    assert notebook.value(f"all(track.gaps for track in {tracks})"), (
        "the rest is a gap in the record"
    )


def test_run_all_on_eight_gpus_asks_little_and_misses_no_change(live, machine):
    server = machine("server8")
    notebook = live(server)
    notebook.run("""
        import standin
        from nbgpu.monitor import sources
        sources._REUSED_S = 1e9  # as if the cells below took no time
        %gpumem track on
    """)
    before = server.calls(notebook.pid)
    for _ in range(20):
        notebook.run("pass")
    calls = server.calls(notebook.pid) - before
    # Each cell has three readings of each GPU. The Devices tab lists processes now and then.
    assert calls["nvmlDeviceGetMemoryInfo"] >= 20 * 3 * 8
    assert calls["nvmlDeviceGetComputeRunningProcesses"] < 20 * 8
    reply = notebook.run("standin.Machine.attach().update(3, other_used_mib=7 << 10)")
    assert "GPU 3 (NVIDIA A100-SXM4-80GB): 7.0 GiB used" in reply.text


def test_with_tracking_too_each_cell_is_marked_once(live):
    notebook = live()
    notebook.run("from nbgpu.monitor.history import HISTORY\n%gpumem track on")
    notebook.fail("1 / 0")
    notebook.run("%gpumem stop")
    notebook.run("pass")
    cells = notebook.value("[(cell.number, cell.failed) for cell in HISTORY.cells()]")
    assert cells == [(2, False), (3, False), (4, True), (5, False), (6, False)]


def test_it_follows_a_binding(live, machine):
    notebook = live(machine("server8"))
    assert shown(notebook).count("GPU ") == 8
    notebook.run("%gpu 6")
    assert shown(notebook).startswith("GPU 6 bound") and shown(notebook).count("GPU ") == 1


@pytest.mark.cupy
def test_it_splits_the_memory_and_the_sampler_makes_no_cuda_call(live, machine):
    shared = machine({"devices": [{"processes": [{"pid": 3900101, "mib": 10240}]}]})
    notebook = live(shared)
    notebook.run("import cupy; x = cupy.empty(2**31, 'u1'); cupy.empty(2**30, 'u1');")
    assert "in use 2.0 GiB cached 1.0 GiB rest of this kernel 416 MiB others 10.0 GiB" in shown(
        notebook
    )
    before = shared.calls(notebook.pid)
    shared.update(0, processes=[{"pid": 3900101, "mib": 20480}])
    eventually(lambda: "others 20.0 GiB" in shown(notebook))
    assert all(name.startswith("nvml") for name in shared.calls(notebook.pid) - before)


@pytest.mark.cupy
def test_in_a_container_our_memory_is_never_called_others(live, machine):
    notebook = live(machine({"pid_offset": 5000000, "devices": [{}]}))
    notebook.run("import cupy; x = cupy.empty(2**32, 'u1'); time.sleep(1.5)")
    records = notebook.value("nbgpu.memory_history()")
    assert {record["own"] for record in records if record["used"] > GIB} == {None}
    assert "in use 4.0 GiB cached 0 B others and overhead" in shown(notebook)


def test_growth_that_proves_to_be_others_is_put_right(live, machine):
    notebook = live(machine("single"))
    notebook.run("""
        import ctypes, standin
        ctypes.CDLL("libcuda.so.1")  # without it, the growth could not be a context of ours
        standin.Machine.attach().update(0, processes=[{"pid": 3900101, "mib": 4096}])
        while nbgpu.memory_history()[-1]["own"] is not None:
            time.sleep(0.05)
    """)
    records = notebook.value("nbgpu.memory_history()")
    assert {record["own"] for record in records} == {0}


@pytest.mark.parametrize("fault", [{"error": "GpuIsLost"}, {"delay_ms": 8000}])
def test_a_lost_or_slow_gpu_goes_stale_alone_and_recovers(live, machine, fault):
    pair = machine({"devices": [{}, {}]})
    notebook = live(pair)
    pair.update(faults=[{"call": "nvmlDevice*", "device": 0, **fault}])
    eventually(lambda: re.search(r"stale, last read at \d\d:\d\d:\d\d", shown(notebook)))
    pair.update(1, processes=[{"pid": 3900101, "mib": 2048}])
    reply = notebook.run("pass")
    assert not (reply.stdout or reply.stderr)
    eventually(lambda: "others 2.0 GiB" in shown(notebook))
    assert shown(notebook).count("stale") == 1
    pair.update(faults=[])
    eventually(lambda: "stale" not in shown(notebook))


@pytest.mark.cupy
def test_a_sticky_cuda_error_adds_no_noise_to_any_cell(live, machine):
    single = machine("single")
    notebook = live(single)
    notebook.run("import cupy; x = cupy.empty(2**30, 'u1')\n%gpumem track on")
    single.poison(notebook.pid)
    for cell in ("pass", "%gpumem vars", "%gpumem free"):
        reply = notebook.run(cell)
        assert not (reply.stdout or reply.stderr or reply.traceback), cell
    assert shown(notebook).startswith("GPU 0")


def test_a_driver_that_is_broken_at_first_is_named_and_tried_again(live, machine):
    broken = machine("broken-driver")
    notebook = live(broken)
    assert "The NVIDIA driver is not working" in shown(notebook)
    broken.update(faults=[])
    eventually(lambda: shown(notebook).startswith("GPU 0"))


def test_it_stays_out_of_a_measurement(live, machine):
    notebook = live(machine("single"))
    notebook.run("""
        def since(moment):
            return sum(record["time"] > moment for record in nbgpu.memory_history())
        began = time.time()
        while since(began) < 2:
            time.sleep(0.05)
    """)
    notebook.run("%%gputime\nbegan = time.time(); time.sleep(3); inside = since(began)")
    assert notebook.value("inside") <= 1, "only a reading that was under way may arrive"


def test_a_timing_that_ends_a_rest_never_calls_the_old_figures_live(live):
    notebook = live()
    notebook.run("%config GpuMemMagic.rest_after = 0")
    eventually(lambda: notebook.value(f"'ng-resting' in {PANEL}.widget._dom_classes"))
    notebook.value(f"setattr({PANEL}, '_keep_up', lambda: None)")  # the timing comes first
    notebook.value(f"setattr({PANEL}, '_read_at', time.time() - 3600)")
    sent = map(str, notebook.run("%%gputime\npass").messages)
    (status,) = [message for message in sent if "resting during a timing" in message]
    assert "transition:--ng-seen 0s 0s" in status


def test_the_bind_button_obeys_the_sites_defaults(live, machine):
    notebook = live(machine("single"))
    notebook.run("%config GpuMagic.defaults = '--min-free 100GB --wait'")
    notebook.run(f"tab = {PANEL}._devices.widget; tab.children[1].children[1].value = True")
    assert "Try a smaller" in notebook.value("tab.children[2].value")
    assert "bound" not in shown(notebook)
    notebook.run("pick, bind, _ = tab.children[1].children; pick.value = 'cpu'; bind.value = True")
    assert shown(notebook).startswith("CPU")


def test_a_click_during_a_cell_waits_for_its_end(live):
    notebook = live()
    notebook.run("'an output'")
    notebook.run(f"""
        {PANEL}._variables.widget.children[1].children[0].value = True
        during = len(Out)
    """)
    assert notebook.value("during, len(Out)") == (1, 0)


@pytest.mark.needs("nbclient", "nbconvert")
def test_an_executed_notebook_exports_with_one_picture(script):
    text = script("""
        import nbclient, nbconvert, nbformat
        cells = map(nbformat.v4.new_code_cell, ["%load_ext nbgpu\\n%gpumem", "1 + 1"])
        notebook = nbformat.v4.new_notebook(cells=list(cells))
        nbclient.execute(notebook, store_widget_state=False)
        for exporter in (nbconvert.HTMLExporter, nbconvert.MarkdownExporter):
            print(exporter().from_notebook_node(notebook)[0].count('alt="Memory over time"'))
    """)
    assert text.split() == ["1", "1"]
