"""The environment variables that binding sets, and what they were before."""

import os
from collections.abc import Mapping

_originals: dict[str, str | None] = {}


def inherited() -> dict[str, str]:
    """Return the environment as it would be without a binding."""
    return {
        name: value for name, value in (dict(os.environ) | _originals).items() if value is not None
    }


def apply(variables: Mapping[str, str]) -> None:
    """Make these the only changes to the inherited environment."""
    for name in _originals.keys() - variables.keys():
        original = _originals.pop(name)
        if original is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = original
    for name, value in variables.items():
        _originals.setdefault(name, os.environ.get(name))
        os.environ[name] = value


def adopt() -> None:
    """Treat the environment as it stands as the inherited one."""
    _originals.clear()
