"""Reads a thread's stack as plain facts: the user's own lines, and what the libraries are doing.

The user's code is whatever has source outside the standard library and the installed packages.
"""

import ctypes
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from nbgpu.frameworks import LIBRARIES, landmarks
from nbgpu.frameworks.landmarks import BACKWARD, DATA, FORWARD, OTHER, PHASES, Batch, Loader
from nbgpu.record.source import Line, SourceFile

_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
# What these do is better told by the line that called them.
_PLUMBING = {"nbgpu", "numpy", *LIBRARIES, *sys.stdlib_module_names}
_MOST_LINES = 32  # in a place; only recursion goes deeper
_COPYS_OWN_REFERENCES = 3  # the frame's, a variable and an argument
RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
NOWHERE, UNKNOWN = 0, -1  # as numbers of places: outside the user's code, and not followed
UNFOLLOWED = "unfollowed"  # the activity in a hot loop that the follower leaves alone


class Place(NamedTuple):
    """Where a thread is."""

    lines: tuple[Line, ...] = ()  # the user's own, outermost first
    library: Line | None = None  # the innermost line of an installed package below them
    phase: str = OTHER
    activity: str = ""  # one of those in `landmarks`
    loader: Loader | None = None
    layers: tuple[str, ...] = ()  # the modules being called, outermost first; never sampled

    @property
    def blamed(self) -> Line | None:
        return self.library or (self.lines[-1] if self.lines else None)

    @property
    def can_pause(self) -> bool:
        """The end of a backward pass would put a stopped profiler back, or remove a new one."""
        return self.phase != BACKWARD and self.activity != landmarks.COMPILED

    def at(self, line: Line) -> "Place":
        """Return the place of one of the user's lines that this one has called."""
        callers = tuple(each for each in self.lines[:_MOST_LINES] if each != line)
        return Place((*callers, line), None, *self[2:])

    def inside(self, mark: str, batch: Batch | None = None) -> "Place":
        """Return the place inside a landmark that this one has called."""
        if mark == landmarks.BATCH:
            loader, restarting = batch or (None, False)
            activity = self.activity or (landmarks.WORKERS if restarting else "")
            return self.inside(DATA)._replace(loader=loader, activity=activity)
        mark = FORWARD if mark == landmarks.MODULE else mark
        if mark in PHASES:
            # A loader's transforms and a checkpoint's second pass call modules too.
            stays = self.phase in (DATA, BACKWARD) or self.activity == landmarks.EVALUATION
            return self if stays else self._replace(phase=mark)
        if mark == landmarks.PROFILER or self.activity not in ("", UNFOLLOWED, landmarks.COMPILED):
            return self
        return self._replace(activity=mark)


class Places(list[Place]):
    """Numbers the places of a run."""

    def __init__(self) -> None:
        super().__init__([Place()])
        self._numbers = {Place(): NOWHERE}

    def number(self, place: Place) -> int:
        if place not in self._numbers:
            self.append(place)
            self._numbers[place] = len(self) - 1
        return self._numbers[place]


class Code(NamedTuple):
    """What is known of a function."""

    code: CodeType  # which keeps its id from being used again
    package: str
    own: SourceFile | None  # if it is the user's
    mark: str | None


def is_users(file: str, module: str) -> bool:
    """Return whether a module is the user's own, and neither installed nor an array library."""
    installed = file.startswith(_STANDARD) or _INSTALLED.intersection(file.split(os.sep))
    return not installed and module.partition(".")[0] not in ("nbgpu", *LIBRARIES)


def users_frame() -> FrameType:
    """Return the frame that called into nbgpu, such as the one with a `with` statement."""
    frame = sys._getframe(1)
    own = ("nbgpu", "contextlib")
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in own:
        frame = frame.f_back
    return frame


def frames(frame: FrameType | None, base: FrameType | None = None) -> Iterator[FrameType]:
    """Yield a stack from its base, or from its very bottom, up to the given frame."""
    found = []
    while frame is not None:
        found.append(frame)
        frame = None if frame is base else frame.f_back
    return reversed(found)


def _number(frame: FrameType) -> int:
    """A loop's jump back can have no line, and then belongs to the one before it."""
    if number := frame.f_lineno:
        return number
    before = [n for start, _, n in frame.f_code.co_lines() if n and start <= frame.f_lasti]
    return before[-1] if before else frame.f_code.co_firstlineno


def drop_copied_locals(frame: FrameType) -> None:
    """Before Python 3.13, `f_locals` leaves a copy that keeps old arrays alive, and raises a peak.

    In 3.10 so does tracing, and a frame must not come here from its own event.
    """
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        copy = frame.f_locals
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)  # or events renew it
        if sys.getrefcount(copy) <= _COPYS_OWN_REFERENCES:  # else the user holds `locals()`
            copy.clear()


class Reader:
    """`follow` names the packages, or the files, that count as the user's although installed."""

    def __init__(self) -> None:
        self.follow = set[str]()
        self.codes: dict[int, Code] = {}  # by id, as equal code can come from different cells
        self._files: dict[str, SourceFile] = {}

    def _is_own(self, file: str, module: str) -> bool:
        followed = any(f"{module}.".startswith(f"{each}.") for each in self.follow)
        return followed or file in self.follow or is_users(file, module)

    def source(self, file: str) -> SourceFile:
        if file not in self._files:
            self._files.setdefault(file, SourceFile(file))
        return self._files[file]

    def code(self, code: CodeType, module: object) -> Code:
        if (known := self.codes.get(id(code))) is None:
            file, module = code.co_filename, str(module)
            own = self.source(file) if self._is_own(file, module) else None
            if own is not None and not own.text and file not in self.follow:
                own = None  # generated code, such as a dataclass's __init__
            mark = landmarks.mark_of(module, code)
            known = self.codes[id(code)] = Code(code, module.partition(".")[0], own, mark)
        return known

    def place(self, frame: FrameType | None, base: FrameType | None = None) -> Place:
        """Read a stack, which may be another thread's, as from `sys._current_frames`."""
        # Quickly, as a frame that is held keeps its arrays alive after its function has returned.
        stack = [
            (each.f_code, each.f_globals.get("__name__"), _number(each), landmarks.batch_of(each))
            for each in frames(frame, base)
        ]
        del frame
        return self.place_of(stack)

    def place_of(self, stack: Iterable[tuple[CodeType, object, int, Batch | None]]) -> Place:
        """Each call, from the outermost, is its code, its module's name, its line and its batch."""
        place, library, in_nbgpu = Place(), None, False
        for code, module, number, batch in stack:
            _, package, own, mark = self.codes.get(id(code)) or self.code(code, module)
            if mark:
                place = place.inside(mark, batch)
            if own is not None:
                place, library, in_nbgpu = place.at(own.line(number, code.co_name)), None, False
            elif in_nbgpu or package == "nbgpu":
                in_nbgpu = True  # what measuring calls, such as psutil, is not the user's doing
            elif package not in _PLUMBING and place.lines and code.co_filename[0] != "<":
                library = code, number
        if library is None:
            return place
        code, number = library
        return place._replace(library=self.source(code.co_filename).line(number, code.co_name))

    def by_statement(self, place: Place) -> Place:
        """Return a place that was read, with each of the user's lines as its whole statement."""
        whole = place._replace(lines=())
        for line in place.lines:
            whole = whole.at(self.source(line.file)[line.number])
        return whole._replace(library=place.library)
