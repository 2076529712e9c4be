"""All that is known of one run, as plain facts. Times are seconds on the run's own clock."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nbgpu.frameworks.capture import FILL, KINDS, Allocation, Card, Remark, Tensor
from nbgpu.frameworks.chrome_trace import parents
from nbgpu.record.stacks import NOWHERE, UNKNOWN, Place

Times = NDArray[np.float64]
Numbers = NDArray[Any]


class Cover:
    """The union of some intervals."""

    def __init__(self, starts: ArrayLike = (), ends: ArrayLike = ()) -> None:
        starts, ends = np.asarray(starts, float), np.asarray(ends, float)
        order = np.argsort(starts)
        order = order[ends[order] > starts[order]]
        starts, reached = starts[order], np.maximum.accumulate(ends[order])
        first = np.ones(len(starts), bool)
        first[1:] = starts[1:] > reached[:-1] + 1e-10
        self.starts: Times = starts[first]
        self.ends: Times = reached[np.roll(first, -1)]
        self.total = float((self.ends - self.starts).sum())

    def __or__(self, other: "Cover") -> "Cover":
        return Cover(np.append(self.starts, other.starts), np.append(self.ends, other.ends))

    def __invert__(self) -> "Cover":
        return Cover(np.append(-1e12, self.ends), np.append(self.starts, 1e12))

    def __and__(self, other: "Cover") -> "Cover":
        return ~(~self | ~other)

    def __sub__(self, other: "Cover") -> "Cover":
        return ~(~self | other)

    def holds(self, moments: ArrayLike) -> NDArray[np.bool_]:
        after = np.searchsorted(self.starts, moments, "right")
        return np.asarray(np.append(-np.inf, self.ends)[after] >= moments)

    def within(self, starts: Times, ends: Times) -> Times:
        """Return how much of each of these intervals is covered."""
        if not len(self.starts):
            return np.zeros(len(starts))
        after = np.cumsum(self.ends - self.starts)
        edges = np.column_stack((self.starts, self.ends)).ravel()
        covered = np.column_stack((np.append(0.0, after[:-1]), after)).ravel()
        return np.asarray(np.interp(ends, edges, covered) - np.interp(starts, edges, covered))


@dataclass(frozen=True, eq=False)
class Events:
    """One entry of each array is one event, as in a `Capture`. Texts are indices of `texts`.

    A wait that only continues the stall before it has an operator and no `queued`.
    """

    texts: list[str]
    kind: Numbers
    name: Numbers
    row: Numbers
    operator: Numbers
    inputs: Numbers
    start: Times
    end: Times
    queued: Times
    origin: Times

    def of(self, *kinds: str) -> NDArray[np.bool_]:
        return np.isin(self.kind, [KINDS.index(kind) for kind in kinds])

    def matching(self, column: Numbers, pattern: str | re.Pattern[str]) -> NDArray[np.bool_]:
        found = np.array([bool(re.fullmatch(pattern, text)) for text in self.texts])
        return np.asarray(found[column])

    @cached_property
    def on_device(self) -> NDArray[np.bool_]:
        return np.asarray(self.kind <= KINDS.index(FILL))

    @cached_property
    def length(self) -> Times:
        return self.end - self.start

    @cached_property
    def asked(self) -> Times:
        """When the host queued each piece of work, or was in the middle of each of its own."""
        on_device = np.where(np.isnan(self.queued), self.start, self.queued)
        return np.where(self.on_device, on_device, (self.start + self.end) / 2)

    def outermost(self, chosen: NDArray[np.bool_]) -> Numbers:
        """Return the indices of those chosen events that lie inside no other on their row."""
        found = np.flatnonzero(chosen)
        return np.asarray(found[parents(self.row[found], self.start[found], self.end[found]) < 0])

    def cover(self, chosen: NDArray[Any]) -> Cover:
        return Cover(self.start[chosen], self.end[chosen])


class Track(NamedTuple):
    """From `times[i]` on, the run was at the place `at[i]`. `share` of that stay was its own."""

    times: Times = np.zeros(1)
    at: Numbers = np.full(1, UNKNOWN)
    share: Times = np.ones(1)

    def during(self, moments: ArrayLike) -> Numbers:
        return np.asarray(self.at[np.maximum(np.searchsorted(self.times, moments, "right") - 1, 0)])


@dataclass(frozen=True, eq=False, kw_only=True)
class Recording:
    span: float
    returned: float | None = None  # when Python had run the last line

    # Of the whole run
    places: Sequence[Place] = (Place(),)
    log: Track = Track(at=np.full(1, NOWHERE))  # noqa: RUF009  exact in windows, else sampled
    samples: Times = field(default_factory=lambda: np.zeros(0))  # when they were taken
    host: Sequence[float] = (0.0,)  # the seconds at each place
    step_ends: Times = field(default_factory=lambda: np.zeros(0))
    step_kind: str = ""  # what ended them
    delayed: Times = field(default_factory=lambda: np.zeros(0))  # each one's share without a core
    workers_delayed: float = 0.0  # the same of the whole run, for the worst of a library's threads

    # Of the windows of detail
    windows: Cover
    waited: Cover = field(default_factory=Cover)  # those that measured by a wait after each line
    followed: Track = Track()  # noqa: RUF009  exact, and UNKNOWN outside them
    hits: Sequence[int] = (0,)  # arrivals at each place from another line
    events: Events
    allocations: Sequence[Allocation] = ()  # PyTorch's, in order
    tensors: Sequence[Tensor] = ()  # the larger inputs of its operators, in order
    layers: Mapping[str, str] = field(default_factory=dict)  # the type of each, by name

    source: str  # in words
    device: str | None = None  # in words; None if there was none
    blind: bool = False  # a device was in use, and its work is unknown
    cards: Sequence[Card] = ()
    remarks: Sequence[Remark] = ()
    compiling: float = 0.0  # by the libraries' own count
    started: bool = False  # the run was the first to use a device
    load: float | None = None  # the share of the run in which NVML saw the GPU busy
    clock: tuple[Times, Times] | None = None  # readings of `perf_counter`, and the run's own

    def moments(self, readings: ArrayLike) -> Times:
        """Return the run's time for readings of `perf_counter`, which a subscriber took."""
        assert self.clock
        return np.asarray(np.interp(np.asarray(readings, float), *self.clock))

    def place_at(self, moments: ArrayLike) -> Numbers:
        """Return the numbers of the places to which events at these moments belong."""
        exact = self.followed.during(moments)
        return np.where(exact == UNKNOWN, self.log.during(moments), exact)

    def forward_moments(self, moments: ArrayLike) -> Times:
        """Return for a moment in a backward pass that of its forward operator, whose layer it has.

        Other moments stay as they are.
        """
        events, moments = self.events, np.asarray(moments, float)
        nodes = np.flatnonzero(~np.isnan(events.origin))
        if not len(nodes):
            return moments
        nodes = nodes[np.argsort(events.start[nodes])]
        node = nodes[np.searchsorted(events.start[nodes], moments, "right") - 1]
        inside = (events.start[node] <= moments) & (moments <= events.end[node])
        return np.where(inside, events.origin[node], moments)
