"""What IPython keeps alive behind the user's back: cached outputs and the last error.

Only this module knows the shell's internals. It never imports IPython, so that the functions
here work in a script, and in a notebook do what the magics do.
"""

import ast
import gc
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from traceback import walk_stack
from typing import Any

from nbgpu import log
from nbgpu.errors import UsageError
from nbgpu.holders import (
    BUDGET_S,
    FreedMemory,
    MemoryHolders,
    Roots,
    find_holders,
    find_parts,
    free,
)
from nbgpu.holders.leftovers import forget_last_error, last_errors
from nbgpu.holders.objects import type_name
from nbgpu.units import parse_duration

_RECENT = ("_", "__", "___")
_NUMBERED = re.compile(r"_\d+")
_OUTPUT_NAME = re.compile(r"(?:(?<![\w.])|(?<=\\n))(?:_{1,3}|_\d+)\b")
_OWN_SCOPE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)
_RUNS_MAGIC = ("run_line_magic", "run_cell_magic")


def _running_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def _main_namespace(shell: Any) -> Mapping[str, object]:
    return shell.user_ns if shell else vars(sys.modules["__main__"])


def _assigned(source: str, running: float = math.inf) -> Iterator[str]:
    """Yield the globals that a cell has assigned by the running line, also within a %%time."""
    body: list[ast.stmt] = []
    with log.suppressed("parsing a cell", SyntaxError, ValueError, RecursionError):
        body = ast.parse(source).body if _OUTPUT_NAME.search(source) else []
    begun = [statement for statement in body if statement.lineno <= running]
    pending: list[tuple[ast.AST, float]] = [
        (statement, running if statement is begun[-1] else math.inf) for statement in begun
    ]
    while pending:
        node, end = pending.pop()
        if isinstance(node, _OWN_SCOPE) or getattr(node, "lineno", 0) >= end:
            continue
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _RUNS_MAGIC:
            yield from _assigned(str(getattr(node.args[-1], "value", "")) if node.args else "")
        pending += [(child, end) for child in ast.iter_child_nodes(node)]


def _reassigned(shell: Any) -> set[str]:
    """Return the names of outputs that the user has assigned since the shell did.

    After `model` and then `_ = model` the value is the same, so only the source can tell.
    """
    cells, outputs = shell.history_manager.input_hist_parsed, shell.history_manager.output_hist
    if not outputs:
        return set()
    namespace, latest, names = shell.user_ns, max(outputs), set()
    lines = [line for frame, line in walk_stack(sys._getframe()) if frame.f_globals is namespace]
    for number in range(min(outputs) + 1, len(cells)):
        running = lines[-1] if lines and number == len(cells) - 1 else math.inf
        for name in filter(_is_output_name, _assigned(cells[number], running)):
            if number > (latest if name in _RECENT else int(name[1:])):
                names.add(name)
    return names


def _shells_names(shell: Any) -> set[str]:
    """Return the names in the namespace that are the shell's, and no variables of the user's."""
    hidden = shell.user_ns_hidden.items()
    return {name for name, value in hidden if value is shell.user_ns.get(name)} - _reassigned(shell)


def _is_output_name(name: str) -> bool:
    return name in _RECENT or bool(_NUMBERED.fullmatch(name))


def _output_names(shell: Any) -> list[str]:
    return list(filter(_is_output_name, shell.user_ns_hidden))


def _internals(shell: Any) -> list[object]:
    """Return the objects through which any library could reach the outputs and the last error."""
    history, asyncio = shell.history_manager, sys.modules.get("asyncio")
    found = [shell, getattr(shell, "kernel", None), shell.user_ns, shell.user_ns_hidden]
    found += [history, history.output_hist, shell.displayhook, shell.InteractiveTB]
    # A cell that awaits runs as a task, which a logger's stream leads to by way of the loop.
    loop = asyncio and asyncio._get_running_loop()
    return [*found, shell.last_execution_result, loop]


