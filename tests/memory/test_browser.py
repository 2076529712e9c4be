"""The panel in real JupyterLab, on the stand-in driver, with real CuPy allocating."""

import base64
import json
import re
import subprocess
import sys
import time

import psutil
import pytest

pytestmark = [pytest.mark.browser, pytest.mark.cupy]

HOSTILE = "<img src=x onerror=window.hacked=1>"
DATE = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
START = """\
%load_ext nbgpu
import cupy, os, threading, time
open("pid", "w").write(str(os.getpid()))
def take(gib):
    return cupy.empty(gib << 30, "u1")
def wait():
    while not os.path.exists("go"):
        time.sleep(0.01)
    os.remove("go")
%gpumem"""


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


def begin(lab, *cells, kernel="python3"):
    """Open a notebook and start its panel. `cells` are numbered from 1."""
    lab.open(name := lab.write([START, *cells], kernel))
    lab.run(0)
    expect(lab.panel.locator(".ng-fresh")).to_be_visible()
    return name


def go(lab):
    """Let the kernel's `wait` return."""
    (lab.folder / "go").touch()


def process(lab):
    return psutil.Process(int((lab.folder / "pid").read_text()))


def show(lab, tab):
    lab.panel.locator(".ng-tabs").get_by_role("button", name=tab).click()


def press(lab, button):
    lab.panel.get_by_role("button", name=button).click()


def table(lab):
    return lab.panel.locator(".ng-table:visible")


def end_of_chart(lab):
    """Find and measure it in one step, since each refresh replaces the chart."""
    box = lab.panel.evaluate("p => p.querySelector('.ng-plot').getBoundingClientRect().toJSON()")
    return box["right"] - 3, box["top"] + 50


def reload(lab, name, idle=True):
    lab.command("docmanager:save")
    lab.load()
    lab.open(name) if idle else lab.command("docmanager:open", path=name)


def svg_of(picture):
    return base64.b64decode(picture.get_attribute("src").partition(",")[2]).decode()


def wait_for_picture(lab, words):
    lab.page.wait_for_function(
        """words => atob(document.querySelector("img[alt='Memory over time']").src.split(",")[1])
            .includes(words)""",
        arg=words,
    )


def expect_not_live(lab, reason=""):
    old = lab.panel.locator(".ng-old")
    expect(old).to_contain_text(re.compile(f"Not live · read at {DATE}.*{reason}"))
    expect(old).to_be_visible()
    expect(lab.panel.locator(".ng-fresh")).to_be_hidden()


def drawn_by_css(locator, place):
    """Return the text of each visible ::before or ::after."""
    return locator.evaluate_all(
        """(elements, place) => elements.map(element => getComputedStyle(element, place))
            .filter(style => style.display != "none" && style.content != "none")
            .map(style => style.content)""",
        place,
    )


