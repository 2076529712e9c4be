"""The report of `Kernel.check`: its faults, and each line's requests and transactions."""

from collections.abc import Iterator

from nbgpu.kernels.checker.report import Access, CheckReport, Fault
from nbgpu.report import markup
from nbgpu.report.markup import Html, plain, plural
from nbgpu.result import as_html, as_text

_HEADER = ("Line", "Memory", "Requests", "Transactions", "Each", "", "Source")
_NUMBERS = (0, 2, 3, 4)
_SOURCE_WIDTH = 60
_WASTEFUL = 1.5  # times the fewest transactions. A row that starts in mid-sector stays below it
_KINDS = {
    "out-of-bounds": "Out of bounds",
    "race": "Race",
    "uninitialized": "Uninitialized read",
    "barrier": "Missed barrier",
}
_WASTE = {"global": "uncoalesced", "shared": "bank conflicts"}
_RULES = {
    "global": "Global memory takes a transaction for each 32-byte sector that a request touches.",
    "shared": "Shared memory serves one word from each of its 32 banks in a transaction.",
}


def _summary(report: CheckReport) -> str:
    found = plural(len(report.faults), "fault") if report.faults else "no faults"
    where = plural(report.blocks, "block")
    if report.remark:
        where = f"part of a launch of {where}"
    return f"{plain(report.name)}: {found} in {where}."


def _title(fault: Fault) -> str:
    return f"{_KINDS[fault.kind]} on line {fault.line}"


def _row(access: Access) -> list[str]:
    waste = ""
    if access.transactions > _WASTEFUL * access.fewest:
        waste = f"{_WASTE[access.space]}: {access.fewest / access.requests:.3g} would do"
    counts = f"{access.requests:,}", f"{access.transactions:,}"
    each = f"{access.transactions / access.requests:.3g}"
    return [
        str(access.line),
        access.space,
        *counts,
        each,
        waste,
        plain(access.source, _SOURCE_WIDTH),
    ]


def _legend(report: CheckReport) -> Iterator[str]:
    if spaces := {access.space for access in report.accesses}:
        yield "A request is one load or store by a warp. These are counts, not times."
        yield from (rule for space, rule in _RULES.items() if space in spaces)


@as_text.register
def _report_text(report: CheckReport) -> str:
    parts = [f"{_summary(report)} {plain(report.remark)}".rstrip()]
    parts += [f"{_title(f)}: {plain(f.source)}\n  {plain(f.text)}" for f in report.faults]
    if report.accesses:
        table = markup.text_table([_HEADER, *map(_row, report.accesses)], _NUMBERS)
        parts.append("\n".join([table, *_legend(report)]))
    return "\n\n".join(parts)


def _code(text: str) -> Html:
    return Html(f'<code style="white-space:pre">{markup.escape(text)}</code>')


def _fault_html(fault: Fault) -> Html:
    title = Html(f"<b>{_title(fault)}</b> {_code(plain(fault.source, 2 * _SOURCE_WIDTH))}")
    style = f"border-left:3px solid {markup.RED};padding:2px 10px;margin:6px 0;max-width:60em"
    return Html(f'<div style="{style}">{markup.block(title, markup.prose(fault.text))}</div>')


@as_html.register
def _report_html(report: CheckReport) -> str:
    colour = markup.RED if report.faults else markup.ORANGE if report.remark else markup.GREEN
    rows = [
        [*cells, waste and markup.badge(waste, markup.ORANGE), _code(source)]
        for *cells, waste, source in map(_row, report.accesses)
    ]
    return markup.block(
        markup.badge(_summary(report), colour),
        markup.prose(report.remark),
        *map(_fault_html, report.faults),
        markup.html_table([_HEADER, *rows], _NUMBERS) if rows else "",
        *map(markup.muted, _legend(report)),
    )
