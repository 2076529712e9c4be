"""Reading and writing CUDA_VISIBLE_DEVICES."""

import os
import re
import sys
from collections.abc import Mapping, Sequence

from nbgpu.hardware import discovery
from nbgpu.hardware.gpu import Gpu

MASK, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
BY_BUS = "PCI_BUS_ID"
# Dask cannot start under "-1". But Windows, and AMD's runtime, cannot tell "" from unset.
HIDE_ALL = "-1" if sys.platform == "win32" or os.path.exists("/dev/kfd") else ""
_MPS_PIPES = "/tmp/nvidia-mps/control"
_SLURM_GRANTS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
_LEADING_INTEGER = re.compile(r"\s*([+-]?[0-9]+)")  # the driver ignores what follows the digits


def _is_uuid(entry: str) -> bool:
    return entry.strip().startswith(("GPU-", "MIG-"))


def _indices(mask: str) -> list[int]:
    """Return the entries up to the first bad one, as the driver reads them."""
    found = []
    for entry in mask.split(","):
        match = _LEADING_INTEGER.match(entry)
        if not match or int(match[1]) < 0:
            break
        found.append(int(match[1]))
    return found


def hides_all(env: Mapping[str, str]) -> bool:
    """Return whether the mask allows no GPU, whichever GPUs there are."""
    return MASK in env and not _is_uuid(env[MASK]) and not _indices(env[MASK])


def _by_bus(gpus: Sequence[Gpu], env: Mapping[str, str]) -> list[Gpu] | None:
    """Return the GPUs as CUDA numbers them by bus, or None if it may number them otherwise."""
    under_mps = os.path.exists(_MPS_PIPES) or "CUDA_MPS_PIPE_DIRECTORY" in env
    under_mps |= any(process.is_mps_server for gpu in gpus for process in gpu.processes or ())
    if under_mps or any(gpu.error or gpu.mig_parent for gpu in gpus):
        return None
    if len(gpus) > 1 and not all(gpu.pci_bus_id for gpu in gpus):
        return None
    return sorted(gpus, key=lambda gpu: (gpu.pci_bus_id or "").upper())


def _from_uuids(mask: str, gpus: Sequence[Gpu]) -> dict[str, str]:
    named: list[Gpu] = []
    for entry in map(str.strip, mask.split(",")):
        fits = [gpu for gpu in gpus if (gpu.uuid or "").startswith(entry) or entry == gpu.mig_alias]
        if not _is_uuid(entry) or len(fits) != 1:
            # The entry may be a GPU that does not answer, which must not hide those after it.
            if _is_uuid(entry) and not fits and any(gpu.error for gpu in gpus):
                continue
            break
        if fits[0] in named:
            return {}
        named += fits
    parents = {gpu.index for gpu in named if gpu.mig_parent}
    named += [gpu for gpu in gpus if gpu.index in parents]
    # They stay UUIDs: a scheduler may hide GPUs from CUDA that NVML still counts.
    return {gpu.uuid: gpu.uuid for gpu in named if gpu.uuid}


def _from_indices(mask: str, gpus: Sequence[Gpu], env: Mapping[str, str]) -> dict[str, str]:
    indices, ordered = _indices(mask), _by_bus(gpus, env)
    if ordered and (env.get(ORDER) == BY_BUS or len(ordered) == 1):
        end = next((n for n, index in enumerate(indices) if index >= len(ordered)), None)
        uuids = [ordered[index].uuid for index in indices[:end]]
        uuids = uuids if len(set(uuids)) == len(uuids) else []
    else:  # only CUDA knows its default order
        uuids = [gpu.uuid for gpu in discovery.offered(env)]
    if any(gpu.mig_parent for gpu in gpus):  # one number may stand for several slices
        return {uuid: uuid for uuid in uuids if uuid}
    return {uuid: str(index) for uuid, index in zip(uuids, indices, strict=False) if uuid}


def entries(gpus: Sequence[Gpu], env: Mapping[str, str]) -> dict[str, str]:
    """Return {UUID: the mask entry that selects it} for each GPU that `env` allows."""
    if not gpus or hides_all(env):
        return {}
    if MASK in env:
        mask = env[MASK]
        return _from_uuids(mask, gpus) if _is_uuid(mask) else _from_indices(mask, gpus, env)
    if ordered := _by_bus(gpus, env):
        return {gpu.uuid: str(rank) for rank, gpu in enumerate(ordered) if gpu.uuid}
    return {gpu.uuid: gpu.uuid for gpu in gpus if gpu.uuid}


def job_without_gpu(env: Mapping[str, str]) -> str | None:
    """Return the Slurm job that `env` belongs to, if it was granted no GPU and has no mask."""
    granted = env.get("SLURM_GPUS_ON_NODE") != "0" and any(map(env.get, _SLURM_GRANTS))
    job = env.get("SLURM_JOB_ID") or env.get("SLURM_JOBID")
    return None if granted or MASK in env else job


def variables(chosen: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """Return what to set so that CUDA sees just these results of `entries`."""
    # An inherited mask's numbers mean those GPUs only under the inherited order.
    return {MASK: ",".join(chosen)} | ({} if MASK in env else {ORDER: BY_BUS})
