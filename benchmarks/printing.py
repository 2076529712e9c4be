"""The benchmarks' tables."""

from nbgpu.report import text
from nbgpu.report.blocks import Table


def text_table(rows, right=()):
    """Align rows, the first being the header. `right` numbers the right-aligned columns."""
    header, *body = ([str(cell) for cell in row] for row in rows)
    return text.render([Table(header, body, right=right)])
