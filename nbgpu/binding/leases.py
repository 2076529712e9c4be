"""Advisory claims on GPUs, shared between users. docs/shared-servers.md has the format.

A lease is a POSIX lock on one byte of an empty file. Unlike flock, such a lock is not inherited
by a forked child, so it ends with its process. But closing any descriptor of the file drops it,
so a process has one `Leases` object, and all access goes through it.

A lock outlives its file's name. Holders and readers keep their files open, so deleting them hides
no lease from a process that has looked before, as every waiter has.
"""

import os
import re
import stat
import struct
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from nbgpu import log
from nbgpu.hardware import processes

SUPPORTED = sys.platform == "linux"
if SUPPORTED:
    import fcntl

T = TypeVar("T")

TICKET_SUFFIX = ".wait.v1"  # of the queue's files, which share the folder
SLOTS = 1024
DEFAULT_FOLDER = "/tmp/nbgpu-leases"  # not TMPDIR, which differs between users and jobs
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_RETRY_FOR_S = 0.5


@dataclass(frozen=True)
class Lease:
    """Another process's claim. The pid is unknown if that process is in another container."""

    pid: int | None
    user: str | None = None


def folder() -> str:
    # Not a Path, which is slow to import. A final slash would make O_NOFOLLOW follow a link.
    return (
        os.path.expanduser(os.environ.get("NBGPU_LEASE_DIR") or DEFAULT_FOLDER).rstrip("/") or "/"
    )


def has_tickets() -> bool:
    """Return whether anybody may be in the queue, without importing it."""
    with log.suppressed("listing the lease folder", OSError):
        return SUPPORTED and any(name.endswith(TICKET_SUFFIX) for name in os.listdir(folder()))
    return False


@contextmanager
def open_folder(create: bool) -> Iterator[int]:
    path, made = folder(), False
    if create and not os.path.lexists(path):
        with suppress(FileExistsError):
            os.makedirs(path)
            made = True
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if made:
            os.fchmod(descriptor, 0o1777)
        yield descriptor
    finally:
        os.close(descriptor)


def _file_name(uuid: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9-]', '_', uuid)}.v1"


def file_path(uuid: str) -> str:
    return f"{folder()}/{_file_name(uuid)}"


def _open_file(uuid: str, create: bool) -> int:
    name = _file_name(uuid)
    flags = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY | (os.O_RDWR if create else os.O_RDONLY)
    with open_folder(create) as parent:
        if create:
            with suppress(FileExistsError):
                # O_EXCL, because Linux refuses a plain O_CREAT on another user's file in /tmp.
                descriptor = os.open(
                    name, flags | os.O_CREAT | os.O_EXCL, dir_fd=parent, mode=0o666
                )
                os.fchmod(descriptor, 0o666)
                return descriptor
        descriptor = os.open(name, flags, dir_fd=parent)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
        os.close(descriptor)
        raise OSError("not a plain file")
    return descriptor


def retry_briefly(attempt: Callable[[], T]) -> T:
    """Another user may be deleting the folder, or have made it and not yet set its mode."""
    deadline = time.monotonic() + _RETRY_FOR_S
    while True:
        try:
            return attempt()
        except (PermissionError, FileNotFoundError):
            if time.monotonic() > deadline:
                raise
            log.debug("opening a file in the lease folder failed")
            time.sleep(0.02)


def find_lock(descriptor: int, span: range, against: int) -> tuple[range, int] | None:
    """Return the bytes and pid of another process's lock in `span` that excludes `against`."""
    question = _FLOCK.pack(against, os.SEEK_SET, span.start, len(span), 0)
    kind, _, start, length, pid = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, question))
    stop = start + length if length else span.stop
    if kind == fcntl.F_UNLCK:
        return None
    return range(max(start, span.start), min(stop, span.stop)), pid


def _locks(descriptor: int) -> list[tuple[range, int]]:
    """Return the slots and the pid of each lock that another process holds."""
    found, unsearched = [], [range(SLOTS)]
    while unsearched:
        span = unsearched.pop()
        if lock := find_lock(descriptor, span, fcntl.F_WRLCK):
            found.append(lock)
            around = range(span.start, lock[0].start), range(lock[0].stop, span.stop)
            unsearched += filter(None, around)
    return found


