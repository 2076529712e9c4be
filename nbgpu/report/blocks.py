"""What a view is made of. `text.py` and `html.py` render these, so no result writes markup.

Any text may come from outside: the renderers escape it, and bound its length.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from nbgpu.result import Result

if TYPE_CHECKING:  # `%gpu auto` answers without NumPy
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

# Okabe and Ito's palette, which keeps its contrasts without colour vision and on either theme.
BLUE, SKY, ORANGE, GREEN = "#0072b2", "#56b4e9", "#e69f00", "#009e73"
RED, PINK, GREY, FAINT = "#d55e00", "#cc79a7", "#8a8a8a", "rgba(128,128,128,.22)"


@dataclass(frozen=True)
class Words:
    """Text that is shown as it is, backticks too. Its subclasses have a look of their own."""

    text: str


class Code(Words):
    """Source or a name. A table in text cuts it short, and one in HTML wraps it."""


class Strong(Words):
    pass


class Muted(Words):
    pass


@dataclass(frozen=True)
class Badge(Words):
    """Words with a stripe of colour, which only repeats what they say."""

    colour: str


@dataclass(frozen=True)
class Bar:
    """Parts of a whole, as (fraction, colour). It repeats a figure, so text leaves it out."""

    parts: Sequence[tuple[float, str]]
    tip: str = ""


class Gauge(Bar):
    """A bar that text draws too."""


Inline: TypeAlias = str | Words | Bar


class Paragraph:
    """Parts with spaces between. In a `str`, `Strong` or `Muted`, backticks enclose code."""

    def __init__(self, *parts: Inline, stripe: str = "") -> None:
        self.parts, self.stripe = [part for part in parts if part], stripe


# Backticks in a cell are only backticks, unless it is a paragraph. A list is a cell of many lines.
Cell: TypeAlias = Inline | Paragraph | list[Paragraph]


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Numbered:
    """Each item is some lines of prose, such as a finding and its advice."""

    items: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Table:
    """Rows beyond `shown` are folded in HTML and left out of text, under the words `more`."""

    header: Sequence[Inline]  # may be empty
    rows: Sequence[Sequence[Cell]]  # without any, nothing is shown
    _: KW_ONLY
    right: Collection[int] = ()  # the columns of numbers
    shown: int = 200
    more: str = ""  # by default "12 more"
    caption: str = ""


@dataclass(frozen=True)
class Fold:
    """Blocks that HTML shows after a click on the title. Text shows them under it."""

    title: str
    blocks: Sequence["Block"]


class Mark(NamedTuple):
    """The points of a chart from `first` to `last`, both included."""

    first: int
    last: int
    label: str


@dataclass(frozen=True)
class Chart:
    """Evenly spaced values from zero up. Of too many points, peaks survive."""

    title: str
    values: "ArrayLike"
    unit: Callable[[float], str]  # such as `format_size`
    _: KW_ONLY
    low: "ArrayLike | None" = None  # of each value, which is drawn paler above that
    bars: bool = False
    ticks: Sequence[str] = ()  # spread evenly from the left edge to the right one
    mark: Mark | None = None
    limit: tuple[float, str] | None = None  # a level, drawn as a line with a label
    top: float | None = None  # by default the highest value, or the limit
    tip: Callable[[int], str] | None = None  # what to say of a point, after its value


class Kind(NamedTuple):
    legend: str
    colour: str


class Spans(NamedTuple):
    """Intervals in seconds, in order of their start. `label` gives each an index into `names`."""

    starts: "NDArray[np.float64]"
    ends: "NDArray[np.float64]"
    label: "NDArray[np.int64]"
    names: Sequence[tuple[str, Kind]]


class Lane(NamedTuple):
    title: str
    work: Spans
    waits: Spans | None = None  # drawn over the work


@dataclass(frozen=True)
class Timeline:
    """Lanes over the seconds from 0 to `span`. Spans too short to see are merged."""

    lanes: Sequence[Lane]
    span: float


Block: TypeAlias = Paragraph | Heading | Numbered | Table | Fold | Chart | Timeline | Result
Blocks: TypeAlias = Iterable[Block]
