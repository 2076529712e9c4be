"""The queue of requests that wait for a GPU. docs/shared-servers.md has the format.

Each waiter keeps a ticket in the lease folder: a small file, named after its time of arrival. A
ticket counts while its process has it locked, touches it regularly and is not stopped.
"""

import fcntl
import json
import os
import re
import signal
import stat
import threading
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache

from nbgpu import log
from nbgpu.binding import leases, refusal, state
from nbgpu.binding.leases import TICKET_SUFFIX, find_lock, open_folder
from nbgpu.errors import BindingError
from nbgpu.hardware import processes

_STALE_AFTER_S = 5.0
_NAME = re.compile(r"([0-9]{20})-[0-9a-f]{8}" + re.escape(TICKET_SUFFIX))
_MOST_BYTES = 1 << 16
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

_someone_left = threading.Event()


@dataclass(frozen=True)
class Demand:
    """What a request waits for."""

    count: int
    uuids: frozenset[str]  # the GPUs that it could use
    parents: frozenset[int]  # the ancestors whose GPUs it divides with its siblings, if any


@dataclass(frozen=True)
class Waiter(Demand):
    ticket: str  # its file's name
    pid: int | None  # None if it is in another container
    uid: int

    @property
    def since(self) -> float:
        """When it arrived, in seconds since the epoch."""
        return int(self.ticket.partition("-")[0]) / 1e9

    @property
    def user(self) -> str:
        return processes.user_name(self.uid)


def _is_stopped(pid: int) -> bool:
    # Not through psutil, which would cost each waiter several times as much.
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return os.read(descriptor, 128).rpartition(b") ")[2].startswith(b"T")
        finally:
            os.close(descriptor)
    except OSError:  # a server may hide other users' processes; their tickets go stale instead
        log.debug("reading the state of process %d failed", pid)
        return False


@lru_cache(maxsize=64)  # a waiter reads the same few tickets again and again
def _parse(content: bytes) -> Demand:
    match json.loads(content):
        case {"count": int(count), "uuids": list(uuids), "parents": list(parents)} if count > 0:
            return Demand(count, frozenset(map(str, uuids)), frozenset(map(int, parents)))
    raise ValueError("not a ticket")


def _waiter(folder: int, name: str, descriptor: int) -> Waiter | None:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        return None
    fresh = abs(time.time() - status.st_mtime) < _STALE_AFTER_S
    lock = find_lock(descriptor, range(1), fcntl.F_RDLCK)
    if not lock and not fresh and status.st_uid == os.geteuid():
        os.unlink(name, dir_fd=folder)  # left behind by a process that was killed
    if not lock or not fresh or _is_stopped(pid := lock[1]):
        return None
    demand = _parse(os.read(descriptor, min(status.st_size, _MOST_BYTES)))
    return Waiter(**vars(demand), ticket=name, pid=pid if pid > 0 else None, uid=status.st_uid)


def read(folder: int, name: str) -> Waiter | None:
    """Return the waiter whose ticket this is, or None if the ticket does not count."""
    try:
        descriptor = os.open(name, _READ_FLAGS, dir_fd=folder)
        try:
            return _waiter(folder, name, descriptor)
        finally:
            os.close(descriptor)
    except Exception:  # anybody may have put anything there
        log.debug("reading the ticket %s failed", name)
        return None


def waiting(before: str | None = None, known: Iterable[Waiter] = ()) -> list[Waiter]:
    """Return other processes' requests in order of arrival: all, or those before a ticket.

    The `known` ones are taken on trust if their files are still there.
    """
    trusted = {waiter.ticket: waiter for waiter in known}
    with log.suppressed("listing the queue", OSError), open_folder(create=False) as folder:
        # Closing a descriptor of this process's own ticket would drop its lock.
        names = set(filter(_NAME.fullmatch, os.listdir(folder))) - state.tickets
        earlier = (name for name in sorted(names) if not before or name < before)
        return list(filter(None, (trusted.get(name) or read(folder, name) for name in earlier)))
    return []


