"""One small adapter for each array library. Only libraries that the user imported are seen."""

import sys
from importlib import import_module

from nbgpu.frameworks.base import Framework

# Each library's module has an adapter module of the same name here, with a class `Adapter`.
LIBRARIES = ("cupy", "torch", "jax", "tensorflow", "numba")

_adapters: dict[str, Framework] = {}
_registered: list[Framework] = []


def register(adapter: Framework) -> None:
    """Add an adapter from a higher layer, as the CPU device of nbgpu.kernels does."""
    _registered.append(adapter)


def libraries() -> list[Framework]:
    """Return an adapter for each library that has been imported in full."""
    found = []
    for name in LIBRARIES:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is None or getattr(spec, "_initializing", False):
            continue
        if name not in _adapters:
            _adapters[name] = import_module(f"{__name__}.{name}").Adapter(sys.modules[name])
        found.append(_adapters[name])
    return found


def loaded() -> list[Framework]:
    return libraries() + _registered
