"""The Devices, Variables and Timings tabs."""

import sys
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import ipywidgets as widgets

from nbgpu import binding, log, quiet
from nbgpu.errors import NbgpuError
from nbgpu.hardware import claim
from nbgpu.holders import FreedMemory, MemoryHolders
from nbgpu.report.blocks import Muted, Paragraph
from nbgpu.report.devices import short_name, tables
from nbgpu.report.html import render
from nbgpu.report.panel.live import styled
from nbgpu.report.timeline import clock, date_and_clock
from nbgpu.units import plain

Act = Callable[[Callable[[], None]], None]  # runs an action, once no cell is running

_SURVEY_S, _LONGEST_SURVEY_S, _SURVEY_SHARE = 4.0, 15.0, 0.001  # between surveys; of a core
_SURVEY_TIMEOUT_S = 0.2
_NO_SEARCH = "No current search: variables are searched between cells, while this tab is open."
_BEST = ("Best free GPU", "auto")


def _aside(text: str) -> str:
    return render([Paragraph(Muted(text))])


def _sentences(text: object) -> str:
    return render(map(Paragraph, str(text).splitlines()))


def attempt(action: Callable[[], str]) -> str:
    """Return the action's HTML or its error's, since what a callback raises shows in no cell."""
    try:
        return action()
    except Exception as error:
        log.debug("a part of the panel failed")
        text = str(error) if isinstance(error, NbgpuError) else f"{type(error).__name__}: {error}"
        return f'<div class="ng-warning">{_sentences(text)}</div>'


def _dated(table: str) -> str:
    return f'{table}<div class="ng-date">Read at {date_and_clock(time.time())}.</div>'


def _button(label: str, tooltip: str, act: Act, action: Callable[[], object], message: Any) -> Any:
    """Return a button that stays down, and says "queued", until its action has run.

    A busy kernel does not hear a click. A toggle button changes in the page without its help.
    """
    button = styled(widgets.ToggleButton(description=label, tooltip=tooltip), "ng-action")

    def run() -> None:
        outcome = attempt(lambda: _sentences(action()))
        message.value = f'{outcome}<span class="ng-date">{label}, at {clock(time.time())}</span>'
        button.value = False

    button.observe(lambda change: act(run) if change["new"] else None, "value")
    return button


def _release() -> str:
    if claim.bound() is None:
        return "This kernel is not bound."
    binding.release()
    return "Released. If CUDA has started, it keeps its devices until the kernel restarts."


class DevicesTab:
    """`contexts` gives the GPUs on which this process has a context, without asking CUDA."""

    def __init__(
        self,
        threads: ExitStack,
        act: Act,
        bind: Callable[[str], object],
        contexts: Callable[[], Collection[str]],
    ) -> None:
        self._contexts = contexts
        self._table = styled(widgets.HTML(), "ng-table")
        self.message = message = styled(widgets.HTML(), "ng-message")
        self._choice = widgets.Dropdown(options=[_BEST])
        buttons = [
            _button("Bind", "Run %gpu on it", act, lambda: bind(self._choice.value), message),
            _button("Release", "Run %gpu release", act, _release, message),
        ]
        controls = styled(widgets.HBox([self._choice, *buttons]), "ng-controls")
        self.widget = widgets.VBox([self._table, controls, message])

        self._html: str = _aside("Asking the driver…")
        self._options = [_BEST]
        self._asked_at, self._bound = -_SURVEY_S, claim.bound()
        self._job = quiet.repeat(threads, "nbgpu-survey", self._survey)
        self._job.request()

    def _survey(self) -> None:
        def read() -> str:
            survey = binding.survey(contexts=self._contexts())
            usable = [device for device in survey.devices if not device.unusable]
            named = [(plain(f"GPU {d.label} · {short_name(d)}"), d.label) for d in usable]
            self._options = [_BEST, *named, ("CPU", "cpu")]
            return _dated(render(tables(survey)))

        self._html = attempt(read)

    def refresh(self, *, visible: bool, urgent: bool) -> None:
        """Survey the GPUs if the tab may be visible: now if `urgent`, or else every few seconds."""
        pause = min(max(_SURVEY_S, self._job.cost / _SURVEY_SHARE), _LONGEST_SURVEY_S)
        due = urgent or time.monotonic() - self._asked_at > pause
        if (visible and due) or self._bound != claim.bound():
            self._asked_at, self._bound = time.monotonic(), claim.bound()
            self._job.request()
            self._job.wait(_SURVEY_TIMEOUT_S)
        self._table.value = self._html
        if list(self._choice.options) != (options := self._options):
            chosen, self._choice.options = self._choice.value, options
            self._choice.value = chosen if any(chosen == value for _, value in options) else "auto"


class VariablesTab:
    def __init__(
        self, act: Act, holders: Callable[[], MemoryHolders], free: Callable[[], FreedMemory]
    ) -> None:
        self._holders = holders
        self._table = styled(widgets.HTML(), "ng-table")
        self._found = ""  # the last search, if it found anything
        self.outdate()
        self.message = message = styled(widgets.HTML(), "ng-message")
        tooltip = (
            "Run %gpumem free: drop the last traceback, the output cache and the pools' caches"
        )
        button = _button("Free", tooltip, act, free, message)
        aside = widgets.HTML(_aside("Never touches a variable."))
        controls = styled(widgets.HBox([button, aside]), "ng-controls")
        self.widget = widgets.VBox([self._table, controls, message])

    def refresh(self) -> None:
        """Search the variables. Call this between cells."""
        self._table.value = attempt(self._search)

    def _search(self) -> str:
        found = self._holders()
        table = _dated(found._repr_html_())
        self._found = table if found.holders else ""
        return table

    def outdate(self) -> None:
        """Say that code has run since the last search."""
        self._table.value = f'<div class="ng-warning">{_NO_SEARCH}</div>{self._found}'


class TimingsTab:
    def __init__(self) -> None:
        empty = _aside("Results of `%%gputime` will show here.")
        self.widget = styled(widgets.HTML(empty), "ng-table")
        self._latest: object = None

    def refresh(self) -> None:
        timing = sys.modules.get("nbgpu.timing")
        if timing and (timings := timing.history()) and timings[-1] is not self._latest:
            from nbgpu.report.timing import history_html

            self._latest = timings[-1]
            self.widget.value = attempt(lambda: history_html(timings))
