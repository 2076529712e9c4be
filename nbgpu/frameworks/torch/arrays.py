"""What PyTorch's tensors keep alive."""

from collections.abc import Iterable, Mapping
from typing import Any

from nbgpu import log
from nbgpu.frameworks.arrays import Address, Description, Searchable, Storage
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.ordinals import uuid_of
from nbgpu.frameworks.torch import graph, roles

_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


class TorchArrays(Searchable):
    def array_types(self) -> tuple[type, ...]:
        return self.library.Tensor, self.library.UntypedStorage

    def _untyped_storages(self, array: Any) -> list[Any]:
        tensor = self.library.Tensor
        if not issubclass(type(array), tensor):
            return [array]
        # Through the base class and with overrides off, so that no subclass's code runs.
        with self.library._C.DisableTorchFunction():
            names = _SPARSE_PARTS.get(str(tensor.layout.__get__(array)))
            parts = [getattr(tensor, name)(array) for name in names] if names else [array]
            return [tensor.untyped_storage(part) for part in parts]

    def storages(self, array: Any) -> Iterable[Storage]:
        return [
            Storage(Address(address), self._device(device), storage.nbytes())
            for storage in self._untyped_storages(array)
            if (device := storage.device).type in ("cpu", "cuda")
            and (address := storage.data_ptr())
        ]

    def _device(self, device: Any) -> str:
        return CPU if device.type == "cpu" else uuid_of(device.index)

    def attachments(self, array: Any) -> Iterable[object]:
        tensor = self.library.Tensor
        if not issubclass(type(array), tensor):
            return ()
        with self.library._C.DisableTorchFunction():
            # Asking any other tensor for its gradient warns.
            keeps_grad = tensor.is_leaf.__get__(array) or tensor.retains_grad.__get__(array)
            grad = tensor.grad.__get__(array) if keeps_grad else None
        # Wrappers, such as quantised and distributed tensors, keep their data in attributes.
        stored = vars(tensor)["__dict__"].__get__(array)
        return () if grad is None and not dict.__len__(stored) else (grad, stored)

    def graph(self, array: Any) -> object | None:
        tensor = self.library.Tensor
        if not issubclass(type(array), tensor):
            return None
        with self.library._C.DisableTorchFunction():
            node: object = tensor.grad_fn.__get__(array)
        return node

    def saved_in(self, nodes: Iterable[Any]) -> Iterable[list[object]]:
        return graph.saved_in(self.library, nodes)

    def members(self, value: object, stored: Mapping[str, object]) -> Mapping[str, object] | None:
        if issubclass(type(value), self.library.Tensor):
            grad = next(iter(self.attachments(value)), None)
            return stored if grad is None else {**stored, "grad": grad}
        return roles.members(self.library, value, stored)

    def role_types(self) -> tuple[type, ...]:
        return (self.library.optim.Optimizer,)

    def roles(self, value: Any) -> Iterable[tuple[str, object]]:
        return roles.roles(self.library, value)

    def describe(self, values: Iterable[Any]) -> dict[int, Description]:
        """Describe tensors, their gradients and optimizers' state, by their storages' address."""
        tensor = self.library.Tensor
        pairs: list[tuple[str | None, Any]] = [
            pair for value in values for pair in [(None, value), *self.roles(value)]
        ]
        found: dict[int, Description] = {}
        # A known role comes last, so that it replaces what a view or a detached copy said.
        for role, value in sorted(pairs, key=lambda pair: pair[0] is not None):
            with log.suppressed("describing a tensor"), self.library._C.DisableTorchFunction():
                if issubclass(type(value), tensor):
                    dtype = str(value.dtype).removeprefix("torch.")
                    for storage in self._untyped_storages(value):
                        found[storage.data_ptr()] = Description(role, tuple(value.shape), dtype)
        return found
