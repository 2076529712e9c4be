"""Reads what a measurement ran with."""

import platform
import sys
from collections.abc import Iterable

from nbgpu import frameworks
from nbgpu.frameworks.timing import Timed
from nbgpu.hardware import host
from nbgpu.result import Setup

_MODULES = ("nbgpu", "numpy", *frameworks.LIBRARIES, "triton", "transformers", "lightning")


def read_setup(gpus: Iterable[str]) -> Setup:
    versions = {"python": platform.python_version()}
    for name in _MODULES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    answers = frameworks.ask(frameworks.loaded(Timed), lambda adapter: adapter.settings())
    settings = {name: str(value) for each in answers.values() for name, value in each.items()}
    return Setup(
        cpu=host.cpu_name(),
        gpus=tuple(gpus),
        versions=tuple(versions.items()),
        settings=tuple(settings.items()),
    )
