"""`nbgpu demo`: the cells of a first notebook, run by a real IPython shell in the terminal."""

import textwrap
from collections.abc import Iterator
from importlib.util import find_spec

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbgpu.hardware import claim

_ON_DEVICE = """\
from nbgpu import kernels
x = kernels.zeros((4096, 4096))  # 64 MiB on the device
kernels.spin(0)                  # the first call compiles"""
_ON_HOST = """\
import numpy as np
x = np.ones((4096, 4096), np.float32)  # 64 MiB on the host"""


def _cells() -> Iterator[str]:
    """Yield each cell after the one before has run, since the later ones depend on the binding."""
    yield from ("%load_ext nbgpu", "%gpu auto")
    compiler = "cupy" if claim.bound() else "ziglang"
    if find_spec(compiler):
        yield from (_ON_DEVICE, "%gpumem --once")
        yield "%%gputime -v t\nkernels.spin(0.2)  # queues 200 ms of work and returns at once"
    else:
        yield from (_ON_HOST, "%gpumem --once")
        yield f"%%gputime -v t\ny = np.sort(x)  # host work, since {compiler} is not installed"


def run() -> int:
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    for number, cell in enumerate(_cells(), start=1):
        prompt = f"In [{number}]: "
        print(f"\n{prompt}{textwrap.indent(cell, ' ' * len(prompt)).lstrip()}", flush=True)
        if not shell.run_cell(cell, store_history=True).success:
            return 1
    return 0
