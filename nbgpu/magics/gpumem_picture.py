"""Keeps the panel's picture in the notebook up to date, across reloads of the page."""

from itertools import count
from typing import Any

from IPython.core.displaypub import CapturingDisplayPublisher
from IPython.display import display, update_display

from nbgpu.magics.front_end import requester
from nbgpu.report.panel import still
from nbgpu.report.panel.frame import Frame


class SavedPicture:
    """A reloaded page ignores updates to the outputs that it loaded from the file.

    So it gets a new output, under the first cell that it runs, which hides the older ones.
    """

    def __init__(self, shell: Any, css_class: str) -> None:
        self._shell, self._css_class = shell, css_class
        self._numbers = count()
        self._outputs: dict[str | None, tuple[still.Place, str | None]] = {}  # by page; its cell
        self._page: str | None = None  # whose output was last written

    @property
    def missing(self) -> bool:
        """Whether the page has no output to update: it is new, or this cell's run cleared it."""
        page, cell = requester(self._shell)
        if page not in self._outputs:
            return True
        place, holder = self._outputs[page]
        return place.detached and cell is not None and cell == holder

    def add(self, frame: Frame, *, detached: bool = False) -> None:
        """Show the picture under the running cell."""
        page, cell = requester(self._shell)
        if page in self._outputs and self._outputs[page][0].detached == detached:
            place = self._outputs[page][0]
        else:
            place = still.Place(self._css_class, next(self._numbers), detached)
        self._outputs[page], self._page = (place, cell), page
        display(still.bundle(frame, place), raw=True, display_id=_display_id(place))

    def update(self, frame: Frame) -> None:
        if self.missing:
            self.add(frame, detached=True)
        else:
            self._page, _ = requester(self._shell)
            self.replace(frame)

    def replace(self, frame: Frame) -> None:
        """Update the output that was last written. Any thread may call this."""
        if isinstance(self._shell.display_pub, CapturingDisplayPublisher):
            return  # it would end up among the outputs that %%capture holds
        place, _ = self._outputs[self._page]
        update_display(still.bundle(frame, place), raw=True, display_id=_display_id(place))


def _display_id(place: still.Place) -> str:
    return f"{place.panel}-{place.number}"
