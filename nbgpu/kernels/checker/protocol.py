"""What Python and checker.cpp pass each other. Every field is a 64-bit word."""

import ctypes
from enum import IntEnum
from typing import NamedTuple

CELL_BYTES = 40  # that record the accesses to one element
AXES = 8  # of a variable whose subscripts are checked
_REGION_SHIFT = 48


class Event(IntEnum):
    READ = 0
    WRITE = 1
    VOLATILE_READ = 2
    VOLATILE_WRITE = 3
    UPDATE = 4  # an atomic function other than these two:
    COMPARE = 5  # atomicCAS
    REPLACE = 6  # atomicExch
    WAIT = 7  # a barrier or a warp function
    FENCE = 8
    RETURN = 9  # a `return` statement
    LOOP = 10  # the end of a loop's turn
    CALL = 11  # the start of a function
    NO_LANE = 12  # a shuffle takes the value of a lane that did not come


class Space(IntEnum):
    GLOBAL = 0
    SHARED = 1
    UNWATCHED = 2  # constants, and nbgpu's own variables: only their bounds are checked


class Problem(IntEnum):
    OUTSIDE = 0
    MISALIGNED = 1
    STRAY = 2  # in no region at all
    UNINITIALIZED = 3
    UNDEFINED_LANE = 4  # a fault only if the value matters
    ENDLESS = 5
    STACK_OVERFLOW = 6
    RACE_IN_WARP = 7
    RACE_IN_BLOCK = 8
    RACE_IN_GRID = 9
    BARRIER_SKIPPED = 10
    BARRIERS_DIFFER = 11
    LANE_MISSING = 12
    NOT_IN_MASK = 13


class Site(NamedTuple):
    """An instruction that reports to the checker."""

    event: int
    alignment: int = 1
    is_copy: bool = False  # of a struct, or by memcpy
    in_block: bool = False  # atomic only within its block
    line: int = 0  # Python alone needs it


class Region(NamedTuple):
    """An array: the bytes from `start` to `end` of a buffer, which other arrays may share."""

    space: int
    origin: int  # the address of what the buffer is a copy of, or 0
    start: int
    end: int
    data: int
    cells: int  # or 0 while nothing writes to the buffer
    cell_size: int


class Finding(NamedTuple):
    """The first time that a site had a problem. A rank is a thread's number in its block."""

    problem: int
    site: int
    other_site: int
    region: int
    offset: int  # in the buffer; the address if STRAY; a warp function's mask or lane
    size: int
    block: int
    rank: int
    other_block: int
    other_rank: int
    subscript: int  # one that leaves its axis, times AXES, plus that axis's place from the end
    threads: int  # that have had it since


class Job(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("launch", "regions", "region_count", "sites", "counts", "findings"),
            *("max_findings", "max_steps", "max_loop_steps"),
            "undefined",  # the bits that a shuffle gets from a lane that did not come
            *("stacks", "checker", "stop"),
            # Results: how far it came, where it stopped, and which region, if any, needs finer
            # cells, because its elements are written in parts or it is not constant.
            *("blocks", "found", "site", "region", "cell_size"),
        )
    )


def pointer(region: int, offset: int = 0) -> int:
    """Return the address that a checked kernel sees for a place in a region's buffer."""
    return ((2 * region + 3) << (_REGION_SHIFT - 1)) + offset
