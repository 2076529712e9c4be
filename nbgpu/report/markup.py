"""The pieces that every view shares. Text from outside passes through `plain` or `escape`."""

import html
from collections.abc import Collection, Iterable, Sequence

from nbgpu.units import plain as plain
from nbgpu.units import plural as plural

# Okabe and Ito's palette, which keeps its contrasts without colour vision and on either theme.
BLUE, SKY, ORANGE, GREEN, RED = "#0072b2", "#56b4e9", "#e69f00", "#009e73", "#d55e00"
GREY, FAINT = "#8a8a8a", "rgba(128,128,128,.22)"
MUTED = "opacity:.7"


class Html(str):
    """Markup that is safe already, so `escape` leaves it alone."""


def escape(text: object) -> Html:
    if isinstance(text, Html):
        return text
    # Notebooks typeset whatever stands between two dollar signs in one text node.
    return Html(html.escape(plain(text)).replace("$", "<span>$</span>"))


def prose(text: str) -> Html:
    """Escape a sentence, and set what stands in backticks as code."""
    parts = map(escape, text.split("`"))
    return Html("".join(f"<code>{p}</code>" if i % 2 else p for i, p in enumerate(parts)))


def muted(text: object) -> Html:
    return Html(f'<span style="{MUTED}">{escape(text)}</span>')


def badge(text: str, colour: str) -> Html:
    """Return a word with a stripe of colour, which only repeats what the word says."""
    return Html(
        f'<span style="border-left:4px solid {colour};padding-left:6px">{escape(text)}</span>'
    )


def block(*lines: str) -> Html:
    """Return lines, escaped unless they are Html, as one quiet paragraph."""
    rows = "".join(f"<div>{escape(line)}</div>" for line in lines if line)
    return Html(f'<div style="line-height:1.55">{rows}</div>')


def bar(parts: Iterable[tuple[float, str]], width: str = "90px") -> Html:
    """Return a bar of (fraction, CSS background) segments on a faint track."""
    segments = "".join(
        f'<span style="width:{100 * min(fraction, 1):.1f}%;background:{paint}"></span>'
        for fraction, paint in parts
        if fraction > 0
    )
    style = f"display:inline-flex;width:{width};height:9px;border-radius:2px;overflow:hidden"
    return Html(f'<span style="{style};background:{FAINT}">{segments}</span>')


def text_bar(fraction: float, cells: int = 10) -> str:
    return ("█" * round(cells * min(fraction, 1))).ljust(cells, "░")


def text_table(rows: Sequence[Sequence[object]], right: Collection[int] = ()) -> str:
    """Align rows, the first being the header. `right` numbers the right-aligned columns."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            (cell.rjust if i in right else cell.ljust)(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


def html_table(rows: Sequence[Sequence[object]], right: Collection[int] = ()) -> Html:
    """As `text_table`. Cells are escaped unless they are Html."""

    def line(tag: str, row: Sequence[object]) -> str:
        cells = "".join(
            f'<{tag} style="text-align:{"right;white-space:nowrap" if i in right else "left"};'
            f'padding:2px 10px;max-width:none">{escape(cell)}</{tag}>'
            for i, cell in enumerate(row)
        )
        return f"<tr>{cells}</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    style = "border-collapse:collapse;margin:0;table-layout:auto;font-variant-numeric:tabular-nums"
    table = f'<table style="{style}"><thead>{line("th", rows[0])}</thead><tbody>{body}</tbody>'
    return Html(f'<div style="overflow-x:auto">{table}</table></div>')
