"""The two renderers of blocks, which show every result."""

import re
import shutil
from dataclasses import dataclass
from html.parser import HTMLParser

import numpy as np
import pytest
from wcwidth import wcswidth

from nbgpu.binding.device import Device
from nbgpu.binding.inventory import Survey
from nbgpu.hardware.gpu import Process
from nbgpu.report import blocks as b
from nbgpu.report import charts, html, text
from nbgpu.result import Result, layout
from nbgpu.units import format_size, quoted

KERNEL = b.Kind("kernel", b.BLUE)
HOSTILE = "<img src=x>\"'$a$ \\(b\\)\x1b[2J"
SOURCE = "loss = torch.nn.functional.cross_entropy(model(batch), labels, reduction='mean')"


@dataclass(frozen=True)
class Shown(Result):
    _view = "blocks"

    blocks: tuple


layout.register(Shown, lambda shown: shown.blocks)


class Parsed(HTMLParser):
    def __init__(self, *blocks):
        super().__init__()
        self.tags, self.nodes = set(), []
        self.feed(html.render(blocks))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.nodes.append(data)


def spans(starts, length, name="gemm"):
    starts = np.array(starts, float)
    return b.Spans(starts, starts + length, np.zeros(len(starts), int), [(name, KERNEL)])


def chart(values, **options):
    return b.Chart("Memory", values, format_size, **options)


def everything(words):
    row = [words, b.Code(words), b.Badge(words, b.RED), b.Bar([(0.5, b.RED)], words)]
    return (
        b.Paragraph(words, b.Strong(words), b.Muted(words), quoted(words)),
        b.Heading(words),
        b.Numbered([(words, words)]),
        b.Fold(words, [b.Table([words] * 4, [row, row], shown=1, more=words, caption=words)]),
        b.Chart(
            words,
            [1, 2],
            format_size,
            ticks=[words],
            mark=b.Mark(1, 1, words),
            limit=(3, words),
            tip=lambda _: words,
        ),
        b.Timeline([b.Lane(words, spans([0], 1, words))], 1),
    )


def test_a_report_in_text():
    rows = [[str(n), b.Bar([(n / 10, b.SKY)]), b.Code("x" * n)] for n in (10, 2, 1)]
    table = b.Table(["line", "", "source"], rows, right=[0], shown=2, caption="By line.")
    lead = b.Paragraph(b.Bar([(1, b.SKY)]), b.Strong("4 ms"), "in all", b.Muted(""))
    inner = Shown((b.Heading("Lines"), table))
    assert str(Shown((lead, b.Numbered([("It waited.", "Set `workers`.")]), inner))) == (
        "4 ms in all\n"
        "  1. It waited.\n"
        "     Set `workers`.\n"
        "\n"
        "Lines\n"
        "line  source\n"
        "  10  xxxxxxxxxx\n"
        "   2  xx\n"
        "1 more\n"
        "By line."
    )


def test_html_folds_the_rows_that_text_leaves_out():
    table = b.Table(["name"], [["first"], ["second"]], shown=1)
    shown, folded = html.render([table]).split("<details>")
    assert "first" in shown and "second" not in shown
    assert "1 more</summary>" in folded and "second" in folded


def test_what_is_empty_is_left_out():
    empty = [b.Paragraph(""), b.Numbered([]), b.Table(["a"], []), chart([]), b.Timeline([], 0)]
    empty.append(b.Fold("More", list(empty)))
    assert text.render(empty) == ""
    assert html.render(empty) == html.render([])


def test_wide_characters_align():
    names = ["模型", "ascii", "e\u0301", "🙂"]
    lines = text.render([b.Table((), [[name, "1"] for name in names])]).splitlines()
    assert list(map(wcswidth, lines)) == [8] * 4
    timeline = b.Timeline([b.Lane(name, spans([0], 1)) for name in names], 1)
    assert len(set(map(wcswidth, text.render([timeline]).splitlines()[:4]))) == 1


def test_outside_text_stays_text():
    found = Parsed(*everything(HOSTILE))
    assert found.tags == Parsed(*everything("harmless")).tags
    assert not [node for node in found.nodes if re.search(r"\$.*\$|\\\(|\x1b", node)]
    assert "\x1b" not in text.render(everything(HOSTILE))


@pytest.mark.parametrize("code", ["f(x)", "`a`", "a `` b ` c", "$HOME"])
def test_code_keeps_its_backticks(code):
    assert "".join(Parsed(b.Paragraph(f"At {quoted(code)}, `x`.")).nodes) == f"At {code}, x."
    assert "".join(Parsed(b.Table((), [[code]])).nodes) == code


