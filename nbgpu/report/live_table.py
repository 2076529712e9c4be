"""A table that refreshes itself."""

import time
from collections.abc import Callable

import ipywidgets as widgets

from nbgpu import log
from nbgpu.report import html, text
from nbgpu.report.blocks import Block, Muted, Paragraph
from nbgpu.report.panel.live import Live, styled
from nbgpu.report.timeline import date_and_clock
from nbgpu.result import Result

_REFRESH_S = 2.0


class LiveTable(Live):
    """Shows the result of `read`, which its own thread calls again and again."""

    def __init__(self, read: Callable[[], Result], rest_after: Callable[[], float]) -> None:
        super().__init__(rest_after)
        self._source, self._result, self._failure = read, read(), ""
        self._asked_at, self._stopped = self._read_at, False
        date = Muted(f"Not live · read at {date_and_clock(self._read_at)}")
        still: list[Block] = [self._result, Paragraph(date)]  # for viewers without widgets
        self.still = {"text/plain": text.render(still), "text/html": html.render(still)}
        self._table = styled(widgets.HTML(), "ng-table")
        self._keep_up()
        self._start("nbgpu-live-table", [self._table], [])

    def _pause(self) -> float:
        return _REFRESH_S

    def _read(self) -> None:
        self._asked_at = time.time()  # the figures' age counts from here, however slow a worker is
        try:
            self._result, self._failure = self._source(), ""
        except Exception as error:
            log.debug("reading for a live table failed")
            self._failure = str(error) or type(error).__name__

    def _keep_up(self) -> None:
        if self._failure or self._stopped:
            self._say("stopped" if self._stopped else self._failure)
        else:
            self._table.value = self._result._repr_html_()
            self._confirm(self._asked_at)

    def stop(self) -> None:
        """Leave the last figures in place, with their date."""
        with self._drawing:
            self._stopped = True
            self._keep_up()
        self.close()
