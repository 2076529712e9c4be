"""`--save`, for both measuring magics."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from nbgpu.result import Measurement

M = TypeVar("M", bound=Measurement)


def target(options: argparse.Namespace) -> Path | None:
    """Return where to save. Ask before the cell runs, which may take hours or change the folder."""
    if options.save is None:
        return None
    from nbgpu.record import files

    return files.writable(options.save)


def with_cell(result: M, source: str) -> M:
    """Return a result that knows its source, as do the results inside it."""
    inner = {n: with_cell(v, source) for n, v in vars(result).items() if isinstance(v, Measurement)}
    return replace(result, setup=replace(result.setup, cell=source), **inner)
