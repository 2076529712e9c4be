"""Capping PyTorch's pool, and setting its device."""

import re
import sys
from collections.abc import Callable, Sequence

from nbgpu.frameworks.binding import Bindable, Cap

_FRACTION = "per_process_memory_fraction"
_READS_FRACTION = (2, 10)  # older releases refuse to start on an option they do not know


def _installed_version() -> tuple[int, ...]:
    import importlib.metadata  # slow to import, and needed only with a limit

    found = next(iter(importlib.metadata.distributions(name="torch")), None)
    return tuple(map(int, re.findall(r"\d+", found.version)[:2])) if found else ()


class _ImportWatcher:
    """A finder that finds nothing. It calls back once PyTorch's import has got past torch.cuda."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def find_spec(self, *_: object) -> None:
        if "cuda" in getattr(sys.modules.get("torch"), "__dict__", ()):
            _stop_watching()
            self._callback()


def _stop_watching() -> None:
    # A new list, because the import system may be going through the old one.
    sys.meta_path = [each for each in sys.meta_path if not isinstance(each, _ImportWatcher)]


class TorchBinding(Bindable):
    def __init__(self) -> None:
        self._pending_caps: dict[int, int | None] = {}  # by ordinal; None lifts a cap

    def cap(self, cap: Cap) -> str | None:
        name = "PYTORCH_CUDA_ALLOC_CONF"
        if name not in cap.env and "PYTORCH_ALLOC_CONF" in cap.env:
            name = "PYTORCH_ALLOC_CONF"
        options = cap.env.get(name, "")
        if _FRACTION in options:
            return f"your own {name} stands"
        version = _installed_version()
        if cap.fraction and version >= _READS_FRACTION:
            cap.variables[name] = f"{options},{_FRACTION}:{cap.fraction}".lstrip(",")
        elif cap.for_command:
            return "before 2.10 only the program itself can do that, with `nbgpu.bind(limit=...)`"
        self._pending_caps.update(dict.fromkeys(cap.ordinals, cap.size))
        if self.library:
            self._apply_when_started()
        elif version and name not in cap.variables:
            sys.meta_path.insert(0, _ImportWatcher(self._apply_when_started))
        return None

    def lift_cap(self, ordinals: Sequence[int]) -> None:
        _stop_watching()
        self._pending_caps.clear()
        if self.library and self.library.cuda.is_initialized():
            self._pending_caps.update(dict.fromkeys(ordinals))
            self._apply_when_started()

    def _apply_when_started(self) -> None:
        self.library.cuda._lazy_call(self._apply_caps)  # at once if it has started

    def _apply_caps(self) -> None:
        cuda = self.library.cuda
        while self._pending_caps:
            ordinal, size = self._pending_caps.popitem()
            if ordinal < cuda.device_count():
                total = cuda.get_device_properties(ordinal).total_memory
                cuda.set_per_process_memory_fraction(min(1.0, (size or total) / total), ordinal)

    def forget_devices(self) -> None:
        # Up to 2.3 the count is cached even before CUDA starts.
        getattr(self.library.cuda.device_count, "cache_clear", lambda: None)()

    def switch(self, ordinal: int) -> bool:
        if not self.library.version.cuda:
            return False
        self.library.cuda.set_device(ordinal)
        return True
