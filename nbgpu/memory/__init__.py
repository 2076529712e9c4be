"""How much device memory is used, by whom, and how to get it back."""

from nbgpu.memory.history import memory_history
from nbgpu.memory.usage import DeviceMemory, MemoryUsage, memory_usage

__all__ = ["DeviceMemory", "MemoryUsage", "memory_history", "memory_usage"]
