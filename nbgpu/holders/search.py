"""Which variables, modules, leftovers and other objects hold device memory."""

import gc
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

from nbgpu.frameworks import heap
from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.pools import PoolStats
from nbgpu.holders import leftovers
from nbgpu.holders.blocks import Forecast, in_pool, untraced
from nbgpu.holders.objects import module_name, type_name
from nbgpu.holders.results import Kind, MemoryHolders
from nbgpu.holders.roots import Roots, module_globals, own_modules
from nbgpu.holders.tally import Search, Tally, largest_first, run, searches_of, walk_shared
from nbgpu.holders.walk import Arrays, Budget, Walker, never_entered
from nbgpu.monitor.cuda_state import in_use, read_pools
from nbgpu.monitor.usage import DeviceMemory, memory_usage
from nbgpu.units import MIB

BUDGET_S = 0.6
MODULES, HEAP = "the imported modules", "Python's other objects"
_WORKSPACES = 128 * MIB  # more than cuBLAS and the like usually keep in a pool
# What may be listed for each second of the budget, in a part of that time.
_BLOCKS_PER_S, _ALLOCATIONS_PER_S = 30_000, 8_000_000


def _locals(error: BaseException, walker: Walker) -> Iterator[Search]:
    for frame in leftovers.ended(dict.fromkeys(frame for frame, _ in leftovers.calls(error))):
        function = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)  # since Python 3.11
        for search in searches_of(frame.f_locals.items(), walker, Kind.LEFTOVER):
            search.function = function.rpartition("<locals>.")[2]
            yield search


def _modules(walker: Walker, *, only_own: bool) -> tuple[list[Search], bool]:
    """Return a search for each global that matters, and whether time sufficed."""
    found, complete = list[Search](), True
    for module, names in module_globals(only_own=only_own):
        if walker.budget.spent:
            return found, False
        whole = Search(module, "module", names.values(), Kind.MODULE)
        run([whole], walker, 0.6)
        complete &= whole.complete
        if whole.size >= MIB:
            others = {key for key, walk in walker.owners.items() if walk is not whole.direct}
            qualified = ((f"{module}.{name}", value) for name, value in names.items())
            named = searches_of(qualified, walker, Kind.MODULE)
            run(named, Walker(walker.arrays, walker.budget, walker.skipped | others), 0.6)
            found += [*named, whole]
    return found, complete


def _by_class(objects: Iterable[object], kind: Kind, walker: Walker) -> list[Search]:
    """Return a search for each class. Those whose names tell the user most come first."""
    groups, own = defaultdict(list), own_modules()
    for each in objects:
        groups[id(type(each))].append(each)

    def rank(group: list[object]) -> tuple[bool, ...]:
        module = module_name(type(group[0]))
        return module not in own, walker.is_array(group[0]), module in (None, "builtins")

    state = "dead" if kind is Kind.GARBAGE else "live"
    return [
        Search(f"{state} {type_name(group[0])} objects", type_name(group[0]), group, kind)
        for group in sorted(groups.values(), key=rank)
    ]


def _unreached(walker: Walker) -> tuple[list[Search], list[Search]]:
    """Search garbage, and then the user's objects and the arrays that live on without a root."""
    dead = _by_class(heap.garbage(), Kind.GARBAGE, walker)
    run(dead, walker, 0.7)
    own = own_modules()
    kinds = [k for k in heap.with_subclasses(object) if module_name(k) in own]
    kinds += heap.with_subclasses(*walker.arrays.types)
    live = _by_class(heap.instances(kinds), Kind.STRAY, walker)
    run(live, walker, 1)
    return dead, live


