"""Reads Chrome's trace format, as PyTorch's profiler and nbgpu write it, into a Capture."""

import json
import math
import re
from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbgpu import log
from nbgpu.frameworks.capture import (
    COPY,
    FILL,
    HOST,
    KERNEL,
    KINDS,
    LOST,
    ONE_OFF,
    RANGE,
    WAIT,
    Allocation,
    Capture,
    Card,
)

# The category that nbgpu writes for each kind.
CATEGORIES = {
    KERNEL: "kernel",
    COPY: "gpu_memcpy",
    FILL: "gpu_memset",
    HOST: "cpu_op",
    WAIT: "wait",
    RANGE: "user_annotation",
    ONE_OFF: "overhead",
    LOST: "lost",
}
_KINDS = (
    {category: kind for kind, category in CATEGORIES.items()}
    | {"Kernel": KERNEL, "Memcpy": COPY, "Memset": FILL}
    | dict.fromkeys(("cuda_runtime", "cuda_driver", "xpu_runtime", "Runtime", "Operator"), HOST)
)
# Any other category is taken for the work of an accelerator that nbgpu cannot read.
_NO_WORK = (None, "line", "python_function", "gpu_user_annotation", "cuda_sync", "Trace")
_ON_DEVICE = (KERNEL, COPY, FILL)
_BLOCKING_CALL = re.compile(
    r"(cuda|cu|hip)((Device|Stream|Event|Ctx|Thread)Synchronize|Memcpy(DtoH|HtoD|WithStream)?|Free)"
    r"(_\w+)?"
)
# Even the "Async" call waits for a copy to pageable memory, and for a large one from there.
_PAGEABLE, _DOWNLOAD = re.compile(r"Memcpy .*Pageable.*"), re.compile(r"Memcpy DtoH .*")
_COPY_CALL = re.compile(r"(cuda|cu|hip)Memcpy\w*")
_LAUNCH = re.compile(r"(cuda|cu|hip)\w*Launch(Cooperative)?Kernel\w*")
_CAPTURE = re.compile(r"(cuda|cu|hip)StreamBeginCapture\w*")
_RANGE = re.compile(r"(ProfilerStep#|Optimizer\.\w+#|enumerate\(DataLoader\)#).*")
_OPERATOR = re.compile(r"\w+::\w+")  # as aten::mm, and not a region such as CompiledFunction
BACKWARD_NODE = re.compile(r"autograd::engine::evaluate_function: .*")
_DTYPES = {"float": "float32", "double": "float64", "c10::Half": "float16", "long int": "int64"}
_MOST_INPUTS, _NEXT_CALL_S = 3, 1e-3

Indices = NDArray[np.intp]


def parents(rows: NDArray[Any], starts: NDArray[np.float64], ends: NDArray[np.float64]) -> Indices:
    """Return for each event the innermost one around it on its row, or -1."""
    order = np.lexsort((-ends, starts, rows))
    found, stack, current = [], [(-1, math.inf)], None
    # By the middle, as rounding can move an event's edge past that of its parent or neighbour.
    columns = (order, rows[order], (starts + ends)[order] / 2, ends[order])
    for index, row, middle, end in zip(*(column.tolist() for column in columns), strict=True):
        if row != current:
            current = row
            del stack[1:]
        while stack[-1][1] <= middle:
            stack.pop()
        found.append(stack[-1][0])
        stack.append((index, end))
    result = np.empty(len(order), np.intp)
    result[order] = found
    return result


def _inputs(shapes: list[Any], dtypes: list[str]) -> str:
    """Return the first tensor's dtype, and the first few shapes."""
    tensors = [(s, d) for s, d in zip(shapes, dtypes, strict=False) if s and type(s[0]) is int]
    if not tensors:
        return ""
    dtype = _DTYPES.get(tensors[0][1]) or tensors[0][1].removeprefix("c10::").lower()
    sizes = ["×".join(map(str, shape)) for shape, _ in tensors[:_MOST_INPUTS]]
    return f"{dtype.replace(' ', '_')} {', '.join(sizes)}"


