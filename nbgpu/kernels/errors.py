"""The errors that only kernels raise."""

from nbgpu.errors import NbgpuError
from nbgpu.units import format_size


class CompileError(NbgpuError):
    """A kernel's source does not compile. The message is the compiler's."""


class OutOfMemoryError(NbgpuError, MemoryError):
    """The device has no room for an array."""


def gist(error: Exception) -> str:
    """Return the line of a library's long message that names the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip("= ")]
    # CuPy explains a failed import first. Other messages end in general advice.
    line = lines[-1 if isinstance(error, ImportError) else 0] if lines else type(error).__name__
    return line.rstrip(".")


def out_of_memory(size: int, where: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"Out of memory: no room for {format_size(size)} on {where}.\n"
        "Use a smaller array, or delete others: `%gpumem vars` lists them."
    )
