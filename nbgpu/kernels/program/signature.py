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

_CODES = {"char": "b", "short": "h", "int": "i", "long": "l", "long long": "q"}  # NumPy's
NUMBERS: dict[str, np.dtype[Any]] = {
    name: np.dtype(code)
    for name, code in {
        "bool": "?",
        **_CODES,
        "signed char": "b",
        **{f"unsigned {name}": code.upper() for name, code in _CODES.items()},
        "__half": "e",
        "float": "f",
        "double": "d",
    }.items()
}
C_TYPES = {dtype: name for name, dtype in NUMBERS.items()}  # the last of equals is the surest
_DTYPES = NUMBERS | {f"{dtype}_t": dtype for dtype in C_TYPES if dtype.kind in "iu"}
_DTYPES |= {"unsigned": np.dtype("I"), "size_t": np.dtype("Q"), "half": np.dtype("e")}
_ELEMENTS = {name.replace(" ", ""): code for name, code in _CODES.items()}
_ELEMENTS |= {f"u{name}": code.upper() for name, code in _ELEMENTS.items()}
VECTORS: dict[str, np.dtype[Any]] = {
    f"{name}{length}": np.dtype((code, (length,)))
    for name, code in (_ELEMENTS | {"float": "f", "double": "d"}).items()
    for length in (1, 2, 3, 4)
}
VECTORS |= {"dim3": VECTORS["uint3"], "__half2": np.dtype("(2,)e")}
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__"}
_TOKEN = re.compile(r'"[^"]*"|[][(){}<>, ]')
_NOT_CODE = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | "C" | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])'
    | __launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)""",
    re.DOTALL | re.VERBOSE,
)
_KERNEL = re.compile(
    r'(extern\s*"C"\s*(?:void\s+)?)?\b__global__[\w\s]*?\b(\w+)\s*\(((?:[^()]|\([^()]*\))*)\)\s*\{'
)


@dataclass(frozen=True)
class Parameter:
    declaration: str
    pointer: bool
    writable: bool
    dtype: np.dtype[Any] | None  # None for void, a vector, a struct or an unknown name
    vector: np.dtype[Any] | None = None  # for float4 and its kin: the elements, with their shape
    size: int | None = None  # in bytes, if the compiler was asked

    @cached_property
    def name(self) -> str:
        return str(re.findall(r"\w+", self.declaration.partition("[")[0])[-1])

    @cached_property
    def dtypes(self) -> list[np.dtype[Any]]:
        """Those of the arrays that it would not misread. None are known for a struct or void."""
        element = self.dtype if self.vector is None else self.vector.base
        if re.search(r"(?<!signed )\bchar\b", self.declaration) and element == np.int8:
            return [np.dtype(np.int8), np.dtype(np.uint8)]  # its sign is the compiler's choice
        return [] if element is None else [element]

    @cached_property
    def _integers(self) -> range:
        assert self.dtype is not None
        if self.dtype.kind == "b":
            return range(2)
        return range(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max + 1)

    def scalar(self, value: Any) -> np.generic:
        """Return a number as the NumPy scalar of exactly this parameter's type."""
        assert self.dtype is not None
        if self.dtype.kind == "f":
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


def read_declaration(text: str, defines: Mapping[str, object]) -> Parameter:
    """Read a plain declaration. Any other has no dtype until kernel/types.py asks the compiler."""
    words = re.findall(r"[^\W\d]\w*", text.partition("[")[0])
    words = [str(defines.get(word, word)) for word in words if word not in _QUALIFIERS]
    type_ = " ".join(words if _DTYPES.keys() & words[-1:] else words[:-1])  # less its name
    dtype = _DTYPES.get(type_) if text.count("*") + ("[" in text) < 2 else None
    writable = "const" not in text.partition("*")[0].split()
    return Parameter(" ".join(text.split()), "*" in text or "[" in text, writable, dtype)


def split_list(text: str, separator: str = ",") -> list[str]:
    """Split at each separator that is outside all brackets and quotes."""
    parts, start, depth = [], 0, 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{<") - (token[0] in ")]}>")
        if token[0] == separator and not depth:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


def without_comments(source: str) -> str:
    """Blank out comments, strings and launch bounds. All else keeps its line and column."""
    return _NOT_CODE.sub(
        lambda match: match[0] if match[0] == '"C"' else re.sub(".", " ", match[0]), source
    )


def find_kernels(code: str, defines: Mapping[str, object]) -> list[Signature]:
    found = []
    for match in _KERNEL.finditer(code):
        texts = [] if match[3].strip() in ("", "void") else split_list(match[3])
        parameters = tuple(read_declaration(text, defines) for text in texts)
        found.append(Signature(match[2], bool(match[1]), parameters))
    return found


def find_constants(code: str) -> dict[str, str]:
    """Return the `__constant__` variables, by name, each with its qualifiers and type."""
    found: dict[str, str] = {}
    for before, after in re.findall(r"([\w \t]*)\b__constant__\b([^;]*);", code):
        declarators = [re.split(r"[\[=]", part)[0] for part in split_list(before + after)]
        for declarator in declarators:
            found |= dict.fromkeys(re.findall(r"\w+", declarator)[-1:], declarators[0])
    return found