def ahead(
    waiters: Iterable[Waiter], parents: frozenset[int], held: Collection[str | None]
) -> dict[str, list[Waiter]]:
    """Return {UUID: those of `waiters` that have first call on it}, for one later request.

    `parents` is that request's, and `held` has the GPUs that its process is on already.
    """
    queues: dict[str, list[Waiter]] = {}
    for waiter in waiters:
        uuids = waiter.uuids.difference(held)
        # One that cannot be served until this process leaves would deadlock with it.
        if waiter.parents == parents and len(uuids) >= waiter.count:
            for uuid in uuids:
                queues.setdefault(uuid, []).append(waiter)
    return queues


def _await_unlock(descriptor: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the main thread's
    with log.suppressed("waiting for a ticket's lock", OSError):
        fcntl.lockf(descriptor, fcntl.LOCK_SH, 1)
        _someone_left.set()
    os.close(descriptor)


def _watch(folder: int, ticket: str, thread_name: str) -> None:
    descriptor = os.open(ticket, _READ_FLAGS, dir_fd=folder)
    try:
        threading.Thread(None, _await_unlock, thread_name, [descriptor], daemon=True).start()
    except RuntimeError:  # the user's limit on threads is reached, as a large sweep may do
        os.close(descriptor)
        raise


def sleep_behind(folder: int, waiters: Iterable[Waiter], seconds: float) -> None:
    """Sleep this long, or until one of the waiters is served, gives up or is killed.

    A wait for a lock has no time-out, so a thread does it, and ends when its waiter leaves.
    """
    watched = {thread.name for thread in threading.enumerate()}
    for waiter in waiters:
        if (name := f"nbgpu-behind-{waiter.ticket}") in watched:
            continue
        try:
            _watch(folder, waiter.ticket, name)
        except (OSError, RuntimeError) as error:
            log.debug("watching the ticket %s failed", waiter.ticket)
            if isinstance(error, FileNotFoundError):  # it has left already
                return
    if _someone_left.wait(seconds):
        _someone_left.clear()


class Ticket:
    """A request's place in the queue. Others see it from the first `post` until `close`."""

    def __init__(self) -> None:
        self.name = ""  # until it is posted, so that tickets appear in the order of their names
        self.demand = Demand(1, frozenset(), frozenset())
        self.held: Collection[str | None] = ()
        self.folder = -1  # its descriptor, while the ticket is posted
        self._file: int | None = None

    def post(self, demand: Demand, held: Collection[str | None]) -> None:
        """Tell the others what this request waits for. Raises BindingError if that fails."""
        changed, self.demand, self.held = demand != self.demand, demand, held
        if changed or self._file is None:
            try:
                leases.retry_briefly(self._write)
            except OSError as error:
                fault = refusal.unusable(leases.folder(), error)
                raise BindingError(f"Cannot join the queue: {fault}") from None

    def _write(self) -> None:
        content = json.dumps(vars(self.demand), default=sorted).encode()
        if self._file is None:
            self.close()
            with open_folder(create=True) as folder:
                self.folder = os.dup(folder)
            self.name = self.name or f"{time.time_ns():020}-{os.urandom(4).hex()}{TICKET_SUFFIX}"
            state.tickets.add(self.name)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._file = os.open(self.name, flags, 0o600, dir_fd=self.folder)
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1)
            os.fchmod(self._file, 0o644)  # only now, so that nobody else can lock it first
        # Unlike os.write, a file object raises if the disk has room for only a part.
        with open(self._file, "wb", closefd=False) as file:
            file.seek(0)
            # Padded and not truncated, so that a reader never finds it empty.
            file.write(content.ljust(os.fstat(self._file).st_size))

    def touch(self) -> bool:
        """Show that the request still waits. Return False if the ticket had to be written again."""
        with log.suppressed("touching the ticket", OSError):
            if self._file is not None and leases.is_in_place(self._path, self._file):
                os.utime(self._file)
                return True
        self.close()
        self.post(self.demand, self.held)
        return False

    @property
    def _path(self) -> str:
        return f"{leases.folder()}/{self.name}"

    def close(self) -> None:
        if self._file is not None:
            with log.suppressed("removing the ticket", OSError):
                os.unlink(self.name, dir_fd=self.folder)
            os.close(self._file)
        if self.folder >= 0:
            os.close(self.folder)
        self._file, self.folder = None, -1
        state.tickets.discard(self.name)
