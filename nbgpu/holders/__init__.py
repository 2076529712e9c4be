"""What holds device memory, and how to get it back."""

from nbgpu.holders.freeing import FreedMemory, free
from nbgpu.holders.parts import find_parts
from nbgpu.holders.results import Holder, MemoryHolders
from nbgpu.holders.roots import Roots
from nbgpu.holders.search import BUDGET_S, find_holders

__all__ = [
    "BUDGET_S",
    "FreedMemory",
    "Holder",
    "MemoryHolders",
    "Roots",
    "find_holders",
    "find_parts",
    "free",
]
