"""`--save`, for both measuring magics. Stacked, they keep one result between them."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from nbgpu.result import Measurement

if TYPE_CHECKING:
    from nbgpu.memory.change import MemoryChange
    from nbgpu.timing import Timing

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


@dataclass
class Stacked:
    """What `%%gputime` leaves for the `%%gpumem` around it, which ends later."""

    timing: "Timing | None" = None
    path: Path | None = None
    variable: str | None = None

    def finish(self, change: "MemoryChange", path: Path | None, variables: dict[str, Any]) -> None:
        whole: Measurement = change
        if self.timing:
            from nbgpu.timing import recent

            whole = replace(self.timing, memory=change)
            recent.amend_latest(whole)
            if self.variable and variables.get(self.variable) is self.timing:
                variables[self.variable] = whole
        for each in filter(None, {path, self.path}):
            whole.save(each)


_offered: list[Stacked] = []


@contextmanager
def offering(source: str) -> Iterator[Stacked]:
    """Run the body of `%%gpumem` in this."""
    stacked = Stacked()
    _offered[:] = [stacked] if source.lstrip().startswith("%%gputime") else []
    try:
        yield stacked
    finally:
        _offered.clear()


def take_offer() -> Stacked | None:
    """Ask before the cell runs, so that a timing inside it finds none."""
    return _offered.pop() if _offered else None
