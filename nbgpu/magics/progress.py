"""A line that shows how far a long measurement has come, and goes away when it ends."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from IPython.display import DisplayHandle

from nbgpu.magics.front_end import has_front_end

_FIRST_AFTER_S = 1.0
_EVERY_S = 0.5
_SEND_S = 0.005  # for the kernel's own thread to send the update before the next sample starts


class ProgressLine:
    def __init__(self, shell: Any) -> None:
        self._handle: Any = DisplayHandle() if has_front_end(shell) else None
        self._due = time.monotonic() + _FIRST_AFTER_S
        self._shown, self._stream = "", sys.stderr

    def __call__(self, samples: int, share: float) -> None:
        self.say(f"Sampling: {min(share, 1):.0%} done, {samples} taken")

    def say(self, text: str) -> None:
        if time.monotonic() >= self._due:
            self._show(text)
            time.sleep(_SEND_S)
            self._due = time.monotonic() + _EVERY_S

    def _show(self, text: str) -> None:
        if self._handle:
            send = self._handle.update if self._shown else self._handle.display
            send({"text/plain": text}, raw=True)
        elif self._stream.isatty():
            print(f"\r{text:{len(self._shown)}}\r", end="", file=self._stream, flush=True)
        self._shown = text

    @contextmanager
    def if_slow(self, text: str) -> Iterator[None]:
        """Show the text while a block runs, from its first second on."""
        timer = threading.Timer(_FIRST_AFTER_S, copy_context().run, (self._show, text))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            self.close()

    def close(self) -> None:
        if self._shown:
            self._show("")