def _lock_lowest_free(descriptor: int, locks: Iterable[tuple[range, int]]) -> None:
    # Rivals who saw the same holders want the same slot, so just one of them wins.
    free = set(range(SLOTS)).difference(*(slots for slots, _ in locks))
    if not free:
        raise OSError("another program has locked all of it")
    os.utime(descriptor)  # so that cleaners of /tmp leave it alone
    fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, min(free))


def is_in_place(path: str, descriptor: int) -> bool:
    """Return whether the others still find the file that this descriptor has open."""
    with log.suppressed(f"finding {path}", OSError):
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    return False


def _close(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _describe(pid: int) -> Lease:
    return Lease(pid, processes.name_and_user(pid)[1]) if pid > 0 else Lease(None)


class Leases:
    """The leases that this process holds, and its view of everybody else's."""

    def __init__(self) -> None:
        # By UUID, the open files. Each but the last has been deleted.
        self._held: dict[str, list[int]] = {}
        self._seen: dict[str, list[int]] = {}
        self._guard = threading.Lock()

    def _pids(self, uuid: str) -> list[int]:
        files, path = self._seen.setdefault(uuid, []), file_path(uuid)
        if not (files and is_in_place(path, files[-1])):
            with suppress(FileNotFoundError):
                files.append(_open_file(uuid, create=False))
        pids: Counter[int] = Counter()  # all that are in other containers have pid 0
        for descriptor in files.copy():
            locks = _locks(descriptor)
            pids |= Counter(pid for _, pid in locks)
            if not locks and descriptor != files[-1] and uuid not in self._held:
                files.remove(descriptor)
                os.close(descriptor)
        return list(pids.elements())

    def _read(self, uuid: str) -> list[int] | None:
        with self._guard, log.suppressed(f"reading the leases of {uuid}", OSError):
            return self._pids(uuid)
        return None

    def holders(self, uuid: str) -> tuple[Lease, ...] | None:
        """Return other processes' leases on a GPU, or None if they cannot be read."""
        pids = self._read(uuid) if SUPPORTED else []
        return None if pids is None else tuple(map(_describe, pids))

    def holder_pids(self, uuid: str) -> set[int]:
        """As `holders`, without the cost of looking up their users."""
        return set(self._read(uuid) or ())

    def take(self, uuid: str, known: Collection[Lease], ignored: Collection[int] = ()) -> bool:
        """Lease a GPU, unless someone has joined the `known` holders. Never blocks.

        `ignored` pids do not count. Raises OSError if the folder or the file is unusable.
        """
        with self._guard:
            if not SUPPORTED or uuid in self._held:
                return True
            descriptor = retry_briefly(lambda: _open_file(uuid, create=True))
            try:
                locks = _locks(descriptor)
                if sum(pid not in ignored for pid in self._pids(uuid)) > len(known):
                    return False
                _lock_lowest_free(descriptor, locks)
                self._held[uuid] = [descriptor]
            except BlockingIOError:
                log.debug("another process leased %s first", uuid)
                return False
            finally:
                if uuid not in self._held:
                    os.close(descriptor)
            return True

    def renew(self) -> list[str]:
        """Take again each lease whose file has been deleted, and return their UUIDs."""
        renewed = []
        with self._guard:
            for uuid, files in self._held.items():
                if is_in_place(file_path(uuid), files[-1]):
                    continue
                with log.suppressed(f"renewing the lease of {uuid}", OSError):
                    new = _open_file(uuid, create=True)
                    try:
                        _lock_lowest_free(new, _locks(new))
                    except OSError:
                        os.close(new)
                        raise
                    files.append(new)
                    renewed.append(uuid)
        return renewed

    def keep_only(self, uuids: Iterable[str | None]) -> None:
        with self._guard:
            for uuid in self._held.keys() - set(uuids):
                _close(self._held.pop(uuid))

    def after_fork(self) -> None:
        self._guard = threading.Lock()
        self.keep_only(())
        while self._seen:
            _close(self._seen.popitem()[1])
