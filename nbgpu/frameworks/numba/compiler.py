"""Counts Numba's compilations, through its public events."""

from functools import cache
from importlib import import_module
from typing import Any


@cache
def _counter() -> Any:
    event = import_module("numba.core.event")

    class Counter(event.Listener):  # type: ignore[misc, name-defined]
        count = 0

        def on_start(self, _event: object) -> None:
            self.count += 1

        def on_end(self, _event: object) -> None:
            pass

    counter = Counter()
    event.register("numba:compile", counter)
    return counter


def compilations() -> int:
    """Return the number of compilations since the first call of this function."""
    return int(_counter().count)
