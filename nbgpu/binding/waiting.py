"""Waiting for a GPU. Only the front of the queue reads the GPUs, so a long queue costs little."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from math import inf
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from nbgpu.binding import leases, refusal, state
from nbgpu.binding.request import Request
from nbgpu.errors import NoFreeGpuError
from nbgpu.hardware import nvml

if TYPE_CHECKING or leases.SUPPORTED:
    from nbgpu.binding import queue

T = TypeVar("T")

_RETRY_S = 0.5  # where there is no queue
_POLL_S = (0.15, 0.3, 1.0, 2.0)  # by distance from the front. A departure just ahead cuts it short
_REREAD_S_PER_PLACE = 2.0  # reading every earlier ticket costs more the further back one stands
_SETTLE_S = 0.5  # a process's lease, memory and entry in the driver's list do not go at once
_TRY_ANYWAY_S = 5.0  # at the front, even if nothing seems to have changed
_REBUILD_S = 2.5  # for the others to put their files back, after the folder was deleted


class Progress(NamedTuple):
    waited: float  # seconds
    place: int | None  # from 1; None where there is no queue
    shortage: NoFreeGpuError | None  # what is in the way, if that has just been read


OnWait = Callable[[Progress], None]


class _Position:
    """Where a ticket stands. It is kept current by watching the folder and those just ahead."""

    def __init__(self, ticket: "queue.Ticket") -> None:
        self._ticket = ticket
        self._read(known=())

    def _read(self, known: "Collection[queue.Waiter]") -> None:
        ticket, demand = self._ticket, self._ticket.demand
        if not known:
            self._read_all_at = time.monotonic()
        self._version = self._folder_version()
        self._waiters = queue.waiting(ticket.name, known)
        for uuid in demand.uuids:
            state.leases.holder_pids(uuid)  # opens any new lease file, before it can be deleted
        ahead = queue.ahead(self._waiters, demand.parents, ticket.held)
        queues = [ahead.get(uuid, []) for uuid in demand.uuids]
        self.place = 1 + len({waiter.ticket for each in queues for waiter in each})
        self.open = [uuid for uuid in demand.uuids if uuid not in ahead]
        # How many must leave before this request is first for as many GPUs as it needs.
        self.distance = max(sorted(map(len, queues))[: demand.count], default=0)
        self._just_ahead = {each[-1] for each in queues if each}

    def _folder_version(self) -> int:
        return os.fstat(self._ticket.folder).st_mtime_ns

    def sleep(self, at_most: float) -> None:
        seconds = max(0, min(at_most, _POLL_S[min(self.distance, len(_POLL_S) - 1)]))
        queue.sleep_behind(self._ticket.folder, self._just_ahead, seconds)

    def update(self) -> None:
        folder = self._ticket.folder
        if time.monotonic() - self._read_all_at > self.place * _REREAD_S_PER_PLACE or any(
            queue.read(folder, waiter.ticket) != waiter for waiter in self._just_ahead
        ):
            self._read(known=())
        elif self._folder_version() != self._version:
            self._read(known=self._waiters)


class _Lookout:
    """Notices when a GPU may have come free, at a small part of the cost of trying to bind."""

    def __init__(self, ticket: "queue.Ticket", request: Request) -> None:
        self._ticket, self._request = ticket, request
        self._probes = {probe.gpu.uuid: probe for probe in nvml.probes()}
        self._seen: dict[str, tuple[int, int]] = {}  # UUID: its holders and its used memory
        self._improved_at = -inf

    def _look(self, uuids: Iterable[str]) -> Iterator[tuple[str, tuple[int, int]]]:
        for uuid in uuids:
            holders = state.leases.holder_pids(uuid) - self._ticket.demand.parents
            if not holders or self._request.share or uuid in self._ticket.held:
                memory = self._probes[uuid].memory() if uuid in self._probes else None
                yield uuid, (len(holders), memory.used if memory else -1)

    def worth_trying(self, uuids: Iterable[str]) -> bool:
        before, self._seen = self._seen, dict(self._look(uuids))
        for uuid, (holders, used) in self._seen.items():
            earlier_holders, earlier_used = before.get(uuid, (inf, inf))
            if holders < earlier_holders or used < earlier_used or used < 0:
                self._improved_at = time.monotonic()
        recently = time.monotonic() - self._improved_at < _SETTLE_S
        return recently and len(self._seen) >= self._request.count


class _Wait:
    def __init__(self, request: Request, on_wait: OnWait | None) -> None:
        self._request, self._on_wait = request, on_wait
        self._began = time.monotonic()

    def _left(self) -> float:
        return self._began + self._request.wait - time.monotonic()

    def _report(self, place: int | None, shortage: NoFreeGpuError | None) -> None:
        if self._on_wait:
            self._on_wait(Progress(time.monotonic() - self._began, place, shortage))

    def _sleep(self, seconds: float) -> None:
        time.sleep(max(0, min(seconds, self._left())))

    def retry(self, attempt: Callable[[], T], ticket: "queue.Ticket | None" = None) -> T:
        lookout = None
        while True:
            try:
                return attempt()
            except NoFreeGpuError as error:
                if self._left() <= 0:
                    raise refusal.timed_out(self._request, error) from None
                shortage = error
            if ticket:
                lookout = lookout or _Lookout(ticket, self._request)
                self._until_worth_trying(ticket, lookout, shortage)
            else:
                self._report(None, shortage)
                self._sleep(_RETRY_S)

    def _until_worth_trying(
        self, ticket: "queue.Ticket", lookout: _Lookout, shortage: NoFreeGpuError
    ) -> None:
        tried, position = time.monotonic(), _Position(ticket)
        while self._left() > 0:
            self._report(position.place, None if position.distance else shortage)
            position.sleep(self._left())
            while not ticket.touch():
                self._sleep(_REBUILD_S)
            position.update()
            promising = lookout.worth_trying(() if position.distance else position.open)
            if promising or (not position.distance and time.monotonic() - tried > _TRY_ANYWAY_S):
                return


def retry(attempt: Callable[[], T], request: Request, on_wait: OnWait | None = None) -> T:
    """Call `attempt` until it finds enough GPUs or the time is up, with no place in the queue."""
    return _Wait(request, on_wait).retry(attempt) if request.wait else attempt()


def in_turn(
    attempt: "Callable[[queue.Ticket | None], T]", request: Request, on_wait: OnWait | None = None
) -> T:
    """As `retry`, but in the queue. `attempt` posts the ticket that it gets when it fails."""
    if not leases.SUPPORTED:
        return retry(lambda: attempt(None), request, on_wait)
    with closing(queue.Ticket()) as ticket:
        return _Wait(request, on_wait).retry(lambda: attempt(ticket), ticket)