def test_a_spike_survives_among_a_million_points():
    values = np.ones(1_000_000)
    values[250_001] = 4096
    spike = chart(values, mark=b.Mark(250_001, 250_001, "peak"), tip=str)
    title, sparks, mark = text.render([spike]).splitlines()
    assert title == "Memory (0 to 4.0 KiB)"
    assert sparks == "▁" * 16 + "█" + "▁" * 47 and mark == "peak ^".rjust(17)
    assert "<title>4.0 KiB  250001</title>" in html.render([spike])


def test_a_picture_carries_its_text_form_for_a_notebook_that_is_not_trusted():
    shown = html.render([chart([0, 7], ticks=["step 1", "2"])])
    description, drawing = re.search("<desc><pre.*?>(.*)</pre></desc>(.*)</svg>", shown).groups()
    assert description == "Memory (step 1 to 2; 0 to 7 B)<br>▁█"
    assert re.fullmatch('<a style="font-size:0px.*</a>', drawing)


def test_a_column_is_paler_above_its_lowest_point():
    drawn = html.render([chart([4, 2], low=[1, 2])])
    solid, pale = re.findall('<path d="(.*?)"', drawn)
    assert (solid, pale) == ("M0 96V72h1V96zM1 96V48h1V96z", "M0 72V0h1V72z")


@pytest.mark.parametrize("values", [[0], [0, 0, 0], [-1, 1]])
def test_a_flat_chart_draws_only_numbers(values):
    nothing = b.Timeline([b.Lane("host", spans([0], 0), spans([], 0))], 0)
    assert not re.search(r"nan|inf", html.render([chart(values, bars=True), nothing]))


def test_overlapping_spans_count_once():
    overlapping = spans([0, 1, 2, 8], np.array([4, 1, 3, 1]))
    assert charts.covered(overlapping, np.array([0, 3, 6, 10])).tolist() == [3, 2, 1]


def test_a_long_span_keeps_its_bar_among_many_short_ones():
    starts = np.append(np.linspace(0, 0.49, 50_000), 0.5)
    lane = b.Lane("stream", spans(starts, np.append(np.full(50_000, 1e-6), 0.5)))
    *merged, long = re.findall("<title>(.*?)<", html.render([b.Timeline([lane], 1)]))
    assert long == "gemm · 500 ms at 500 ms"
    assert all(re.search(r"others: 1,02[01] in .* 10% full", tip) for tip in merged[:-1])
    assert 40 < len(merged) < 60


@pytest.mark.parametrize("count", [1_000, 200_000])
def test_the_size_does_not_grow_with_the_run(count):
    values = np.random.default_rng(0).random(count)
    lanes = [b.Lane(f"stream {n}", spans(np.sort(values), 0.3 * n)) for n in range(3)]
    table = b.Table(["line", "source"], [["1", b.Code(SOURCE * 9)]] * count, shown=8)
    blocks = [chart(values, tip=str), b.Timeline(lanes, 2), table, b.Paragraph("x" * count)]
    assert len(html.render(blocks)) < 150_000 and len(text.render(blocks)) < 4_000


def crowded_gpu():
    users = (Process(3900100 + n, "compute", 3 << 30, "python3.12", f"user-{n}") for n in range(7))
    figures = {"memory_total": 80 << 30, "memory_used": 21 << 30, "utilization": 100}
    device = Device(0, "GPU-0", "NVIDIA A100-SXM4-80GB", processes=tuple(users), **figures)
    return Survey((device,), on_cpu=False)


@pytest.mark.browser
def test_a_saved_page_is_readable_at_450_pixels_and_needs_no_network():
    from playwright.sync_api import sync_playwright

    row = ["train.py:31", "1,200", "12.3 ms", "427 ms", b.Bar([(0.5, b.SKY)]), b.Code(SOURCE)]
    table = b.Table(["line", "hits", "host", "device", "", "source"], [row], right=range(4))
    peak = chart([1, 2, 3] * 50, mark=b.Mark(149, 149, "peak 3.2 GiB at line 12 of forward()"))
    timeline = b.Timeline([b.Lane("stream 7", spans([0, 0.5], 0.4))], 1)
    shown = html.page((table, peak, timeline, crowded_gpu()))
    boxes = "all => all.map(each => each.getBoundingClientRect().toJSON())"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.set_content(shown)
        for width in (450, 820):
            page.set_viewport_size({"width": width, "height": 900})
            drawn = page.locator("td, code, g > text").evaluate_all(boxes)
            assert all(box["left"] >= 0 and box["right"] <= width for box in drawn)
            assert min(box["height"] for box in page.locator("text").evaluate_all(boxes)) >= 11
            assert page.locator("td code").bounding_box()["width"] > 300
        assert not requests
