"""Unwraps Elemwise and Blockwise, and searches and replaces the inner graphs of Scan and OpFromGraph."""

from collections.abc import Callable, Iterable
from typing import Any

from pytensor.graph import Apply, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise

from vbrefine_pymc.compat import can_replace_inner_graph, copy_inner_graph, replace_inner_graph

# Maps an inner graph's inputs and outputs to new ones.
type GraphTransform = Callable[[list[Variable], list[Variable]], tuple[list[Variable], list[Variable]]]
type OpTypes = type | tuple[type, ...]


def get_core_op(op: Any) -> Any:
    return op.core_op if isinstance(op, Blockwise) else op


def unwrap_op(op: Any) -> Any:
    """Return the op that `op` applies to each element or block, or else `op` itself."""
    return getattr(op, "scalar_op", getattr(op, "core_op", op))


def has_inner_graph(op: Any) -> bool:
    """Return whether `transform_inner_graph` applies to `op`."""
    return can_replace_inner_graph(get_core_op(op))


def contains_op(op: Any, op_types: OpTypes) -> bool:
    """Return whether `op`, or any op nested in it, is an instance of `op_types`."""
    op = get_core_op(op)
    return isinstance(op, op_types) or (isinstance(op, HasInnerGraph) and uses_op(op.inner_outputs, op_types))


def uses_op(outputs: Iterable[Variable], op_types: OpTypes) -> bool:
    """Return whether the graph of `outputs`, inner graphs included, has an instance of `op_types`."""
    return any(contains_op(node.op, op_types) for node in toposort(outputs))


def transform_inner_graph(op: Any, transform: GraphTransform) -> Any:
    """Return a copy of `op` with a transformed inner graph, whose dtypes may differ."""
    if isinstance(op, Blockwise):
        return Blockwise(transform_inner_graph(op.core_op, transform), signature=op.signature)
    return replace_inner_graph(op, *transform(*copy_inner_graph(op)))


def apply_op(op: Any, inputs: list[Variable]) -> list[Variable]:
    """Return the outputs of `op(*inputs)`. `SymbolicOp.__call__` would rebuild the original inner graph."""
    node: Apply = op.make_node(*inputs)
    return node.outputs
