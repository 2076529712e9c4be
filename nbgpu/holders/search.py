"""Which variables, modules and leftovers hold device memory."""

from collections.abc import Sequence
from types import FrameType

from nbgpu.frameworks.base import CPU
from nbgpu.frameworks.heap import collector_paused
from nbgpu.frameworks.pools import PoolStats
from nbgpu.holders import leftovers
from nbgpu.holders.blocks import Forecast, in_pool, untraced
from nbgpu.holders.objects import type_name
from nbgpu.holders.results import MemoryHolders
from nbgpu.holders.roots import Roots, module_globals
from nbgpu.holders.tally import (
    Search,
    Tally,
    arrays_on,
    largest_first,
    run,
    searches_of,
    walk_shared,
)
from nbgpu.holders.walk import Arrays, Budget, Walk, Walker, never_entered
from nbgpu.monitor.cuda_state import read_pools
from nbgpu.monitor.usage import DeviceMemory, memory_usage
from nbgpu.units import MIB

BUDGET_S = 0.6
MODULES = "the imported modules"
_BLOCKS_PER_S = 30_000  # that a pool may list for each second of the budget, in a part of that time


class _Modules:
    """Searches the imported modules, leaving out what the variables hold."""

    def __init__(self, arrays: Arrays, budget: Budget, skipped: set[int]) -> None:
        self._arrays, self._budget, self._skipped = arrays, budget, skipped
        self.searches: list[Search] = []
        self.frames: list[FrameType] = []  # freeing clears these, so they are not the module's
        self.complete = True

    def _walker(self, skipped: set[int]) -> Walker:
        return Walker(self._arrays, self._budget, skipped, [FrameType], stop_at_noted=True)

    def search(self, roots: Roots) -> None:
        walker, deadline = self._walker(self._skipped), self._budget.deadline(0.9)
        for module, names in module_globals():
            if self._budget.now() >= deadline:
                self.complete = False
                return
            whole = Search(module, "module", names.values(), in_module=True)
            run([whole], walker, 0.6)
            self.frames += whole.direct.noted
            self.complete &= whole.complete
            if whole.size >= MIB:
                others = {key for key, walk in walker.owners.items() if walk is not whole.direct}
                named = [
                    Search(f"{module}.{name}", type_name(value), [value], in_module=True)
                    for name, value in names.items()
                    if walker.can_hold(value)
                ]
                run(named, self._walker(self._skipped | others), 0.6)
                self.searches += [*named, whole]


def _any_untraced(pools: Sequence[PoolStats], arrays: Arrays) -> bool:
    sizes = ({each.key: each.size for each in in_pool(pool, arrays.storages)} for pool in pools)
    return any(untraced(pool, [*each.values()]) for pool, each in zip(pools, sizes, strict=True))


@collector_paused()
def find_holders(
    roots: Roots, budget: float = BUDGET_S, devices: Sequence[DeviceMemory] | None = None
) -> MemoryHolders:
    """Count what lies on `devices`, which default to those of `memory_usage`."""
    devices = memory_usage().devices if devices is None else devices
    labels = {device.uuid: device.label for device in devices}
    pools = [pool for pool in read_pools() if pool.device in labels]
    time, arrays, opaque = Budget(budget), arrays_on(labels), never_entered(roots.opaque)

    walker = Walker(arrays, time, opaque)
    variables = searches_of(roots.variables.items(), walker)
    run(variables, walker, 0.9)
    taken = opaque | walker.owners.keys()

    last = Search(leftovers.LAST, None, roots.errors)
    earlier = Search(leftovers.EARLIER, None, leftovers.ended_calls() or [] if roots.errors else [])
    left = [Search(leftovers.OUTPUTS, None, roots.outputs), last, earlier]
    left_walker = Walker(arrays, time, taken)
    run(left, left_walker, 0.8)
    sharing_complete = walk_shared(variables, walker, arrays, time, opaque)

    modules = _Modules(arrays, time, taken | set(map(id, roots.errors)))
    # On the host there is no telling what is untraced, as NumPy and PyTorch keep no pool there.
    unsure = CPU in labels or any(search.size for search in left) or _any_untraced(pools, arrays)
    if roots.modules and unsure:
        modules.search(roots)
    if roots.errors:
        earlier.direct.pending += Walk(modules.frames).pending
        run([earlier], left_walker, 0.8)

    tally = Tally(arrays, variables, modules.searches, left)
    holders = [
        holder
        for search in (*variables, *modules.searches, *left)
        if search.direct.storages or search.graphs.storages
        if (holder := tally.holder(search, labels)).size >= (MIB if holder.in_module else 1)
        or (holder.shared and not holder.leftover and not holder.in_module)
    ]
    names = {block: search.name for block, search in tally.owners.items()}
    dropped = {block for block, search in tally.owners.items() if search.type is None}
    forecast = Forecast(tally.blocks, names, dropped)
    for pool in pools:
        forecast.add(pool, max(budget, BUDGET_S) * _BLOCKS_PER_S)
    unfinished = [search.name for search in (*variables, *left) if not search.complete]
    # A variable may yet hold what seems to be left over.
    doubt = dropped and not all(search.complete for search in variables)
    if not modules.complete and forecast.elsewhere >= MIB:
        unfinished.append(MODULES)
    return MemoryHolders(
        largest_first(holders),
        cached=sum(device.cached or 0 for device in devices),
        elsewhere=forecast.elsewhere,
        unfinished=tuple(unfinished),
        stuck=forecast.stuck,
        pins=forecast.pins,
        certain=forecast.certain and not doubt,
        sharing_complete=sharing_complete,
        failures=tuple(arrays.failures.items()),
    )
