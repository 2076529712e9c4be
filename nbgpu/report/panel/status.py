"""The line that says whether the figures are live. It stays true after the kernel has gone.

Each message raises a counter in a style rule. The page applies the new value after a delay, as a
CSS transition, and shows "Live" only while the two values differ. So that word needs a recent
message. A page that is opened or scrolled to later has seen no change, and shows the date.
"""

import uuid
from importlib.resources import files
from itertools import count
from typing import Any

import ipywidgets as widgets

from nbgpu.report.timeline import clock, date_and_clock

LIVE_FOR_S = 8  # longer than the longest time between two messages


def style_sheet(name: str, more: str = "") -> Any:
    """Return an invisible widget that holds one of this package's CSS files."""
    css = files(__package__).joinpath(name).read_text(encoding="utf-8")
    return widgets.HTML(f"<style>{css}{more}</style>", layout={"display": "none"})


class Status:
    """Put `sheet` and `widget` in one box with the figures, and give that box `css_class`."""

    def __init__(self) -> None:
        self.sheet, self.widget = style_sheet("status.css"), widgets.HTML()
        self.css_class = f"nbgpu-status-{uuid.uuid4().hex[:8]}"
        self._messages = count(1)

    def show(self, moment: float, live: str, seconds: float, then: str = "") -> None:
        """Show `live` for `seconds`. After that, show the date of the figures, and `then`."""
        number = next(self._messages)
        rule = f"--ng-sent:{number};--ng-seen:{number};transition:--ng-seen 0s {seconds}s"
        reason = f'<span class="ng-reason"> · {then}</span>' if then else ""
        self.widget.value = (
            f"<style>.{self.css_class}{{{rule}}}</style>"
            f'<div class="ng-fresh"><i></i>{live} · {clock(moment)}</div>'
            f'<div class="ng-old"><i></i><b>Not live</b> · read at {date_and_clock(moment)}'
            f"{reason}</div>"
        )
