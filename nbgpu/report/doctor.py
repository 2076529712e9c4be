"""The doctor's report: one line a check, and the fix where there is one."""

from collections import Counter

from nbgpu.doctor.report import Check, Report
from nbgpu.report import markup
from nbgpu.report.devices import unbroken
from nbgpu.result import as_html, as_text

_COLOURS = {"pass": markup.GREEN, "fail": markup.RED, "skipped": markup.FAINT}


def _summary(report: Report) -> str:
    count = Counter(check.status for check in report.checks)
    return f"{count['pass']} passed, {count['fail']} failed, {count['skipped']} skipped."


@as_text.register
def _text(report: Report) -> str:
    rows = []
    for check in report.checks:
        rows.append((check.status.replace("fail", "FAIL"), check.name, check.reason))
        rows += [("", "", f"Fix: {check.fix}")] if check.fix else []
    return f"{markup.text_table(rows)}\n{_summary(report)}"


def _html_row(check: Check) -> tuple[str, ...]:
    finding = markup.block(
        markup.prose(check.reason), markup.prose(f"Fix: {check.fix}") if check.fix else ""
    )
    status = markup.Html("<b>fail</b>") if check.status == "fail" else check.status
    return markup.badge(status, _COLOURS[check.status]), unbroken(check.name), finding


@as_html.register
def _html(report: Report) -> str:
    table = markup.html_table([("", "Check", "Finding"), *map(_html_row, report.checks)])
    return markup.block(table, _summary(report))
