"""The two options that need a CUDA context: flushing L2, and an interval between events."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from nbgpu import frameworks
from nbgpu.errors import DeviceError
from nbgpu.frameworks.timing import Timed
from nbgpu.hardware import cuda, device_memory, events
from nbgpu.record.wait import DURING, current_streams, explain

NO_CONTEXT = "no CUDA device was in use when the timing began"


def l2_flushers(stack: ExitStack, gpus: Sequence[int]) -> list[Callable[[], None]]:
    driver = cuda.started()
    if driver is None:
        return []
    try:
        return [stack.enter_context(device_memory.l2_flusher(driver, gpu)) for gpu in gpus]
    except cuda.CudaError as error:
        raise DeviceError(
            f"There is no buffer to flush the L2 cache with: {error} "
            "Free some memory with `%gpumem free`, or leave out `--cold`."
        ) from None


def _place(driver: cuda.Driver) -> tuple[int, int] | None:
    """Return the current context and stream. A stream that the user chose beats a default one."""
    context = events.current_context(driver)
    streams = current_streams(frameworks.loaded(Timed)) if context else []
    return (context, max(streams)) if context and streams else None


class StreamInterval:
    """Events on the current stream. `why_not` says why there are none, or none any more."""

    def __init__(self, stack: ExitStack, gpus: Sequence[int]) -> None:
        self._pair: events.EventPair | None = None
        self.why_not: str | None = NO_CONTEXT
        if gpus and (driver := cuda.started()):
            self._driver, self._place = driver, _place(driver)
            self.why_not = "neither CuPy nor PyTorch has a current CUDA stream"
            if self._place:
                self._pair = stack.enter_context(closing(events.EventPair(driver, self._place[1])))
                self.why_not = None

    def start(self) -> None:
        if self._pair:
            self._pair.start()

    def stop(self) -> None:
        if self._pair and _place(self._driver) != self._place:
            # The first stream may be gone, and would not hold the work anyway.
            self._pair, self.why_not = None, "the timed code changed the current stream or device"
        if self._pair:
            try:
                self._pair.stop()
            except cuda.CudaError as error:
                raise explain(error, DURING) from None

    def seconds(self) -> float | None:
        return self._pair.seconds() if self._pair else None
