"""The doctor's report: one line a check, and the fix where there is one."""

from collections import Counter

from nbgpu.doctor.report import Check, Report
from nbgpu.report.blocks import FAINT, GREEN, RED, Badge, Blocks, Cell, Paragraph, Table
from nbgpu.result import layout

_BADGES = {
    "pass": Badge("pass", GREEN),
    "fail": Badge("FAIL", RED),
    "skipped": Badge("skipped", FAINT),
}


def _row(check: Check) -> list[Cell]:
    fix = [Paragraph(f"Fix: {check.fix}")] if check.fix else []
    return [_BADGES[check.status], check.name, [Paragraph(check.reason), *fix]]


@layout.register
def _(report: Report) -> Blocks:
    count = Counter(check.status for check in report.checks)
    yield Table((), list(map(_row, report.checks)))
    yield Paragraph(f"{count['pass']} passed, {count['fail']} failed, {count['skipped']} skipped.")
