"""What Python's garbage collector can tell about the objects that exist."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any


@contextmanager
def collector_paused() -> Iterator[None]:
    """A collection would destroy the garbage that is to be found, at a cost without bound."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def with_subclasses(*bases: type) -> list[type]:
    found: dict[int, type] = {}  # by id, as a metaclass's `__hash__` is the user's code
    pending = list(bases)
    while pending:
        if id(kind := pending.pop()) not in found:
            found[id(kind)] = kind
            pending += type.__subclasses__(kind)
    return list(found.values())


def instances(kinds: Iterable[type]) -> list[Any]:
    """Return the objects of exactly these types that the collector tracks, dead or alive."""
    wanted, heap = set(map(id, kinds)), gc.get_objects()
    try:
        return list(compress(heap, map(wanted.__contains__, map(id, map(type, heap)))))
    finally:
        heap.clear()  # it may hold this call's own frame


def garbage() -> list[object]:
    """Return the dead objects that only reference cycles keep. The next collection frees them."""
    flags, known = gc.get_debug(), len(gc.garbage)
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        return gc.garbage[known:]
    finally:
        gc.set_debug(flags)
        del gc.garbage[known:]