def roots_of(namespace: Mapping[str, object], shell: Any = None) -> Roots:
    """Return a namespace's variables, with what the shell keeps if they are the shell's."""
    shell = shell or _running_shell()
    main = namespace is _main_namespace(shell)
    if not shell or not main:
        return Roots(dict(namespace), errors=last_errors(), opaque=[namespace], modules=main)
    last = shell.last_execution_result
    outputs = [
        *shell.history_manager.output_hist.values(),
        *(getattr(shell.displayhook, name, None) for name in _RECENT),
        *(shell.user_ns_hidden[name] for name in _output_names(shell)),
        getattr(last, "result", None),
    ]
    errors = last_errors()
    if (error := getattr(last, "error_in_exec", None)) is not None:
        errors.append(error)
    hidden = _shells_names(shell)
    variables = {name: value for name, value in namespace.items() if name not in hidden}
    return Roots(variables, outputs, errors, _internals(shell), modules=True)


def _forget_error(shell: Any) -> bool:
    """Drop the last error, and return whether there was one. This needs no memory."""
    had_error = bool(last_errors())
    forget_last_error()
    if shell:
        had_error |= getattr(shell.last_execution_result, "error_in_exec", None) is not None
        shell.last_execution_result = shell.InteractiveTB.tb = None
    return had_error


def _forget_outputs(shell: Any) -> int:
    """Drop the shell's references to outputs, and return how many it had.

    IPython's own `%reset out` misses some of these, and wipes a `_` that the user assigned.
    """
    if not shell:
        return 0
    shells = _shells_names(shell)
    for name in _output_names(shell):
        for space in (shell.user_ns_hidden, *([shell.user_ns] if name in shells else [])):
            if name in _RECENT:
                space[name] = ""
            else:
                space.pop(name, None)
    for name in _RECENT:
        setattr(shell.displayhook, name, "")
    cache = shell.history_manager.output_hist
    dropped = len(cache)
    cache.clear()
    return dropped


def free_in(shell: Any) -> FreedMemory:
    """`shell` is None in a script."""
    had_error, outputs = False, 0

    def forget() -> tuple[bool, int]:
        nonlocal had_error, outputs
        had_error |= _forget_error(shell)
        outputs += _forget_outputs(shell)
        return had_error, outputs

    def roots() -> Roots:
        return roots_of(_main_namespace(shell), shell)

    try:
        return free(forget, roots)
    except MemoryError:
        had_error |= _forget_error(shell)  # first, as even logging needs memory
        log.debug("measuring before freeing failed")
    forget()
    gc.collect()
    return replace(free(forget, roots), measured=False)


def holders_in(
    shell: Any, namespace: Mapping[str, object], name: str | None, budget: float | None
) -> MemoryHolders:
    roots, budget = roots_of(namespace, shell), BUDGET_S if budget is None else budget
    if name is None:
        return find_holders(roots, budget)
    return find_parts(name, replace(roots, variables=namespace), budget)  # `Out` can be opened too


def free_memory() -> FreedMemory:
    """Drop old tracebacks and a notebook's output cache, and empty the libraries' caches.

    No variable is touched. Returns what went back to the devices, and their use afterwards.
    """
    return free_in(_running_shell())


def memory_holders(
    namespace: Mapping[str, object] | None = None,
    *,
    name: str | None = None,
    budget: str | float = BUDGET_S,
) -> MemoryHolders:
    """Return the variables that hold device memory, looking inside containers and objects.

    `namespace` defaults to the notebook's or the script's variables. With a `name`, such as
    "model" or 'cache["k"]', the holders are that variable's parts. The search stops after
    `budget`, in seconds or as text such as "1m", and the result names what it left unfinished.

    Raises UsageError for a namespace that is no mapping, a name that leads nowhere, or a budget
    that is no duration.
    """
    shell = _running_shell()
    namespace = _main_namespace(shell) if namespace is None else namespace
    if not isinstance(namespace, Mapping):
        raise UsageError(f"Expected a mapping such as globals(), not {type_name(namespace)}.")
    if not isinstance(name, str | None):
        raise UsageError(f'Give the name as text, as in name="model", not as {type_name(name)}.')
    return holders_in(shell, namespace, name, parse_duration(budget))