def test_it_lives_during_a_cell_and_its_controls_work(lab):
    hostile = {"pid": 3900101, "mib": 70000, "name": HOSTILE}
    working = {"utilization": 4, "power_w": 250, "temperature_c": 61}
    lab.machine.update(devices=[{"processes": [hostile]}, working])
    spin = "weights = take(10)\nwhile not os.path.exists('go'):\n    pass\ntake(5);"
    begin(lab, spin, "%gputime --name warm-up weights.fill(0)", "more = take(20)")
    page, panel, memory = lab.page, lab.panel, lab.panel.locator(".ng-cards")
    expect(panel.locator(".ng-card")).to_have_count(2)
    expect(page.get_by_alt_text("Memory over time")).to_be_hidden()

    show(lab, "Devices")
    expect(panel).to_contain_text(HOSTILE[:30])
    assert panel.locator("img").count() == 0 and page.evaluate("window.hacked") is None
    press(lab, "Bind")
    expect(panel).to_contain_text("GPU 1 is cuda:0")
    press(lab, "Release")
    expect(panel).to_contain_text("Released")
    expect(panel.locator(".ng-card")).to_have_count(2)
    press(lab, "Bind")
    expect(panel.locator(".ng-card")).to_have_count(1)

    show(lab, "Memory")
    lab.start(1)
    expect(memory.locator(".ng-keys")).to_contain_text("this kernel 10.4 GiB")
    expect(memory.locator("svg").first).to_contain_text("[2]")
    expect(memory).to_contain_text("12.0 GiB (total 80.0 GiB ↑)")
    page.mouse.move(*end_of_chart(lab))
    expect(memory.locator("u:visible")).to_contain_text("this kernel 10.4 GiB")
    expect(memory.locator("u:visible")).to_contain_text("load 4% · 250 W · 61 °C")
    go(lab)
    lab.finish()
    expect(memory).to_contain_text("cached 5.0 GiB")

    lab.run(2)
    show(lab, "Timings")
    expect(panel).to_contain_text("warm-up")

    show(lab, "Memory")
    panel.get_by_role("combobox").select_option(label="Last 1 h")
    expect(memory).to_contain_text("−30 min")
    press(lab, "Pause")
    expect_not_live(lab, "paused")
    lab.run(3)
    expect(memory).to_contain_text("in use 10.0 GiB")
    press(lab, "Resume")
    expect(memory).to_contain_text("in use 30.0 GiB")

    page.set_viewport_size({"width": 700, "height": 1000})
    page.wait_for_function(
        "() => { const p = document.querySelector('.nbgpu-panel .ng-pages');"
        " return p.clientWidth < 400 && p.scrollWidth <= p.clientWidth }"
    )


@pytest.mark.parametrize("end", ["restart", "kill"])
def test_when_the_kernel_ends_a_dated_picture_stays(lab, end):
    begin(lab, "x = take(50)")
    lab.run(1)
    expect(lab.panel.locator(".ng-figure")).to_contain_text("50.4 GiB")
    if end == "kill":
        process(lab).kill()
        lab.page.get_by_role("dialog").get_by_role("button", name="Ok").click()
    else:
        lab.kernel(end)
    expect_not_live(lab)
    expect(lab.panel.locator(".ng-figure")).to_contain_text("50.4 GiB")
    assert drawn_by_css(lab.page.locator(".jupyter-widgets-disconnected"), "::before") == []

    # Showing it anew, as scrolling or a change of notebook does, must not bring the word back.
    lab.panel.evaluate("p => { p.style.display = 'none'; p.offsetHeight; p.style.display = '' }")
    assert lab.panel.locator(".ng-fresh").is_hidden()


def test_a_kernel_that_falls_silent_is_not_live_until_it_answers(lab):
    begin(lab)
    process(lab).suspend()
    try:
        expect_not_live(lab)
    finally:
        process(lab).resume()
    expect(lab.panel.locator(".ng-fresh")).to_be_visible()


@pytest.mark.needs("nbconvert")
def test_a_notebook_that_nbconvert_executed_is_not_live(lab):
    name = lab.write([START, "x = take(50)"])
    command = [sys.executable, "-m", "nbconvert", "--execute", "--inplace", name]
    subprocess.run(command, env=lab.env, cwd=lab.folder, check=True, capture_output=True)
    trust = [sys.executable, "-c", "from nbformat.sign import main; main()", name]
    signing = lab.env | {"JUPYTER_DATA_DIR": str(lab.folder / "jupyter/data")}
    subprocess.run(trust, env=signing, cwd=lab.folder, check=True, capture_output=True)
    lab.open(name)
    expect(lab.panel.locator(".ng-figure")).to_contain_text("50.4 GiB")
    assert lab.panel.locator(".ng-fresh").is_hidden()
    expect_not_live(lab)
    assert drawn_by_css(lab.page.locator(".jupyter-widgets-disconnected"), "::before") == []


