"""Where a search starts: variables, cached outputs, errors, and the globals of modules."""

import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

from nbgpu.holders.objects import class_namespace, is_a, module_name, module_namespace

_STANDARD = sysconfig.get_path("stdlib")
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


def _is_own(name: str, space: Mapping[str, object]) -> bool:
    file = space.get("__file__")
    if type(file) is not str or name.partition(".")[0] == "nbgpu":
        return False
    return not file.startswith(_STANDARD) and "-packages" not in file


def _modules() -> dict[str, dict[str, object]]:
    modules = {name: each for name, each in sys.modules.copy().items() if is_a(each, ModuleType)}
    # The user's own namespace has other names too, such as multiprocessing's __mp_main__.
    main = modules.get("__main__")
    return {
        name: module_namespace(module)
        for name, module in modules.items()
        if type(name) is str and module is not main
    }


def _globals(module: str, space: Mapping[str, object]) -> dict[str, object]:
    """Return a module's globals, and the attributes of the classes that it defines."""
    found = dict(space)
    for key, value in list(found.items()):
        if is_a(value, type) and module_name(value) == module:
            found.update((f"{key}.{k}", v) for k, v in list(class_namespace(value).items()))
    return found


def own_globals() -> Iterator[tuple[str, object]]:
    """Yield the globals of the user's own modules, by their full names."""
    for module, space in _modules().items():
        if _is_own(module, space):
            yield from ((f"{module}.{k}", v) for k, v in _globals(module, space).items())


def module_globals() -> Iterator[tuple[str, dict[str, object]]]:
    """Time may run out, so the likeliest come first: known registries, then the user's modules."""
    spaces = _modules()
    for name in sorted(spaces, key=lambda n: (n not in REGISTRIES, not _is_own(n, spaces[n]))):
        yield name, _globals(name, spaces[name])
