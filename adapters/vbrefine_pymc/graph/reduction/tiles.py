"""An op that sums a function over tiles of rows, so that its intermediate arrays stay in the CPU cache."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.basic import Constant

from vbrefine.arrays import Array
from vbrefine_pymc.graph.gradients import build_gradients
from vbrefine_pymc.graph.inner_graphs import apply_op, uses_op
from vbrefine_pymc.graph.interpreter import make_graph_function
from vbrefine_pymc.graph.rewriting import copy_node, find_dependents, iterate_nodes, rebuild_graph

ALIGNMENT = 64  # bytes; JAX on the CPU uses an array with this alignment without copying it


class TiledSum(Op):
    """Maps shared inputs, and data whose first axis enumerates the tiles, to sums over the tiles.

    Attributes:
        shared_inputs: The inner inputs that are the same for every tile. They come first.
        tile_inputs: The inner inputs for one tile of each data array.
        summands: The inner outputs: a scalar, and after `add_tile_gradients` its gradients.
        gradient_indices: Those of the shared inputs that need a gradient.
    """

    def __init__(
        self,
        shared_inputs: Sequence[Variable],
        tile_inputs: Sequence[Variable],
        summands: Sequence[Variable],
        gradient_indices: Sequence[int],
    ) -> None:
        self.shared_inputs, self.tile_inputs = list(shared_inputs), list(tile_inputs)
        self.summands, self.gradient_indices = list(summands), list(gradient_indices)

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [summand.type() for summand in self.summands])

    def perform(self, node: Apply, inputs: Sequence[Array], output_storage: list[list[Any]]) -> None:
        for storage, total in zip(output_storage, self.sum_tiles(self._function, inputs), strict=True):
            storage[0] = np.asarray(total)

    def sum_tiles(self, function: Callable[..., Sequence[Array]], inputs: Sequence[Array]) -> list[Array]:
        """Return the sums of the outputs of `function`, which computes the summands, in the tiles' order."""
        shared = inputs[: len(self.shared_inputs)]
        totals: list[Any] = [0.0] * len(self.summands)
        for tile in zip(*inputs[len(shared) :], strict=True):
            totals = [
                total + summand for total, summand in zip(totals, function(*shared, *tile), strict=True)
            ]
        return totals

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        others = [False] * (len(self.summands) - 1)
        return [[index in self.gradient_indices, *others] for index in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Any) -> list[Any]:
        gradients = dict(zip(self.gradient_indices, outputs[1:], strict=True))
        return [
            cotangents[0] * gradients[index] if index in gradients else disconnected_type()
            for index in range(len(inputs))
        ]

    @cached_property
    def _function(self) -> Callable[..., Sequence[Array]]:
        inputs = [*self.shared_inputs, *self.tile_inputs]
        return make_graph_function(inputs, self.summands, advance_generators=False)


def build_tiled_sum(
    summand: Variable, tiles: Mapping[Variable, Variable], is_varying: Callable[[Variable], bool]
) -> Variable:
    """Return the sum of `summand` over the tiles. `tiles` maps its data inputs to the data of all tiles."""
    dependents = find_dependents([summand], tiles)
    operands = (x for node in iterate_nodes([summand]) if node.outputs[0] in dependents for x in node.inputs)
    shared = {x: x.type() for x in operands if x not in dependents and not isinstance(x, Constant)}
    gradient_indices = [index for index, x in enumerate(shared) if "float" in x.dtype and is_varying(x)]
    op = TiledSum(list(shared.values()), list(tiles), rebuild_graph([summand], shared), gradient_indices)
    return apply_op(op, [*shared, *tiles.values()])[0]


def add_tile_gradients(outputs: Sequence[Variable], guarded: bool) -> Sequence[Variable]:
    """Make each `TiledSum` compute its gradients in the same pass. `build_gradients` takes `guarded`."""

    def extend_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
        op = node.op
        if not isinstance(op, TiledSum):
            return copy_node(node, inputs)
        (summand,), variables = op.summands, [op.shared_inputs[index] for index in op.gradient_indices]
        summands = [summand, *build_gradients(summand, variables, guarded)]
        return apply_op(TiledSum(op.shared_inputs, op.tile_inputs, summands, op.gradient_indices), inputs)[:1]

    return rebuild_graph(outputs, transform=extend_node) if uses_op(outputs, TiledSum) else outputs


def gather_tiles(values: Array, rows: Array, axis: int) -> Array:
    """Return the tiles of `values` along `axis`. `rows` has shape (tile count, rows per tile)."""
    shape = (len(rows), *values.shape[:axis], rows.shape[1], *values.shape[axis + 1 :])
    byte_count = int(np.prod(shape)) * values.itemsize
    buffer = np.empty(byte_count + ALIGNMENT, np.uint8)
    offset = -buffer.ctypes.data % ALIGNMENT
    tiles = buffer[offset : offset + byte_count].view(values.dtype).reshape(shape)
    for tile, indices in zip(tiles, rows, strict=True):
        tile[...] = values[(*[slice(None)] * axis, indices)]
    return tiles
