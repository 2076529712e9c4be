"""The body of a magic, compiled once and run as IPython would have run it.

`shell.run_cell` will not do: it swallows the cell's exception and displays its value itself.
"""

import ast
import dis
import inspect
import io
import sys
import tokenize
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple, cast

from nbgpu.errors import UsageError
from nbgpu.record.clock import THREAD

_BINDINGS = ("STORE_NAME", "STORE_GLOBAL", "DELETE_NAME", "DELETE_GLOBAL")
_AWAIT = (
    "This magic cannot run top-level `await`, so nothing has run. Put the code in a block "
    "instead: `with nbgpu.timer() as t:` or `with nbgpu.track_memory() as m:`."
)


class Statement(NamedTuple):
    number: int  # of its first line in the notebook's cell
    source: str
    run: Callable[[], Any]


def _ends_in_semicolon(python: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(python).readline)
    words = [t.string for t in tokens if t.string.strip() and t.type != tokenize.COMMENT]
    return words[-1:] == [";"]


def _lines_above(source: str, typed: str) -> int:
    """Count the lines above the source's first statement in the cell as it was typed."""
    code = source.strip()
    whole = typed if code in typed else source
    return whole.count("\n", 0, whole.rfind(code))


def _text(node: ast.stmt, python: str, typed: list[str]) -> str:
    """Return a statement on one line, and a nested magic as it was typed."""
    text = ast.get_source_segment(python, node) or ""
    if "get_ipython()." in text:
        text = "\n".join(typed[node.lineno - 1 : node.end_lineno]) or text
    return " ".join(line.strip() for line in text.splitlines())


class Cell:
    """Making one raises SyntaxError or UsageError if the source cannot run.

    `local_ns` holds the locals of the function that a line magic stands in.
    """

    def __init__(self, shell: Any, source: str, local_ns: dict[str, Any] | None = None) -> None:
        self.source = source
        self._globals = shell.user_global_ns
        self._locals = shell.user_ns if local_ns is None else local_ns

        inputs = shell.history_manager.input_hist_raw
        padding = "\n" * _lines_above(source, inputs[-1] if inputs else "")
        self.python: str = padding + shell.transform_cell(source).lstrip("\n")
        self._filename = shell.compile.cache(self.python, len(inputs) - 1)
        nodes = shell.transform_ast(shell.compile.ast_parse(self.python, self._filename)).body

        silent = _ends_in_semicolon(self.python) or shell.ast_node_interactivity == "none"
        self._codes = [self._compile(shell, n, n is nodes[-1] and not silent) for n in nodes]
        self._runs = [self._runner(code) for code in self._codes]
        # A stacked magic of ours starts the recording when its own body runs.
        self._is_magic = source.lstrip().startswith(("%%gputime", "%%gpumem"))
        self._nodes, self._typed = nodes, (padding + source.strip()).splitlines()

    @property
    def statements(self) -> list[Statement]:
        return [
            Statement(node.lineno, _text(node, self.python, self._typed), run)
            for node, run in zip(self._nodes, self._runs, strict=True)
        ]

    def _compile(self, shell: Any, node: ast.stmt, gives_value: bool) -> CodeType:
        with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            if gives_value and isinstance(node, ast.Expr):
                code = shell.compile(ast.Expression(node.value), self._filename, "eval")
            else:
                code = shell.compile(ast.Module([node], []), self._filename, "exec")
        if code.co_flags & inspect.CO_COROUTINE:
            raise UsageError(_AWAIT)
        return cast(CodeType, code)

    def _runner(self, code: CodeType) -> Callable[[], Any]:
        if self._locals is self._globals:
            return FunctionType(code, self._globals)  # what eval makes anew on every call
        if self._nests(code):
            return partial(self.evaluate, code)
        return partial(eval, code, self._globals, self._locals)

    def _nests(self, code: CodeType) -> bool:
        in_function = self._locals is not self._globals
        return in_function and any(isinstance(constant, CodeType) for constant in code.co_consts)

    def evaluate(self, code: CodeType) -> Any:
        """Run code among the cell's variables."""
        # A lambda or comprehension sees only globals, so a function's locals must pose as such.
        scope = {**self._globals, **self._locals} if self._nests(code) else self._globals
        return eval(code, scope, self._locals)

    def run(self) -> Any:
        """Run the cell. Return its last expression's value, or None if `;` silences that."""
        __tracebackhide__ = True
        value = None
        for node, run in zip(self._nodes, self._runs, strict=True):
            if THREAD.recorder and not self._is_magic:
                THREAD.recorder.statement(sys._getframe(), self._filename, node.lineno)
            value = run()
        return value

    @property
    def assigned(self) -> set[str]:
        """The names that the cell binds or deletes at its top level."""
        steps = (step for code in self._codes for step in dis.get_instructions(code))
        return {step.argval for step in steps if step.opname in _BINDINGS}


def without_own_frames(error: BaseException) -> BaseException:
    """Start the error's traceback at the user's code, if it reaches that far."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith(("nbgpu.", "IPython.")):
        entry = entry.tb_next
    return error.with_traceback(entry) if entry or isinstance(error, SyntaxError) else error
