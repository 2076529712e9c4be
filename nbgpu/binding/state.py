"""The binding in force in this process, and everything that changes with it."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass

from nbgpu import frameworks
from nbgpu.binding import environment, late, leases, mask
from nbgpu.binding.request import Request
from nbgpu.frameworks import caps
from nbgpu.hardware import claim, cuda


@dataclass
class Bound:
    request: Request
    uuids: tuple[str, ...] = ()
    pools: caps.Caps | None = None
    switched: bool = False
    verified: bool = False

    def holds(self, visible: tuple[str, ...] | None) -> bool:
        """Return whether CUDA sees, or still can see, what was promised."""
        return visible is None or self.switched or visible == self.uuids


current: Bound | None = None
lock = threading.RLock()  # the panel's buttons may bind from another thread


def lift_caps() -> None:
    if current and current.pools:
        caps.lift(current.pools)


def commit(bound: Bound | None, variables: Mapping[str, str]) -> None:
    global current
    current = bound
    environment.apply(variables)
    leases.keep_only(bound.uuids if bound else ())
    claim.record(bound.uuids if bound else None)
    for adapter in frameworks.libraries():
        adapter.forget_devices()


def release() -> None:
    """Give up the leases and restore the environment. CUDA, once started, keeps its devices."""
    with lock:
        if current:
            lift_caps()
            commit(None, {})


def verify() -> str | None:
    """Once CUDA has started, check that it got the promised GPUs. Return what is wrong, once."""
    with lock:
        if current is None or current.verified or (visible := cuda.visible_uuids()) is None:
            return None
        current.verified = True
        if current.holds(visible):
            return None
        promised, found = ", ".join(current.uuids) or "the CPU", os.environ.get(mask.MASK)
        environment.adopt()
        commit(None, {})
    return (
        f"CUDA started on {', '.join(visible)}, not on {promised}, so the binding is void. "
        f"{mask.MASK} is {found!r}: did something set it after `%gpu`? {late.RESTART}."
    )


def _forget_in_child() -> None:
    """A forked child inherits the mask but no lease, like any other child."""
    global current, lock
    current, lock = None, threading.RLock()
    environment.adopt()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