def test_during_a_cell_no_old_search_passes_as_current_and_free_is_queued(lab):
    begin(lab, "weights = take(10)", "more = take(1); take(1); wait()", "x = take(1)", "wait()")
    show(lab, "Variables")
    expect(table(lab)).to_contain_text("No variable was seen")
    show(lab, "Memory")
    lab.run(1)
    lab.start(4)
    expect(lab.panel).to_contain_text("Cell running")
    show(lab, "Variables")
    expect(table(lab)).to_have_text(re.compile(r"^No current search[^.]*\.$"))
    go(lab)
    expect(table(lab)).to_contain_text("weights")
    expect(table(lab)).not_to_contain_text("No current search")

    show(lab, "Memory")
    lab.start(2)
    expect(lab.panel).to_contain_text("Cell running")
    lab.machine.update(0, processes=[{"pid": 3900101, "mib": 30 << 10, "name": "rival"}])
    show(lab, "Devices")
    expect(table(lab)).to_contain_text(
        re.compile(rf"42\.4 / 80.*rival.*this kernel.*Read at {DATE}")
    )
    show(lab, "Variables")
    expect(table(lab)).to_contain_text(re.compile(f"No current search.*weights.*Read at {DATE}"))
    button = lab.panel.get_by_role("button", name="Free")
    button.click()
    expect(button).to_have_accessible_name(re.compile("queued"))
    go(lab)
    expect(table(lab)).to_contain_text("more")
    expect(lab.panel).to_contain_text("Returned 1.0 GiB")
    expect(button).to_have_accessible_name("Free")
    lab.run(3)
    expect(lab.panel).not_to_contain_text("Returned")


def test_a_timing_is_announced_and_leaves_a_gap(lab):
    begin(lab, "x = take(2)", "%%gputime\ny = take(20); wait()")
    lab.run(1)
    lab.start(2)
    expect_not_live(lab, "resting during a timing")
    expect(lab.panel.locator(".ng-figure")).to_contain_text("2.4 GiB")
    go(lab)
    expect(lab.panel.locator(".ng-figure")).to_contain_text("22.4 GiB")
    expect(lab.panel.locator(".ng-fresh")).to_be_visible()
    # Besides the time before the panel began, which starts at the left edge.
    expect(lab.panel.locator('.ng-plot line:not([x1="0.0%"])').first).to_be_attached()


def test_the_saved_picture_is_the_latest_after_a_reload(lab):
    name = begin(lab, "x = take(10)", "x = x, take(20)")
    lab.run(1)
    reload(lab, name)
    expect(lab.panel.locator(".ng-fresh")).to_be_visible()
    lab.run(2, 2)  # the second run clears the output that the first one made
    pictures = lab.page.locator("img[alt='Memory over time']:visible")
    expect(lab.panel).to_contain_text("in use 50.0 GiB")
    expect(pictures).to_have_count(0)
    lab.command("docmanager:save")
    assert "widgets" not in json.loads((lab.folder / name).read_text())["metadata"]
    lab.close_all()
    lab.open(name)
    expect(pictures).to_have_count(1)
    assert pictures.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    svg = svg_of(pictures)
    assert "in use 50.0 GiB" in svg and re.search(f"Not live.*{DATE}", svg)
    expect(lab.page.get_by_text("model not found")).to_be_attached()
    expect(lab.page.get_by_text("model not found")).to_be_hidden()


def test_after_run_all_the_picture_is_the_last_cells_and_the_tabs_survive_a_reload(lab):
    lab.open(name := lab.write(["held = []", START, *["held.append(take(1))"] * 7]))
    lab.command("notebook:run-all-cells")
    expect(lab.panel).to_contain_text("in use 7.0 GiB")
    wait_for_picture(lab, "in use 7.0 GiB")
    reload(lab, name)
    expect(lab.panel.locator(".ng-fresh")).to_be_visible()
    show(lab, "Devices")
    expect(table(lab)).to_contain_text("this kernel")
    expect(lab.panel.locator(".ng-cards")).to_be_hidden()


