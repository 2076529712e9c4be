"""From a request to a binding."""

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from nbgpu.binding import announce, inventory, late, mask, refusal, state
from nbgpu.binding.acquire import acquire
from nbgpu.binding.device import Device
from nbgpu.binding.request import Caller, Request, Target, make_request
from nbgpu.binding.state import environment, leases
from nbgpu.errors import BindingError, DriverError, NbgpuWarning
from nbgpu.frameworks import caps
from nbgpu.hardware import claim, cuda, discovery
from nbgpu.result import Result
from nbgpu.units import format_size

if TYPE_CHECKING:
    from nbgpu.binding.queue import Ticket
    from nbgpu.binding.waiting import OnWait

Visible = tuple[str, ...] | None  # the UUIDs that CUDA sees, or None before it starts


@dataclass(frozen=True)
class Binding(Result):
    """What `bind` did."""

    _view = "binding"

    devices: tuple[Device, ...] = ()  # the default first; empty on the CPU
    ordinals: tuple[int, ...] = ()  # what the frameworks call each: N in cuda:N
    limit: int | None = None  # bytes
    capped: tuple[str, ...] = ()  # the frameworks that obey the limit
    why_cpu: str | None = None
    warnings: tuple[str, ...] = ()
    _inherited: bool = field(default=False, repr=False)  # it is the parent process's
    _caller: Caller = field(default="magic", repr=False)

    @property
    def on_gpu(self) -> bool:
        return bool(self.devices)


def _bind_cpu(request: Request, why: str) -> Binding:
    if request.require or request.kind == "named":
        advice = f"A plain {request.spell()} binds the CPU."
        raise BindingError(f"A GPU is required, but {why}.", advice=advice)
    # With nothing to hide the mask is left alone, because AMD's runtime obeys it too.
    hide = request.kind == "cpu"
    state.lift_caps()
    state.commit(state.Bound(request), {mask.MASK: mask.HIDE_ALL} if hide else {})
    return Binding(why_cpu=why)


def _pick(
    devices: Sequence[Device], request: Request, visible: Visible, ticket: "Ticket | None"
) -> tuple[list[Device], list[str]]:
    bound = state.current
    if bound and bound.request.asks_the_same(request) and bound.holds(visible):
        # Run All asks again. The devices stay, whoever has joined them since.
        kept = [device for uuid in bound.uuids for device in devices if device.uuid == uuid]
        usable = not any(device.error or not (visible or device.allowed) for device in kept)
        if len(kept) == request.count and usable:
            return kept, []
    if visible is None:
        return acquire(devices, request, ticket)
    chosen, problems = acquire(late.narrow(devices, visible, request), request, ticket)
    if request.kind == "auto":
        chosen.sort(key=lambda device: visible.index(device.uuid))
    return chosen, problems


def _cap_pools(
    request: Request, ordinals: Sequence[int], limit: int | None, total: int
) -> caps.Caps:
    state.lift_caps()
    env = environment.inherited()
    if limit is not None:
        return caps.cap(ordinals, limit, total, env, for_command=request.caller == "command")
    return caps.Caps(ordinals, caps.no_preallocation(env) if request.share or request.limit else {})


def _smaller_caps(chosen: Sequence[Device], limit: int, total: int) -> Iterator[str]:
    """The variables hold one fraction for every GPU, which is right only for the largest."""
    for device in chosen:
        if (size := device.memory_total or total) < 0.95 * total:
            yield (
                f"On GPU {device.label}, which is smaller, JAX is capped at "
                f"{format_size(limit * size / total)}. So is PyTorch, unless it was imported "
                "before binding."
            )


def _cautions(chosen: Sequence[Device], request: Request, pools: caps.Caps) -> Iterator[str]:
    yield from (f"{name} is not capped: {why}." for name, why in pools.uncapped.items())
    if not request.share:
        yield from (f"GPU {device.label} is {device.busy}." for device in chosen if device.busy)
    elif request.limit is None:
        for name in caps.preallocated():
            yield f"{name} has already started, so it keeps the memory that it took then."
    if job := mask.job_without_gpu(environment.inherited()):
        yield f"Slurm job {job} was granted no GPU, so this one may belong to another job."
    if state.was_hidden and cuda.loaded() and not cuda.started():
        yield (
            "If a library looked for GPUs while they were hidden, it will go on finding none "
            f"until {'the kernel' if request.caller == 'magic' else 'Python'} is restarted."
        )


