"""Timing work that a cell hands to a cluster."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from nbgpu import quiet
from nbgpu.cluster import on_worker, remote
from nbgpu.cluster.values import ClusterTiming, WorkerTiming
from nbgpu.errors import DeviceError
from nbgpu.timing import synchronize
from nbgpu.units import plural

_POLL_S = 0.001
_STALL_CHECK_S = 2.0


def _anyone_works(client: Any) -> bool:
    busy = [address for address, tasks in client.processing().items() if tasks]
    answers = remote.ask(client, busy, time.time)
    return any(not isinstance(answer, Exception) for answer in answers.values())


def _await_futures(client: Any, keys: Collection[object]) -> tuple[int, float]:
    """Return how many are stuck on dead workers, and when the last of the others ended."""
    pending = list(keys)
    progress = checked = time.perf_counter()
    stalls = 0

    def unfinished(key: object) -> bool:
        return getattr(client.futures.get(key), "status", None) in ("pending", "lost")

    # Twice, since a graph that the scheduler is only now receiving has no running task either.
    while pending and stalls < 2:
        if not unfinished(pending[-1]):
            pending.pop()
            progress = checked = time.perf_counter()
            stalls = 0
        elif time.perf_counter() - checked < _STALL_CHECK_S:
            time.sleep(_POLL_S)
        else:
            stalls = 0 if _anyone_works(client) else stalls + 1
            checked = time.perf_counter()
    return sum(map(unfinished, pending)), progress


def _raise_device_errors(answers: Mapping[str, object]) -> None:
    for address, answer in answers.items():
        if isinstance(answer, DeviceError):
            raise DeviceError(f"On worker {address}: {answer}")


def _raise_task_errors(client: Any, keys: Collection[object]) -> None:
    """A failed task fails the cell, as it would have done had the cell run it."""
    for key in keys:
        future = client.futures.get(key)
        if future and future.status == "error":
            raise future.exception


def _worker_timing(address: str, answer: Any, answered_after: float) -> WorkerTiming:
    if isinstance(answer, Exception):
        return WorkerTiming(address, error=remote.explain(answer))
    name, tasks, age = answer
    return WorkerTiming(address, name, tasks, None if age is None else max(0, answered_after - age))


def time_call(client: Any, function: Callable[[], Any]) -> tuple[ClusterTiming, Any]:
    """Time a call, the futures that it leaves behind, and every worker's devices."""
    workers = remote.addresses(client)
    answered: dict[str, float] = {}

    def stamp(address: str) -> None:
        answered[address] = time.perf_counter()

    with quiet.measurement():
        arrived = time.perf_counter()
        synchronize()
        _, drained = _await_futures(client, list(client.futures))
        ready = remote.ask(client, workers, on_worker.begin_timing, endless=True, on_answer=stamp)
        _raise_device_errors(ready)
        absent = {address: error for address, error in ready.items() if error}
        backlog = max([drained, *(answered[a] for a in ready if a not in absent)]) - arrived

        earlier = set(client.futures)
        began = time.perf_counter()
        value = function()
        returned = time.perf_counter()
        synchronize()
        submitted = set(client.futures) - earlier
        unfinished, futures_ended = _await_futures(client, submitted)
        _raise_task_errors(client, submitted)
        present = [address for address in remote.addresses(client) if address not in absent]
        answers = remote.ask(client, present, on_worker.end_timing, endless=True, on_answer=stamp)
        _raise_device_errors(answers)

    left = {address: remote.SilentWorkerError("it has left the cluster") for address in workers}
    timings = [
        _worker_timing(address, answer, answered[address] - began)
        for address, answer in (left | absent | answers).items()
    ]
    timings.sort(key=lambda worker: (bool(worker.error), -(worker.finished or 0)))
    timing = ClusterTiming(
        total=max([futures_ended - began, *(worker.finished or 0 for worker in timings)]),
        returned=returned - began,
        backlog=backlog,
        device=plural(len(timings), "Dask worker"),
        workers=tuple(timings),
        unfinished=unfinished,
    )
    return timing, value
