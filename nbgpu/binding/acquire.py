"""Choosing devices and leasing them, while other processes do the same."""

import os
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from nbgpu import log
from nbgpu.binding import inventory, policy, refusal, state
from nbgpu.binding.device import Device
from nbgpu.binding.leases import file_path, folder, has_tickets
from nbgpu.binding.request import Request, look_up
from nbgpu.binding.state import environment, leases
from nbgpu.errors import BindingError
from nbgpu.hardware import cuda, processes

if TYPE_CHECKING:
    from nbgpu.binding.queue import Ticket, Waiter

# A rival that wants several GPUs holds some for a moment even when it then gives them all back.
_RETRIES = 2
_RETRY_DELAY_S = 0.02  # and up to three times as long, at random


def _lease_all(
    chosen: Sequence[Device], request: Request, had_choice: bool, warnings: list[str]
) -> bool:
    # In one order for everybody, so that of two rivals one always gets through.
    for device in sorted(chosen, key=lambda device: device.uuid or ""):
        if not device.uuid:
            continue
        try:
            if not leases.take(device.uuid, device.leases or (), device.parent_pids):
                return False
        except OSError as error:
            log.debug("leasing GPU %s failed", device.label)
            path = file_path(device.uuid)
            fault = refusal.unusable(path if os.path.lexists(path) else folder(), error)
            # Only leases make those who start together choose differently, or take turns.
            if had_choice or (request.wait and not request.share):
                named = request.spell(",".join(each.label for each in chosen))
                raise BindingError(
                    f"Cannot lease GPU {device.label}: {fault}",
                    advice=f"If nobody else will use it, {named} needs no lease.",
                ) from None
            warnings.append(f"Others cannot see that GPU {device.label} is taken: {fault}")
    return True


def _among_siblings(device: Device) -> Device:
    """On a parent's GPU only its other children compete: the parent accepted everybody else."""
    if not device.parent_pids:
        return device

    def is_sibling(pid: int | None) -> bool:
        return pid is not None and not device.parent_pids.isdisjoint(processes.ancestors(pid))

    return replace(
        device,
        rivals=tuple(process for process in device.rivals if is_sibling(process.pid)),
        leases=device.leases and tuple(x for x in device.leases if is_sibling(x.pid)),
    )


def _parents(devices: Sequence[Device]) -> frozenset[int]:
    return frozenset().union(*(device.parent_pids for device in devices))


def _leased() -> tuple[str, ...]:
    # Not `Device.mine`, which in a forked child also marks the GPUs that its parent leases.
    return state.current.uuids if state.current else ()


def _held() -> set[str | None]:
    return {*_leased(), *cuda.active_devices().values()}


def _waiters_ahead(devices: Sequence[Device], ticket: "Ticket | None") -> "dict[str, list[Waiter]]":
    if not has_tickets():
        return {}
    from nbgpu.binding import queue

    waiters = queue.waiting(ticket.name if ticket else None)
    return queue.ahead(waiters, _parents(devices), _held())


def _select(devices: Sequence[Device], request: Request, leave: Collection[str]) -> list[Device]:
    marked = [replace(d, allowed=False) if d.uuid in leave else d for d in devices]
    return policy.select(marked, request)


def _post(ticket: "Ticket", candidates: Sequence[Device], request: Request) -> None:
    from nbgpu.binding.queue import Demand

    def could_serve(device: Device) -> bool:
        # One that is idle and still unfit, as for its desktop's memory, will never be fit.
        may_change = device.busy or device.sibling_in_use
        return not policy.obstacle(policy.when_vacant(device) if may_change else device, request)

    uuids = frozenset(device.uuid for device in candidates if device.uuid and could_serve(device))
    ticket.post(Demand(request.count, uuids, _parents(candidates)), _held())


def acquire(
    devices: Sequence[Device], request: Request, ticket: "Ticket | None" = None
) -> tuple[list[Device], list[str]]:
    """Lease all the devices asked for or none. Leases that this process held before stay held.

    Args:
        devices: Every device, as just read.
        request: What is asked for.
        ticket: The request's place in the queue. Without one it comes after every waiter.

    Returns:
        The devices, default first, and any warnings.

    Raises:
        NoFreeGpuError: Too few are free. The ticket, if any, has been posted.
        BindingError: Too few would be free even if everybody left, or the lease folder is unusable.
    """
    retries = 0 if request.wait else _RETRIES
    while True:
        asked = look_up(request.names, devices) or [d for d in devices if d.allowed]
        candidates = list(map(_among_siblings, asked))
        ahead = _waiters_ahead(devices, ticket)
        # Joining a busy GPU, by name or to share it, takes nothing that a waiter could have now.
        # It may make the wait longer, so GPUs that nobody waits for come first.
        reserved = {
            device.uuid: ahead[device.uuid]
            for device in candidates
            if device.uuid in ahead and (request.wait or not device.busy)
        }
        if best := _select(candidates, request, ahead) or _select(candidates, request, reserved):
            chosen = [asked[candidates.index(device)] for device in best]
            warnings = [
                f"GPU {device.label} is awaited by {refusal.waiters(ahead[device.uuid])}."
                for device in chosen
                if device.uuid in ahead
            ]
            if _lease_all(chosen, request, len(candidates) > request.count, warnings):
                return chosen, warnings
            leases.keep_only(_leased())
        elif retries and any(device.leases for device in candidates):
            retries -= 1
            time.sleep(_RETRY_DELAY_S * (1 + os.urandom(1)[0] / 128))
        else:
            if ticket:
                _post(ticket, candidates, request)
            env, started = environment.inherited(), cuda.visible_uuids() is not None
            raise refusal.too_few(request, candidates, reserved, devices, env, started)
        devices = [inventory.with_leases(device) for device in devices]
