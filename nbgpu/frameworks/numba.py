"""Numba. It works in the primary contexts and keeps no pool."""

from types import ModuleType

from nbgpu.frameworks.base import Framework


class Adapter(Framework):
    name = "Numba"

    def __init__(self, numba: ModuleType) -> None:
        self._numba = numba
