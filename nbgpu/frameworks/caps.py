"""Caps on the libraries' memory pools.

Libraries that have not started yet, here or in a child process, are capped through environment
variables; those that have started are capped through their own calls.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nbgpu import frameworks

if TYPE_CHECKING:  # most bindings cap nothing, and need not import it
    from nbgpu.frameworks.binding import Bindable


@dataclass
class Caps:
    ordinals: Sequence[int]
    variables: dict[str, str] = field(default_factory=dict)
    capped: list[str] = field(default_factory=list)
    uncapped: dict[str, str] = field(default_factory=dict)  # library: why


def _every_library() -> list["Bindable"]:
    """Variables are set for all, since a child process may be another environment's Python."""
    return [frameworks.adapter(module) for module in frameworks.LIBRARIES]


def preallocated() -> list[str]:
    """Return the libraries that keep the memory which they took when they started."""
    answers = frameworks.ask(frameworks.libraries(), lambda adapter: adapter.has_preallocated())
    return [adapter.name for adapter, has in answers.items() if has]


def no_preallocation(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add. The user's own values stand."""
    wanted = (pair for adapter in _every_library() for pair in adapter.no_preallocation.items())
    return {name: value for name, value in wanted if name not in env}


def cap(
    ordinals: Sequence[int], size: int, total: int | None, env: Mapping[str, str], for_command: bool
) -> Caps:
    """Cap each pool at `size` bytes. The caller sets the returned variables."""
    from nbgpu.frameworks.binding import Cap

    caps = Caps(ordinals, no_preallocation(env))
    fraction = f"{max(1e-6, min(1, size / total)):.6f}" if total else None
    wanted = Cap(ordinals, size, fraction, env, for_command, caps.variables)
    pooled = [adapter for adapter in _every_library() if adapter.has_pool]
    outcomes = frameworks.ask(pooled, lambda adapter: adapter.cap(wanted), caps.uncapped)
    for adapter in filter(outcomes.__contains__, frameworks.installed()):
        if why_not := outcomes[adapter]:
            caps.uncapped[adapter.name] = why_not
        else:
            caps.capped.append(adapter.name)
    return caps


def lift(caps: Caps) -> None:
    """Undo `cap` as far as each library can."""
    capped = [adapter for adapter in _every_library() if adapter.name in caps.capped]
    frameworks.ask(capped, lambda adapter: adapter.lift_cap(caps.ordinals))
