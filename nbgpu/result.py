"""The base of every value that has a text and an HTML form."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import singledispatch
from importlib import import_module
from typing import Any, ClassVar


@singledispatch
def layout(value: object) -> Iterable[Any]:
    """Return the blocks, of `report.blocks`, that show a value."""
    raise NotImplementedError(f"no view lays out {type(value).__name__}")


def view(name: str) -> Any:
    """Return a module of `report`. This is the one way up to it, and imports it at first use."""
    return import_module(f"nbgpu.report.{name}")


class Result:
    """Subclasses are frozen dataclasses that name the view module which draws them.

    That module registers with `layout`. It is imported at first display, so the jobs stay
    free of presentation code.
    """

    _view: ClassVar[str]

    def _render(self, form: str) -> str:
        view(self._view)
        return str(view(form).render(layout(self)))

    def __str__(self) -> str:
        return self._render("text")

    def _repr_html_(self) -> str:
        return self._render("html")

    def __init_subclass__(cls) -> None:
        # IPython takes a dataclass's own __repr__ over an inherited _repr_pretty_.
        cls._repr_pretty_ = Result._repr_pretty_  # type: ignore[method-assign]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


@dataclass(frozen=True)
class Setup:
    """What a measurement ran with. It never holds a variable's value, nor the environment's."""

    cell: str = ""  # the source, if a magic ran it
    cpu: str = ""
    gpus: tuple[str, ...] = ()  # the model of each
    versions: tuple[tuple[str, str], ...] = ()  # of Python and the imported libraries
    settings: tuple[tuple[str, str], ...] = ()  # the libraries' own, which affect speed

    @property
    def facts(self) -> dict[str, str]:
        """All that is known but the cell, by name."""
        pairs = ("GPU", ", ".join(self.gpus)), ("CPU", self.cpu), *self.versions, *self.settings
        return {name: value for name, value in pairs if value}


@dataclass(frozen=True)
class Measurement(Result):
    """A result that can be kept in a file."""

    setup: Setup = field(default=Setup(), kw_only=True, repr=False, compare=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it for `nbgpu.load`, packed if the name ends in .gz, or as a page for .html.

        Raises UsageError if the file cannot be written, and leaves an earlier one as it was.
        """
        import_module("nbgpu.runs.saving").save(self, path)
