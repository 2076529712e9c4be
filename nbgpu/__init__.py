"""Pick a free GPU, watch its memory and time cells truthfully: `%load_ext nbgpu`."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "errors": "NbgpuError UsageError DriverError BindingError NoFreeGpuError DeviceError "
    "UnavailableError NbgpuWarning",
    "binding": "list_devices bind release system_info Device Binding SystemInfo",
    "memory": "memory_usage track_memory memory_holders free_memory memory_history",
    "timing": "synchronize timer benchmark Timing",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    # Imported at first use, to keep `%load_ext nbgpu` light.
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'nbgpu' has no attribute {name!r}")
    return getattr(import_module(f"nbgpu.{_MODULE_OF[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    import_module("nbgpu.magics").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    import_module("nbgpu.magics").unload(shell)
