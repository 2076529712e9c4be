"""What a timing may ask of an array library."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from nbgpu.frameworks.capture import Capture

from nbgpu.frameworks.base import Framework


class Waiter(NamedTuple):
    """A library's own wait, and what a timing says about that library."""

    wait: Callable[[], None]
    device: str | None = None  # what it waits for, in words, if the library's name says too little
    compile_seconds: float = 0.0  # all that the library has spent on compiling so far
    blocks_interrupt: bool = False  # it blocks in native code, where Ctrl-C is not seen
    uses: Callable[[], int] | None = None  # a count that grows with new work; read after a wait


class StepWatch(Protocol):
    def leave_calls(self) -> None:
        """Report no more calls of models."""

    def close(self) -> None: ...


class Timed(Framework):
    def waiter(self) -> Waiter | None:
        """Return a wait for work that the CUDA driver cannot see, if there can be any."""
        return None

    def profiler_rank(self) -> int:
        """Return 1 if the library has a profiler for the GPU, and 2 if it also works there."""
        return 0

    def record(self, *, device: bool, memory: bool) -> AbstractContextManager["Capture | None"]:
        """Record the library's events. They are complete once the block has ended."""
        return nullcontext()

    def watch_steps(self, thread: int, ended: Callable[[str, object], None]) -> StepWatch | None:
        """Report each optimizer's step and model's call on a thread, as its phase and itself."""
        return None

    def compilations(self) -> int:
        """Return how many times the library has compiled code so far, if it tells."""
        return 0

    def settings(self) -> dict[str, object]:
        """Return the library's global settings that affect speed, by name."""
        return {}

    def current_stream(self) -> int | None:
        """Return the handle of the current CUDA stream. Ask only while a context is current."""
        return None
