"""Where a search starts: the user's variables, and what is kept behind their back.

A notebook's shell keeps outputs and the last error. It is found through the `get_ipython` among
the variables, so nothing here imports IPython, and the functions do what the magics do.
"""

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from nbgpu.memory import tracebacks

OUTPUTS, TRACEBACK, EARLIER = "the output cache", "the last traceback", "earlier tracebacks"

_RECENT = ("_", "__", "___")
_NUMBERED = re.compile(r"_\d+")


@dataclass(frozen=True)
class Roots:
    variables: Mapping[str, object]
    leftovers: Mapping[str, Sequence[object]] = field(default_factory=dict)
    opaque: Collection[object] = ()  # what a search must not enter


def main_namespace() -> dict[str, object]:
    return vars(sys.modules["__main__"])


def _shell_of(namespace: Mapping[str, object]) -> Any:
    getter = namespace.get("get_ipython")
    shell = getter.__self__ if type(getter) is MethodType else None
    return shell if getattr(shell, "user_ns", None) is namespace else None


def _is_shells(shell: Any, name: str) -> bool:
    """A name that the user has assigned since the shell did is the user's."""
    return name in shell.user_ns_hidden and shell.user_ns_hidden[name] is shell.user_ns.get(name)


def _output_names(shell: Any) -> list[str]:
    return [name for name in shell.user_ns_hidden if name in _RECENT or _NUMBERED.fullmatch(name)]


def _failures(errors: Sequence[BaseException]) -> dict[str, Sequence[object]]:
    return {TRACEBACK: errors, EARLIER: tracebacks.ended_calls()} if errors else {}


def roots_of(namespace: Mapping[str, object]) -> Roots:
    shell = _shell_of(namespace)
    if shell is None:
        return Roots(dict(namespace), _failures(tracebacks.last_errors()), [namespace])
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
        {OUTPUTS: outputs, **_failures(errors)},
        internals,
    )


def forget_outputs(namespace: Mapping[str, object]) -> int:
    """Drop a shell's references to outputs and errors, and return how many outputs it had.

    IPython's own `%reset out` misses some of these, and wipes a `_` that the user assigned.
    """
    shell = _shell_of(namespace)
    if shell is None:
        return 0
    for name in _output_names(shell):
        spaces = [shell.user_ns_hidden, *([shell.user_ns] if _is_shells(shell, name) else [])]
        for space in spaces:
            if name in _RECENT:
                space[name] = ""
            else:
                del space[name]
    for name in _RECENT:
        setattr(shell.displayhook, name, "")
    cache = shell.history_manager.output_hist
    dropped = len(cache)
    cache.clear()
    shell.last_execution_result = shell.InteractiveTB.tb = None
    return dropped