class _Reader:
    """Keeps only the columns of each event, so that the parsed file is never in memory."""

    def __init__(self, capture: Capture, gpus: Mapping[int, str]) -> None:
        self._capture, self._gpus = capture, gpus
        self._rows: dict[tuple[object, ...], str] = {}
        self.links = array("d")  # for each event: its correlation and autograd's sequence number
        self.zero: Any = None  # the first event's time; a float would lose the fractions of others
        self.session_end, self.foreign = math.inf, False

    def _row(self, on_device: bool, process: Any, thread: object) -> str:
        gpu = f"GPU {self._gpus.get(process, process)}"
        if isinstance(thread, str) and not thread.isdigit():
            return f"{gpu} {thread}" if on_device and isinstance(process, int) else thread
        return f"{gpu} stream {thread}" if on_device else f"thread {thread}"

    def _seconds(self, time: Any) -> float:
        if self.zero is None:
            self.zero = time
        return math.nan if time is None else float((time - self.zero) * 1e-6)

    def take(self, entry: dict[str, Any]) -> object:
        phase = entry.get("ph")
        if phase is None:
            return entry
        details, category = entry.get("args") or {}, entry.get("cat")
        if phase == "X" and (kind := _KINDS.get(category)):  # type: ignore[arg-type]
            self._add(kind, entry, details)
        elif category == "Trace":
            self.session_end = self._seconds(entry["ts"] + entry["dur"])
        elif phase == "X":
            self.foreign |= category not in _NO_WORK
        elif "Addr" in details and self._capture.allocations is not None:
            device = details["Device Id"] if details["Device Type"] else -1
            sizes = details["Bytes"], details["Total Allocated"]
            at = self._seconds(entry["ts"])
            self._capture.allocations.append(Allocation(at, device, details["Addr"], *sizes))
        return None

    def _add(self, kind: str, entry: dict[str, Any], details: dict[str, Any]) -> None:
        start = self._seconds(entry["ts"])
        place = (kind in _ON_DEVICE, entry.get("pid"), entry.get("tid"))
        row = self._rows.get(place) or self._rows.setdefault(place, self._row(*place))
        event = kind, str(entry["name"]), row, start, start + entry["dur"] * 1e-6
        if "queued at" in details:  # as nbgpu writes it
            queued, origin = map(self._seconds, (details["queued at"], details.get("origin")))
            texts = str(details["operator"]), str(details.get("inputs", ""))
            self._capture.add(*event, queued, *texts, origin)
        elif shapes := details.get("Input Dims"):
            self._capture.add(*event, inputs=_inputs(shapes, details.get("Input type", [])))
        else:
            self._capture.add(*event)
        self.links.extend((details.get("correlation") or -1, details.get("Sequence number", -1)))


def parse(text: str, capture: Capture, gpus: Mapping[int, str]) -> dict[str, Any]:
    """Add a file's events to an empty capture. Return the file's other entries.

    `gpus` has the labels of CUDA's ordinals. Raises ValueError if the text is no JSON or an event
    is malformed.
    """
    reader = _Reader(capture, gpus)
    try:
        document = json.loads(text, object_hook=reader.take)
        document = document if isinstance(document, dict) else {}
        for card in document.get("deviceProperties") or ():
            capture.cards.append(Card(str(card.get("name", "")), int(card.get("computeMajor", 0))))
    except KeyError as error:
        raise ValueError(f"an event has no {error}") from None
    except (TypeError, AttributeError, OverflowError):
        log.debug("an event is malformed")
        raise ValueError("an event has a time that is not a number, or malformed args") from None
    if not np.isfinite(np.asarray(capture.times).reshape(-1, 4)[:, :2]).all():
        raise ValueError("an event's time is not a number")
    capture.offset = (reader.zero or 0) * 1e-6
    if reader.links and "nbgpu" not in document:
        _Joiner(capture, reader).join()
    return document


