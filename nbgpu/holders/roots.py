"""Where a search starts: variables, cached outputs, errors, and the globals of modules."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from nbgpu.holders.objects import class_namespace, is_a, module_name, module_namespace
from nbgpu.record.stacks import is_users

# Libraries that keep whatever they made until it is closed, and how to close it.
REGISTRIES = {
    "ipywidgets.widgets.widget": "A widget and its callbacks live until you call its `close()`.",
    "matplotlib._pylab_helpers": "A figure lives until `plt.close()`.",
}


@dataclass(frozen=True)
class Roots:
    variables: Mapping[str, object]
    outputs: Sequence[object] = ()
    errors: Sequence[BaseException] = ()  # the latest first
    opaque: Collection[object] = ()  # what a search must not enter
    modules: bool = False  # whether to search the imported modules too, and what nothing reaches


def _modules() -> dict[str, dict[str, object]]:
    modules = {name: each for name, each in sys.modules.copy().items() if is_a(each, ModuleType)}
    # The user's own namespace has other names too, such as multiprocessing's __mp_main__.
    main = modules.get("__main__")
    return {
        name: module_namespace(module)
        for name, module in modules.items()
        if type(name) is str and module is not main
    }


def own_modules() -> set[str]:
    """Return the names of the modules that are not installed, and so are the user's."""
    files = {name: space.get("__file__") for name, space in _modules().items()}
    own = {name for name, file in files.items() if type(file) is str and is_users(file, name)}
    return own | {"__main__"}


def module_globals(*, only_own: bool = False) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield each module's name and globals, with the attributes of the classes that it defines.

    Time may run out, so the likeliest come first: known registries, then the user's own modules.
    """
    spaces, own = _modules(), own_modules()
    names = [name for name in spaces if name in own or name in REGISTRIES or not only_own]
    for name in sorted(names, key=lambda name: (name not in REGISTRIES, name not in own)):
        found: dict[str, Any] = dict(spaces[name])
        for key, value in list(found.items()):
            if is_a(value, type) and module_name(value) == name:
                found.update((f"{key}.{k}", v) for k, v in list(class_namespace(value).items()))
        yield name, found
