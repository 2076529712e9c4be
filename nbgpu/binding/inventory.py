"""Every device, with what the leases, the mask and the binding say about it."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from nbgpu.binding import environment, leases, mask
from nbgpu.binding.device import Device
from nbgpu.errors import DriverError
from nbgpu.hardware import claim, cuda, offer
from nbgpu.hardware.gpu import Gpu
from nbgpu.result import Result

_IDLE_PERCENT = 5


@dataclass(frozen=True)
class Survey(Result):
    """What `%gpu` shows."""

    _view = "devices"

    devices: tuple[Device, ...]
    on_cpu: bool  # bound to the CPU


def with_leases(device: Device) -> Device:
    """Read the leases afresh."""
    found = leases.holders(device.uuid) if device.uuid else ()
    if not found:
        return replace(device, leases=found)
    family = leases.relatives(lease.pid for lease in found)
    return replace(
        device,
        leases=tuple(lease for lease in found if lease.pid not in family),
        rivals=tuple(process for process in device.rivals if process.pid not in family),
        memory_own=None if family else device.memory_own,
    )


def _as_device(gpu: Gpu, allowed: bool, has_context: bool) -> Device:
    computing = [process for process in gpu.processes or () if process.kind == "compute"]
    own = next((process for process in computing if process.pid == os.getpid()), None)
    others = [process for process in computing if process is not own]
    rivals = [process for process in others if not process.is_mps_server]
    if has_context and own is None:
        # In a container NVML may give the host's pids, one of which is this process.
        strangers = [process for process in rivals if process.user is None]
        rivals = [process for process in rivals if process not in strangers[-1:]]
    elif not rivals and not own and (gpu.utilization or 0) > _IDLE_PERCENT:
        rivals = others  # an MPS server that works for clients which are not listed
    device = Device(
        **vars(gpu),
        mine=gpu.uuid in (claim.bound() or ()),
        allowed=allowed,
        rivals=tuple(rivals),
        memory_own=own.memory if own else None if has_context else 0,
    )
    return with_leases(device)


def as_devices(
    gpus: Sequence[Gpu], allowed: Collection[str | None], in_use: Collection[str | None]
) -> list[Device]:
    """`in_use` holds the UUIDs on which this process has a context."""
    return [
        _as_device(gpu, gpu.uuid is None or gpu.uuid in allowed, gpu.uuid in in_use) for gpu in gpus
    ]


def _read(in_use: Collection[str | None]) -> list[Device]:
    gpus = offer.all_gpus()
    try:
        allowed: Collection[str | None] = mask.entries(gpus, environment.inherited())
    except DriverError:  # CUDA could not say what the mask means, which should not cost the list
        allowed = [gpu.uuid for gpu in gpus]
    return as_devices(gpus, allowed, in_use)


def list_devices() -> list[Device]:
    """Return every NVIDIA GPU, each followed by its MIG slices. Never starts CUDA.

    The list is empty on a machine that has none. A broken driver raises DriverError.
    """
    return _read(cuda.active_devices().values())


def survey(*, ask_cuda: bool = False) -> Survey:
    """Makes no CUDA call unless asked to, so that a background thread may use it."""
    return Survey(tuple(list_devices() if ask_cuda else _read(())), on_cpu=claim.bound() == ())
