"""Memory that grows from step to step.

Batches of varying size move the level too, and warm-up raises it once. So growth needs a cause: a
line that leaves more blocks behind in each steady step, or that concatenates to make a larger one.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from nbgpu.analysis.parts import OTHER
from nbgpu.analysis.replay import Block, Replay
from nbgpu.record.source import Line

WARM_UP = 2  # steps: the first makes the optimizer's state, and the second overlaps its results

_CONCATENATES = ("aten::cat", "aten::concat", "aten::stack", "aten::hstack", "aten::vstack")
_PARTS = 3


class Floor(NamedTuple):
    """What was in use as a step ended."""

    step: int  # how many had ended
    size: int
    blocks: int  # where the pools count them
    padding: int = 0  # the part of the size that rounds allocations up


class Cause(NamedTuple):
    growth: int  # of all the lines that grow
    block: Block  # a typical one from the line that grows most
    concatenates: bool
    addresses: list[int]  # of that line's blocks that were still alive


@dataclass(frozen=True)
class Leak:
    """The cause of `growth`, as far as it is known."""

    line: Line | None = None
    layer: str | None = None
    role: str = OTHER
    holder: str | None = None  # as in "net.kept"
    concatenates: bool = False  # one array is replaced by a larger one, as a cache is
    steps_left: int | None = None  # until the peak no longer fits
    first_peak: int | None = None  # of the first step, which in generation reads the prompt
    whole_run: bool = False  # whether the growth is from all the steps, or those in detail


def slope(points: Sequence[tuple[int, int]]) -> float | None:
    """Return the rise for each step if the lowest level rises evenly. None for too few steps."""
    points = [point for point in points if point[0] >= WARM_UP]
    if len(points) < _PARTS:
        return None
    first, span = points[0][0], points[-1][0] - points[0][0] + 1
    parts = defaultdict(list)
    for step, level in points:
        parts[(step - first) * _PARTS // span].append((level, step))
    lows = [min(part) for part in parts.values()]
    rises = [(b[0] - a[0]) / (b[1] - a[1]) for a, b in pairwise(lows)]
    return rises[-1] if min(rises) > max(rises) / 4 > 0 else 0


def _origin(block: Block) -> Hashable:
    return block.made and (block.line, block.made.layers, block.made.operator)


def _gains(blocks: Sequence[Block], step: int) -> dict[Block, int]:
    """Return the blocks that outlive a step, less those that only take an older one's place.

    They are paired by origin, which may be unknown, and by size. One that was concatenated stays,
    with the bytes by which it is larger.
    """
    new: defaultdict[Hashable, list[Block]] = defaultdict(list)
    old = []
    for block in blocks:
        born = block.made is not None and block.made.step == step and not block.old
        died = block.freed is not None and block.freed.step == step and block.freed.detail
        if born and not died:
            new[_origin(block)].append(block)
        elif died and not born:
            old.append(block)
    gains = {block: block.size for same in new.values() for block in same}
    unpaired, sizes = dict(gains), set(gains.values())
    for block in sorted(old, key=lambda each: (_origin(each) not in new, each.size not in sizes)):
        if heirs := new.get(_origin(block)) or unpaired:
            heir = min(heirs, key=lambda each: abs(each.size - block.size))
            new[_origin(heir)].remove(heir)
            del gains[heir], unpaired[heir]
            if heir.made and heir.made.operator in _CONCATENATES:
                gains[heir] = heir.size - block.size
    return gains


def cause(replay: Replay, steps: Sequence[int]) -> Cause | None:
    """Return the line that gains most, of those that do in each of these steady steps."""
    blocks = [block for block in replay.blocks if block.address >= 0]
    by_line: defaultdict[Line | None, list[tuple[Block, int]]] = defaultdict(list)
    seen: Counter[Line | None] = Counter()
    sums = []
    for step in steps:
        gains = _gains(blocks, step)
        sums.append(sum(gains.values()))
        seen.update({block.line for block in gains})
        for block, size in gains.items():
            by_line[block.line].append((block, size))
    totals = {line: sum(size for _, size in gains) for line, gains in by_line.items()}
    totals = {line: size for line, size in totals.items() if seen[line] == len(steps)}
    if not totals:
        return None
    found = by_line[max(totals, key=totals.__getitem__)]
    # Medians leave out what one step makes for good. Rounding can hide a small gain in most.
    largest = sorted(found, key=lambda gain: -gain[1])[: len(steps)]
    block, size = largest[(len(steps) - 1) // 2]
    addresses = [each.address for each, _ in found if not (each.freed and each.freed.detail)]
    growth = max(0, median_low(sums)) or max(0, sum(totals.values()) // len(steps))
    return Cause(growth, block, size < block.size, addresses)


def growth(found: Cause | None, floors: Sequence[Floor], *, listed: bool) -> tuple[int, bool]:
    """Return the bytes kept for each step, and whether that figure is from the whole run.

    Unless allocations are `listed`, no cause can be found, and the floor must never fall.
    """
    if found and found.concatenates and len(floors) > WARM_UP + 1:
        # Rounding a block up can hide many tokens, and each prompt starts anew.
        rises = sorted(
            (b.size - b.padding - a.size + a.padding) // (b.step - a.step)
            for a, b in pairwise(floors[WARM_UP:])
        )
        return median_low(rises) if rises[len(rises) // 4] > 0 else 0, True
    rise = slope([(floor.step, floor.size) for floor in floors])
    if rise is None:
        return found.growth if found else 0, False
    more_blocks = slope([(floor.step, floor.blocks) for floor in floors])
    never_falls = all(a.size <= b.size for a, b in pairwise(floors[WARM_UP:]))
    return round(rise) if found or more_blocks or (never_falls and not listed) else 0, True
