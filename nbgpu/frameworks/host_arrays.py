"""NumPy's arrays, which count as holders where the host is the device."""

import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any

from nbgpu.frameworks.arrays import Address, Searchable, Storage
from nbgpu.frameworks.base import CPU


class HostArrays(Searchable):
    name = "NumPy"

    def array_types(self) -> tuple[type, ...]:
        return (sys.modules["numpy"].ndarray,) if "numpy" in sys.modules else ()

    def storages(self, array: Any) -> Iterable[Storage]:
        plain = _plain(array)
        if not sys.modules["numpy"].ndarray.flags.__get__(array).owndata:
            return ()  # its base does
        return (Storage(Address(plain.ctypes.data), CPU, plain.nbytes),)

    def attachments(self, array: Any) -> Iterable[object]:
        # The garbage collector sees neither an array's base nor the objects inside it.
        plain, base = _plain(array), sys.modules["numpy"].ndarray.base.__get__(array)
        if plain.dtype == object:
            return chain([base], plain.flat)
        return () if base is None else (base,)


def _plain(array: Any) -> Any:
    """Return a view through which no subclass's code runs."""
    ndarray = sys.modules["numpy"].ndarray
    return ndarray.view(array, ndarray)
