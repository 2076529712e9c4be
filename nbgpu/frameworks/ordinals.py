"""From the ordinals that the libraries use to the UUIDs that nbgpu uses."""

from functools import cache

from nbgpu import log
from nbgpu.errors import DriverError
from nbgpu.hardware import cuda, discovery


@cache  # the ordinals are fixed once CUDA has started, and a failure is not cached
def uuid_of(ordinal: int) -> str:
    driver = cuda.started()
    if driver is None:
        raise DriverError("CUDA has not started, so its devices have no ordinals yet.")
    return driver.uuid(ordinal)


def ordinal_of(uuid: str) -> int:
    """The device must have a context."""
    return {each: ordinal for ordinal, each in cuda.active_devices().items()}[uuid]


def labels() -> dict[int, str]:
    """Return what `%gpu` calls each device in use, by its ordinal."""
    if active := cuda.active_devices():
        with log.suppressed("listing the GPUs", DriverError):
            known = {gpu.uuid: gpu.label for gpu in discovery.all_gpus()}
            return {ordinal: known[uuid] for ordinal, uuid in active.items() if uuid in known}
    return {}
