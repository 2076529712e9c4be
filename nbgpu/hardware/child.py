"""Asks a question in a child process, where starting CUDA or crashing costs the kernel nothing."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from nbgpu.errors import NbgpuError

_ANSWER = "nbgpu-answer:"  # libraries print to stdout too
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from nbgpu.hardware.child import serve; serve(*sys.argv[2:])"
)


class ChildError(NbgpuError):
    """The child raised, crashed or ran out of time."""


class ChildTimeoutError(ChildError):
    pass


def ask(
    function: Callable[..., Any],
    *arguments: Any,
    timeout: float,
    env: Mapping[str, str] | None = None,
) -> Any:
    """Return `function(*arguments)` from a fresh interpreter. Both travel as JSON."""
    # The working folder is left off the path: a stray file there may shadow a library.
    path = json.dumps([entry for entry in sys.path if entry and isinstance(entry, str)])
    call = function.__module__, function.__name__, json.dumps(arguments)
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-c", _BOOT, path, *call],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            env=env,
        )
    except subprocess.TimeoutExpired:
        raise ChildTimeoutError(f"no answer within {timeout:.0f} s") from None
    _, found, answer = done.stdout.rpartition(_ANSWER)
    if not found:
        last_words = done.stderr.strip().rpartition("\n")[2]
        raise ChildError(f"the process ended with status {done.returncode} {last_words}".strip())
    reply = json.loads(answer.partition("\n")[0])
    if "error" in reply:
        raise ChildError(reply["error"])
    return reply["value"]


def serve(module: str, function: str, arguments: str) -> None:
    try:
        reply = {"value": getattr(import_module(module), function)(*json.loads(arguments))}
    except Exception as error:
        kind = "" if isinstance(error, NbgpuError) else f"{type(error).__name__}: "
        reply = {"error": kind + " ".join(str(error).split())}
    print(f"\n{_ANSWER}{json.dumps(reply)}", flush=True)
    os._exit(0)  # a framework's teardown takes seconds, and can hang on a faulty device
