"""What a search for holders gives."""

from collections.abc import Iterator
from dataclasses import dataclass

from nbgpu.holders.blocks import Pin
from nbgpu.result import Result


@dataclass(frozen=True)
class Holder:
    name: str
    size: int  # bytes, without those that are counted for another holder
    type: str | None  # the variable's type; None for a leftover
    devices: tuple[str, ...]  # labels
    allocations: int
    shared: int = 0  # further bytes that it holds, which are counted for `shared_with`
    shared_with: tuple[str, ...] = ()
    in_graph: int = 0  # the part of `size` that it holds only through an autograd graph
    in_module: bool = False  # it is a global of an imported module
    roles: tuple[tuple[str, int], ...] = ()  # for a part: its size as weights, gradients and so on

    @property
    def leftover(self) -> bool:
        """Whether this is a traceback or the output cache, which freeing drops."""
        return self.type is None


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
        """Bytes that only tracebacks and the output cache hold."""
        return sum(holder.size for holder in self.holders if holder.leftover)

    @property
    def freeable(self) -> int:
        """About what freeing would return to the devices, of the leftovers and the caches."""
        return max(0, self.leftovers + self.cached - self.stuck)
