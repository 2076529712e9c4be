"""Named timings as a picture. It is drawn without pyplot, whose state belongs to the user."""

import io
import warnings

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from nbgpu.timing.compare import Comparison
from nbgpu.timing.values import quartiles
from nbgpu.units import format_duration
from nbgpu.views import markup
from nbgpu.views.comparison import NAME_WIDTH, verdicts

WIDTH_PX = 700
_LOG_SCALE_RATIO = 30  # beyond this the quickest would be lost against a linear axis
_MOST_DOTS = 200


def _draw(comparison: Comparison) -> Figure:
    timings = comparison.timings
    rows = range(len(timings))
    figure = Figure(figsize=(WIDTH_PX / 100, 0.8 + 0.36 * len(timings)), layout="constrained")
    axes = figure.subplots()
    for row, timing in enumerate(timings):
        samples = timing.samples or (timing.total,)
        dots = samples[:: len(samples) // _MOST_DOTS + 1]
        colour = markup.BLUE if row else markup.GREY
        axes.plot(dots, [row] * len(dots), ".", color=colour, alpha=0.45, markersize=6)
        axes.hlines(row, *quartiles(samples), color=colour, alpha=0.35, linewidth=12)
        axes.plot(timing.total, row, "|", color=colour, markersize=18, markeredgewidth=2)

    totals = [timing.total for timing in timings]
    if max(totals) > _LOG_SCALE_RATIO * min(totals) > 0:
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, 1.08 * axes.dataLim.x1 or 1)
        axes.locator_params(axis="x", nbins=6)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_duration(seconds)))
    axes.set_xlabel("time of one run (line: median, band: IQR, dots: samples)")
    axes.set_ylim(len(timings) - 0.5, -0.5)
    axes.set_yticks(rows, [markup.plain(timing.name, NAME_WIDTH // 2) for timing in timings])
    results = axes.secondary_yaxis("right")
    pairs = zip(totals, verdicts(comparison), strict=True)
    results.set_yticks(rows, [f"{format_duration(total)}, {words}" for total, words in pairs])
    for side in (axes, results):
        side.tick_params(axis="y", length=0)
        side.spines[["left", "right", "top"]].set_visible(False)
    axes.grid(axis="x", alpha=0.25)
    return figure


def png(comparison: Comparison) -> bytes:
    """Return the plot at twice WIDTH_PX, for dense screens."""
    image = io.BytesIO()
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({"font.size": 9, "text.parse_math": False})
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table spells such names out
        _draw(comparison).savefig(image, format="png", dpi=200)
    return image.getvalue()
