"""A caching allocator, like those of GPU libraries: freed memory is kept for the next array.

The stream runs in order, so a freed block may be handed out while launches that use it are
still queued. Only giving it back to the system has to wait for them.
"""

import mmap
import threading
from collections import defaultdict
from collections.abc import Callable

from nbgpu import log
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.pools import PeakWatch
from nbgpu.hardware import host
from nbgpu.kernels.cpu import runtime
from nbgpu.kernels.errors import out_of_memory
from nbgpu.units import GIB, MIB, format_size

GRANULE = 512
SLACK = mmap.PAGESIZE  # on each side of a block, where a slightly wrong index does no harm
MAX_CACHED = GIB  # above this, a miss empties the cache: other programs share this memory
HEADROOM = 64 * MIB  # left to the rest of the process
CHECK_EVERY = 16 * MIB  # of new memory: asking the system what is free takes a while


class Block:
    def __init__(self, size: int) -> None:
        pages = runtime.map_memory(SLACK + size + SLACK, huge_pages=size >= 4 * MIB)
        self.memory = pages[SLACK:]
        # Claim the pages now. Left to the first write, running out would kill the process.
        self.memory[: size : mmap.PAGESIZE] = 0
        self.size, self.address = size, self.memory.ctypes.data
        self.wanted = 0  # bytes of the array that last had it


class Allocation:
    """A block that is in use. An array and its views share one."""

    __slots__ = ("block", "pool")

    def __init__(self, pool: "MemoryPool", block: Block) -> None:
        self.pool, self.block = pool, block

    def __del__(self) -> None:
        self.pool.take_back(self.block)


class MemoryPool:
    def __init__(self, drain: Callable[[], None]) -> None:
        self._drain = drain
        self._blocks: set[Block] = set()  # keeps each mapped until it is released
        self._cached: defaultdict[int, list[Block]] = defaultdict(list)
        self._unchecked = 0
        self.lock = threading.RLock()  # the garbage collector can free an array at any point
        self.in_use = self.reserved = self.peak = 0
        self.watches: list[PeakWatch] = []
        self.stale = False  # in a forked child: the parent had not finished writing to it

    def _check_room(self, size: int) -> None:
        self._unchecked += size + SLACK
        if self._unchecked < CHECK_EVERY:
            return
        if self.reserved - self.in_use > MAX_CACHED or size > host.memory().free - HEADROOM:
            self.release()
            free = host.memory().free
            if size > free - HEADROOM:
                self._unchecked -= size + SLACK
                raise out_of_memory(size, f"the CPU, which has {format_size(free)} free")
        self._unchecked = 0

    def _new_block(self, size: int) -> Block:
        self._check_room(size)
        try:
            block = Block(size)
        except MemoryError:  # a limit on the address space
            log.debug("mapping %d bytes failed, so the cache is emptied", size)
            self.release()
            try:
                block = Block(size)
            except MemoryError:
                raise out_of_memory(size, "the CPU") from None
        with self.lock:
            self._blocks.add(block)
            self.reserved += size
        return block

    def allocate(self, wanted: int) -> Allocation:
        size = wanted + -wanted % GRANULE
        with self.lock:
            block = self._cached[size].pop() if self._cached.get(size) else None
        block = block or self._new_block(size)
        block.wanted = wanted
        with self.lock:
            self.in_use += size
            self.peak = max(self.peak, self.in_use)
            for watch in self.watches:
                watch.peaks[CPU] = max(watch.peaks[CPU], self.in_use)
                watch.note(CPU, block.address, size)
            return Allocation(self, block)

    def block_at(self, address: int) -> Block | None:
        with self.lock:
            blocks = list(self._blocks)
        return next((each for each in blocks if 0 <= address - each.address < each.wanted), None)

    def take_back(self, block: Block) -> None:
        with self.lock:
            self.in_use -= block.size
            for watch in self.watches:
                watch.note(CPU, block.address, -block.size)
            self._cached[block.size].append(block)

    def release(self) -> None:
        """Give the cached blocks back to the system, once no launch can be using them."""
        with self.lock:
            cached, self._cached = self._cached, defaultdict(list)
        blocks = [block for same_size in cached.values() for block in same_size]
        try:
            if blocks:
                self._drain()
        except BaseException:
            with self.lock:
                for block in blocks:
                    self._cached[block.size].append(block)
            raise
        with self.lock:
            self._blocks.difference_update(blocks)
            self.reserved -= sum(block.size for block in blocks)
