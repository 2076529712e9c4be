"""The base of every value that has a text and an HTML form."""

from functools import singledispatch
from importlib import import_module
from typing import Any, ClassVar


@singledispatch
def as_text(value: object) -> str:
    raise NotImplementedError(f"no view registered a text form of {type(value).__name__}")


@singledispatch
def as_html(value: object) -> str:
    raise NotImplementedError(f"no view registered an HTML form of {type(value).__name__}")


class Result:
    """Subclasses are frozen dataclasses that name the view module which draws them.

    That module registers with `as_text` and `as_html`. It is imported at first display, so
    the jobs stay free of presentation code.
    """

    _view: ClassVar[str]

    def __str__(self) -> str:
        import_module(f"nbgpu.report.{self._view}")
        return as_text(self)

    def _repr_html_(self) -> str:
        import_module(f"nbgpu.report.{self._view}")
        return as_html(self)

    def __init_subclass__(cls) -> None:
        # IPython takes a dataclass's own __repr__ over an inherited _repr_pretty_.
        cls._repr_pretty_ = Result._repr_pretty_  # type: ignore[method-assign]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
