"""Blocks as HTML. Styles are inline, since a notebook that is not trusted drops a style sheet."""

import html
import re
from collections.abc import Sequence

from nbgpu.report.blocks import (
    FAINT,
    Badge,
    Bar,
    Block,
    Blocks,
    Cell,
    Code,
    Fold,
    Heading,
    Inline,
    Muted,
    Numbered,
    Paragraph,
    Strong,
    Table,
    Words,
)
from nbgpu.report.text import LONGEST_TEXT, column_widths
from nbgpu.result import Result
from nbgpu.units import plain

_MOST_FOLDED, _LONGEST_CODE, _CHART_WIDTH = 100, 160, 40
_CHARACTER, _PADDING, _BAR, _ROOM_TO_WRAP = 7, 12, 80, 380  # pixels
_CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`)(.+?)(?<!`)\1(?!`)")
# Where a notebook is not trusted, only the first and cruder way to break is let through.
_WRAPPED = "white-space:pre-wrap;word-break:break-all;word-break:break-word"
_APART = "margin:6px 0"
_WITHOUT_BARS = (
    "& .nbgpu-bar{font-size:0;padding:0!important}& .nbgpu-bar>*{display:none!important}"
)
_LAST_BELOW = """&{display:grid;grid-template-columns:repeat(var(--columns),auto)}\
&>*,& tr{display:grid;grid-column:1/-1;grid-template-columns:subgrid;padding:0!important}\
& tr>:last-child{grid-column:1/-1;contain:inline-size;padding:0 6px 2px 2em!important}\
& tr>:last-child:empty{display:none}"""
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>nbgpu</title>
<meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none';style-src 'unsafe-inline'">
<body style="color-scheme:light dark;background:Canvas;color:CanvasText;\
font:14px system-ui,sans-serif;max-width:960px;margin:2em auto;padding:0 1em">
{}
</body></html>
"""


def render(blocks: Blocks) -> str:
    return f'<div style="line-height:1.55">{"".join(map(_block, blocks))}</div>'


def page(blocks: Blocks) -> str:
    """Return a whole page, which loads nothing and runs nothing."""
    return _PAGE.format(render(blocks))


def escape(text: object) -> str:
    # Notebooks typeset what stands between two dollar signs, or in \( \), in one text node.
    return re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(plain(text, LONGEST_TEXT)))


def prose(text: str) -> str:
    """Escape a sentence, and set as code what stands in backticks, by Markdown's rule."""
    first, *rest = _CODE_SPAN.split(plain(text, LONGEST_TEXT))
    spans = zip(rest[1::3], rest[2::3], strict=True)
    return escape(first) + "".join(_code(code.strip()) + escape(after) for code, after in spans)


def _code(text: str, style: str = "") -> str:
    return f'<code style="{_WRAPPED}{style}">{escape(text)}</code>'


def _bar(bar: Bar) -> str:
    parts = "".join(
        f'<span style="width:{100 * min(fraction, 1):.1f}%;background:{colour}"></span>'
        for fraction, colour in bar.parts
        if fraction > 0
    )
    tip = f' role="img" title="{html.escape(plain(bar.tip, LONGEST_TEXT))}"' if bar.tip else ""
    style = f"display:inline-flex;width:{_BAR}px;height:9px;border-radius:2px;overflow:hidden"
    return f'<span{tip} style="{style};background:{FAINT}">{parts}</span>'


def _inline(part: Inline, in_prose: bool = True) -> str:
    words = prose if in_prose else escape
    match part:
        case Bar():
            return _bar(part)
        case Code():
            return _code(
                plain(part.text, _LONGEST_CODE), "" if in_prose else ";background:none;padding:0"
            )
        case Strong():
            return f"<b>{words(part.text)}</b>"
        case Muted():
            return part.text and f'<span style="opacity:.7">{words(part.text)}</span>'
        case Badge():
            style = f"border-left:4px solid {part.colour};padding-left:6px"
            return f'<span style="{style}">{escape(part.text)}</span>'
        case Words():
            return escape(part.text)
    return words(part)


def _paragraph(paragraph: Paragraph) -> str:
    stripe = paragraph.stripe and f";border-left:3px solid {paragraph.stripe};padding-left:8px"
    inside = " ".join(filter(None, map(_inline, paragraph.parts)))
    return inside and f'<div style="overflow-wrap:break-word{stripe}">{inside}</div>'


def _cell(cell: Cell) -> str:
    if isinstance(cell, list):
        return "".join(map(_paragraph, cell))
    return _paragraph(cell) if isinstance(cell, Paragraph) else _inline(cell, in_prose=False)


def _when_narrow(table: Table, rows: Sequence[Sequence[Cell]], bars: list[bool]) -> dict[str, str]:
    """Return classes and their rules, for a pane that the table does not fit.

    First its last column goes below each row, and then it loses its bars.
    """
    letters = column_widths(list(filter(None, [table.header, *rows])))
    *others, last = (
        _PADDING + (_BAR if bar else _CHARACTER * count)
        for count, bar in zip(letters, bars, strict=True)
    )
    movable = len(others) > 1 and not bars[-1] and len(others) not in table.right
    limits = {"below": (sum(others) + min(last, _ROOM_TO_WRAP), _LAST_BELOW)} if movable else {}
    if any(bars):
        limits["bare"] = sum(others) + (0 if movable else last), _WITHOUT_BARS
    return {
        (name := f"nbgpu-{kind}-{width}"): f"@container (max-width:{width}px){{{css}}}".replace(
            "&", f".{name}"
        )
        for kind, (width, css) in limits.items()
    }


def _grid(table: Table, rows: Sequence[Sequence[Cell]]) -> str:
    bars = [any(isinstance(cell, Bar) for cell in column) for column in zip(*rows, strict=True)]

    def line(tag: str, row: Sequence[Cell]) -> str:
        cells = []
        for i, cell in enumerate(row):
            align = "right" if i in table.right else "left"
            wrap = ";white-space:nowrap" * (i in table.right and tag == "td")
            style = f"text-align:{align}{wrap};padding:2px 6px;max-width:none"
            named = ' class="nbgpu-bar"' * bars[i]
            cells.append(f'<{tag}{named} style="{style}">{_cell(cell)}</{tag}>')
        return f"<tr>{''.join(cells)}</tr>"

    rules = _when_narrow(table, rows, bars)
    sheet = f"<style>{''.join(rules.values())}</style>" if rules else ""
    head = f"<thead>{line('th', table.header)}</thead>" if table.header else ""
    style = "border-collapse:collapse;margin:0;table-layout:auto;font-variant-numeric:tabular-nums"
    return (
        f'<div style="overflow-x:auto;container-type:inline-size">{sheet}'
        f'<table class="{" ".join(rules)}" style="{style};--columns:{len(bars) - 1}">{head}'
        f"<tbody>{''.join(line('td', row) for row in rows)}</tbody></table></div>"
    )


def _details(title: str, inside: str) -> str:
    summary = f'<summary style="cursor:pointer;opacity:.7">{prose(title)}</summary>'
    return f"<details>{summary}{inside}</details>"


def _table(table: Table) -> str:
    inside = _grid(table, table.rows[: table.shown])
    if rest := table.rows[table.shown :]:
        folded = _grid(table, rest[:_MOST_FOLDED])
        if len(rest) > _MOST_FOLDED:
            folded += _inline(Muted(f"and {len(rest) - _MOST_FOLDED:,} more"))
        inside += _details(table.more or f"{len(rest):,} more", folded)
    return f'<div style="{_APART}">{inside}{_inline(Muted(table.caption))}</div>'


def _block(block: Block) -> str:
    match block:
        case Paragraph():
            return _paragraph(block)
        case Heading():
            return f'<div style="margin-top:10px"><b>{prose(block.text)}</b></div>'
        case Numbered():
            items = ("".join(_paragraph(Paragraph(line)) for line in each) for each in block.items)
            inside = "".join(f"<li>{item}</li>" for item in items)
            return inside and f'<ol style="{_APART};padding-left:2em">{inside}</ol>'
        case Table():
            return _table(block) if block.rows else ""
        case Fold():
            inside = "".join(map(_block, block.blocks))
            return inside and _details(block.title, inside)
        case Result():
            return f'<div style="margin-top:8px">{block._repr_html_()}</div>'
    from nbgpu.report import charts, svg

    # A notebook that is not trusted strips an SVG's tags and keeps their text. The text form
    # in the description then shows in the picture's place, and the link's style hides the rest.
    if not (lines := charts.text(block, _CHART_WIDTH)):
        return ""
    style = "white-space:pre;overflow-x:auto;font-size:12px;margin:0"
    description = f'<pre style="{style}">{"<br>".join(map(escape, lines))}</pre>'
    return f'<div style="margin:10px 0;max-width:900px">{svg.draw(block, description)}</div>'
