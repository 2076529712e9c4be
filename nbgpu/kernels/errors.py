"""The errors that only kernels raise."""

from nbgpu.errors import NbgpuError
from nbgpu.units import format_size


class CompileError(NbgpuError):
    """A kernel's source does not compile. The message is the compiler's."""


class OutOfMemoryError(NbgpuError, MemoryError):
    """The device has no room for an array."""


def out_of_memory(size: int, where: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"Out of memory: no room for {format_size(size)} on {where}.\n"
        "Use a smaller array, or delete others: `%gpumem vars` lists them."
    )
