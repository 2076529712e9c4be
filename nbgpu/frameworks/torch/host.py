"""Each allocation of PyTorch on the CPU, where it has no pool and only its profiler sees them."""

import ctypes
import gc
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from nbgpu import log
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.pools import PeakWatch
from nbgpu.frameworks.torch.profiler import stderr_logged, yielding_to_the_user

# The profiler's clock is too coarse to tell lines apart. So a mark is a brief allocation of this
# unlikely size, which keeps its place among the others.
_MARK_BYTES = 1021
_LOG_ERRORS_ONLY = 2


class _Watch(PeakWatch):
    def __init__(self, torch: Any, existing: Iterable[Any]) -> None:
        super().__init__(changes=deque())
        self._torch, self._thread, self._running = torch, threading.get_ident(), False
        self._forking = False
        self._marks: deque[int | tuple[int, int]] = deque()  # a step, or a free to report
        self._sizes: dict[int, int] = {}
        self._freed_elsewhere: list[tuple[int, int]] = []  # on other threads
        # The profiler misses the freeing of what it did not see allocated.
        self._existing: dict[int, object] = {}
        for storage in existing:
            address, size = storage.data_ptr(), storage.nbytes()
            if address not in self._existing:
                self._existing[address] = weakref.ref(storage, partial(self._died, address, size))
                self.note(CPU, address, size)

    def start(self) -> None:
        native, kinds = self._torch._C._autograd, self._torch._C._profiler
        memory_only = False, True, False, False, False
        config = kinds.ProfilerConfig(
            kinds.ProfilerState.KINETO, *memory_only, kinds._ExperimentalConfig()
        )
        with stderr_logged():
            native._prepare_profiler(config, {kinds.ProfilerActivity.CPU})
            # No operator runs in this scope, so none is recorded, and none is open at a restart.
            scopes = {kinds.RecordScope.LITE_INTERPRETER}
            native._enable_profiler(config, {kinds.ProfilerActivity.CPU}, scopes)
            self._running = True

    def _leave_mark(self, meaning: int | tuple[int, int]) -> None:
        if self._running:
            self._marks.append(meaning)
            self._torch.UntypedStorage(_MARK_BYTES)

    def mark(self, step: int) -> None:
        self._leave_mark(step)

    def _died(self, address: int, size: int, _reference: object) -> None:
        if threading.get_ident() == self._thread:
            self._leave_mark((address, -size))
        else:
            self._freed_elsewhere.append((address, -size))

    def can_collect(self) -> bool:
        # A backward pass puts the thread's profiler back as it found it.
        return bool(self._torch._C._current_graph_task_id() == -1)

    def collect(self) -> None:
        if self._running:
            self.stop()
            self.start()

    def pause_for_fork(self) -> None:
        """A DataLoader's worker would inherit the profiler, and keep its records for life."""
        if self._running and threading.get_ident() == self._thread and self.can_collect():
            self._forking = True
            self.stop()

    def resume_after_fork(self) -> None:
        if self._forking and threading.get_ident() == self._thread:
            self._forking = False
            self.start()

    def give_way(self) -> None:
        self.exact = False
        self.stop()

    def stop(self) -> None:
        if not self._running:
            return
        self._running = False
        with stderr_logged():
            result = self._torch._C._autograd._disable_profiler()
        fields = (event.extra_fields for event in result.experimental_event_tree())
        kind = self._torch._C._profiler._ExtraFields_Allocation
        self._report(
            [(f.ptr, f.alloc_size) for f in fields if type(f) is kind and f.device.type == "cpu"]
        )

    def _report(self, events: list[tuple[int, int]]) -> None:
        for index, (address, size) in enumerate(events):
            if size == _MARK_BYTES and events[index + 1 : index + 2] == [(address, -size)]:
                meaning = self._marks.popleft() if self._marks else self.step
                if isinstance(meaning, int):
                    self.step = meaning
                else:
                    self.note(CPU, *meaning)
                continue
            if address in self._sizes:  # before an allocation: another thread freed it, unseen
                self.note(CPU, address, -self._sizes.pop(address))
            if size > 0:
                self._sizes[address] = size
                self.note(CPU, address, size)
        while self._freed_elsewhere:
            self.note(CPU, *self._freed_elsewhere.pop())

    def close(self) -> None:
        self._existing.clear()
        self.stop()


_open: list[_Watch] = []


def _for_each_open(method: Callable[[_Watch], None]) -> None:
    for watching in _open:
        method(watching)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=partial(_for_each_open, _Watch.pause_for_fork),
        after_in_parent=partial(_for_each_open, _Watch.resume_after_fork),
    )


@contextmanager
def _no_native_warnings(torch: Any) -> Iterator[None]:
    """Hide the warning that an older tensor's freeing goes unseen, as it is seen here."""
    with ExitStack() as stack:
        with log.suppressed("finding PyTorch's log level", OSError, ValueError):
            library = ctypes.CDLL(torch._C.__file__)
            level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
            stack.callback(setattr, level, "value", level.value)
            level.value = max(level.value, _LOG_ERRORS_ONLY)
        yield


def live_tensors(torch: Any) -> list[Any]:
    kinds, pending = set(), [torch.Tensor]
    while pending:
        kinds.add(id(pending[-1]))
        pending += type.__subclasses__(pending.pop())
    return [value for value in gc.get_objects() if id(type(value)) in kinds]


@contextmanager
def watch(torch: Any, existing: Iterable[Any]) -> Iterator[PeakWatch]:
    """Report the storages that exist, then the calling thread's allocations."""
    watching = _Watch(torch, existing)
    with ExitStack() as stack:
        stack.enter_context(_no_native_warnings(torch))
        stack.callback(watching.close)
        _open.append(watching)
        stack.callback(_open.remove, watching)
        watching.start()
        stack.enter_context(yielding_to_the_user(torch, watching.give_way))
        yield watching
