"""Reads kernels' parameter lists, so that arguments are checked and converted before a launch.

A driver takes arguments as raw bytes: a Python float given for a `float` arrives as garbage.
"""

import numbers
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nbgpu.errors import UsageError

C_TYPES: dict[np.dtype[Any], str] = {
    np.dtype(dtype): name
    for name, dtype in {
        "bool": np.bool_,
        "signed char": np.int8,
        "short": np.int16,
        "int": np.int32,
        "long long": np.int64,
        "unsigned char": np.uint8,
        "unsigned short": np.uint16,
        "unsigned int": np.uint32,
        "unsigned long long": np.uint64,
        "float": np.float32,
        "double": np.float64,
    }.items()
}
_DTYPES: dict[str, np.dtype[Any]] = {name: dtype for dtype, name in C_TYPES.items()} | {
    "unsigned": np.dtype(np.uint32),
    "long": np.dtype("long"),
    "unsigned long": np.dtype("L"),
    "size_t": np.dtype(np.uint64),
}
_DTYPES |= {
    f"{name} int": dtype for name, dtype in _DTYPES.items() if name.endswith(("short", "long"))
}
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict"}
_NOT_CODE = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | "C" | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])'
    | __launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)""",
    re.DOTALL | re.VERBOSE,
)
_KERNEL = re.compile(
    r'(extern\s*"C"\s*(?:void\s+)?)?\b__global__[\w\s]*?\b(\w+)\s*\(([^()]*)\)\s*\{'
)


@dataclass(frozen=True)
class Parameter:
    declaration: str
    pointer: bool
    writable: bool
    dtype: np.dtype[Any] | None  # None for void, a typedef or a struct

    @cached_property
    def _integers(self) -> range:
        assert self.dtype is not None
        if self.dtype.kind == "b":
            return range(2)
        return range(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max + 1)

    def scalar(self, value: Any) -> np.generic:
        """Return a number as the NumPy scalar of exactly this parameter's type."""
        if self.dtype is None:
            if isinstance(value, np.generic) and value.dtype in C_TYPES:
                return value
            wanted = "a NumPy scalar of its type, such as numpy.float32(2)"
        elif self.dtype.kind == "f":
            if isinstance(value, numbers.Real):
                with suppress(OverflowError):  # an integer past the largest double
                    return self.dtype.type(value)  # type: ignore[no-any-return]
            wanted = "a number"
        else:
            if isinstance(value, int | np.integer | np.bool_) and int(value) in self._integers:
                return self.dtype.type(value)  # type: ignore[no-any-return]
            wanted = f"a whole number from {self._integers[0]} to {self._integers[-1]}"
        given = repr(value) if np.isscalar(value) else f"a {type(value).__name__}"
        raise UsageError(f"`{self.declaration}` takes {wanted}, not {given}.")


@dataclass(frozen=True)
class Signature:
    name: str
    unmangled: bool  # declared extern "C"
    parameters: tuple[Parameter, ...]
    body: slice  # of the source


def _parameter(text: str, defines: Mapping[str, object]) -> Parameter:
    words = re.findall(r"[^\W\d]\w*", text.partition("[")[0])
    words = [str(defines.get(word, word)) for word in words if word not in _QUALIFIERS]
    dtype = _DTYPES.get(" ".join(words), _DTYPES.get(" ".join(words[:-1])))  # the name is optional
    writable = "const" not in text.partition("*")[0].split()
    return Parameter(" ".join(text.split()), "*" in text or "[" in text, writable, dtype)


def _blank(match: re.Match[str]) -> str:
    return match[0] if match[0] == '"C"' else " " * len(match[0])


def _closing_brace(code: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(code, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return len(code)


def find_kernels(source: str, defines: Mapping[str, object]) -> list[Signature]:
    code = _NOT_CODE.sub(_blank, source)
    found = []
    for match in _KERNEL.finditer(code):
        texts = [] if match[3].strip() in ("", "void") else match[3].split(",")
        parameters = tuple(_parameter(text, defines) for text in texts)
        body = slice(match.end(), _closing_brace(code, match.end()))
        found.append(Signature(match[2], bool(match[1]), parameters, body))
    return found
