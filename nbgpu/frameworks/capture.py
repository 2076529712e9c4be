"""What one source of events, such as a library's profiler, saw while it was on."""

import math
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter
from typing import NamedTuple

# Work on a device. Its row is a stream.
KERNEL, COPY, FILL = "kernel", "copy", "fill"
# On the host, where a row is a thread: an operator or other call, a wait for the device, and a
# range that the program has named.
HOST, WAIT, RANGE = "host", "wait", "range"
# Time that says nothing of the program: a one-off cost, such as loading a kernel, and the stretch
# after a launch whose kernel the profiler lost.
ONE_OFF, LOST = "one-off", "lost"
KINDS = (KERNEL, COPY, FILL, HOST, WAIT, RANGE, ONE_OFF, LOST)

CLOCK_MARK = "nbgpu clock"
CPU_DEVICE = "CPU device"  # the one that is made of the host's threads


class Card(NamedTuple):
    name: str
    capability: int  # the major version


class Allocation(NamedTuple):
    """An allocation or, with a negative size, a free. `allocated` is the total after it."""

    time: float
    device: int  # CUDA's ordinal, or -1 for the host
    address: int
    size: int
    allocated: int


class Tensor(NamedTuple):
    """An operator's input, which tells the shape of the allocation that it lies in."""

    time: float
    address: int  # of its storage
    shape: tuple[int, ...]
    dtype: str


class Remark(NamedTuple):
    """Something that a recording leaves out. `analysis.wording` has a sentence for each id."""

    id: str
    detail: str = ""


class Capture:
    """Events in any order, kept in columns. With `offset` added, times are `perf_counter`'s."""

    def __init__(self, source: str, device: str | None = None) -> None:
        self.source = source  # in words, as in "PyTorch's profiler"; empty if it could not start
        self.device = device  # whose work it sees, as in "GPU", or None for the host alone
        self.sees_cuda = False  # whether that is the work of every library on every CUDA device
        self.blind = False  # whether it should have seen a device's work, and did not
        self.offset = 0.0
        self.remarks: list[Remark] = []
        self.cards: list[Card] = []
        self.allocations: list[Allocation] | None = None  # None if it does not list them
        self.tensors: list[Tensor] = []
        self.texts: dict[str, int] = {"": 0}  # each name and row, numbered in order
        self.labels = array("i")  # for each event: kind, name, row, operator and inputs
        self.times = array("d")  # for each event: start, end, queued and origin

    def __len__(self) -> int:
        return len(self.times) // 4 + len(self.allocations or ())

    def add(
        self,
        kind: str,
        name: str,
        row: str,
        start: float,
        end: float,
        queued: float = math.nan,
        operator: str = "",
        inputs: str = "",
        origin: float = math.nan,
    ) -> None:
        """Add an event. Device work says when the host queued it, and for which operator.

        `inputs` is as "float32 8×64, 64×64". A node of a backward pass has as its `origin` the
        time of the operator that it belongs to.
        """
        texts = self.texts
        self.labels.append(KINDS.index(kind))
        self.labels.extend([texts.setdefault(t, len(texts)) for t in (name, row, operator, inputs)])
        self.times.extend((start, end, queued, origin))


def mark_clock(named_range: Callable[[str], AbstractContextManager[object]]) -> list[float]:
    """Read our clock inside a few ranges of a profiler, so that the two can be aligned."""
    readings = []
    for _ in range(5):
        with named_range(CLOCK_MARK):
            readings.append(perf_counter())
    return readings


def clock_offset(readings: list[float], ranges: list[tuple[float, float]]) -> float:
    """Return what to add to the profiler's times. The shortest range fixes it best."""
    pairs = zip(readings, sorted(ranges), strict=True)
    reading, (start, end) = min(pairs, key=lambda pair: pair[1][1] - pair[1][0])
    return reading - (start + end) / 2
