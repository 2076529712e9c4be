"""What a timing may ask of an array library."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from nbgpu.frameworks.recording import Recording

from nbgpu.frameworks.base import Framework


class Waiter(NamedTuple):
    """A library's own wait, and what a timing says about that library."""

    wait: Callable[[], None]
    device: str | None = None  # what it waits for, in words, if the library's name says too little
    compile_seconds: float = 0.0  # all that the library has spent on compiling so far
    blocks_interrupt: bool = False  # it blocks in native code, where Ctrl-C is not seen
    uses: Callable[[], int] | None = None  # a count that grows with new work; read after a wait


class Timed(Framework):
    def waiter(self) -> Waiter | None:
        """Return a wait for work that the CUDA driver cannot see, if there can be any."""
        return None

    def record(self) -> AbstractContextManager["Recording | None"]:
        """Record the library's events for a trace. They are complete once the block has ended."""
        return nullcontext()

    def compilations(self) -> int:
        """Return how many times the library has compiled code so far, if it tells."""
        return 0

    def current_stream(self) -> int | None:
        """Return the handle of the current CUDA stream. Ask only while a context is current."""
        return None
