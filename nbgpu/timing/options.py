"""What every kind of measurement can be asked for, checked before anything runs."""

import math
from dataclasses import dataclass
from typing import Any

from nbgpu.errors import UsageError
from nbgpu.record.source import packages
from nbgpu.units import parse_steps


def amount(value: Any, what: str) -> float:
    """Return a positive, finite number. Scalars of array libraries count as numbers."""
    try:
        number = math.nan if isinstance(value, bool | str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise UsageError(f"{what} must be one number, not this {type(value).__name__}.") from None
    if not 0 < number < math.inf:
        raise UsageError(f"{what} must be a number above 0, not {value!r}.")
    return number


@dataclass
class Options:
    cold: bool = False
    events: bool = False
    bytes: float | None = None
    flops: float | None = None
    name: str | None = None
    trace: bool = False
    steps: Any = None  # a range, once checked
    follow: Any = ()  # names of packages

    def __post_init__(self) -> None:
        if (self.steps is not None or self.follow) and not self.trace:
            raise UsageError("--steps and --follow are for a trace. Add --trace.")
        self.steps, self.follow = parse_steps(self.steps), packages(self.follow)
        if self.bytes is not None:
            self.bytes = amount(self.bytes, "bytes")
        if self.flops is not None:
            self.flops = amount(self.flops, "flops")
        if self.name is not None and not (isinstance(self.name, str) and self.name.strip()):
            raise UsageError(f"A timing's name must be some text, not {self.name!r}.")
