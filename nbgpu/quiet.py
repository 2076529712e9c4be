"""Background threads, which keep out of measurements, where they would compete for the GIL."""

import contextvars
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from nbgpu import log

# A turn that is stuck in a slow driver call holds no GIL, so it is not worth waiting out.
_LONGEST_WAIT_S = 0.05
_LONGEST_STOP_S = 1.0

_changed = threading.Condition()
_measurements = 0
_turns = 0

# Called on the measuring thread before a measurement starts. They must not raise.
before_measurement: list[Callable[[], None]] = []


@contextmanager
def measurement() -> Iterator[None]:
    """Let running background turns finish, and refuse new ones until the block ends."""
    global _measurements
    with _changed:
        _measurements += 1
    process = os.getpid()
    try:
        with _changed:
            _changed.wait_for(lambda: not _turns, _LONGEST_WAIT_S)
        for callback in before_measurement:
            callback()
        yield
    finally:
        with _changed:
            if process == os.getpid():  # a child forked in the block began with none
                _measurements -= 1


@contextmanager
def background_turn() -> Iterator[bool]:
    """Yield whether a background thread may work now."""
    global _turns
    with _changed:
        allowed = not _measurements
        _turns += allowed
    try:
        yield allowed
    finally:
        with _changed:
            _turns -= allowed
            _changed.notify_all()


# The seconds between two runs, or a function that gives them from the last run's processor seconds.
Pause = float | Callable[[float], float]


class Loop:
    """A job on a thread of its own, so that a hung driver call blocks nobody else. See `repeat`."""

    def __init__(self, name: str, job: Callable[[], None], pause: Pause, takes_turns: bool) -> None:
        self.cost = 0.0  # processor seconds of the last run
        self._job, self._pause, self._takes_turns = job, pause, takes_turns
        self._process, self._stopped = os.getpid(), False
        self._alarms: queue.SimpleQueue[None] = queue.SimpleQueue()  # no lock for Ctrl-C to strand
        self._requested_at = 0.0
        self._answered = threading.Event()
        self._answered.set()
        # ipykernel 7.0 lets a thread set a widget's value only in a copy of a cell's context.
        run = contextvars.copy_context().run
        # A daemon, since a hung driver call would otherwise block the exit.
        self._thread = threading.Thread(target=run, args=[self._run], name=name, daemon=True)

    def reschedule(self) -> None:
        """Ask `pause` again, since its answer has changed."""
        self._alarms.put(None)

    def request(self) -> None:
        """Run the job now, unless the last request is still unanswered."""
        if not self.busy:
            self._requested_at = time.monotonic()
            self._answered.clear()
        self.reschedule()

    @property
    def busy(self) -> bool:
        """Whether a request is unanswered."""
        return not self._answered.is_set()

    def _left_of(self, timeout: float) -> float:
        return max(0, self._requested_at + timeout - time.monotonic()) if self.busy else timeout

    def wait(self, timeout: float) -> None:
        """Wait for the answer. The timeout counts from the request, so a hung run delays once."""
        self._answered.wait(self._left_of(timeout))

    def stop(self) -> None:
        self._stopped = True
        if self._process == os.getpid() and self._thread.is_alive():
            self.reschedule()
            self._thread.join(self._left_of(_LONGEST_STOP_S))

    def _is_due(self, last_run: float) -> bool:
        """Sleep until the next run, or return False on being woken before it."""
        pause = self._pause(self.cost) if callable(self._pause) else self._pause
        remaining = max(0, last_run + pause - time.monotonic())
        try:
            self._alarms.get(timeout=None if pause == math.inf else remaining)
        except queue.Empty:
            return True
        return False

    def _run(self) -> None:
        last_run = time.monotonic()
        while not self._stopped:
            requested = self.busy
            if requested or self._is_due(last_run):
                began = time.thread_time()
                with log.suppressed(self._thread.name):
                    self._take_turn() if self._takes_turns else self._job()
                self.cost, last_run = time.thread_time() - began, time.monotonic()
                if requested:
                    self._answered.set()

    def _take_turn(self) -> None:
        with background_turn() as allowed:
            if allowed:
                self._job()


def repeat(
    stack: ExitStack,
    name: str,
    job: Callable[[], None],
    pause: Pause = math.inf,
    *,
    takes_turns: bool = True,
) -> Loop:
    """Run `job` on a thread after each pause, and on request, until `stack` closes.

    A run that falls in a measurement is left out, unless `takes_turns` is false. A run that fails
    is logged, and the next one goes ahead.
    """
    loop = Loop(name, job, pause, takes_turns)
    stack.callback(loop.stop)  # before it starts, as Ctrl-C may come at any point
    loop._thread.start()
    return loop


def _reopen_in_child() -> None:
    global _changed, _measurements, _turns
    _changed, _measurements, _turns = threading.Condition(), 0, 0
    before_measurement.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reopen_in_child)
