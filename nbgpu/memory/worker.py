"""A thread for calls that may hang, so that whoever asks never has to."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress

from nbgpu import quiet


class Worker:
    """Runs `job` on request, inside `scope`, one run at a time and never during a measurement."""

    def __init__(
        self,
        name: str,
        job: Callable[[], None],
        scope: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.cost = 0.0  # processor seconds of the last run
        self._job, self._scope = job, scope
        self._requested_at = 0.0
        self._stopping = False
        self._wanted, self._idle = threading.Event(), threading.Event()
        self._idle.set()
        # A pool's threads would be joined at exit, which a hung driver call would block.
        self._thread = threading.Thread(target=self._run, name=f"nbgpu-{name}", daemon=True)
        self._thread.start()

    @property
    def busy_for(self) -> float:
        return 0 if self._idle.is_set() else time.monotonic() - self._requested_at

    def request(self) -> None:
        if self._idle.is_set():
            self._requested_at = time.monotonic()
            self._idle.clear()
            self._wanted.set()

    def wait(self, patience: float) -> None:
        """Wait until the run ends or is `patience` seconds old, so a hung one costs that once."""
        self._idle.wait(max(0, self._requested_at + patience - time.monotonic()))

    def stop(self, patience: float = 0.5) -> None:
        self._stopping = True
        self._wanted.set()
        self._thread.join(max(0, patience - self.busy_for))

    def _run(self) -> None:
        with ExitStack() as stack:
            with suppress(Exception):
                stack.enter_context(self._scope())
            while self._wanted.wait():
                self._wanted.clear()
                if self._stopping:
                    return
                began = time.thread_time()
                # A failure shows as a reading that grows stale. A print would land in any cell.
                with quiet.background_turn() as allowed, suppress(Exception):
                    if allowed:
                        self._job()
                self.cost = time.thread_time() - began
                self._idle.set()
