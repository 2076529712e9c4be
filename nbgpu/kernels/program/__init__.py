"""A kernel's source with its compile-time constants, and the sources that nbgpu ships."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from nbgpu.errors import UsageError
from nbgpu.kernels.program.signature import Signature, find_kernels, without_comments

SOURCES = Path(__file__).parents[1] / "cuda"
_INCLUDE = re.compile(r'^#include "(\w+\.cuh)"\n', re.MULTILINE)
_ANY_INCLUDE = re.compile(r'#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]')


@dataclass(frozen=True, eq=False)
class Program:
    source: str
    name: str
    defines: Mapping[str, int | str] = field(default_factory=dict)
    exact: bool = False  # no fused multiply-adds, so that every device rounds alike
    launchers: dict[Any, Any] = field(default_factory=dict)  # by device, once compiled

    @cached_property
    def code(self) -> str:
        """The source, with blanks in place of its comments and strings."""
        return without_comments(self.source)

    @cached_property
    def includes(self) -> set[str]:
        return {match[1] for match in _ANY_INCLUDE.finditer(self.source) if self._is_code(match)}

    def _is_code(self, match: re.Match[str]) -> bool:
        return self.code[match.start()] == "#"

    def with_includes(self, replace: Callable[[str, str], str]) -> str:
        """Return the source with each `#include` changed to `replace(header's name, its text)`."""
        return _ANY_INCLUDE.sub(
            lambda match: replace(match[1], match[0]) if self._is_code(match) else match[0],
            self.source,
        )

    @cached_property
    def kernels(self) -> list[Signature]:
        return find_kernels(self.code, self.defines)

    @cached_property
    def signature(self) -> Signature | None:
        plain_name = self.name.partition("<")[0].rpartition("::")[2].strip()
        return next((kernel for kernel in self.kernels if kernel.name == plain_name), None)

    @property
    def header(self) -> str:
        """What goes before the source. The compiler's line numbers stay those of the source."""
        lines = [f"#define {name} {value}\n" for name, value in self.defines.items()]
        return "".join(lines) + '#line 1 "kernel.cu"\n'


def _with_includes(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda match: _with_includes(SOURCES / match[1]), text)


def source(name: str) -> str:
    """Return the CUDA source of a shipped kernel, such as "conv_direct", with its includes.

    Raises UsageError, which lists the names, if there is no such kernel.
    """
    files = {path.stem: path for path in sorted(SOURCES.glob("*.cu"))}
    path = files.get(name.removesuffix(".cu")) if isinstance(name, str) else None
    if path is None:
        raise UsageError(f"No kernel is called {name!r}. Choose from: {', '.join(files)}.")
    return _with_includes(path)


@cache
def shipped(name: str, *, exact: bool = False, **defines: int | str) -> Program:
    """Return the kernel `name` of the file `name`.cu."""
    return Program(source(name), name, defines, exact)
