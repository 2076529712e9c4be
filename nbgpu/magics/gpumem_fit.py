"""`%%gpumem --fit NAME`: the cell as a function of one of its variables."""

import keyword
import re
from contextlib import closing
from itertools import count
from numbers import Integral
from typing import Any

from IPython.utils.capture import capture_output

from nbgpu.errors import UsageError
from nbgpu.magics.cell import Cell
from nbgpu.magics.progress import ProgressLine
from nbgpu.magics.repeated_output import shown_once
from nbgpu.memory.fit import MOST_RUNS, Fit, Search


def fit_cell(shell: Any, source: str, name: str, within: int | None, *, quiet: bool) -> Fit:
    """Every variable that the cell binds is put back after each run."""
    __tracebackhide__ = True
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"--fit takes the name of a variable, as in `--fit batch`, not {name!r}.")
    cell, variables = Cell(shell, source), shell.user_ns
    if name in cell.assigned:
        raise UsageError(f"The cell sets `{name}` itself. Move that line to an earlier cell.")
    if name not in variables and not re.search(rf"\b{name}\b", source):
        raise UsageError(f"There is no variable called {name!r}, and the cell does not use one.")
    if not isinstance(usual := variables.get(name, 0), Integral):
        raise UsageError(f"--fit tries whole numbers, and `{name}` is a {type(usual).__name__}.")
    names = {name, *cell.assigned}
    saved = {each: variables[each] for each in names if each in variables}
    runs = count(1)

    def work(size: int) -> None:
        __tracebackhide__ = True
        variables[name] = size
        run = next(runs)
        progress.say(f"Run {run} of up to {MOST_RUNS}: {name} = {size}")
        with capture_output(stdout=False, stderr=False, display=run > 1):  # such as progress bars
            cell.run()

    def undo() -> None:
        start_repeats()
        for each in names:
            variables.pop(each, None)
        variables.update(saved)

    if not quiet:
        print(f"The cell runs up to {MOST_RUNS} times, varying `{name}`.")
        print("Variables are put back, changes in place are not.")
    search = Search(
        work, within, name=name, usual=max(0, int(usual)), namespace=variables, undo=undo
    )
    progress = ProgressLine(shell)  # first, so that it writes to the real stderr
    with shown_once() as start_repeats, closing(progress):
        return search.result()
