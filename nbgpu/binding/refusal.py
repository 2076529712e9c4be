"""Why a request is refused, and what to try next, spelled as its caller would type it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from nbgpu.binding import late, leases, policy
from nbgpu.binding.device import Device
from nbgpu.binding.mask import MASK, entries
from nbgpu.binding.request import Request
from nbgpu.errors import BindingError, NoFreeGpuError
from nbgpu.units import format_duration, format_size

if TYPE_CHECKING:
    from nbgpu.binding.queue import Waiter


def _either(choices: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))


def waiters(ahead: "Sequence[Waiter]") -> str:
    first = f"{ahead[0].user}, pid {ahead[0].pid}" if ahead[0].pid else ahead[0].user
    if len(ahead) == 1:
        return f"an earlier request in the queue ({first})"
    return f"{len(ahead)} earlier requests in the queue (first {first})"


def _headline(request: Request, available: int, possible: bool) -> str:
    if request.kind == "named" and request.count > 1:
        return f"Not all of those GPUs {'are free' if possible else 'can be used'}."
    if request.kind == "named":
        return f"That GPU {'is not free' if possible else 'cannot be used'}."
    spare = f" with {format_size(request.min_free)} to spare" if request.min_free else ""
    if request.count > 1:
        return f"{request.count} GPUs{spare} were asked for and {available or 'none'} can be had."
    return f"No GPU is free{spare}."


def _masked_but_free(request: Request, devices: Sequence[Device]) -> list[str]:
    unmasked = (replace(device, allowed=True) for device in devices if not device.allowed)
    one = replace(request, kind="auto", count=1, share=False)
    return [device.label for device in unmasked if policy.obstacle(device, one) is None]


def _mask_note(
    request: Request, candidates: Sequence[Device], devices: Sequence[Device], mask: str | None
) -> Iterator[str]:
    allowed = ", ".join(device.label for device in devices if device.allowed)
    if mask is None or all(device.allowed for device in devices):
        return
    if any(device.parent_pids for device in devices):
        yield f"This process divides its parent's GPUs ({allowed}) with the other children."
    elif request.kind == "auto":
        free = ", ".join(_masked_but_free(request, devices))
        hidden = f" Free, but hidden by it: {free}. If you set it yourself, unset it."
        yield f"{MASK}={mask} allows only GPU {allowed}.{hidden if free else ''}"
    elif not all(device.allowed for device in candidates):
        yield f"{MASK}={mask} allows only GPU {allowed}. Numbers are nvidia-smi's, not CUDA's."


def _by_cuda_number(request: Request, devices: Sequence[Device], env: Mapping[str, str]) -> str:
    """Return the labels of the GPUs that the request means, if it numbers them as CUDA does."""
    labels = {device.uuid: device.label for device in devices}
    visible = {str(n): labels[uuid] for n, uuid in enumerate(entries(devices, env))}
    return (
        ",".join(map(visible.__getitem__, request.names)) if {*request.names} <= {*visible} else ""
    )


def _options(request: Request, available: int, possible: bool, sharable: bool) -> Iterator[str]:
    # Without these, following the advice would bind a GPU that the request has ruled out, or
    # refuse one that it accepts.
    flags: dict[str, Any] = {name: True for name in ("share", "switch") if getattr(request, name)}
    spell: Callable[..., str] = partial(request.spell, min_free=request.min_free, **flags)
    if request.kind == "named":
        if possible:
            yield "a longer wait" if request.wait else spell(",".join(request.names), wait=True)
        yield spell(count=request.count)
        return
    if available:
        yield spell(count=available)
    if possible and request.wait:
        yield "a longer wait"
    elif possible:
        yield spell(count=request.count, wait=True)
    if sharable:
        yield spell(count=request.count, share=True)
    if request.min_free:
        yield f"a smaller {request.spell_option('min_free')}"


def too_few(
    request: Request,
    candidates: Sequence[Device],
    reserved: "Mapping[str, Sequence[Waiter]]",
    devices: Sequence[Device],
    env: Mapping[str, str],
    cuda_started: bool,
) -> BindingError:
    """Return the refusal, with a line for each candidate that is in the way.

    It is a NoFreeGpuError if waiting may help. `reserved` has the waiters that come first for a
    GPU, `devices` is every device, and `env` the inherited environment.
    """
    reasons = {}
    for device in candidates:
        if why := policy.obstacle(device, request):
            reasons[device.label] = why
        elif device.uuid and device.uuid in reserved:
            reasons[device.label] = f"reserved for {waiters(reserved[device.uuid])}"
    available = len(policy.best([d for d in candidates if d.label not in reasons], request))
    possible = policy.possible(candidates, request)
    joinable = [device for device in candidates if device.busy or device.uuid not in reserved]
    shared = policy.best(joinable, replace(request, share=True))
    options = list(
        _options(request, available, possible, len(shared) >= request.count and not request.share)
    )
    width = max(map(len, reasons), default=0)
    lines = [_headline(request, available, possible)]
    lines += [f"  {label:>{width}}  {why}" for label, why in reasons.items()]
    restart, unmasked = "", entries(devices, env)
    if cuda_started and any(d.uuid in unmasked and not d.allowed for d in devices):
        lines.append("CUDA has already started here, and can use no other GPU.")
        restart = f"{late.restart_advice(request)}."
    else:
        lines += _mask_note(request, candidates, devices, env.get(MASK))
    if request.kind == "auto" and not cuda_started:
        options.append(request.spell("cpu"))
    if not all(d.allowed for d in candidates) and (meant := _by_cuda_number(request, devices, env)):
        options.insert(0, request.spell(meant))
    advice = restart + (f" {'Or try' if restart else 'Try'} {_either(options)}." if options else "")
    return (NoFreeGpuError if possible else BindingError)("\n".join(lines), advice=advice.strip())


def unusable(path: str, error: OSError) -> str:
    """Say what is wrong with the lease folder, or with a file in it, and how to mend that."""
    import shlex

    elsewhere = "NBGPU_LEASE_DIR to another local folder, the same for all who share these GPUs"
    if path != leases.folder():
        fix = f"Delete that file, or set {elsewhere}"
    elif isinstance(error, PermissionError) and os.path.isdir(path):
        fix = f"Run `sudo chmod 1777 {shlex.quote(path)}`, or set {elsewhere}"
    else:
        fix = f"Set {elsewhere}"
    return f"{path} is unusable ({error.strerror or error}). {fix}."


def not_granted(job: str, request: Request) -> BindingError:
    return BindingError(
        f"Slurm job {job} was granted no GPU, so those that it sees may belong to other jobs.",
        advice=f"Ask Slurm for one with `--gres=gpu:1`, or use {request.spell('cpu')}. If Slurm "
        f"does not manage the GPUs here, list those that you may use in {MASK}.",
    )


def timed_out(request: Request, shortage: NoFreeGpuError) -> NoFreeGpuError:
    cause = f"Gave up after {format_duration(request.wait)}. {shortage.cause}"
    return NoFreeGpuError(cause, advice=shortage.advice)
