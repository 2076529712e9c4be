"""The outcome of binding."""

from dataclasses import dataclass

from nbgpu.binding.device import Device
from nbgpu.result import Result


@dataclass(frozen=True)
class Binding(Result):
    _view = "binding"

    devices: tuple[Device, ...] = ()  # the default first; empty on the CPU
    ordinals: tuple[int, ...] = ()  # what the frameworks call each: N in cuda:N
    limit: int | None = None  # bytes
    capped: tuple[str, ...] = ()  # the frameworks that obey the limit
    why_cpu: str | None = None
    warnings: tuple[str, ...] = ()

    @property
    def on_gpu(self) -> bool:
        return bool(self.devices)
