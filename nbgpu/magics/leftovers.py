"""What the shell keeps behind the user's back: outputs and the last error."""

import re
from typing import Any

from nbgpu.memory import tracebacks
from nbgpu.memory.freeing import FreedMemory, free
from nbgpu.memory.holders import OUTPUTS, TRACEBACK, Roots

_RECENT = ("_", "__", "___")
_NUMBERED = re.compile(r"_\d+")


def _is_shells(shell: Any, name: str) -> bool:
    """A name that the user has assigned since the shell did is the user's."""
    return name in shell.user_ns_hidden and shell.user_ns_hidden[name] is shell.user_ns.get(name)


def _output_names(shell: Any) -> list[str]:
    return [name for name in shell.user_ns_hidden if name in _RECENT or _NUMBERED.fullmatch(name)]


def roots(shell: Any) -> Roots:
    last, cache = shell.last_execution_result, shell.history_manager.output_hist
    outputs = [
        *cache.values(),
        *(getattr(shell.displayhook, name, None) for name in _RECENT),
        *(shell.user_ns_hidden[name] for name in _output_names(shell)),
        getattr(last, "result", None),
    ]
    errors = tracebacks.last_errors()
    if (error := getattr(last, "error_in_exec", None)) is not None:
        errors.append(error)
    internals = shell, getattr(shell, "kernel", None), shell.user_ns, shell.user_ns_hidden, cache
    return Roots(
        {name: value for name, value in shell.user_ns.items() if not _is_shells(shell, name)},
        {OUTPUTS: outputs, TRACEBACK: errors},
        internals,
    )


def _forget(shell: Any) -> int:
    """IPython's own `%reset out` misses some of these, and wipes a `_` that the user assigned."""
    for name in _output_names(shell):
        spaces = [shell.user_ns_hidden, *([shell.user_ns] if _is_shells(shell, name) else [])]
        for namespace in spaces:
            if name in _RECENT:
                namespace[name] = ""
            else:
                del namespace[name]
    for name in _RECENT:
        setattr(shell.displayhook, name, "")
    cache = shell.history_manager.output_hist
    dropped = len(cache)
    cache.clear()
    shell.last_execution_result = shell.InteractiveTB.tb = None
    return dropped


def free_leftovers(shell: Any) -> FreedMemory:
    return free(lambda: roots(shell), lambda: _forget(shell))
