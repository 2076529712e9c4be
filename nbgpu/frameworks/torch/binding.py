"""Capping PyTorch's pool, and setting its device."""

import re
from collections.abc import Sequence

from nbgpu.frameworks.binding import Bindable, Cap

_FRACTION = "per_process_memory_fraction"
_READS_FRACTION = (2, 10)  # older releases refuse to start on an option they do not know


def _installed_version() -> tuple[int, ...]:
    import importlib.metadata  # slow to import, and needed only with a limit

    found = next(iter(importlib.metadata.distributions(name="torch")), None)
    return tuple(map(int, re.findall(r"\d+", found.version)[:2])) if found else ()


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
        by_variable = cap.fraction and _installed_version() >= _READS_FRACTION
        if by_variable:
            cap.variables[name] = f"{options},{_FRACTION}:{cap.fraction}".lstrip(",")
        if self._set_limit(cap.ordinals, cap.size) or by_variable:
            return None
        return "import it, then run this line again"

    def lift_cap(self, ordinals: Sequence[int]) -> None:
        self._set_limit(ordinals, None)

    def _set_limit(self, ordinals: Sequence[int], size: int | None) -> bool:
        torch = self.library
        if torch is None or not torch.version.cuda:
            return False
        if not size and not torch.cuda.is_initialized():
            self._pending_caps.clear()
        else:
            self._pending_caps.update(dict.fromkeys(ordinals, size))
            torch.cuda._lazy_call(self._apply_caps)  # now if started, else when it starts
        return True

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
