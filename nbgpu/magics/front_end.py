"""What a notebook can show and a terminal cannot."""

from typing import Any


def has_front_end(shell: Any) -> bool:
    return getattr(shell, "kernel", None) is not None


def widget_bundle(widget: Any) -> dict[str, Any]:
    """Return the display data that shows a widget, to which a caller adds its own fallback."""
    view = {"model_id": widget.model_id, "version_major": 2, "version_minor": 0}
    return {"application/vnd.jupyter.widget-view+json": view}
