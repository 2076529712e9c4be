"""A comparison as a picture. It is drawn without pyplot, whose state belongs to the user."""

import io
import warnings
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from nbgpu.errors import UsageError
from nbgpu.record import files
from nbgpu.report.blocks import GREY, RED
from nbgpu.report.comparison import names, verdicts
from nbgpu.runs.comparison import Comparison
from nbgpu.timing.values import quartiles
from nbgpu.units import format_duration

WIDTH_PX = 700
_NAME_WIDTH = 28
_LOG_SCALE_RATIO = 30  # beyond this the quickest would be lost against a linear axis
_OUTLIER_RATIO = 1.6  # to the largest upper quartile; slower samples are drawn at the edge
_MOST_DOTS = 200
_EITHER_THEME = "#7d7d7d"  # about 4:1 against both white and a dark theme's background
_FORMATS = ("pdf", "svg", "png", "eps", "jpg")


def _draw(comparison: Comparison) -> Figure:
    times, labels = comparison.times, names(comparison, _NAME_WIDTH)
    figure = Figure(figsize=(WIDTH_PX / 100, 0.8 + 0.36 * len(labels)), layout="constrained")
    axes = figure.subplots()
    all_samples = [time.samples or (time.median,) for time in times]
    totals = [time.median for time in times]
    # With few samples one outlier moves a quartile too.
    reach = max(min(quartiles(s)[1], 2 * t) for s, t in zip(all_samples, totals, strict=True))
    edge = min(max(map(max, all_samples)), _OUTLIER_RATIO * reach)
    for row, samples in enumerate(all_samples):
        inside = [sample for sample in samples if sample <= edge]
        dots = inside[:: len(inside) // _MOST_DOTS + 1]
        colour = "#2b8fd0" if row else GREY
        axes.plot(dots, [row] * len(dots), ".", color=colour, alpha=0.45, markersize=6)
        lower, upper = (min(quartile, edge) for quartile in quartiles(samples))
        axes.hlines(row, lower, upper, color=colour, alpha=0.35, linewidth=12)
        axes.plot(totals[row], row, "|", color=colour, markersize=18, markeredgewidth=2)
        if len(inside) < len(samples):
            axes.plot(edge, row, ">", color=RED, markersize=5)
            words = f"{len(samples) - len(inside)} up to {format_duration(max(samples))}"
            place = {"xytext": (4, 5), "textcoords": "offset points"}
            axes.annotate(words, (edge, row), ha="right", size=7, **place)  # type: ignore[arg-type]

    if max(totals) > _LOG_SCALE_RATIO * min(totals) > 0:
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, 1.08 * edge or 1)
        axes.locator_params(axis="x", nbins=5)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_duration(seconds)))
    unit = "step" if comparison.per_step else "run"
    axes.set_xlabel(f"time of one {unit} (line: median, band: IQR, dots: samples)")
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_yticks(range(len(labels)), labels)
    results = axes.secondary_yaxis("right")
    pairs = zip(totals, verdicts(comparison), strict=True)
    outcomes = [f"{format_duration(total)}, {words}" for total, words in pairs]
    results.set_yticks(range(len(labels)), outcomes + ["failed"] * len(comparison.failed))
    for side in (axes, results):
        side.tick_params(axis="y", length=0)
        side.spines[["left", "right", "top"]].set_visible(False)
    axes.grid(axis="x", color=GREY, alpha=0.25)
    return figure


def _render(comparison: Comparison, ink: str, **options: Any) -> bytes:
    image = io.BytesIO()
    inked = ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color")
    style: Any = {"font.size": 9, "text.parse_math": False, "pdf.fonttype": 42}
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(style | dict.fromkeys(inked, ink))
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table spells such names out
        _draw(comparison).savefig(image, **options)
    return image.getvalue()


def png(comparison: Comparison) -> bytes:
    """Return the plot for a notebook: on no background, and at twice WIDTH_PX for dense screens."""
    return _render(comparison, _EITHER_THEME, format="png", dpi=200, transparent=True)


def save(comparison: Comparison, path: files.PathLike) -> None:
    if (kind := Path(path).suffix[1:].lower()) not in _FORMATS:
        raise UsageError(f"Give a name that ends in .{', .'.join(_FORMATS)} or .html, not {path}.")
    with files.replacing(path) as out:
        out.write(_render(comparison, "black", format=kind, dpi=300))
