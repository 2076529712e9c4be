"""A result as a page of its own, which also says what it ran with."""

from nbgpu.report import html
from nbgpu.report.blocks import Blocks, Code, Heading, Table
from nbgpu.result import Measurement, Result, Setup


def _setup(setup: Setup) -> Blocks:
    if lines := setup.cell.expandtabs(4).strip("\n").splitlines():
        yield Heading("The code")
        yield Table((), [[Code(line)] for line in lines])
    if facts := setup.facts:
        yield Heading("It ran with")
        yield Table((), list(facts.items()))


def page(result: Result) -> str:
    return html.page([result, *(_setup(result.setup) if isinstance(result, Measurement) else ())])
