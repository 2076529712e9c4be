"""One wait for everything that is running, and what to say when it goes wrong."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

from nbgpu import frameworks
from nbgpu.errors import DeviceError, NbgpuWarning, from_signal_handler
from nbgpu.frameworks.timing import Timed, Waiter
from nbgpu.hardware import contexts, cuda
from nbgpu.hardware.interruptible import on_helper_thread

BEFORE = "in work that was queued earlier, so the timed code has not run"
DURING = "in the timed code, so there is no time to report"
QUEUED = "in work that was queued earlier"

OPEN_CAPTURE = "A CUDA graph capture is open, and waiting for the device would destroy it."

_MISMATCHES = (AttributeError, ImportError, TypeError)  # the library changed; no work failed
_CAPTURE_ERRORS = range(900, 909)
_LIKELY_CAUSES = {
    700: "a kernel read or wrote outside its arrays",
    702: "a kernel outlasted the display's watchdog",
    710: "an assertion in a kernel failed, often over an index out of range",
    716: "a kernel used a misaligned address",
}


class Waited(NamedTuple):
    began: float
    ended: float | None  # None if there was nothing to wait for
    gpus: Sequence[int]  # CUDA ordinals
    waiters: dict[Timed, Waiter]
    failures: dict[str, str]  # the libraries that could not be asked, and why
    capturing: bool  # whether an open capture kept the GPUs from being waited for
    found: Sequence[bool | None]  # whether each context had unfinished work, if that is known

    def uses(self) -> dict[Timed, int]:
        """Return each library's count of uses, if it keeps one. It is read now."""
        return {adapter: waiter.uses() for adapter, waiter in self.waiters.items() if waiter.uses}


def explain(error: cuda.CudaError, where: str) -> DeviceError:
    what = f"{error.name} ({error.code})"
    if error.code in _CAPTURE_ERRORS:
        return DeviceError(
            f"Waiting for the GPU gave {what}: a graph capture was open on a stream that nbgpu "
            "cannot see, and is now invalid. End it and capture again, with the whole capture "
            "inside the timed code or outside it."
        )
    cause = f": {_LIKELY_CAUSES[error.code]}" if error.code in _LIKELY_CAUSES else ""
    return DeviceError(
        f"The GPU failed {where}. It reports {what}{cause}.\n"
        "Such an error usually breaks CUDA for the rest of the process, so restart the kernel. "
        "To find the line, set CUDA_LAUNCH_BLOCKING=1 before CUDA starts and run again."
    )


def _interruption(where: str) -> KeyboardInterrupt:
    skipped = " The timed code has not run." if where == BEFORE else ""
    message = f"Interrupted. The device is still working: queued work cannot be cancelled.{skipped}"
    interruption = KeyboardInterrupt(message)
    # IPython shows this in place of a traceback. Front ends know the plain class by its name.
    vars(interruption)["_render_traceback_"] = partial(list, [message])
    return interruption


def current_streams(adapters: Sequence[Timed], failures: dict[str, str] | None = None) -> list[int]:
    streams = frameworks.ask(adapters, lambda adapter: adapter.current_stream(), failures)
    return [stream for stream in streams.values() if stream is not None]


def wait(where: str, skip: Collection[Timed] = (), skip_cuda: bool = False) -> Waited:
    """Wait for all devices in use. `where` places the work, for the message if it has failed."""
    name, driver = "", None
    waiters: dict[Timed, Waiter] = {}
    failures: dict[str, str] = {}
    found: list[bool | None] = []
    try:
        # Frameworks come first, since their own threads may have yet to hand work to CUDA.
        adapters = [adapter for adapter in frameworks.loaded(Timed) if adapter not in skip]
        offered = frameworks.ask(adapters, lambda adapter: adapter.waiter(), failures)
        waiters = {adapter: waiter for adapter, waiter in offered.items() if waiter}
        began, ended = perf_counter(), None
        for adapter, waiter in list(waiters.items()):
            name = adapter.name
            try:
                on_helper_thread(waiter.wait) if waiter.blocks_interrupt else waiter.wait()
                ended = perf_counter()
            except _MISMATCHES as error:
                frameworks.record_failure(adapter, error, failures)
                del waiters[adapter]
        name, driver = "CUDA", None if skip_cuda else cuda.started()
        if driver is None:
            return Waited(began, ended, (), waiters, failures, False, found)
        streams = partial(current_streams, adapters, failures)
        gpus, gpus_ended = contexts.wait_for_all(driver, streams, found)
        return Waited(began, gpus_ended or ended, gpus, waiters, failures, False, found)
    except contexts.CaptureOpenError:
        return Waited(began, ended, (), waiters, failures, True, found)
    except KeyboardInterrupt:
        if not (driver or waiters):
            raise
        raise _interruption(where) from None
    except cuda.CudaError as error:
        raise explain(error, where) from None
    except DeviceError as error:
        raise DeviceError(f"The device failed {where}.\n{error}") from None
    except Exception as error:
        if from_signal_handler(error):
            raise
        raise DeviceError(
            f"{name} failed {where}. It reports {type(error).__name__}: {error}\n"
            "If the next cell fails too, restart the kernel."
        ) from error


def describe_failures(failures: Mapping[str, str]) -> str:
    return " ".join(
        f"{name} could not be asked about its work ({why})." for name, why in failures.items()
    )


def synchronize() -> None:
    """Wait for all queued work on every device in use. This starts nothing that has not started.

    Raises DeviceError if that work has failed. A library that cannot be asked is left out, with
    an NbgpuWarning.
    """
    waited = wait(QUEUED)
    if waited.capturing:
        raise DeviceError(f"{OPEN_CAPTURE} End the capture first.")
    if waited.failures:
        warnings.warn(describe_failures(waited.failures), NbgpuWarning, stacklevel=2)
