"""The cache folder, and running the compiler and pip."""

import contextlib
import hashlib
import os
import subprocess
import sys
from pathlib import Path

CXX = os.environ.get("CXX", "g++")


def cache_dir():
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nbgpu-standin"
    path.mkdir(parents=True, exist_ok=True)
    return path


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def lock(file):
    import fcntl  # not at the top: the tests import this package on Windows too, to skip

    fcntl.flock(file, fcntl.LOCK_EX)


@contextlib.contextmanager
def once(folder):
    """Yield True, under a lock, if the folder has yet to be filled."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "w") as file:
        lock(file)
        needed = not (folder / ".done").exists()
        yield needed
        if needed:
            (folder / ".done").touch()


def quietly(command, **options):
    """Return the command's output. Its messages are shown only if it fails."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def pip(*arguments, python=sys.executable, **options):
    quietly([python, "-m", "pip", *arguments], **options)
