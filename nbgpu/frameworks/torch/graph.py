"""What an autograd graph keeps for the backward pass, which the garbage collector cannot see.

Reading a node's `_saved_x` would run an unpack hook, and with it a checkpoint's forward pass.
Its twin `_raw_saved_x` runs nothing.
"""

import ctypes
from collections.abc import Iterable, Iterator
from functools import cache
from types import FunctionType
from typing import Any

from nbgpu import log
from nbgpu.frameworks.arrays import Unsized


@cache
def _slots(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _tensor_pointer(saved: object) -> int:
    """Read the first field of the C++ object, whose address is the first field of its wrapper."""
    word = ctypes.c_size_t.from_address
    return word(word(id(saved) + object.__basicsize__).value).value


@cache
def _no_tensor(torch: Any) -> int:
    """Return the pointer in a slot that is empty, or whose tensor a hook has packed."""
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.empty(0, device="cpu", requires_grad=True).mul(2).grad_fn
        return _tensor_pointer(node._raw_saved_self)  # its gradient does not need it


def _is_packed(saved: Any) -> bool:
    """Without a tensor this call always fails and changes nothing, but it says why."""
    try:
        saved.register_hooks(id, id)
    except RuntimeError as error:
        return "already been set" in str(error)
    return False


def _before_2_10(torch: Any, node: Any, name: str, saved: Iterable[Any]) -> Iterable[object]:
    """These releases do not show what is saved, so unpack it only where no hook would run."""
    if any(_tensor_pointer(each) == _no_tensor(torch) and _is_packed(each) for each in saved):
        return [Unsized()]
    name = "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw")
    try:
        unpacked = getattr(node, name)
    except RuntimeError as error:  # backward has freed it, or it has been changed in place
        return [Unsized()] if "inplace" in str(error) else []
    return unpacked if type(unpacked) is tuple else [unpacked]


def _checkpoint_inputs(torch: Any, hook: object) -> Iterator[object]:
    """Only the frame in the closure of a checkpoint's hook leads to its inputs."""
    if type(hook) is FunctionType and hook.__module__ == "torch.utils.checkpoint":
        for cell in hook.__closure__ or ():
            frame = getattr(cell.cell_contents, "__dict__", {})
            if (saver := frame.get("input_saver")) is not None and saver.grad_fn:
                yield from (each.data for each in saver.grad_fn._raw_saved_tensors)
            inputs = frame.get("saved_args", ())  # which replaced the saver
            yield from (
                each.data for each in inputs if type(each) is torch._C._autograd.SavedTensor
            )


def _held(torch: Any, node: Any) -> list[object]:
    # A leaf's node holds the leaf, and that of a user's Function holds its context's attributes.
    held = [getattr(node, "variable", None), getattr(node, "__dict__", None)]
    kind: type = type(node)
    for name in _slots(kind):
        with log.suppressed("reading a tensor that backward has freed", RuntimeError):
            slot = getattr(node, name)
            saved = [each for each in (slot if type(slot) is tuple else [slot]) if each is not None]
            if not hasattr(torch._C._autograd.SavedTensor, "data"):
                held += _before_2_10(torch, node, name, saved)
                continue
            for each in saved:
                held += [each.data, *_checkpoint_inputs(torch, each.unpack_hook)]
    return held


def saved_in(torch: Any, nodes: Iterable[Any]) -> Iterator[list[object]]:
    """Yield what each node holds, from these back to the leaves."""
    pending = list(nodes)
    seen = {}  # PyTorch makes a node's Python object on demand, so its id lasts only while held
    while pending:
        node = pending.pop()
        if node is not None and id(node) not in seen:
            seen[id(node)] = node
            yield _held(torch, node)
            pending += [earlier for earlier, _ in node.next_functions]
