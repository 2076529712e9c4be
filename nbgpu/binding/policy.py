"""Which devices answer a request. Pure functions."""

from collections.abc import Sequence
from dataclasses import replace

from nbgpu.binding.device import Device, count_occupants
from nbgpu.binding.request import Request, look_up
from nbgpu.errors import BindingError, NoFreeGpuError
from nbgpu.units import format_size


def _room(device: Device) -> int | None:
    return None if device.memory_free is None else device.memory_free + (device.memory_own or 0)


def obstacle(device: Device, request: Request) -> str | None:
    """Return why the device does not answer the request now, or None."""
    if device.unusable:
        return f"is {device.unusable}"
    if request.count > 1 and device.mig_slot is not None:
        return "is a MIG slice, which cannot be used together with another device"
    named_outright = request.kind == "named" and not request.wait
    if device.busy and not request.share and not named_outright:
        return f"is {device.busy}"
    if request.min_free > (_room(device) or 0):
        return f"has {format_size(_room(device))} free"
    return None


def _rank(device: Device) -> tuple[int, ...]:
    return (
        not device.mine,
        device.leases is None,
        device.over_half_full,
        count_occupants(device),
        bool(device.display),
        -(_room(device) or 0),
    )


def _when_vacant(device: Device) -> Device:
    return replace(
        device, rivals=(), leases=(), memory_own=0, memory_used=0, memory_free=device.memory_total
    )


def _shortage(devices: Sequence[Device], request: Request) -> BindingError:
    obstacles = [(device.label, obstacle(device, request)) for device in devices]
    reasons = ", ".join(f"{label} {why}" for label, why in obstacles if why)
    available = sum(why is None for _, why in obstacles)
    possible = sum(obstacle(_when_vacant(device), request) is None for device in devices)
    hopeless = possible < request.count
    if request.kind == "named":
        message = f"GPU {reasons}. Try `%gpu auto`, or see `%gpu`."
    else:
        wanted = "No GPU is free"
        if request.min_free:
            wanted += f" with {format_size(request.min_free)} to spare"
        if request.count > 1:
            wanted = f"{request.count} GPUs were asked for and {available or 'none'} can be had"
        options = [f"-n {available}"] * bool(available)
        if not hopeless:
            again = f"-n {request.count} " * (request.count > 1)
            options += [f"{again}--wait", *[f"{again}--share"] * (not request.share)]
        tries = ", ".join(f"`%gpu auto {option}`" for option in options)
        smaller = "a smaller `--min-free`" if request.min_free else ""
        advice = " or ".join(
            filter(None, [", ".join(filter(None, [tries, smaller])), "`%gpu cpu`"])
        )
        message = f"{wanted}{': ' * bool(reasons)}{reasons}.\nTry {advice}."
    return BindingError(message) if hopeless else NoFreeGpuError(message)


def choose(devices: Sequence[Device], request: Request) -> list[Device]:
    """Return all the devices asked for, default first, or raise.

    NoFreeGpuError means that waiting may help, and a plain BindingError that it cannot.
    """
    if request.kind == "named":
        candidates = look_up(request.names, devices)
    else:
        candidates = [device for device in devices if device.allowed]
    fit = [device for device in candidates if obstacle(device, request) is None]
    if len(fit) < request.count:
        raise _shortage(candidates, request)
    return fit if request.kind == "named" else sorted(fit, key=_rank)[: request.count]