def _bind_gpus(
    chosen: Sequence[Device],
    notes: list[str],
    entries: Mapping[str, str],
    request: Request,
    visible: Visible,
) -> Binding:
    uuids = tuple(device.uuid or "" for device in chosen)
    # After a switch the mask goes on listing what CUDA sees: PyTorch counts devices from it.
    listed = visible or uuids
    ordinals = tuple(map(listed.index, uuids))
    if switched := listed != uuids:
        notes += late.switch(ordinals[0], request)
    limit, total = request.limit, max(device.memory_total or 0 for device in chosen)
    if limit and 0 < total < limit:
        notes.append(
            f"Nothing is capped: the limit of {format_size(limit)} is more than the GPU's "
            f"{format_size(total)}."
        )
        limit = None
    if limit:
        notes += _smaller_caps(chosen, limit, total)
    pools = _cap_pools(request, ordinals, limit, total)
    selection = mask.variables([entries.get(u, u) for u in listed], environment.inherited())
    state.commit(state.Bound(request, uuids, pools, limit, switched), selection | pools.variables)
    return Binding(
        tuple(replace(device, mine=True) for device in chosen),
        ordinals,
        limit=limit,
        capped=tuple(pools.capped),
        warnings=(*notes, *_cautions(chosen, request, pools)),
    )


def _is_importing_parents_script() -> bool:
    """Return whether multiprocessing is starting this process by importing its parent's script."""
    module = sys.modules.get("multiprocessing.process")
    # Private, but what its own check for a missing `if __name__ == "__main__"` reads.
    return bool(module and getattr(module.current_process(), "_inheriting", False))


def _parents_binding(devices: Sequence[Device], uuids: Sequence[str], request: Request) -> Binding:
    given = [replace(d, mine=True) for uuid in uuids for d in devices if d.uuid == uuid]
    return Binding(tuple(given), tuple(range(len(given))), request.limit, _inherited=True)


def _attempt(request: Request, ticket: "Ticket | None") -> Binding:
    env, visible = environment.inherited(), cuda.visible_uuids()
    masked = f"{mask.MASK}={env.get(mask.MASK)!r} allows no GPU"
    if visible is None and (request.kind == "cpu" or mask.hides_all(env)):
        return _bind_cpu(request, "every GPU is hidden" if request.kind == "cpu" else masked)
    gpus = discovery.all_gpus()
    entries = mask.entries(gpus, env)
    if visible is None and not entries and not any(gpu.error for gpu in gpus):
        return _bind_cpu(request, masked if gpus else discovery.why_no_gpu())
    if request.kind == "auto" and (job := mask.job_without_gpu(env)):
        raise refusal.not_granted(job, request)
    renewals = state.renew()
    devices = inventory.as_devices(gpus, entries, cuda.active_devices().values())
    if mask.MASK in env and _is_importing_parents_script():
        return _parents_binding(devices, list(entries), request)
    try:
        chosen, notes = _pick(devices, request, visible, ticket)
        return _bind_gpus(chosen, renewals + notes, entries, request, visible)
    finally:
        leases.keep_only(claim.bound() or ())


def fulfil(request: Request, on_wait: "OnWait | None" = None) -> Binding:
    """As `bind`, but the warnings are only returned. `on_wait` hears how a wait is going."""

    def attempt(ticket: "Ticket | None") -> Binding:
        try:
            with state.lock:
                return replace(_attempt(request, ticket), _caller=request.caller)
        except DriverError as error:
            advice = f"{error.advice} To work without a GPU, use {request.spell('cpu')}."
            raise DriverError(error.cause, advice=advice.lstrip()) from None

    if not request.wait:
        return attempt(None)
    from nbgpu.binding import waiting

    return waiting.in_turn(attempt, request, on_wait)


def bind(
    device: Target = "auto",
    *,
    count: int | None = None,
    min_free: int | str | None = None,
    wait: bool | float | str | None = None,
    share: bool = False,
    limit: int | str | None = None,
    require: bool = False,
    switch: bool = False,
) -> Binding:
    """Bind this process, and the children that it starts later, to GPUs or to the CPU.

    Args:
        device: "auto", "cpu", or GPUs by number or UUID.
        count: How many GPUs "auto" takes: all or none.
        min_free: The free memory that each must have, as bytes or text such as "20GB".
        wait: How long to wait in the queue: seconds, text such as "10m", or True for no time-out.
            The place in the queue is printed on stderr.
        share: Take the least crowded GPU even if none is free.
        limit: Cap each of CuPy's, PyTorch's and JAX's pools at this size.
        require: Fail rather than bind the CPU on a machine with no GPU.
        switch: If CUDA has started, set the current device instead.

    Returns:
        The Binding. Each of its warnings is also issued as an NbgpuWarning.

    Raises:
        NoFreeGpuError: Too few GPUs are free. As after any error, the earlier binding stands.
        BindingError: The request cannot be met here, CUDA has already started, or the lease
            folder is unusable.
        DriverError: The driver is installed but does not work.
        UsageError: An argument makes no sense.
    """
    binding = fulfil(
        make_request(
            device,
            count=count,
            min_free=min_free,
            wait=wait,
            share=share,
            limit=limit,
            require=require,
            switch=switch,
            caller="python",
        ),
        announce.place_reporter(),
    )
    for warning in binding.warnings:
        warnings.warn(warning, NbgpuWarning, stacklevel=2)
    return binding
