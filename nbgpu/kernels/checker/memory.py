"""The copies that a checked launch works on: its variables, and the arrays that it is given."""

import ctypes
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbgpu.errors import UsageError
from nbgpu.hardware import host
from nbgpu.kernels.checker.protocol import CELL_BYTES, Region, Space
from nbgpu.kernels.cpu import ir, runtime
from nbgpu.kernels.device import Array, Shape
from nbgpu.kernels.program import Program
from nbgpu.kernels.program.signature import Parameter, find_constants
from nbgpu.units import GIB, format_size

MAX_BYTES = 4 * GIB  # for the copies and their cells, or half of the free memory if that is less
_ALIGNMENT = 256  # that a copy keeps, so that it has the original's sectors
_USUAL_CELL = 4  # bytes, until an access is seen to be finer


@dataclass(eq=False)
class Watched:
    """An array or a variable, as the kernel indexes it."""

    name: str
    space: Space
    addresses: range  # of the original. Those of shared memory start at 0
    first: int = 0  # the address of element 0
    shape: Shape | None = None  # if it is declared, as a variable's is
    itemsize: int | None = None  # if it is known
    cell_size: int | None = _USUAL_CELL  # None while nothing is known to write to it
    dynamic: bool = False  # declared `extern __shared__`
    array: Array = None
    contents: bytes = b""  # of a variable
    origin: int = 0  # the address at which its buffer starts


def of_variables(
    program: Program, variables: Sequence[ir.Variable], shared_mem: int, filled: Mapping[str, bytes]
) -> list[Watched]:
    constants, found = find_constants(program.code), []
    for each in variables:
        dynamic = each.space == "dynamic"
        size = shared_mem if dynamic else each.size
        if each.space in ("shared", "dynamic"):
            watched = Watched(each.name, Space.SHARED, range(size), dynamic=dynamic)
        else:
            changes = each.space == "global" and each.name not in constants
            addresses = range(each.address, each.address + size)
            space = Space.GLOBAL if changes else Space.UNWATCHED
            watched = Watched(each.name, space, addresses, each.address)
            if each.space != "private":
                given = filled.get(each.symbol.removeprefix("@"), b"")[:size]
                watched.contents = given + ctypes.string_at(each.address, size)[len(given) :]
        if not dynamic and not each.type.startswith(("<{", "{")):  # as a partial initializer has
            nest = re.match(r"(?:\[\d+ x )*", each.type)
            watched.shape = tuple(map(int, re.findall(r"\d+", nest[0] if nest else "")))
            watched.itemsize = size // max(math.prod(watched.shape), 1) or None
        found.append(watched)
    return found


def of_array(array: Array, parameter: Parameter | None = None) -> Watched:
    """Describe an argument, or with no parameter, an array that the kernel has a pointer into."""
    first = array.data.ptr
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low = first + sum(reach for reach in reaches if reach < 0)
    high = first + sum(reach for reach in reaches if reach > 0) + array.itemsize
    addresses = range(low, high) if array.size else range(first, first)
    if parameter is None:
        return Watched("array", Space.GLOBAL, addresses, first, array=array)
    element = parameter.dtype if parameter.vector is None else parameter.vector
    watched = Watched(parameter.name, Space.GLOBAL, addresses, first, array=array)
    watched.itemsize = None if element is None else element.itemsize
    watched.cell_size = array.itemsize if parameter.writable else None
    return watched


@dataclass
class _Buffer:
    """Arrays that overlap share one, so that a race through two names is seen."""

    origin: int
    end: int
    members: list[Watched] = field(default_factory=list)

    @property
    def cell_size(self) -> int | None:
        sizes = (each.cell_size for each in self.members if each.space != Space.UNWATCHED)
        return min(filter(None, sizes), default=None)

    @property
    def cell_bytes(self) -> int:
        cells = (self.end - self.origin) // self.cell_size + 1 if self.cell_size else 0
        return cells * CELL_BYTES


def _buffers(watched: Sequence[Watched]) -> list[_Buffer]:
    dynamic = [each for each in watched if each.dynamic]
    buffers = [_Buffer(0, dynamic[0].addresses.stop, dynamic)] if dynamic else []
    buffers += [
        _Buffer(each.first, each.addresses.stop, [each])
        for each in watched
        if each.array is None and not each.dynamic
    ]
    last = None
    arrays = (each for each in watched if each.array is not None)
    for each in sorted(arrays, key=lambda each: each.addresses.start):
        start = each.addresses.start
        if last is None or start >= last.end:
            buffers.append(last := _Buffer(start - start % _ALIGNMENT, start))
        last.end = max(last.end, each.addresses.stop)
        last.members.append(each)
    return buffers


class Copies:
    """Fresh copies, and the `regions` that describe them, in the order of `watched`."""

    def __init__(self, watched: Sequence[Watched]) -> None:
        buffers = _buffers(watched)
        needed = sum(each.end - each.origin + each.cell_bytes for each in buffers)
        if needed > (room := min(MAX_BYTES, host.memory().free // 2)):
            raise UsageError(
                f"This launch is too large to check: watching its arrays would take "
                f"{format_size(needed)}, and {format_size(room)} is allowed. Check it on smaller "
                "arrays, which show the same faults. Arrays that are declared const cost less."
            )
        self._memory: list[NDArray[Any]] = []
        self._results: list[NDArray[np.uint8]] = []
        regions = {}
        for buffer in buffers:
            data, cells = self._map(buffer.end - buffer.origin), self._map(buffer.cell_bytes)
            if buffer.members[0].space == Space.GLOBAL:
                self._results.append(data)
            for each in buffer.members:
                each.origin = buffer.origin
                self._fill(each, data)
                in_place = each.space == Space.UNWATCHED and not each.contents  # nbgpu's own
                regions[each] = Region(
                    each.space,
                    buffer.origin,
                    each.addresses.start - buffer.origin,
                    each.addresses.stop - buffer.origin,
                    buffer.origin if in_place else data.ctypes.data,
                    cells.ctypes.data if buffer.cell_size else 0,
                    buffer.cell_size or 0,
                )
        self.regions = [regions[each] for each in watched]

    def checksums(self) -> list[int]:
        """Return one for each buffer in global memory."""
        return [zlib.crc32(data.data) for data in self._results]

    def _map(self, size: int) -> NDArray[np.uint8]:
        self._memory.append(runtime.map_memory(size + 1))
        return self._memory[-1]

    @staticmethod
    def _fill(each: Watched, data: NDArray[np.uint8]) -> None:
        if (array := each.array) is None:
            data[: len(each.contents)] = np.frombuffer(each.contents, np.uint8)
        elif array.size:
            place = data, each.first - each.origin, array.strides
            np.ndarray(array.shape, array.dtype, *place)[...] = array.get()