def _is_unexplained(pools: Sequence[PoolStats], arrays: Arrays) -> bool:
    sizes = ({each.key: each.size for each in in_pool(pool, arrays.storages)} for pool in pools)
    size = sum(untraced(pool, [*each.values()]) for pool, each in zip(pools, sizes, strict=True))
    return size >= max(MIB, min(_WORKSPACES, in_use(pools) // 20))


def _search(
    roots: Roots, budget: float, devices: Sequence[DeviceMemory], afterwards: ExitStack
) -> MemoryHolders:
    labels = {device.uuid: device.label for device in devices}
    pools = [pool for pool in read_pools() if pool.device in labels]
    time, arrays, opaque = Budget(budget), Arrays(labels), never_entered(roots.opaque)
    small_heap = sys.getallocatedblocks() <= max(budget, BUDGET_S) * _ALLOCATIONS_PER_S

    walker = Walker(arrays, time, opaque)
    variables = searches_of(roots.variables.items(), walker)
    run(variables, walker, 0.9)
    sure, taken = all(each.complete for each in variables), opaque | walker.owners.keys()

    # Neither a local nor a library answers for a whole traceback that it refers to.
    frames = leftovers.ended_calls() if roots.errors and small_heap else []
    skipped = taken | set(map(id, (*roots.errors, *frames)))
    first = Walker(arrays, time, skipped)
    outputs = Search(leftovers.OUTPUTS, None, roots.outputs, Kind.LEFTOVER)
    held = list(_locals(roots.errors[0], first)) if roots.errors else []
    run([outputs, *held], first, 0.8)
    last = Search(leftovers.LAST, None, roots.errors[:1], Kind.LEFTOVER)
    earlier = Search(leftovers.EARLIER, None, [*roots.errors[1:], *frames], Kind.LEFTOVER)
    second = Walker(arrays, time, taken | first.owners.keys())
    run([last, earlier], second, 0.8)
    left = [outputs, *held, last, earlier]
    unfinished = [(last if s.function else s).name for s in (*variables, *left) if not s.complete]
    sharing_complete = walk_shared(variables, walker)

    def unexplained() -> bool:  # on the host there is no telling, for want of a pool
        return budget > BUDGET_S or CPU in labels or _is_unexplained(pools, arrays)

    modules, modules_complete, dead, live = list[Search](), True, list[Search](), list[Search]()
    if roots.modules:
        mine = Walker(arrays, Budget(budget / 3), taken)
        modules, modules_complete = _modules(mine, only_own=True)
        unfinished += [MODULES] * (CPU in labels and not modules_complete)
        if unexplained() or any(search.size for search in left):
            theirs = Walker(arrays, mine.budget, skipped | mine.owners.keys())
            in_libraries, modules_complete = _modules(theirs, only_own=False)
            modules += in_libraries
    if roots.modules and small_heap and sure and unexplained():
        afterwards.callback(gc.collect)  # finding garbage makes it old, and Python keeps that long
        seen = taken | first.owners.keys() | second.owners.keys()
        dead, live = _unreached(Walker(arrays, Budget(budget / 3), seen))

    tally = Tally(arrays, variables, modules, left, dead, live)
    tally.find_roles(budget / 4)
    named = [tally.holder(search, labels) for search in (*variables, outputs, earlier)]
    named.append(tally.holder(last, labels, held))
    others = [tally.holder(search, labels) for search in (*modules, *dead, *live) if search.size]
    holders = [each for each in named if each.size or (each.shared and not each.leftover)]
    holders += [each for each in others if each.size >= MIB]

    names = {block: (last if s.function else s).name for block, s in tally.owners.items()}
    dropped = {block for block, search in tally.owners.items() if search.kind.is_dropped}
    forecast = Forecast(tally.blocks, names, dropped)
    for pool in pools:
        forecast.add(pool, max(budget, BUDGET_S) * _BLOCKS_PER_S)
    if forecast.elsewhere >= _WORKSPACES:
        unfinished += [MODULES] * (not modules_complete) + [HEAP] * (not small_heap)
    return MemoryHolders(
        largest_first(holders),
        cached=sum(device.cached or 0 for device in devices),
        elsewhere=forecast.elsewhere,
        unfinished=tuple(dict.fromkeys(unfinished)),
        stuck=forecast.stuck,
        pins=forecast.pins,
        certain=forecast.certain and (sure or not dropped),  # or a variable may hold them too
        sharing_complete=sharing_complete,
        failures=tuple(arrays.failures.items()),
        locals=largest_first(each for s in held if (each := tally.holder(s, labels)).size),
    )


@heap.collector_paused()
def find_holders(
    roots: Roots, budget: float = BUDGET_S, devices: Sequence[DeviceMemory] | None = None
) -> MemoryHolders:
    """Count what lies on `devices`, which default to those of `memory_usage`."""
    devices = memory_usage().devices if devices is None else devices
    with ExitStack() as afterwards:
        return _search(roots, budget, devices, afterwards)
