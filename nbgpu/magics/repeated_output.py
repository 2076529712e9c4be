"""Shows what a repeated cell prints once, and counts the repeats."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, Literal, TextIO

_MOST_NEW_LINES = 10  # that later runs may show, if the first did not print them
_LONGEST_LINE = 100_000  # after which one that never ends counts as ended


class _RepeatedOutput:
    """Stands in for one of `sys`'s streams until `finish`. The first run's output passes."""

    def __init__(self, name: Literal["stdout", "stderr"]) -> None:
        self._name, self._thread = name, get_ident()
        self._stream: TextIO = getattr(sys, name)
        self._repeating = False
        self._shown: set[str] = set()
        self._partial = ""
        self._first = self._new = self._repeats = self._hidden = 0  # counts of lines
        setattr(sys, name, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if get_ident() != self._thread:
            return self._stream.write(text)
        if not self._repeating:
            self._stream.write(text)
        *lines, self._partial = (self._partial + text).split("\n")
        for line in lines:
            self._take(line)
        if len(self._partial) > _LONGEST_LINE:
            self._end_line()
        return len(text)

    def _take(self, line: str) -> None:
        if not self._repeating:
            self._first += 1
            self._shown.add(line)
        elif line in self._shown:
            self._repeats += 1
        elif self._new < _MOST_NEW_LINES:
            self._new += 1
            self._shown.add(line)
            self._stream.write(f"{line}\n")
        else:
            self._hidden += 1

    def _end_line(self) -> None:
        if self._partial:
            self._stream.write("" if self._repeating else "\n")
            self._hidden += self._repeating
        self._partial = ""

    def start_repeats(self) -> None:
        self._end_line()
        self._repeating = True

    def finish(self) -> None:
        self._end_line()
        self._thread = 0  # a logging handler that the cell made may keep this stream
        if getattr(sys, self._name) is self:
            setattr(sys, self._name, self._stream)
        left_out = self._repeats + self._hidden
        if left_out and self._first and not (self._new or self._hidden or left_out % self._first):
            self._stream.write(f"(printed {left_out // self._first + 1:,} times, shown once)\n")
        elif left_out:
            self._stream.write(f"(more lines from the repeats, not shown: {left_out:,})\n")


@contextmanager
def shown_once() -> Iterator[Callable[[], None]]:
    """Stand in for both streams. Yield what to call once the first run has ended."""
    outputs = _RepeatedOutput("stdout"), _RepeatedOutput("stderr")

    def start_repeats() -> None:
        for output in outputs:
            output.start_repeats()

    try:
        yield start_repeats
    finally:
        for output in outputs:
            output.finish()