class _Joiner:
    """Works out what the profiler's file leaves implicit. Its columns are views of the capture."""

    def __init__(self, capture: Capture, reader: _Reader) -> None:
        self._capture, self._reader = capture, reader
        labels, times = np.asarray(capture.labels), np.asarray(capture.times)
        self.kind, self.name, self.row, self.operator, self.inputs = labels.reshape(-1, 5).T
        self.start, self.end, self.queued, self.origin = times.reshape(-1, 4).T
        self.correlation, self.sequence = np.asarray(reader.links).reshape(-1, 2).T
        self.kind[self._named(_RANGE)] = KINDS.index(RANGE)  # which old files call operators
        self.on_host = np.flatnonzero(self.kind == KINDS.index(HOST))
        self.work = np.flatnonzero(self.kind <= KINDS.index(FILL))
        self.is_operator = self._named(_OPERATOR)

    def _named(self, pattern: re.Pattern[str]) -> NDArray[np.bool_]:
        matches = np.array([bool(pattern.fullmatch(text)) for text in self._capture.texts])
        return np.asarray(matches[self.name])

    def join(self) -> None:
        start, end, host = self.start, self.end, self.on_host
        ranges = self.kind == KINDS.index(RANGE)
        # One that was still open has a wrong end.
        end[ranges] = np.minimum(end[ranges], self._reader.session_end)
        np.maximum(start, end, out=end)
        self.parent = np.full(len(start), -1)
        around = parents(self.row[host], start[host], end[host])
        self.parent[host] = np.where(around < 0, -1, host[around])
        waits = self._named(_BLOCKING_CALL) & (self.kind == KINDS.index(HOST))
        waits[self._join_work_to_calls()] = True
        self._mark_waits(waits)
        self._join_backward_to_forward()
        launched = self._named(_LAUNCH)
        if len(self.work):
            self._capture.device = "GPU"
            if not self._named(_CAPTURE).any():  # a launch into a graph runs no kernel
                self._mark_lost(launched & (self.correlation >= 0))
        elif self._reader.foreign or launched.any():
            self._capture.device = "GPU" if launched.any() else "accelerator"
            self._capture.blind = True

    def _join_work_to_calls(self) -> Indices:
        """Return the calls whose copies blocked them."""
        correlation, start = self.correlation, self.start
        calls: Indices = self.on_host[correlation[self.on_host] >= 0]
        if not len(calls):
            return calls
        calls = calls[np.argsort(correlation[calls], kind="stable")]
        call = calls[np.searchsorted(correlation[calls], correlation[self.work]) % len(calls)]
        joined = correlation[call] == correlation[self.work]
        work, call = self.work[joined], call[joined]
        # Always inside the call: the GPU's clock can be off, and put a kernel before its launch.
        self.queued[work] = np.clip(start[work], start[call], (start + self.end)[call] / 2)
        caller = self.parent[call]
        known = (caller >= 0) & self.is_operator[caller]
        self.operator[work] = np.where(known, self.name[caller], 0)
        self.inputs[work] = np.where(known, self.inputs[caller], 0)
        long = (self.end - start)[call] > _NEXT_CALL_S
        blocked = self._named(_PAGEABLE)[work] & (self._named(_DOWNLOAD)[work] | long)
        return np.asarray(call[blocked])

    def _mark_waits(self, waits: NDArray[np.bool_]) -> None:
        """`.item()` and `.cpu()` are a copy and a wait in several operators. Each is one stall."""
        parent, name, copies = self.parent, self.name, self._named(_COPY_CALL)
        previous, (item, free) = -1, map(self._capture.texts.get, ("aten::item", "cudaFree"))
        indices = np.flatnonzero(waits).tolist()
        for index in sorted(indices, key=lambda i: (self.row[i], self.start[i])):
            outer = index
            while parent[outer] >= 0 and self.is_operator[parent[outer]] and name[outer] != item:
                outer = parent[outer]
            self.kind[index], self.operator[index] = KINDS.index(WAIT), name[outer]
            # So are the many frees of `empty_cache`, and CuPy's copy with the wait after it.
            again = name[outer] == name[previous] == free or (
                copies[previous] and not copies[outer]
            )
            again &= previous >= 0 and self.start[outer] - self.end[previous] < _NEXT_CALL_S
            self.queued[index] = math.nan if outer == previous or again else self.start[index]
            previous = outer

    def _join_backward_to_forward(self) -> None:
        """Of the operators with a node's number, the last made it. The others made no node."""
        nodes = np.flatnonzero(self._named(BACKWARD_NODE))
        in_node = np.isin(self.parent, nodes)
        in_node[nodes] = True
        forward = np.flatnonzero((self.sequence >= 0) & ~in_node)
        forward = forward[np.argsort(self.start[forward])]
        middles = (self.start + self.end)[forward] / 2
        made = dict(zip(self.sequence[forward].tolist(), middles.tolist(), strict=True))
        self.origin[nodes] = [made.get(each, math.nan) for each in self.sequence[nodes].tolist()]

    def _mark_lost(self, launches: NDArray[np.bool_]) -> None:
        """The device may have been busy from such a launch until the next work that is known."""
        known = np.isin(self.correlation, self.correlation[self.work])
        # A call that makes another, as the runtime calls the driver, is one launch.
        known[self.parent[known & (self.parent >= 0)]] = True
        lost = launches & ~known & ~(launches & known)[self.parent]
        work = self.work[np.argsort(self.queued[self.work])]
        resumed = np.append(self.start[work], self.end.max())
        following = resumed[np.searchsorted(self.queued[work], self.start[lost])]
        self.kind[lost], self.end[lost] = KINDS.index(LOST), np.maximum(following, self.end[lost])
