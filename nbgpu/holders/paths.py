"""The expression that leads from the user's variables to some allocations."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import chain

from nbgpu.frameworks.heap import collector_paused
from nbgpu.holders.objects import is_a
from nbgpu.holders.parts import MOST_LEVELS, children
from nbgpu.holders.roots import module_globals
from nbgpu.holders.tally import run, searches_of
from nbgpu.holders.walk import Arrays, Budget, Walker, never_entered

# These lead to whatever a notebook has displayed, so the user's own names come first.
_SHELLS = re.compile(r"_.*|Out|get_ipython|exit|quit")


@collector_paused()
def path_to(
    addresses: Collection[int], device: str, namespace: Mapping[str, object], budget: float = 0.3
) -> str | None:
    """Return the innermost name, such as `net.kept`, that holds most of these allocations."""
    arrays, time, opaque = Arrays([device]), Budget(budget), never_entered([namespace])
    variables = sorted(namespace.items(), key=lambda item: bool(_SHELLS.fullmatch(str(item[0]))))
    own = module_globals(only_own=True)
    in_modules = ((f"{module}.{k}", v) for module, names in own for k, v in names.items())
    named: Iterable[tuple[str, object]] = chain(variables, in_modules)
    path, wanted, in_list = None, set(addresses), False
    for _ in range(MOST_LEVELS):
        walker = Walker(arrays, time, opaque)
        searches = searches_of(named, walker)
        run(searches, walker, 0.6)
        held = {s: wanted.intersection(each.key for each in s.storages) for s in searches}
        best = max(held, key=lambda search: len(held[search]), default=None)
        # A list that grows is the leak, and not the item that happens to be looked for.
        if best is None or in_list or len(held[best]) <= len(wanted) / 2:
            break
        path, wanted = best.name, held[best]
        opaque.add(id(best.root))
        named = children(best.name, best.root)
        in_list = is_a(best.root, list) and len(wanted) == 1
    return path
