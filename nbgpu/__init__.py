"""Pick a free GPU, watch its memory and time cells truthfully: `%load_ext nbgpu`.

The names in `__all__`, and those of `nbgpu.kernels`, are public. All other modules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbgpu.errors import (
    BindingError,
    DeviceError,
    DriverError,
    NbgpuError,
    NbgpuWarning,
    NoFreeGpuError,
    UnavailableError,
    UsageError,
)
from nbgpu.version import __version__ as __version__

if TYPE_CHECKING:
    from nbgpu.analysis.trace import Trace
    from nbgpu.binding import Binding, Device, bind, list_devices, release
    from nbgpu.binding.info import SystemInfo, system_info
    from nbgpu.holders import FreedMemory, Holder, MemoryHolders
    from nbgpu.memory.change import DeviceChange, MemoryChange
    from nbgpu.memory.fit import Fit, fit
    from nbgpu.memory.tracker import track_memory
    from nbgpu.monitor.history import memory_history
    from nbgpu.monitor.usage import DeviceMemory, MemoryUsage, memory_usage
    from nbgpu.record.steps import step
    from nbgpu.runs.comparison import Comparison, compare
    from nbgpu.runs.saving import load, read_trace
    from nbgpu.shell import free_memory, memory_holders
    from nbgpu.timing import Timing, benchmark, synchronize, timer
else:

    def __getattr__(name: str) -> Any:
        # Each job is imported at first use, to keep `%load_ext nbgpu` light.
        for job, names in _JOBS.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"nbgpu.{job}"), name))
        raise AttributeError(f"module 'nbgpu' has no attribute {name!r}")


_JOBS = {
    "binding": ("Binding", "Device", "bind", "list_devices", "release"),
    "binding.info": ("SystemInfo", "system_info"),
    "monitor.history": ("memory_history",),
    "holders": ("FreedMemory", "Holder", "MemoryHolders"),
    "memory.change": ("DeviceChange", "MemoryChange"),
    "memory.fit": ("Fit", "fit"),
    "memory.tracker": ("track_memory",),
    "monitor.usage": ("DeviceMemory", "MemoryUsage", "memory_usage"),
    "shell": ("free_memory", "memory_holders"),
    "timing": ("Timing", "benchmark", "synchronize", "timer"),
    "analysis.trace": ("Trace",),
    "runs.comparison": ("Comparison", "compare"),
    "runs.saving": ("load", "read_trace"),
    "record.steps": ("step",),
}
__all__ = [
    "Binding",
    "BindingError",
    "Comparison",
    "Device",
    "DeviceChange",
    "DeviceError",
    "DeviceMemory",
    "DriverError",
    "Fit",
    "FreedMemory",
    "Holder",
    "MemoryChange",
    "MemoryHolders",
    "MemoryUsage",
    "NbgpuError",
    "NbgpuWarning",
    "NoFreeGpuError",
    "SystemInfo",
    "Timing",
    "Trace",
    "UnavailableError",
    "UsageError",
    "benchmark",
    "bind",
    "compare",
    "fit",
    "free_memory",
    "list_devices",
    "load",
    "memory_history",
    "memory_holders",
    "memory_usage",
    "read_trace",
    "release",
    "step",
    "synchronize",
    "system_info",
    "timer",
    "track_memory",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    import_module("nbgpu.magics").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    import_module("nbgpu.magics").unload(shell)
