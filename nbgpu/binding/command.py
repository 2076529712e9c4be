"""Running a command for exactly as long as this process holds its leases.

A lease is not inherited, and a command may close any file that it is given. So this process stays
as the command's parent, ends when it ends, and takes it along when killed.
"""

import ctypes
import errno
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from nbgpu import log
from nbgpu.binding import state

_PR_SET_PDEATHSIG = 1
_RENEW_S = 1.0


@contextmanager
def _signals_blocked() -> Iterator[set[int | signal.Signals]]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield before
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _GroupSignals:
    """Tells a signal to the whole process group, such as Ctrl-C, from one to this process alone.

    The command has had the first kind already, and to many programs a second Ctrl-C means "do
    not save". A signal does not say which kind it is. So an idle `cat` stands in the group with
    every signal blocked, and those that are pending there were the group's.
    """

    def __init__(self) -> None:
        self._pending = 0  # a bit for each signal
        self._witness = self._start()

    @staticmethod
    def _start() -> "subprocess.Popen[bytes] | None":
        nowhere = subprocess.DEVNULL
        with log.suppressed("starting cat", OSError), _signals_blocked():
            env = {"PATH": os.defpath}
            return subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, env=env
            )
        return None

    def _collect(self, witness: "subprocess.Popen[bytes]") -> None:
        with open(f"/proc/{witness.pid}/status", "rb") as status:
            fields = dict(line.split(b":", 1) for line in status)
        pending = int(fields[b"ShdPnd"], 16)
        if pending or witness.poll() is not None:  # only a new process has none pending
            self._pending |= pending
            self.close()
            self._witness = self._start()

    def include(self, number: int) -> bool:
        """Return whether the signal that has just arrived went to the whole group."""
        bit = 1 << (number - 1)
        if self._witness and not self._pending & bit:
            with log.suppressed("reading the group's signals"):
                self._collect(self._witness)
        found = bool(self._pending & bit)
        self._pending &= ~bit
        return found

    def close(self) -> None:
        if self._witness:
            with self._witness:
                self._witness.kill()


def _start(command: Sequence[str], mask: set[int | signal.Signals]) -> "subprocess.Popen[bytes]":
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def die_with_parent() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return subprocess.Popen(command, close_fds=False, preexec_fn=die_with_parent)


def _listen() -> int:
    """Catch every signal that can be passed on. Return a pipe that gets a byte for each."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    own = ("KILL", "STOP", "SEGV", "BUS", "FPE", "ILL", "PIPE")
    for number in signal.valid_signals() - {getattr(signal, f"SIG{name}") for name in own}:
        signal.signal(number, lambda *_: None)
    return reader


def take_default_action(number: int) -> None:
    """End or stop this process by a signal, so that its parent learns which one it was."""
    if number == signal.SIGKILL:
        signal.raise_signal(number)
    handler = signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.signal(number, handler)


def _relay(
    child: "subprocess.Popen[bytes]",
    signals: int,
    group: _GroupSignals,
    warn: Callable[[str], None],
) -> None:
    stop = None
    while child.poll() is None:
        for warning in state.renew():
            warn(warning)
        if not select.select([signals], [], [], _RENEW_S)[0]:
            continue
        for number in os.read(signals, 256):
            if number == signal.SIGCHLD:
                continue
            if not group.include(number) or os.getpgid(child.pid) != os.getpgrp():
                with log.suppressed("passing a signal on", PermissionError):  # as to sudo
                    os.kill(child.pid, number)
            if number in (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT):
                stop = None if number == signal.SIGCONT else number
        # After Ctrl-Z the shell waits for this process to stop, not for the command.
        change = os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if stop and change and change.si_code == os.CLD_STOPPED:
            take_default_action(stop)
            stop = None


def _run(command: Sequence[str], warn: Callable[[str], None]) -> int:
    if sys.platform == "win32":
        return subprocess.call(command)
    if sys.platform != "linux" or not (state.current and state.current.uuids):
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], list(command))  # there is no lease to hold
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the exit status would be lost
    with _signals_blocked() as mask:
        child = _start(command, mask)
        signals, group = _listen(), _GroupSignals()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # The other end of a pipe must notice when the command closes its input or output.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (sys.stdin, sys.stdout):
        if stream:
            os.dup2(nowhere, stream.fileno())
    _relay(child, signals, group, warn)
    state.leases.keep_only(())
    group.close()
    if child.returncode < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core is the useful one
        take_default_action(-child.returncode)
    # Python's own clean-up would cost more than handing the GPU on, and compete with that.
    os._exit(child.returncode if child.returncode >= 0 else 128 - child.returncode)


def run(command: Sequence[str], warn: Callable[[str], None]) -> int:
    """Run the command, and end this process as it ended. On Windows, return its exit status.

    Raises OSError if it cannot be started. `warn` is told if a lease is lost meanwhile.
    """
    try:
        return _run(command, warn)
    except OSError as error:
        if error.errno != errno.ENOEXEC or os.name != "posix":
            raise
        log.debug("%s has no #! line, so it is run as a shell would run it", command[0])
    return _run(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]], warn)
