"""The run's clock, which stands still while nbgpu starts or stops a profiler."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nbgpu.record.recorder import Recorder


class _Thread(threading.local):
    paused = 0.0  # seconds in all, which a timing leaves out
    recorder: "Recorder | None" = None  # while a run is being recorded


THREAD = _Thread()


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """An exception from a handler, such as Ctrl-C's, would leave a profiler half started."""
    with ExitStack() as handlers, ExitStack() as restoring:

        def defer(number: int, _frame: object) -> None:
            handlers.callback(signal.raise_signal, number)

        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    restoring.callback(signal.signal, number, handler)
                    signal.signal(number, defer)
        yield


@contextmanager
def pause(pauses: list[tuple[float, float]]) -> Iterator[None]:
    """Stop the clock, and hold back signals. `pauses` gains the start and the end."""
    began = perf_counter()
    with _signals_deferred():
        try:
            yield
        finally:
            pauses.append((began, perf_counter()))
            THREAD.paused += pauses[-1][1] - began
