"""The devices that this process is bound to. Binding writes it; the layers beside it read it."""

_uuids: tuple[str, ...] | None = None


def bound() -> tuple[str, ...] | None:
    """Return the bound GPUs' UUIDs, default first: empty for the CPU, None when not bound."""
    return _uuids


def record(uuids: tuple[str, ...] | None) -> None:
    global _uuids
    _uuids = uuids
