"""What the search for holders may ask about an array library's objects."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from nbgpu.frameworks.base import Framework

# What an array is for, in training.
WEIGHTS, GRADIENTS, OPTIMIZER_STATE = "weights", "gradients", "optimizer state"
ACTIVATIONS, OTHER = "saved activations", "other"
ROLES = (WEIGHTS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, OTHER)


class Address(int):
    """A storage key that is a pointer. Libraries lend each other memory, so ranges can overlap."""

    __slots__ = ()


class Storage(NamedTuple):
    """One allocation. Views of it give equal keys, so that it is counted once."""

    key: Hashable
    device: str
    size: int
    borrowed: bool = False  # it is known to lie outside the library's pool


class Unsized:
    """Stands for an array that a graph keeps, and that cannot be reached without running code."""


class Description(NamedTuple):
    role: str | None  # WEIGHTS, GRADIENTS or OPTIMIZER_STATE
    shape: tuple[int, ...]
    dtype: str


class Searchable(Framework):
    def array_types(self) -> tuple[type, ...]:
        return ()

    def storages(self, array: Any) -> Iterable[Storage]:
        """Return the device memory that an instance of `array_types` keeps alive."""
        return ()

    def attachments(self, array: Any) -> Iterable[object]:
        """Return other objects that an array keeps alive, such as its gradient."""
        return ()

    def graph(self, array: Any) -> object | None:
        """Return the node that computed an array, if the library records that for gradients."""
        return None

    def saved_in(self, nodes: Iterable[Any]) -> Iterable[list[object]]:
        """Yield the objects that each of these nodes, and each earlier one, keeps alive."""
        return ()

    def members(self, value: object, stored: Mapping[str, object]) -> Mapping[str, object] | None:
        """Return an object's attributes as users write them, if it stores them otherwise."""
        return None

    def role_types(self) -> tuple[type, ...]:
        """Return the types other than arrays that `roles` has something to say about."""
        return ()

    def roles(self, value: Any) -> Iterable[tuple[str, object]]:
        """Return those of ROLES that an object, or what it holds, is known to have."""
        return ()
