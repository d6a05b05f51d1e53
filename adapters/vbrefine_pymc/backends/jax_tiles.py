"""Adapts the graph of one tile, and the batch size, to the code that XLA generates for the CPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.math import Dot

from vbrefine_pymc.graph.reduction.tiles import TiledSum
from vbrefine_pymc.graph.rewriting import copy_node, find_dependents, rebuild_graph


class TileConfig(NamedTuple):
    """The values are empirical."""

    # Columns from which a tile's time is mostly that of its matrix products.
    min_wide_column_count: int = 10
    # Elements of such matrices from which wide chunks of points save more than their compilation takes.
    min_wide_chunk_size: int = 4_000_000


CONFIG = TileConfig()


def prefers_wide_chunks(outputs: Sequence[Variable]) -> bool:
    """Return whether the graph multiplies by enough tiled data for `JaxBatches` to use `wide_chunks`."""
    nodes = (node for node in toposort(outputs) if isinstance(node.op, TiledSum))
    size = sum(node.inputs[-1].type.shape[0] * _count_wide_elements(node.op) for node in nodes)
    return size >= CONFIG.min_wide_chunk_size


def tune_summands(op: TiledSum, summands: Sequence[Variable]) -> list[Variable]:
    """Return an equal graph of the inner inputs of `op`, whose elementwise loops XLA can vectorise."""
    dependents, is_wide = find_dependents(summands, op.shared_inputs), _count_wide_elements(op) > 0

    def tune_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
        if type(node.op) is Dot and not is_wide and [x in dependents for x in node.inputs] == [False, True]:
            # `jax.vmap` now puts the batch first, as it does in elementwise ops, which need no transposition.
            return [pt.dot(inputs[1].T, inputs[0].T).T]
        return copy_node(node, inputs)

    return rebuild_graph(summands, transform=tune_node)


def _count_wide_elements(op: TiledSum) -> int:
    shapes = (tile.type.shape for tile in op.tile_inputs if tile.ndim == 2)
    return sum(math.prod(shape) for shape in shapes if min(shape) >= CONFIG.min_wide_column_count)
