"""Blocks as plain text."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from wcwidth import wcswidth

from nbgpu.report.blocks import (
    Bar,
    Block,
    Blocks,
    Cell,
    Code,
    Fold,
    Gauge,
    Heading,
    Inline,
    Numbered,
    Paragraph,
    Table,
    Timeline,
)
from nbgpu.result import Result
from nbgpu.units import plain

LONGEST_TEXT = 2000
_CODE_WIDTH, _GAUGE_WIDTH, _CHART_WIDTH = 64, 10, 64


def render(blocks: Blocks, width: int | None = None) -> str:
    """Where a table would run past `width`, its last column goes below each row instead."""
    lines: list[str] = []
    before = None
    for block in blocks:
        if own := list(_lines(block, width)):
            apart = isinstance(block, Heading | Table | Fold | Timeline | Result)
            if lines and apart and not isinstance(before, Heading):
                lines.append("")
            lines += own
            before = block
    return "\n".join(lines)


def _pad(text: str, width: int, right: bool) -> str:
    """Fill up to `width` columns of a terminal, in which a CJK character takes two."""
    spaces = " " * (width - wcswidth(text))
    return spaces + text if right else text + spaces


def _lines(block: Block, width: int | None) -> Iterator[str]:
    match block:
        case Paragraph():
            yield from filter(None, _cell(block))
        case Heading():
            yield _inline(block.text)
        case Numbered():
            for number, item in enumerate(block.items, 1):
                for row, line in enumerate(filter(None, item)):
                    yield ("     " if row else f"{number:3}. ") + _inline(line)
        case Table():
            yield from _table(block, width)
        case Fold():
            if inside := render(block.blocks, width):
                yield from (_inline(block.title), inside)
        case Result():
            yield str(block)
        case _:
            from nbgpu.report import charts

            yield from charts.text(block, _CHART_WIDTH)


def _inline(part: Inline) -> str:
    if isinstance(part, Gauge):
        share = min(1, sum(fraction for fraction, _ in part.parts))
        return ("█" * round(_GAUGE_WIDTH * share)).ljust(_GAUGE_WIDTH, "░")
    if isinstance(part, Bar):
        return ""
    return plain(part if isinstance(part, str) else part.text, LONGEST_TEXT)


def _cell(cell: Cell) -> list[str]:
    if isinstance(cell, list):
        return [line for paragraph in cell for line in _cell(paragraph)]
    if isinstance(cell, Paragraph):
        return [" ".join(filter(None, map(_inline, cell.parts)))]
    return [plain(cell.text, _CODE_WIDTH) if isinstance(cell, Code) else _inline(cell)]


def column_widths(rows: Sequence[Sequence[Cell]]) -> list[int]:
    return [
        max((wcswidth(line) for cell in column for line in _cell(cell)), default=0)
        for column in zip(*rows, strict=True)
    ]


def _aligned(rows: Sequence[Sequence[Cell]], table: Table) -> list[list[str]]:
    """Return the lines of each row. A column with nothing to show takes no room."""
    widths = column_widths(rows)

    def join(line: Sequence[str]) -> str:
        cells = (_pad(line[i], width, i in table.right) for i, width in enumerate(widths) if width)
        return "  ".join(cells).rstrip()

    return [list(map(join, zip_longest(*map(_cell, row), fillvalue=""))) for row in rows]


def _table(table: Table, width: int | None) -> Iterator[str]:
    if not table.rows:
        return
    rows = list(filter(None, [table.header, *table.rows[: table.shown]]))
    lines = _aligned(rows, table)
    too_wide = width and any(wcswidth(line) > width for row in lines for line in row)
    if too_wide and len(rows[0]) - 1 not in table.right:
        lines = _aligned([row[:-1] for row in rows], table)
        indent = " " * (2 + column_widths(rows)[0])
        for own, row in list(zip(lines, rows, strict=True))[bool(table.header) :]:
            own += [indent + line for line in _cell(row[-1]) if line]
    yield from (line for row in lines for line in row)
    if rest := len(table.rows[table.shown :]):
        yield _inline(table.more or f"{rest:,} more")
    if table.caption:
        yield _inline(table.caption)
