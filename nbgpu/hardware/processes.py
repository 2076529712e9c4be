"""Other processes of this host: whose they are, what they run, and for how long they have run.

Every binding asks this, so on Linux it reads /proc itself: importing psutil would take longer than
all the rest of choosing a GPU.
"""

import os
import re
import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

from nbgpu import log
from nbgpu.units import plain

_KERNEL = re.compile(r"kernel_launcher|^ipykernel$|spyder_kernels")
_VS_CODE_SUFFIX = re.compile(r"-jvsc-[0-9a-f-]+")
_LONGEST_NAME = 15  # Linux cuts a process's name there


@dataclass(frozen=True)
class Job:
    """What a process runs. File names are given only for this Unix user's own processes."""

    pid: int
    age: float | None = None  # seconds since it started
    is_kernel: bool | None = None  # of a notebook
    notebook: str | None = None  # that it runs, or that it was started from
    script: str | None = None
    launcher: int | None = None  # the ancestor that leases the GPU for it, as `nbgpu run` does


class _Facts(NamedTuple):
    name: str
    user: str | None
    same_user: bool
    parent: int
    age: float
    command: list[str]


def _read(pid: int, file: str) -> str:
    with open(f"/proc/{pid}/{file}", "rb") as opened:
        return os.fsdecode(opened.read())


def user_name(uid: int) -> str:
    """Return a Unix user's name, or the number if it has none, as is usual in a container."""
    import pwd

    with log.suppressed(f"naming user {uid}", KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def _from_proc(pid: int) -> _Facts:
    name, _, rest = _read(pid, "stat").partition("(")[2].rpartition(")")
    fields = rest.split()  # from the third on, as `man proc` numbers them
    parent, started = int(fields[1]), int(fields[19]) / os.sysconf("SC_CLK_TCK")
    uid = int(_read(pid, "status").partition("\nUid:")[2].split()[0])
    command = _read(pid, "cmdline").split("\0")
    if len(name) == _LONGEST_NAME and os.path.basename(command[0]).startswith(name):
        name = os.path.basename(command[0])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - started
    return _Facts(name, user_name(uid), uid == os.getuid(), parent, age, command)


def _from_psutil(pid: int) -> _Facts:
    import psutil

    process = psutil.Process(pid)
    facts = process.as_dict(["username", "cmdline"])  # None where access is denied
    same_user = facts["username"] == psutil.Process().username()
    age, command = time.time() - process.create_time(), facts["cmdline"] or []
    return _Facts(process.name(), facts["username"], same_user, process.ppid(), age, command)


def _look_up(pid: int) -> _Facts | None:
    """Return None for a process that has ended, is in another container, or is hidden."""
    with log.suppressed(f"looking up process {pid}"):
        return _from_proc(pid) if sys.platform == "linux" else _from_psutil(pid)
    return None


def name_and_user(pid: int) -> tuple[str | None, str | None]:
    facts = _look_up(pid)
    return (facts.name, facts.user) if facts else (None, None)


def initial_environment(pid: int) -> dict[str, str]:
    """Return the variables that a process was started with, or none if they cannot be read."""
    with log.suppressed(f"reading the environment of process {pid}"):
        if sys.platform == "linux":
            entries = (entry.partition("=") for entry in _read(pid, "environ").split("\0"))
            return {name: value for name, _, value in entries if name}
        import psutil

        return dict(psutil.Process(pid).environ())
    return {}


def _file_name(path: str, suffix: str) -> str | None:
    return plain(os.path.basename(path)) if path.endswith(suffix) else None


def describe_job(pid: int) -> Job:
    facts = _look_up(pid)
    if facts is None:
        return Job(pid)
    age, is_kernel = max(0, facts.age), any(map(_KERNEL.search, facts.command))
    if not facts.same_user:  # checked here, because the system lets root read everybody's
        return Job(pid, age, is_kernel)
    # Jupyter sets this to the notebook's path. Older versions leave it out, or give a UUID.
    session = _VS_CODE_SUFFIX.sub("", initial_environment(pid).get("JPY_SESSION_NAME", ""))
    scripts = (_file_name(word, ".py") for word in facts.command if not word.startswith("-"))
    script = None if is_kernel else next(filter(None, scripts), None)
    return Job(pid, age, is_kernel, _file_name(session, ".ipynb"), script)


def ancestors(pid: int | None = None) -> list[int]:
    """Return a process's ancestors, nearest first, up to the first one that the server hides."""
    found: list[int] = []
    facts = _look_up(pid or os.getpid())
    while facts and facts.parent and facts.parent not in found:  # Windows reuses a parent's pid
        found.append(facts.parent)
        facts = _look_up(facts.parent)
    return found
