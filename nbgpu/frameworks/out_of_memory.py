"""Recognises running out of memory. Every failed cell comes here."""

from nbgpu import frameworks
from nbgpu.frameworks.base import Exhausted, Framework, is_from

# How the driver, the runtime and cuBLAS or cuDNN say it, whichever library passes that on.
_CUDA_WORDS = (
    "cuda_error_out_of_memory",
    "cudaerrormemoryallocation",
    "cuda out of memory",
    "cuda error: out of memory",
    "_status_alloc_failed",
)


def _where(error: BaseException) -> Exhausted | None:
    answers = frameworks.ask(frameworks.loaded(Framework), lambda adapter: adapter.ran_out(error))
    if where := next(filter(None, answers.values()), None):
        return where
    passed_on = isinstance(error, RuntimeError | MemoryError)
    passed_on |= is_from(error, "cuda", *frameworks.LIBRARIES)
    if passed_on and any(words in str(error).lower() for words in _CUDA_WORDS):
        return "device"
    return "host" if isinstance(error, MemoryError) else None


def ran_out(error: BaseException | None) -> Exhausted | None:
    """Return where memory ran out, looking also through the errors that this one wraps."""
    seen, where = set(), None
    while error is not None and id(error) not in seen and where != "device":
        seen.add(id(error))
        # A plain MemoryError may stand for a device's, even one that it hides with `from None`.
        where = _where(error) or where
        hidden = error.__suppress_context__ and not where
        error = error.__cause__ or (None if hidden else error.__context__)
    return where
