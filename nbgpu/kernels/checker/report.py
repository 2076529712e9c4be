"""What `Kernel.check` returns."""

from dataclasses import dataclass

from nbgpu.result import Result


@dataclass(frozen=True)
class Fault:
    """One mistake, however many threads made it."""

    kind: str  # out-of-bounds, race, uninitialized, barrier, endless, stack-overflow or no-effect
    line: int  # in the source, from 1
    text: str  # who did what to which element, and what to do about it
    source: str  # that line


@dataclass(frozen=True)
class Access:
    """A line's use of one kind of memory. These are counts by CUDA's rules, and not times."""

    line: int
    space: str  # "global" or "shared"
    requests: int  # one for each load or store of a warp
    transactions: int
    fewest: int  # transactions that the same bytes would take if they lay side by side
    source: str


@dataclass(frozen=True)
class CheckReport(Result):
    name: str  # the kernel's
    faults: list[Fault]  # by line
    accesses: list[Access]
    blocks: int  # in the launch
    checked_blocks: int  # fewer if the launch was sampled, or a fault cut it short
    remark: str = ""  # why they are fewer

    _view = "check"

    @property
    def ok(self) -> bool:
        """Whether no fault was found in the blocks that were checked."""
        return not self.faults