def test_the_split_adds_up_when_a_thread_frees_memory_between_cells(lab):
    cell = """\
held = [take(30)]
def free():
    wait()
    held.clear()
    cupy.get_default_memory_pool().free_all_blocks()
threading.Thread(target=free, daemon=True).start()"""
    begin(lab, cell)
    lab.run(1)
    keys = lab.panel.locator(".ng-keys")
    expect(keys).to_contain_text(re.compile(r"in use 30\.0 GiB.*in use and cached as of \d\d:"))
    go(lab)
    expect(keys).to_have_text(re.compile(r"^this kernel 416 MiBothers 0 Bfree 78\.8 GiB$"))


def test_devices_says_probably_this_kernel_in_a_container_and_stays_scrolled(lab):
    lab.machine.update(pid_offset=5000000)
    begin(lab, "x = take(4)")
    lab.run(1)
    lab.page.set_viewport_size({"width": 700, "height": 1000})
    show(lab, "Devices")
    expect(table(lab)).to_contain_text("probably this kernel")
    first = table(lab).get_by_role("columnheader").first
    expect(first).to_be_in_viewport()
    table(lab).hover()
    lab.page.mouse.wheel(200, 0)
    expect(first).not_to_be_in_viewport()
    lab.machine.update(0, processes=[{"pid": 3900101, "mib": 1024, "name": "rival"}])
    expect(table(lab)).to_contain_text("rival")
    expect(first).not_to_be_in_viewport()


def test_a_click_anywhere_on_a_resting_panel_wakes_it(lab):
    def click_the_table():
        box = table(lab).bounding_box()
        lab.page.mouse.click(box["x"] + 30, box["y"] + 30)

    begin(lab, "%config GpuMemMagic.rest_after = 0")
    lab.run(1)
    clicks = [
        lambda: lab.page.mouse.click(*end_of_chart(lab)),
        lambda: show(lab, "Devices"),
        click_the_table,
        lambda: show(lab, "Devices"),  # the current tab
    ]
    for gib, click in enumerate(clicks, 2):
        expect_not_live(lab, "resting until you run a cell or click")
        lab.machine.update(0, processes=[{"pid": 3900101, "mib": gib << 10}])
        click()
        expect(lab.panel.locator(".ng-pages > :visible")).to_contain_text(f"{gib}.0 GiB")


def test_a_starved_cell_is_explained_live_after_a_reload_and_after_it_ends(lab):
    name = begin(lab, "x = take(1); wait()")
    lab.start(1)
    expect(lab.panel).to_contain_text("Cell running")
    lab.machine.update(0, utilization=18)
    said = r"Cell \[2\] keeps the GPU 18% busy\. \d+% of its time is in line 8, `?wait"
    expect(lab.panel).to_contain_text(re.compile(said))
    wait_for_picture(lab, "18% busy")

    reload(lab, name, idle=False)
    picture = lab.page.get_by_alt_text("Memory over time")
    expect(picture).to_be_visible()
    assert re.search(f"{said}.*Not live.*{DATE}", svg_of(picture))
    expect(lab.page.get_by_text("Loading widget")).to_be_attached()
    expect(lab.page.get_by_text("Loading widget")).to_be_hidden()
    go(lab)
    expect(lab.panel).to_contain_text("Cell [2] kept the GPU 18% busy")
    expect(picture).to_be_hidden()


def test_the_server_culls_a_forgotten_kernel_once_its_panel_rests(lab):
    begin(lab, "%gpu 0\nx = take(20)\n%config GpuMemMagic.rest_after = 4", kernel="culled")
    kernel, began = process(lab), time.monotonic()
    lab.run(1)
    lab.page.goto("about:blank")  # a kernel with a page open is not culled
    try:
        while kernel.is_running():
            assert time.monotonic() < began + 200, "the panel keeps the kernel alive"
            time.sleep(0.2)
        # The server counts from the panel's last message.
        assert time.monotonic() > began + 4 + lab.CULLED_AFTER_S
    finally:
        lab.load()
    assert "due to" in (lab.folder / "lab.log").read_text().partition("Culling 'idle' kernel")[2]
    take_over = "import nbgpu; nbgpu.bind('auto'); print(nbgpu.memory_usage()[0].used)"
    assert subprocess.check_output([sys.executable, "-c", take_over], env=lab.env).strip() == b"0"
