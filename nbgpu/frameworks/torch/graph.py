"""What an autograd graph keeps for the backward pass, which the garbage collector cannot see."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from nbgpu import log


@cache
def _slots(kind: type) -> list[str]:
    # The `_saved_` twins would run unpack hooks, and with them a checkpoint's whole forward pass.
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _held(node: Any) -> list[object]:
    # A leaf's node holds the leaf, and that of a user's Function holds its context's attributes.
    held = [getattr(node, "variable", None), getattr(node, "__dict__", None)]
    kind: type = type(node)
    for name in _slots(kind):
        # This fails once backward has run, or if PyTorch is too old.
        with log.suppressed("reading a saved tensor", RuntimeError, AttributeError):
            saved = getattr(node, name)
            held += [each.data for each in (saved if type(saved) is tuple else [saved])]
    return held


def saved_in(nodes: Iterable[Any]) -> Iterator[list[object]]:
    """Yield what each node holds, from these back to the leaves."""
    pending = list(nodes)
    seen = {}  # PyTorch makes a node's Python object on demand, so its id lasts only while held
    while pending:
        node = pending.pop()
        if node is not None and id(node) not in seen:
            seen[id(node)] = node
            yield _held(node)
            pending += [earlier for earlier, _ in node.next_functions]
