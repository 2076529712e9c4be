"""What a peak is made of: by role, by layer and by line."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from nbgpu.analysis.replay import Block, Replay
from nbgpu.frameworks import arrays
from nbgpu.frameworks.arrays import Description
from nbgpu.frameworks.capture import Tensor
from nbgpu.frameworks.landmarks import BACKWARD, DATA, FORWARD, OPTIMIZER
from nbgpu.record.source import AtLine

ROLES = WEIGHTS, GRADIENTS, STATE, ACTIVATIONS, TEMPORARY, OTHER = (
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "temporary",
    "other",
)
EARLIER, OUTSIDE = "(allocated earlier)", "(added outside the detail)"
NO_TENSOR = "(in no tensor, such as cuBLAS's workspace)"

_DESCRIBED: dict[str | None, str] = {
    arrays.WEIGHTS: WEIGHTS,
    arrays.GRADIENTS: GRADIENTS,
    arrays.OPTIMIZER_STATE: STATE,
    arrays.ACTIVATIONS: ACTIVATIONS,
}


@dataclass(frozen=True)
class LiveMemory(AtLine):
    """Like allocations that are alive at the peak."""

    size: int  # of them all
    role: str | None = None
    layer: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    operator: str | None = None
    phase: str | None = None  # in which they were allocated
    count: int = 1


@dataclass(frozen=True)
class LayerMemory:
    """What a layer and its children had allocated, in either pass, and was alive at the peak."""

    name: str
    type: str
    size: int


def role_of(block: Block, replay: Replay) -> str:
    """Go by what the library says of a block, or else by the phases of its birth and death."""
    made, freed = block.made, block.freed
    if block.description and block.description.role in _DESCRIBED:
        return _DESCRIBED[block.description.role]
    if made is None or block.old or made.place.phase == DATA:
        return OTHER
    born, died = made.place.phase, freed and freed.place.phase
    if born == died and freed and freed.step == made.step:
        return TEMPORARY
    brief = (freed or replay.contexts[-1]).step <= made.step + 1
    if born == BACKWARD:  # what stays is a library's workspace
        return GRADIENTS if freed and brief else OTHER
    if born == OPTIMIZER:
        return STATE if freed else OTHER
    if died == BACKWARD or (born == FORWARD and brief and replay.trains):
        return ACTIVATIONS
    return TEMPORARY if freed and freed.step == made.step else OTHER


def _shape(block: Block, uses: Iterable[Tensor]) -> tuple[tuple[int, ...] | None, str | None]:
    """The profiler gives no shape for an allocation, so take the first use of most of it."""
    began = block.made.time if block.made else 0
    ended = block.freed.time if block.freed else math.inf
    described: list[Description | Tensor] = [block.description] if block.description else []
    for each in described + [use for use in uses if began <= use.time <= ended]:
        bits = re.search(r"\d+", each.dtype)
        if block.holds(math.prod(each.shape) * (int(bits[0]) // 8 if bits else 1)):
            return each.shape, each.dtype
    return None, None


def _alive(replay: Replay, index: int) -> list[Block]:
    """Blocks that were freed unseen can add up to too much. Then the newest are left out."""
    found, room = [], replay.levels[index]
    for block in replay.blocks:
        if block.alive_at(index) and block.size <= room:
            found.append(block)
            room -= block.size
    return found


def live_at(
    replay: Replay, index: int, peak: int, tensors: Iterable[Tensor], rest: str = OTHER
) -> list[LiveMemory]:
    """Return what was alive at an index, largest first, and adding up to the whole run's peak.

    `rest` is the role of what that peak has besides.
    """
    uses = defaultdict(list)
    for tensor in tensors:
        uses[tensor.address].append(tensor)
    alike: defaultdict[LiveMemory, list[int]] = defaultdict(list)
    for block in _alive(replay, index):
        shape, dtype = _shape(block, uses[block.address])
        role = role_of(block, replay)
        kind = LiveMemory(0, source=EARLIER, role=role, shape=shape, dtype=dtype)
        if (made := block.made) and made.line:
            layer, operator = made.layer, made.operator or None
            where = made.line._asdict()
            kind = replace(kind, **where, layer=layer, operator=operator, phase=made.place.phase)
        alike[kind].append(block.size)
    found = [replace(kind, size=sum(sizes), count=len(sizes)) for kind, sizes in alike.items()]
    level = replay.levels[index]
    before = NO_TENSOR if replay.counted == replay.pools.keys() else EARLIER
    found.append(LiveMemory(level - sum(each.size for each in found), source=before, role=OTHER))
    found.append(LiveMemory(peak - level, source=OUTSIDE, role=rest))
    return sorted((each for each in found if each.size > 0), key=lambda each: -each.size)


def by_role(live: Sequence[LiveMemory]) -> dict[str, int]:
    return {role: sum(each.size for each in live if each.role == role) for role in ROLES}


def by_layer(replay: Replay, index: int, types: Mapping[str, str]) -> tuple[LayerMemory, ...]:
    sizes: Counter[str] = Counter()
    for block in _alive(replay, index):
        sizes.update(dict.fromkeys(block.made.layers if block.made else (), block.size))
    return tuple(LayerMemory(name, types[name], size) for name, size in sizes.most_common())
