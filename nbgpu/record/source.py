"""Lines of source code, as people read them."""

import ast
import linecache
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple

from nbgpu import log
from nbgpu.errors import UsageError
from nbgpu.units import plain, quoted

_MOST_JOINED, _MOST_QUOTED = 6, 64  # lines, and characters
_OLD_CELLS = "_ipython_cache"
_ESCAPES = {"run_line_magic": "%", "run_cell_magic": "%%", "system": "!"}


class Line(NamedTuple):
    """A statement, or the header of a compound one. One that spans lines counts as its first."""

    file: str
    number: int
    source: str  # on one line
    function: str = ""  # its name, or "" at the top level
    in_cell: bool = True  # of a notebook, whose file's name means nothing to its author

    @property
    def where(self) -> str:
        """As "line 3" or "dataset.py:31"."""
        return f"{'line ' if self.in_cell else os.path.basename(self.file) + ':'}{self.number}"

    @property
    def described(self) -> str:
        """For a sentence, as "line 3 in step(), `y = f(x)`". Without a file it is an operator."""
        function = self.function and f" in {self.function}()"
        source = self.source and quoted(self.source, _MOST_QUOTED)
        return ", ".join(filter(None, [self.file and plain(self.where + function), source]))


@dataclass(frozen=True, kw_only=True)
class AtLine:
    """The base of each row that is about a line. Without a `number`, `source` says what it is."""

    source: str
    number: int | None = None
    function: str = ""
    file: str = ""
    in_cell: bool = True

    @property
    def line(self) -> Line:
        return Line(self.file, self.number or 0, self.source, self.function, self.in_cell)


def packages(names: Iterable[str] | str | None) -> tuple[str, ...]:
    """Check the packages to follow. Several may stand in one text, with commas."""
    texts = [names] if isinstance(names, str) else names or ()
    found = tuple(name.strip() for text in texts for name in str(text).split(","))
    for name in found:
        top = name.partition(".")[0]
        if not (top in sys.modules or (top.isidentifier() and find_spec(top))):
            raise UsageError(f"There is no package {name!r} to follow. Write it as in `import`.")
    return found


def _first_line(node: Any) -> int:
    return int(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))))


def _as_typed(node: ast.AST) -> str | None:
    """Return the magic or shell command that IPython turned into this statement, if it did."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), given)):
            words = [str(each.value) for each in given[:2] if isinstance(each, ast.Constant)]
            if method in _ESCAPES and words and len(words) == len(given[:2]):
                return _ESCAPES[method] + " ".join(words).strip()
    return None


class SourceFile(dict[int, Line]):
    """The statement that each line of a file belongs to.

    Only the thread that runs the user's code may look one up, which parses the file. In some
    releases of Python, two threads that parse at once end in a SystemError.
    """

    def __init__(self, file: str) -> None:
        linecache.checkcache(file)  # it may have been edited and imported again
        self._file, self.text = file, linecache.getlines(file)
        # IPython gives its cells to linecache with no time of change, or before 8 in a cache too.
        timeless = linecache.cache.get(file, ())[1:2] == (None,)
        self._in_cell = timeless or file[:1] == "<" or file in getattr(linecache, _OLD_CELLS, ())
        self.looped: set[int] = set()  # the statements in a loop of their own function
        self.calling: set[int] = set()  # those that call something
        self._parsed = False

    def __missing__(self, number: int) -> Line:
        if not self._parsed:
            self._parsed = True
            with log.suppressed(f"parsing {self._file}", SyntaxError, ValueError, RecursionError):
                self._visit(ast.parse("".join(self.text)), "", in_loop=False)
        return self.setdefault(number, self.line(number))

    def line(self, number: int, function: str = "") -> Line:
        """Return a line without parsing, so it goes on while a bracket is open."""
        source = ""
        for text in self.text[number - 1 : number - 1 + _MOST_JOINED] if number else ():
            source = f"{source} {text.strip()}".strip()
            if source.count("(") <= source.count(")"):
                break
        return Line(self._file, number, source, function * (function[:1] != "<"), self._in_cell)

    def _visit(self, node: ast.AST, function: str, *, in_loop: bool) -> None:
        in_loop |= isinstance(node, ast.For | ast.While)
        if isinstance(node, ast.stmt | ast.ExceptHandler):
            first, last = _first_line(node), node.end_lineno or node.lineno
            cases = [case.pattern for case in vars(node).get("cases", ())]
            if body := getattr(node, "body", None) or cases:
                last = max(node.lineno, _first_line(body[0]) - 1)
            texts = (text.strip() for text in self.text[first - 1 : last])
            source = " ".join(part for part in texts if part and not part.startswith("#"))
            line = Line(self._file, first, _as_typed(node) or source, function, self._in_cell)
            self.update(dict.fromkeys(range(first, last + 1), line))
            parts = (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.stmt))
            if in_loop:
                self.looped.add(first)
            if any(isinstance(n, ast.Call) for part in parts for n in ast.walk(part)):
                self.calling.add(first)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            function, in_loop = node.name, False
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                self._visit(child, function, in_loop=in_loop)
