"""What PyTorch's modules, optimizers and tensors hold, in a researcher's words.

All of it goes through the base classes' descriptors, so that no subclass's code runs.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from nbgpu.frameworks.arrays import GRADIENTS, OPTIMIZER_STATE, WEIGHTS

_TABLES = ("_parameters", "_buffers", "_modules")


def members(torch: Any, value: object, stored: Mapping[str, Any]) -> dict[str, object] | None:
    """Return a module's layers, parameters and buffers by name, and then its other attributes."""
    if not issubclass(type(value), torch.nn.Module):
        return None
    tables = [stored[name] for name in _TABLES if issubclass(type(stored.get(name)), dict)]
    found = {key: each for table in tables for key, each in dict.items(table) if type(key) is str}
    return found | {name: each for name, each in stored.items() if name not in _TABLES}


def _values(held: Any) -> list[object]:
    return list(dict.values(held)) if issubclass(type(held), dict) else [held]


def roles(torch: Any, value: Any) -> Iterator[tuple[str, object]]:
    tensor, optimizer = torch.Tensor, torch.optim.Optimizer
    if issubclass(type(value), optimizer):
        state = vars(optimizer)["__dict__"].__get__(value).get("state")
        for entry in _values(state):
            yield from ((OPTIMIZER_STATE, each) for each in _values(entry))
    elif issubclass(type(value), tensor):
        with torch._C.DisableTorchFunction():
            leaf = tensor.is_leaf.__get__(value)
            trained = leaf and tensor.requires_grad.__get__(value)
            grad = (
                tensor.grad.__get__(value) if leaf or tensor.retains_grad.__get__(value) else None
            )
        if grad is not None:
            yield GRADIENTS, grad
        if trained or type.__subclasscheck__(torch.nn.Parameter, type(value)):
            yield WEIGHTS, value
