"""One adapter for each array library. An adapter never imports its library."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

from nbgpu import log
from nbgpu.errors import from_signal_handler

if TYPE_CHECKING:  # a script that binds before it imports a library needs no adapter
    from nbgpu.frameworks.base import Framework
    from nbgpu.frameworks.binding import Bindable

T = TypeVar("T")
Job = TypeVar("Job", bound="Framework")

# Each library's module has an adapter module of the same name here, with a class `Adapter`.
LIBRARIES = ("cupy", "torch", "jax", "tensorflow", "numba")

_registered: list[Framework] = []


def register(adapter: Framework) -> None:
    """Add an adapter from a higher layer, as the CPU device of nbgpu.kernels does."""
    _registered.append(adapter)


@cache
def adapter(module: str) -> Bindable:
    return import_module(f"{__name__}.{module}").Adapter()  # type: ignore[no-any-return]


def _is_imported(module: str) -> bool:
    spec = getattr(sys.modules.get(module), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)


def _is_installed(module: str) -> bool:
    # A bare folder of that name, as an uninstall may leave, has no origin.
    return bool(
        sys.modules.get(module) or getattr(importlib.util.find_spec(module), "origin", None)
    )


def installed() -> list[Bindable]:
    return [adapter(module) for module in LIBRARIES if _is_installed(module)]


def libraries() -> list[Bindable]:
    """Return an adapter for each library that has been imported in full."""
    return [adapter(module) for module in LIBRARIES if _is_imported(module)]


def loaded(job: type[Job]) -> list[Job]:
    """Return the adapters in use that follow a job's protocol."""
    return [each for each in (*libraries(), *_registered) if isinstance(each, job)]


def record_failure(failed: Framework, error: Exception, failures: dict[str, str] | None) -> None:
    if from_signal_handler(error):
        raise error
    log.debug("%s failed, and is left out", failed.name, stacklevel=2)
    if failures is not None:
        failures[failed.name] = f"{type(error).__name__}: {error}"


def ask(
    adapters: Iterable[Job],
    question: Callable[[Job], T],
    failures: dict[str, str] | None = None,
) -> dict[Job, T]:
    """Return each adapter's answer. One that fails is left out, logged and named in `failures`."""
    answers = {}
    for each in adapters:
        try:
            answers[each] = question(each)
        except Exception as error:
            record_failure(each, error, failures)
    return answers


def missing_private_names(module: str) -> list[str]:
    """Import a library, and return the private names that its adapter needs and it lacks."""
    import pkgutil

    import_module(module)
    missing = []
    for name in adapter(module).private_names():
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            log.debug("%s is missing", name)
            missing.append(name)
    return missing
