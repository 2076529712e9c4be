"""How much device memory is used, by whom, and how to get it back."""

from nbgpu.memory.freeing import FreedMemory, free_memory
from nbgpu.memory.history import memory_history
from nbgpu.memory.holders import Holder, MemoryHolders, memory_holders
from nbgpu.memory.tracking import DeviceChange, MemoryChange, track_memory
from nbgpu.memory.usage import DeviceMemory, MemoryUsage, memory_usage

__all__ = [
    "DeviceChange",
    "DeviceMemory",
    "FreedMemory",
    "Holder",
    "MemoryChange",
    "MemoryHolders",
    "MemoryUsage",
    "free_memory",
    "memory_history",
    "memory_holders",
    "memory_usage",
    "track_memory",
]
