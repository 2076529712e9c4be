"""A wait after each line, which measures the work of a device that no profiler sees."""

import math
from collections.abc import Collection
from time import perf_counter

from nbgpu.frameworks.capture import KERNEL, Capture
from nbgpu.frameworks.timing import Timed
from nbgpu.record.wait import DURING, Waited, wait

SOURCE = "a wait after each line"
_SHORTEST_START_S = 5e-3  # a quicker line has not started a device
_WORK_FACTOR = 3  # a wait that is this many times as long as an idle one has found work
_COLD_SHARE, _LONGEST_COLD_S = 0.01, 2e-3  # after a long line, caches are cold and threads asleep


class LineWaits:
    """`seen` are the libraries whose work a profiler records, and that need no waits."""

    def __init__(self, seen: Collection[Timed], *, sees_cuda: bool) -> None:
        self.capture = Capture(SOURCE)
        self._seen, self._sees_cuda = seen, sees_cuda
        self._idle_wait, self._uses = math.inf, dict[Timed, int]()
        self._look_for_unseen()

    def _wait(self) -> Waited:
        return wait(DURING, skip=self._seen, skip_cuda=self._sees_cuda)

    def _look_for_unseen(self) -> Waited:
        waited = self._wait()
        if waited.gpus or waited.waiters:
            self.capture.device = "GPU" if waited.gpus else "device"
            for _ in range(5):
                began = perf_counter()
                self._idle_wait = min(self._idle_wait, (self._wait().ended or began) - began)
            self._uses = waited.uses()
        return waited

    def after_line(self, began: float) -> None:
        ended, before = perf_counter(), self._uses
        if not self.capture.device and ended - began < _SHORTEST_START_S:
            return
        waited = self._wait() if self.capture.device else self._look_for_unseen()
        # A busy host can make any wait long, so every other sign of an idle device counts too.
        self._uses = waited.uses()
        unused = self._uses == before and len(before) == len(waited.waiters)
        idle = unused and all(found is False for found in waited.found)
        done = waited.ended or ended
        cold = min(_COLD_SHARE * (ended - began), _LONGEST_COLD_S)
        if not idle and done - ended > _WORK_FACTOR * self._idle_wait + cold:
            end, queued = done - self._idle_wait, (began + ended) / 2
            self.capture.add(KERNEL, "queued work", "all streams", ended, end, queued)
