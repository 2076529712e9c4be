"""Recognises running out of memory, and reads the error. Every failed cell comes here."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from nbgpu import frameworks
from nbgpu.frameworks.base import Exhausted, Framework, is_from

# No library gives these sizes as fields, but they word them alike.
_SIZE = r"(\d[\d,]*(?:\.\d*)?) ?(?:bytes|([KMGTPE]?)i?B)\b"
_REQUEST = re.compile(rf"(?:allocate|allocating|no room for) {_SIZE}", re.IGNORECASE)
_IN_USE = re.compile(rf"{_SIZE} is allocated by PyTorch")
_CACHED = re.compile(rf"{_SIZE} is reserved by PyTorch but unallocated")
_CAP = re.compile(rf"(?:limit set to: |(?=\S+ \S+ allowed;)){_SIZE}")  # CuPy's, and PyTorch's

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


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those that it wraps, the outermost first."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        # A plain MemoryError may stand for a device's, even one that it hides with `from None`.
        hidden = error.__suppress_context__ and not _where(error)
        error = error.__cause__ or (None if hidden else error.__context__)


def ran_out(error: BaseException | None) -> Exhausted | None:
    """Return where memory ran out, looking also through the errors that this one wraps."""
    places = set(map(_where, chain(error)))
    return "device" if "device" in places else "host" if "host" in places else None


def _size(pattern: re.Pattern[str], error: BaseException | None) -> int | None:
    for each in chain(error):
        if match := pattern.search(str(each)):
            power = " KMGTPE".index((match[2] or " ").upper())
            return round(float(match[1].replace(",", "")) * (1 << 10 * power))
    return None


def requested(error: BaseException | None) -> int | None:
    """Return the bytes that were asked for, if the error says."""
    return _size(_REQUEST, error)


class Pool(NamedTuple):
    """The pool at the moment of the failure, in bytes, as far as the error says."""

    in_use: int | None
    cached: int | None
    cap: int | None


def pool_then(error: BaseException) -> Pool:
    return Pool(_size(_IN_USE, error), _size(_CACHED, error), _size(_CAP, error))
