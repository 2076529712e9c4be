"""The rule for whatever refreshes itself: it is fresh or says its age, and it rests when unused.

The status line stays true after the kernel has gone. Each message raises a counter in a style
rule. The page applies the new value after a delay, as a CSS transition, and shows "Live" only
while the two values differ. So that word needs a recent message. A page that is opened or
scrolled to later has seen no change, and shows the date.
"""

import math
import sys
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from importlib.resources import files
from itertools import count
from typing import Any

import ipywidgets as widgets

from nbgpu import log, quiet
from nbgpu.report.html import prose
from nbgpu.report.timeline import clock, date_and_clock

_LIVE_FOR_S = 8  # longer than the longest time between two messages
_SHORT_TIMING_S = 1.5  # a shorter timing goes unmentioned
_RESTING = "resting until you run a cell or click"


def styled(widget: Any, css_class: str) -> Any:
    widget.add_class(css_class)
    return widget


def style_sheet(name: str, more: str = "") -> Any:
    """Return an invisible widget that holds one of this package's CSS files."""
    css = files(__package__).joinpath(name).read_text(encoding="utf-8")
    return widgets.HTML(f"<style>{css}{more}</style>", layout={"display": "none"})


class Live(ABC):
    """A widget with a thread that reads and draws in turn. It is made during a cell.

    `rest_after` gives the seconds without a cell or a click after which it sends nothing more.
    The server counts each message as activity, and would otherwise never cull the kernel.
    """

    def __init__(self, rest_after: Callable[[], float]) -> None:
        self.css_class = f"nbgpu-status-{uuid.uuid4().hex[:8]}"
        self._rest_after, self._used_at = rest_after, time.monotonic()
        self._cell_running, self._resting = True, False
        self._read_at = time.time()  # when the figures on the page were last known to be current
        self._said: tuple[object, ...] = ()
        self._messages = count(1)
        self._drawing = threading.RLock()
        self._threads = ExitStack()
        self._status = styled(widgets.HTML(), "ng-status")
        self._wake = styled(widgets.Button(description="Wake"), "ng-wake")
        self._wake.on_click(lambda _: self._clicked())

    @abstractmethod
    def _read(self) -> None: ...

    @abstractmethod
    def _keep_up(self) -> None:
        """Bring the page up to date with what was read, and `_confirm` that."""

    @abstractmethod
    def _pause(self) -> float: ...

    def _start(self, name: str, parts: list[Any], controls: list[Any]) -> None:
        footer = styled(widgets.HBox([self._status, self._wake, *controls]), "ng-controls")
        self.widget = styled(widgets.VBox([style_sheet("live.css"), *parts, footer]), name)
        self.widget.add_class(self.css_class)
        quiet.before_measurement.append(self._timing_begins)
        self._threads.callback(quiet.before_measurement.remove, self._timing_begins)
        self._loop = quiet.repeat(
            self._threads,
            name,
            self._turn,
            lambda _: math.inf if self._resting else self._pause(),
            takes_turns=False,  # it takes two, since a timing may begin during a slow reading
        )

    def _turn(self) -> None:
        with quiet.background_turn() as allowed:
            if not allowed:
                return self._missed()
            self._read()
        with quiet.background_turn() as allowed, self._drawing:
            if allowed:
                self._keep_up()
                if self._idle_for >= self._rest_after():
                    self._resting = True
                    self._missed()
                    self._say(_RESTING)
                    self.widget.add_class("ng-resting")
        return None

    def _missed(self) -> None:  # noqa: B027 (optional)
        """Note that readings are being left out."""

    @property
    def _idle_for(self) -> float:
        return -math.inf if self._cell_running else time.monotonic() - self._used_at

    def _say(self, reason: str = "", live_for: float = 0, word: str = "Live") -> None:
        """Show `word` for `live_for` seconds. After that, show the figures' date and `reason`."""
        said, self._said = self._said, (reason, word, int(self._read_at))
        if said == self._said:
            return
        seconds = round(max(0, min(live_for, self._read_at + _LIVE_FOR_S - time.time())), 1)
        number = next(self._messages)
        rule = f"--ng-sent:{number};--ng-seen:{number};transition:--ng-seen 0s {seconds}s"
        then = f'<span class="ng-reason"> · {prose(reason)}</span>' if reason else ""
        self._status.value = (
            f"<style>.{self.css_class}{{{rule}}}</style>"
            f'<div class="ng-fresh"><i></i>{word} · {clock(self._read_at)}</div>'
            f'<div class="ng-old"><i></i><b>Not live</b> · read at {date_and_clock(self._read_at)}'
            f"{then}</div>"
        )

    def _confirm(self, read_at: float, word: str = "Live") -> None:
        self._read_at = read_at
        if self._resting:  # the rest began while another thread was still refreshing
            self._say(_RESTING)
        else:
            self._say(live_for=_LIVE_FOR_S, word=word)

    def _timing_begins(self) -> None:
        """Say so now, since nothing may be sent during a timing."""
        with self._drawing, log.suppressed("announcing a timing"):
            said = self._said
            if self._cell_running:
                self._say("resting during a timing", _SHORT_TIMING_S, "Cell running")
            if said != self._said:
                sys.stdout.flush()  # in ipykernel this waits for the thread that sends messages

    def _use(self) -> None:
        with self._drawing:
            slow = self._resting or self._idle_for > 1  # `_pause` may depend on that
            self._used_at, self._resting = time.monotonic(), False
            self.widget.remove_class("ng-resting")
        if slow:
            self._loop.reschedule()

    def _clicked(self) -> None:
        self._use()

    def cell_began(self) -> None:
        with self._drawing:
            self._use()
            self._cell_running = True

    def cell_ended(self) -> None:
        self._use()
        self._cell_running = False

    def close(self) -> None:
        self._threads.close()
