"""Layers in a table, where repeated blocks share a row."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from nbgpu.record.layers import in_any_block
from nbgpu.report.blocks import Cell, Code

if TYPE_CHECKING:
    from nbgpu.analysis.parts import LayerMemory
    from nbgpu.analysis.tables import Layer

L = TypeVar("L", "Layer", "LayerMemory")


def folded(layers: Iterable[L]) -> Iterator[tuple[list[L], list[Cell]]]:
    """Yield the layers of each row, and its cells for their type and their name."""
    groups = defaultdict(list)
    for layer in layers:
        groups[in_any_block(layer.name), layer.type].append(layer)
    for (name, kind), group in groups.items():
        if len(group) > 1:
            yield group, [f"{len(group)} × {kind}", Code(name)]
        else:
            yield group, [kind, Code(group[0].name)]
