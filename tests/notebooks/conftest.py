"""The notebooks as data, and a way to run them as a learner does."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
UNITS = {"ns": 1e-9, "μs": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1}


@dataclass(frozen=True, eq=False)
class Cell:
    source: str
    is_code: bool
    tags: list
    folded: bool
    heading: str  # the last one at or above this cell
    stored: str  # the text of its committed outputs

    @property
    def listings(self):
        return re.findall(r"^```python\n(.*?)^```", self.source, re.M | re.S)


class Notebook:
    def __init__(self, path):
        self.path, self.json, self.cells = path, json.loads(path.read_bytes()), []
        heading = ""
        for cell in self.json["cells"]:
            source, is_code = "".join(cell["source"]), cell["cell_type"] == "code"
            prose = "" if is_code else re.sub(r"```.*?```", "", source, flags=re.S)
            heading = [heading, *re.findall(r"^#+ (.*)", prose, re.M)][-1]
            tags, folded = cell["metadata"].get("tags", []), "jupyter" in cell["metadata"]
            outputs = cell.get("outputs", [])
            texts = (each.get("text") or each.get("data", {}).get("text/plain") for each in outputs)
            stored = "\n".join(map("".join, filter(None, texts)))
            self.cells.append(Cell(source, is_code, tags, folded, heading, stored))
        self.code = [cell for cell in self.cells if cell.is_code]

    def tagged(self, tag):
        return [cell for cell in self.cells if tag in cell.tags]

    def section(self, words):
        cells = [cell for cell in self.code if words in cell.heading]
        assert cells, f"no code under a heading with {words!r}"
        return cells

    def run(self, kernel, cells=None):
        """Return each cell's reply, whether or not it failed."""
        return {cell: kernel.finish(kernel.start(cell.source)) for cell in cells or self.code}


def seconds(text, before="", after=""):
    number, unit = re.search(rf"{before}([\d.]+) ({'|'.join(UNITS)})\b{after}", text).groups()
    return float(number) * UNITS[unit]


@pytest.fixture(scope="session")
def notebooks():
    """By name, less the number: notebooks["tour"]."""
    return {path.stem.partition("-")[2]: Notebook(path) for path in NOTEBOOKS}


@pytest.fixture(params=[path.stem.partition("-")[2] for path in NOTEBOOKS])
def name(request):
    return request.param
