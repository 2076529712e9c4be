"""Where a search starts: variables, cached outputs, errors, and the globals of modules."""

import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

from nbgpu.holders.objects import class_namespace, is_a, module_name, module_namespace

# Libraries that keep whatever they made until it is closed, and how to close it.
REGISTRIES = {
    "ipywidgets.widgets.widget": "A widget and its callbacks live until you call its `close()`.",
    "matplotlib._pylab_helpers": "A figure lives until `plt.close()`.",
}


@dataclass(frozen=True)
class Roots:
    variables: Mapping[str, object]
    outputs: Sequence[object] = ()
    errors: Sequence[BaseException] = ()
    opaque: Collection[object] = ()  # what a search must not enter
    modules: bool = False  # whether to search the imported modules too


def module_globals(roots: Roots) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield each module's name and globals, with the attributes of the classes that it defines.

    Time may run out, so the likeliest come first: known registries, then the user's own modules.
    """
    library = sysconfig.get_path("stdlib")
    # The user's own namespace has other names too, such as multiprocessing's __mp_main__.
    opaque = set(map(id, roots.opaque))
    spaces = {
        name: module_namespace(module)
        for name, module in list(sys.modules.items())
        if type(name) is str
        and is_a(module, ModuleType)
        and id(module_namespace(module)) not in opaque
    }

    def rank(name: str) -> int:
        file = spaces[name].get("__file__")
        own = type(file) is str and not file.startswith(library) and "-packages" not in file
        return 0 if name in REGISTRIES else 1 if own else 2

    for name in sorted(spaces, key=rank):
        found = dict(spaces[name])
        for key, value in list(found.items()):
            if is_a(value, type) and module_name(value) == name:
                found.update((f"{key}.{k}", v) for k, v in list(class_namespace(value).items()))
        yield name, found
