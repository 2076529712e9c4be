"""The panel in real JupyterLab, on the stand-in driver, with real CuPy allocating."""

import shutil

import pytest

pytestmark = [pytest.mark.browser, pytest.mark.cupy]

HOSTILE = "<img src=x onerror=window.hacked=1>"
MACHINE = {"devices": [{"processes": [{"pid": 3900101, "mib": 70000, "name": HOSTILE}]}, {}]}
CELLS = [
    "%load_ext nbgpu\n%gpumem",
    """\
import cupy, os
weights = cupy.empty(10 << 30, "u1")
while not os.path.exists("go"):
    pass
cupy.empty(5 << 30, "u1");""",
    "%gputime --name warm-up weights.fill(0)",
    "more = cupy.empty(20 << 30, 'u1')",
]


def test_the_panel_lives_and_its_buttons_work(lab, machine):
    from playwright.sync_api import expect

    lab = lab(machine(MACHINE))
    lab.open("live.ipynb", CELLS)
    page = lab.page
    panel, picture = page.locator(".nbgpu-panel"), page.get_by_alt_text("Memory over time")
    memory = panel.locator(".ng-cards")

    def show(tab):
        panel.get_by_role("tab", name=tab).click()

    def press(button):
        panel.get_by_role("button", name=button).click()

    lab.run(0)
    expect(panel.locator(".ng-card")).to_have_count(2)
    expect(picture).to_be_hidden()

    show("Devices")
    expect(panel).to_contain_text(HOSTILE[:30])
    assert panel.locator("img").count() == 0 and page.evaluate("window.hacked") is None
    press("Bind")
    expect(panel).to_contain_text("GPU 1 is cuda:0")
    press("Release")
    expect(panel).to_contain_text("Released")
    expect(panel.locator(".ng-card")).to_have_count(2)
    press("Bind")
    expect(panel.locator(".ng-card")).to_have_count(1)

    # The cell spins until it is told to go on, so all of this happens while the kernel is busy.
    show("Memory")
    lab.start(1)
    expect(memory.locator(".ng-keys")).to_contain_text("this kernel 10.4 GiB")
    expect(memory.locator(".ng-cells")).to_contain_text("[2]")
    plot = memory.locator(".ng-plot").bounding_box()
    page.mouse.move(plot["x"] + plot["width"] - 3, plot["y"] + 50)
    expect(memory.locator("u:visible")).to_contain_text("this kernel 10.4 GiB")
    (lab.folder / "go").touch()
    lab.finish()
    expect(memory).to_contain_text("cached 5.0 GiB")

    show("Variables")
    expect(panel.get_by_role("row").filter(has_text="weights")).to_contain_text("10.0 GiB")
    press("Free")
    expect(panel).to_contain_text("Returned 5.0 GiB")
    expect(memory).to_contain_text("cached 0 B")

    lab.run(2)
    show("Timings")
    expect(panel).to_contain_text("warm-up")

    show("Memory")
    panel.get_by_role("combobox").select_option(label="Last 1 h")
    expect(memory).to_contain_text("−30 min")
    press("Pause")
    expect(panel).to_contain_text("Paused")
    lab.run(3)
    expect(memory).to_contain_text("in use 10.0 GiB")
    press("Resume")
    expect(memory).to_contain_text("in use 30.0 GiB")

    page.set_viewport_size({"width": 700, "height": 1000})
    page.wait_for_function(
        "() => { const p = document.querySelector('.nbgpu-panel .widget-tab-contents');"
        " return p.clientWidth < 400 && p.scrollWidth <= p.clientWidth }"
    )

    lab.command("docmanager:save")
    shutil.copy(lab.folder / "live.ipynb", lab.folder / "reopened.ipynb")
    lab.open("reopened.ipynb")
    expect(picture).to_be_visible()
    assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    expect(page.get_by_text("model not found")).to_be_attached()
    expect(page.get_by_text("model not found")).to_be_hidden()
