"""Names the modules that a run calls, as their model names them."""

import re
import weakref
from types import FrameType
from typing import Any

from nbgpu.record.stacks import drop_copied_locals

_CALLERS_SEARCHED = 3
_INDEX = re.compile(r"(?<![^.])\d+(?=\.|$)")


def in_any_block(name: str) -> str:
    """Return the name that repeated blocks share, as `blocks.*.up`. Only one index is folded."""
    return _INDEX.sub("*", name, count=1)


class Layers:
    def __init__(self) -> None:
        self.types: dict[str, str] = {}  # by name
        self.models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}

    def _known(self, module: object) -> str | None:
        reference, name = self._names.get(id(module), (None, None))
        return name if reference and reference() is module else None

    def name(self, frame: FrameType, *, outermost: bool) -> str | None:
        """Name the module of a MODULE frame. One that belongs to no model has no name."""
        module = frame.f_locals["self"]
        if outermost and not self._known(module):
            self._add(self._owner(frame, module))
        return self._known(module)

    def _owner(self, frame: Any, module: Any) -> Any:
        """Return the model whose method, such as `training_step`, calls this part of it."""
        base = frame.f_globals["Module"]
        for _ in range(_CALLERS_SEARCHED):
            frame = frame and frame.f_back
            if frame and frame.f_code.co_varnames[:1] == ("self",):
                owner = frame.f_locals.get("self")
                drop_copied_locals(frame)
                parts = base.modules(owner) if issubclass(type(owner), base) else ()
                if any(each is module for each in parts):
                    module = owner
        return module

    def _add(self, model: Any) -> None:
        title = kind = type(model).__name__
        number = 1
        while title in self.types:
            title = f"{kind}#{(number := number + 1)}"
        parts = list(model.named_modules())
        prefix = f"{title}." if any(name in self.types for name, _ in parts) else ""
        for name, part in parts:
            name = prefix + name if name else title
            self._names[id(part)], self.types[name] = (weakref.ref(part), name), type(part).__name__
        self.models[id(model)] = model
