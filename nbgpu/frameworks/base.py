"""An array library's adapter. It subclasses the protocol of each job that the library can do."""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

CPU = "cpu"  # stands where a GPU's UUID would

Exhausted = Literal["device", "host"]


class Framework:
    """No method imports the library, starts CUDA or creates a context, unless it says so."""

    name: ClassVar[str]  # as people write it
    module: ClassVar[str]

    @property
    def library(self) -> Any:
        """The library's module, or None until it is imported."""
        return sys.modules.get(self.module)

    # Checking the installation, in a child process

    def private_names(self) -> Sequence[str]:
        """Return the undocumented names that this adapter needs, as "module:attribute"."""
        return ()

    def use_gpu(self) -> object:
        """Start the library on a GPU and return an array there, or raise with the reason."""
        raise NotImplementedError

    def ran_out(self, error: BaseException) -> Exhausted | None:
        """Return where memory ran out, if the error is this library's way of saying so."""
        return None


def is_from(error: BaseException, *packages: str, named: str = "") -> bool:
    """Return whether a package defines the error's class or a base, with this name if given."""
    return any(
        kind.__module__.partition(".")[0] in packages and named in ("", kind.__name__)
        for kind in type(error).__mro__
    )
