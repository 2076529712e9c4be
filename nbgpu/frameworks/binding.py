"""What binding a GPU may ask of an array library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from nbgpu.frameworks.base import Framework


@dataclass
class Cap:
    """A limit on each library's pool, on each of some GPUs."""

    ordinals: Sequence[int]
    size: int
    fraction: str | None  # of the GPU's memory, if that is known
    env: Mapping[str, str]  # as the user set it
    for_command: bool  # the libraries will run in another program, which only variables reach
    variables: dict[str, str]  # to be set; adapters add to them


class Bindable(Framework):
    has_pool: ClassVar[bool] = True
    no_preallocation: ClassVar[Mapping[str, str]] = {}  # variables that keep it from filling a GPU

    def has_preallocated(self) -> bool:
        """Return whether the library has fixed its pool's size, so that variables come too late."""
        return False

    def cap(self, cap: Cap) -> str | None:
        """Cap the pool, now if the library has started and by variables too. Return why not."""
        return "it cannot be capped from outside"

    def lift_cap(self, ordinals: Sequence[int]) -> None:
        """Undo `cap`, if the library has started."""

    def forget_devices(self) -> None:
        """Drop whatever the library cached about the devices before CUDA started."""

    def switch(self, ordinal: int) -> bool:
        """Make a CUDA device current, creating its context. Return False if the library cannot."""
        return False
