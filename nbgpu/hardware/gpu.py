"""What the driver says about a GPU. A reading that is missing is None."""

from dataclasses import dataclass
from typing import Literal

ComputeMode = Literal["default", "exclusive", "prohibited"]


@dataclass(frozen=True)
class Process:
    pid: int
    kind: Literal["compute", "graphics"]
    memory: int | None = None
    name: str | None = None
    user: str | None = None

    @property
    def is_mps_server(self) -> bool:
        # Linux cuts process names to 15 characters.
        return (self.name or "").startswith("nvidia-cuda-mps")


@dataclass(frozen=True)
class Gpu:
    """A whole GPU, or one MIG slice of it. Sizes are in bytes."""

    index: int  # as in nvidia-smi; a slice has its parent's
    uuid: str | None = None
    name: str | None = None
    memory_total: int | None = None
    memory_used: int | None = None  # without the driver's reserve, where the driver tells it apart
    memory_free: int | None = None
    memory_shared: bool = False  # the figures are the host's, whose memory this GPU uses
    utilization: int | None = None  # percent of recent time in which any kernel ran
    temperature: int | None = None  # °C
    processes: tuple[Process, ...] | None = None
    compute_capability: tuple[int, int] | None = None
    compute_mode: ComputeMode | None = None
    display: bool | None = None
    pci_bus_id: str | None = None
    mig_parent: bool = False
    mig_slot: int | None = None
    mig_alias: str | None = None  # the spelling of drivers before R470, which schedulers still use
    error: str | None = None  # why the GPU does not answer at all

    @property
    def label(self) -> str:
        """What `%gpu` shows and accepts: "2", or "0/1" for a MIG slice."""
        return str(self.index) if self.mig_slot is None else f"{self.index}/{self.mig_slot}"
