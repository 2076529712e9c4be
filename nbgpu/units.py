"""Counts, sizes, durations and names, as people type and read them."""

import math
import operator
import re
import sys
from collections.abc import Iterable
from typing import Any

from nbgpu.errors import UsageError

UNKNOWN = "unknown"
MIB = 1 << 20
GIB = 1 << 30

# GB means GiB, as it does on a card's box and in nvidia-smi.
_BYTES = {"b": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS = {
    name: seconds
    for names, seconds in {
        "us µs": 1e-6,
        "ms": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hour hours": 3600,
    }.items()
    for name in names.split()
}
_QUANTITY = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([^\W\d]*)\s*")


def is_unit(word: str) -> bool:
    return word.lower() in _BYTES or word.lower() in _SECONDS


def _parse(value: str | float, units: dict[str, int] | dict[str, float], hint: str) -> float:
    amount = math.nan
    if isinstance(value, str):
        match = _QUANTITY.fullmatch(value.lower())
        if match and not match[2]:
            raise UsageError(f"{value!r} has no unit. Write {hint}.")
        if match and match[2] in units:
            amount = float(match[1]) * units[match[2]]
    elif hasattr(value, "__float__") and not isinstance(value, bool):
        amount = float(value)
    if not 0 <= amount < math.inf:
        raise UsageError(f"Cannot read {value!r}. Write {hint}.")
    return amount


def parse_count(value: Any, what: str) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise UsageError(f"{what} must be a whole number from 1 up, not {value!r}.")
    if value > sys.maxsize:
        raise UsageError(f"{what} is too large.")
    return operator.index(value)


def parse_steps(value: object) -> range | None:
    """Read "20:25", which is steps 20 to 24, or "20"."""
    steps = value
    if isinstance(value, str) and (found := re.fullmatch(r"\s*(\d+)\s*(?::\s*(\d+)\s*)?", value)):
        steps = range(int(found[1]), int(found[2] or int(found[1]) + 1))
    if steps is None or (
        isinstance(steps, range) and steps and steps.start > 0 and steps.step == 1
    ):
        return steps
    raise UsageError(f"Cannot read {value!r} as steps. They count from 1, and 20:25 is 20 to 24.")


def parse_size(value: str | float) -> int:
    """Return bytes, from a number of bytes or from text with a unit."""
    return int(_parse(value, _BYTES, "a size such as 20GB or 512MB"))


def parse_duration(value: str | float) -> float:
    """Return seconds, from a number of seconds or from text with a unit."""
    return _parse(value, _SECONDS, "a duration such as 90s or 10m")


def format_size(size: float | None) -> str:
    if size is None:
        return UNKNOWN
    for unit, scale in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB), ("KiB", 1 << 10)):
        if abs(size) >= scale * 0.9995:
            amount = size / scale
            return f"{amount:.0f} {unit}" if abs(amount) >= 99.95 else f"{amount:.1f} {unit}"
    return f"{size:.0f} B"


def format_duration(seconds: float | None) -> str:
    """Return three significant digits, or minutes and seconds for long spans."""
    if seconds is None:
        return UNKNOWN
    if seconds >= 99.95:
        minutes, rest = divmod(round(seconds), 60)
        return f"{minutes} min {rest} s" if rest else f"{minutes} min"
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if abs(seconds) >= scale * 0.9995:
            return f"{seconds / scale:.3g} {unit}"
    return "0 s"


def format_age(seconds: float) -> str:
    """Return a duration in the largest unit of which it has at least two."""
    for unit, length in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds // 1:.0f} s"


def plain(text: object, width: int | None = None) -> str:
    """Return one line with no control characters, which a terminal would obey."""
    if not (line := str(text)).isprintable():
        line = "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in line)
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """Return a sentence with the nearest valid spelling, or with all of them if none is near."""
    import difflib

    valid = list(valid)
    nearest = difflib.get_close_matches(word.lower(), valid, n=1, cutoff=0.5)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Choose from {', '.join(valid)}."


def quoted(code: object, width: int | None = None) -> str:
    """Put code in backticks for a sentence, in more of them if it has backticks itself."""
    line = plain(code, width)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"`{line}`" if fence == "`" else f"{fence} {line} {fence}"
