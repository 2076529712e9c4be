"""What a search for holders gives."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from nbgpu.holders.blocks import Pin
from nbgpu.result import Result


class Kind(Enum):
    VARIABLE = auto()  # or a part of one
    MODULE = auto()  # a global of an imported module
    LEFTOVER = auto()  # a traceback, one of its locals, or the output cache
    GARBAGE = auto()  # the dead objects of one class
    STRAY = auto()  # those that live on although nothing above reaches them

    @property
    def is_dropped(self) -> bool:
        return self in (Kind.LEFTOVER, Kind.GARBAGE)


@dataclass(frozen=True)
class Holder:
    name: str
    size: int  # bytes, without those that are counted for another holder
    type: str | None  # the variable's type; None for a traceback or the output cache
    devices: tuple[str, ...]  # labels
    allocations: int
    shared: int = 0  # further bytes that it holds, which are counted for `shared_with`
    shared_with: tuple[str, ...] = ()
    kind: Kind = Kind.VARIABLE
    roles: tuple[tuple[str, int], ...] = ()  # its size as weights, gradients and so on
    unsized: int = 0  # arrays in its graphs that the library hides, and that `size` leaves out
    function: str = ""  # of which it is a local

    @property
    def leftover(self) -> bool:
        """Whether this is a traceback, the output cache or garbage, which freeing drops."""
        return self.kind.is_dropped


@dataclass(frozen=True)
class MemoryHolders(Result):
    """Holders, largest first. Iterate over it, or index it, to get them."""

    _view = "holders"

    holders: tuple[Holder, ...]
    cached: int = 0  # bytes that the pools keep for reuse
    elsewhere: int = 0  # bytes in use that no holder was seen to reach
    unfinished: tuple[str, ...] = ()  # holders whose search was stopped early
    stuck: int = 0  # the part of `cached` and of the leftovers that would stay in the pools
    pins: tuple[Pin, ...] = ()  # who keeps that there, largest first
    certain: bool = True  # if not, `freeable` is an upper bound
    sharing_complete: bool = True  # if not, `shared` is a lower bound
    failures: tuple[tuple[str, str], ...] = ()  # libraries that could not be searched, and why
    name: str | None = None  # the variable whose parts these are
    weights_reached: int = 0  # bytes that its graphs lead to, and that no part counts
    locals: tuple[Holder, ...] = ()  # the parts of the last traceback, largest first

    def __iter__(self) -> Iterator[Holder]:
        return iter(self.holders)

    def __len__(self) -> int:
        return len(self.holders)

    def __getitem__(self, index: int) -> Holder:
        return self.holders[index]

    @property
    def total(self) -> int:
        return sum(holder.size for holder in self.holders)

    @property
    def leftovers(self) -> int:
        """Bytes that only tracebacks, the output cache and garbage hold."""
        return sum(holder.size for holder in self.holders if holder.leftover)

    @property
    def freeable(self) -> int:
        """About what freeing would return to the devices, of the leftovers and the caches."""
        return max(0, self.leftovers + self.cached - self.stuck)
