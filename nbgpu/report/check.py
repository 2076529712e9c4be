"""The report of `Kernel.check`: its faults, and each line's requests and transactions."""

from nbgpu.kernels.checker.report import Access, CheckReport
from nbgpu.report.blocks import (
    GREEN,
    ORANGE,
    RED,
    Badge,
    Blocks,
    Cell,
    Code,
    Paragraph,
    Strong,
    Table,
)
from nbgpu.result import layout
from nbgpu.units import plural

_HEADER = ("Line", "Memory", "Requests", "Transactions", "Each", "", "Source")
_NUMBERS = (0, 2, 3, 4)
_WASTEFUL = 1.5  # times the fewest transactions. A row that starts in mid-sector stays below it
_KINDS = {
    "out-of-bounds": "Out of bounds",
    "race": "Race",
    "uninitialized": "Uninitialized read",
    "endless": "Endless loop",
    "stack-overflow": "Stack overflow",
    "no-effect": "No effect",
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
    return f"{report.name}: {found} in {where}."


def _row(access: Access) -> list[Cell]:
    waste: Cell = ""
    if access.transactions > _WASTEFUL * access.fewest:
        fewest = access.fewest / access.requests
        waste = Badge(f"{_WASTE[access.space]}: {fewest:.3g} would do", ORANGE)
    counts = f"{access.requests:,}", f"{access.transactions:,}"
    each = f"{access.transactions / access.requests:.3g}"
    return [str(access.line), access.space, *counts, each, waste, Code(access.source)]


def _legend(report: CheckReport) -> str:
    spaces = {access.space for access in report.accesses}
    rules = " ".join(rule for space, rule in _RULES.items() if space in spaces)
    return f"A request is one load or store by a warp. These are counts, not times. {rules}"


@layout.register
def _(report: CheckReport) -> Blocks:
    colour = RED if report.faults else ORANGE if report.remark else GREEN
    yield Paragraph(Badge(_summary(report), colour), report.remark)
    for fault in report.faults:
        title = Strong(f"{_KINDS[fault.kind]} on line {fault.line}:")
        yield Paragraph(title, Code(fault.source), stripe=RED)
        yield Paragraph(fault.text, stripe=RED)
    rows = list(map(_row, report.accesses))
    yield Table(_HEADER, rows, right=_NUMBERS, caption=_legend(report))
