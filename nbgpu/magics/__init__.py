"""The IPython skin: parse a line, call a function, display its result."""

from typing import Any

from nbgpu.magics.base import Magic
from nbgpu.magics.gpu import GpuMagic
from nbgpu.magics.gpumem import GpuMemMagic
from nbgpu.magics.gputime import GpuTimeMagic


def load(shell: Any) -> None:
    unload(shell)
    for magic in (GpuMagic, GpuMemMagic, GpuTimeMagic):
        magic(shell).attach()


def unload(shell: Any) -> None:
    for magic in list(shell.magics_manager.registry.values()):
        if isinstance(magic, Magic):
            magic.detach()
