"""Recognises running out of memory. It imports nothing, since every failed cell comes here."""

from typing import Literal

_DEVICE_ERRORS = {"OutOfMemoryError", "ResourceExhaustedError"}  # CuPy and PyTorch; TensorFlow
_LIBRARIES = {"cupy", "cupy_backends", "torch", "jax", "jaxlib", "tensorflow", "numba", "cuda"}
_DEVICE_WORDS = (
    "cuda_error_out_of_memory",
    "cudaerrormemoryallocation",
    "cuda out of memory",
    "cuda error: out of memory",
    "resource_exhausted: out of memory",
    "_status_alloc_failed",
)
_HOST_WORDS = "defaultcpuallocator: "  # PyTorch raises a plain RuntimeError


def _where(error: BaseException) -> Literal["device", "host"] | None:
    kinds = type(error).__mro__
    from_library = any(kind.__module__.partition(".")[0] in _LIBRARIES for kind in kinds)
    if from_library and any(kind.__name__ in _DEVICE_ERRORS for kind in kinds):
        return "device"
    if from_library or isinstance(error, RuntimeError | MemoryError):
        message = str(error).lower()
        if any(words in message for words in _DEVICE_WORDS):
            return "device"
        if isinstance(error, MemoryError) or _HOST_WORDS in message:
            return "host"
    return None


def ran_out(error: BaseException | None) -> Literal["device", "host"] | None:
    """Return where memory ran out, looking also through the errors that this one wraps."""
    seen, where = set(), None
    while error is not None and id(error) not in seen and where != "device":
        seen.add(id(error))
        # A plain MemoryError may stand for a device's, even one that it hides with `from None`.
        where = _where(error) or where
        hidden = error.__suppress_context__ and not where
        error = error.__cause__ or (None if hidden else error.__context__)
    return where
