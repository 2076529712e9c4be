"""A kernel's source with its compile-time constants, and the sources that nbgpu ships."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from nbgpu.errors import UsageError
from nbgpu.kernels.signature import Signature, find_kernels

SOURCES = Path(__file__).parent / "cuda"
_INCLUDE = re.compile(r'^#include "(\w+\.cuh)"\n', re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Program:
    source: str
    name: str
    defines: Mapping[str, int | str] = field(default_factory=dict)
    exact: bool = False  # no fused multiply-adds, so that every device rounds alike
    launchers: dict[Any, Any] = field(default_factory=dict)  # by device, once compiled

    @cached_property
    def kernels(self) -> list[Signature]:
        return find_kernels(self.source, self.defines)

    @cached_property
    def signature(self) -> Signature | None:
        plain_name = self.name.partition("<")[0].strip()  # less any template arguments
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
    """Return the CUDA source of a shipped kernel, such as "conv_direct", with its includes."""
    files = {path.stem: path for path in sorted(SOURCES.glob("*.cu"))}
    path = files.get(name.removesuffix(".cu")) if isinstance(name, str) else None
    if path is None:
        raise UsageError(f"No kernel is called {name!r}. Choose from: {', '.join(files)}.")
    return _with_includes(path)


@cache
def shipped(name: str, *, exact: bool = False, **defines: int | str) -> Program:
    """Return the kernel `name` of the file `name`.cu."""
    return Program(source(name), name, defines, exact)
