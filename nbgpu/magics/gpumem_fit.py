"""`%%gpumem --fit NAME`: the cell as a function of one of its variables."""

import keyword
from typing import Any

from nbgpu.errors import UsageError
from nbgpu.magics.cell import Cell
from nbgpu.memory.fit import MOST_RUNS, Fit, Search


def fit_cell(shell: Any, source: str, name: str, within: int | None, *, quiet: bool) -> Fit:
    """Every variable that the cell binds is put back after each run."""
    __tracebackhide__ = True
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"--fit takes the name of a variable, as in `--fit batch`, not {name!r}.")
    cell, variables = Cell(shell, source), shell.user_ns
    if name in cell.assigned:
        raise UsageError(f"The cell sets `{name}` itself. Move that line to an earlier cell.")
    names = {name, *cell.assigned}
    saved = {each: variables[each] for each in names if each in variables}

    def work(size: int) -> None:
        __tracebackhide__ = True
        variables[name] = size
        cell.run()

    def undo() -> None:
        for each in names:
            variables.pop(each, None)
        variables.update(saved)

    if not quiet:
        print(
            f"The cell runs up to {MOST_RUNS} times, with other values of `{name}`. "
            "Its variables are put back, but what it changes in place, such as weights, is not."
        )
    usual = max(0, saved[name]) if type(saved.get(name)) is int else 0
    return Search(work, within, name=name, usual=usual, namespace=variables, undo=undo).result()
