"""Finds which elements of one input each output value of a graph can depend on, at any point.

This is abstract interpretation over intervals (Cousot and Cousot 1977), as numerical trials would miss a
dependence that a switch enables elsewhere. Each value has the interval [low, high] of the flat indices
that it may read. It is encoded on an extra last axis as the bounds (high + 1, size - low), so that (0, 0)
is the empty interval, and the union of intervals is the elementwise maximum.

A rule returns bounds that broadcast to its node's outputs, or raises NotImplementedError.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import (
    Alloc,
    Choose,
    ExtractDiag,
    Join,
    MakeVector,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import Dot, NonZeroDimsCAReduce
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    indices_from_subtensor,
)

from vbrefine.arrays import Array
from vbrefine_pymc.backends.numpy_indexing_rules import SCATTER_PROPS
from vbrefine_pymc.backends.numpy_rules import REDUCTION_PROPS, make_batched_step
from vbrefine_pymc.graph.interpreter import get_known_value, interpret_graph
from vbrefine_pymc.graph.rule_table import RuleTable, executes_like


class Operands(NamedTuple):
    """What a rule knows about a node's inputs, with one entry for each."""

    values: list[Any]  # at one point
    bounds: list[Array]  # each of shape (*value.shape, 2)
    is_varying: list[bool]  # whether the value can differ between points


class ElementRanges(NamedTuple):
    """The first and last flat index that each flattened value may read. If it reads none, low > high."""

    lows: Array
    highs: Array


type Rule = Callable[[Any, Apply, Operands], Any]

EMPTY_BOUNDS = np.zeros(2, np.int32)
_RULES: RuleTable[Rule] = RuleTable("dependence rule")


def find_element_ranges(
    outputs: Sequence[Variable], point: dict[Variable, Array], data: dict[Variable, Array], latent: Variable
) -> list[ElementRanges] | None:
    """Return the elements of `latent` that each output reads, or None if the graph cannot be analysed.

    Args:
        point: A value for each input that varies, including `latent`.
        data: The value of each other input.
    """
    values, size = point | data, point[latent].size
    indices = np.arange(size, dtype=np.int32).reshape(point[latent].shape)
    bounds = {latent: np.stack([indices + 1, size - indices], axis=-1)}
    try:
        with np.errstate(all="ignore"):
            interpret_graph(outputs, values)
        _propagate_bounds(outputs, values, bounds, set(point))
    except NotImplementedError, AssertionError, IndexError, ValueError:  # no rule, or an op raises at `point`
        return None
    by_output = (_broadcast_bounds(output, values, bounds).reshape(-1, 2).T for output in outputs)
    return [ElementRanges(size - reflected_lower, upper - 1) for upper, reflected_lower in by_output]


def _propagate_bounds(
    outputs: Sequence[Variable],
    values: dict[Variable, Any],
    bounds: dict[Variable, Array],
    varying: set[Variable],
) -> None:
    """Extend `bounds` and `varying` from the inputs to every variable that depends on them."""
    for node in toposort(outputs):
        is_varying = [operand in varying for operand in node.inputs]
        if type(node.op) in (Shape, Shape_i) or not any(is_varying):
            continue
        varying.update(node.outputs)
        if any(operand in bounds for operand in node.inputs):
            operands = Operands(
                [get_known_value(operand, values) for operand in node.inputs],
                [_broadcast_bounds(operand, values, bounds) for operand in node.inputs],
                is_varying,
            )
            result = _RULES.get_rule(node.op)(node.op, node, operands)
            by_output = result if isinstance(result, list) else [result] * len(node.outputs)
            bounds.update(zip(node.outputs, by_output, strict=True))


def _broadcast_bounds(
    variable: Variable, values: dict[Variable, Any], bounds: dict[Variable, Array]
) -> Array:
    shape = np.shape(get_known_value(variable, values))
    return np.broadcast_to(bounds.get(variable, EMPTY_BOUNDS), (*shape, 2))


def _merge_axes(bounds: Any, axes: Any, keepdims: bool = True) -> Array:
    """Return the union of the intervals along `axes`, or along all of the value's axes if that is None."""
    axes = tuple(range(bounds.ndim - 1)) if axes is None else axes
    return bounds.max(axes, keepdims=keepdims, initial=0)


@_RULES.register(Elemwise, props=("scalar_op", "inplace_pattern"))
def _propagate_elementwise(op: Any, node: Apply, operands: Operands) -> Any:
    return reduce(np.maximum, operands.bounds)


@_RULES.register(CAReduce, NonZeroDimsCAReduce, props=(*REDUCTION_PROPS, "initial"))
def _propagate_reduction(op: Any, node: Apply, operands: Operands) -> Any:
    return _merge_axes(operands.bounds[0], op.axis, keepdims=False)


@_RULES.register(CumOp, props=("axis", "mode"))
def _propagate_accumulation(op: Any, node: Apply, operands: Operands) -> Any:
    return np.maximum.accumulate(operands.bounds[0], op.axis)


@_RULES.register(Dot)
def _propagate_dot(op: Any, node: Apply, operands: Operands) -> Any:
    left, right = operands.bounds
    return np.maximum(_merge_axes(left, -2), _merge_axes(right, -3))


@_RULES.register(Blockwise, props=("core_op", "signature"))
def _propagate_blockwise(op: Any, node: Apply, operands: Operands) -> Any:
    if executes_like(type(op.core_op), Dot):
        return _propagate_dot(op.core_op, node, operands)
    batch_ndim = op.batch_ndim(node)
    by_input = (
        _merge_axes(bounds, tuple(range(batch_ndim, bounds.ndim - 1)), keepdims=False)
        for bounds in operands.bounds
    )
    by_block = reduce(np.maximum, by_input)
    return [np.expand_dims(by_block, tuple(range(batch_ndim, output.ndim))) for output in node.outputs]


# `batched` checks the properties of these ops.
@_RULES.register(Alloc, DimShuffle, ExtractDiag, Reshape, Split, SpecifyShape, props=None)
@_RULES.register(DeepCopyOp, TypeCastingOp, ScalarFromTensor, TensorFromScalar, props=None)
def _propagate_rearrangement(op: Any, node: Apply, operands: Operands) -> Any:
    """Apply the op's NumPy rule to the two bounds, as if they were a batch of two points."""
    inputs = [operands.bounds[0], *(np.asarray(value)[..., None] for value in operands.values[1:])]
    return make_batched_step(op, node, inputs, operands.is_varying)(*inputs)


@_RULES.register(MakeVector, props=("dtype",))
def _propagate_make_vector(op: Any, node: Apply, operands: Operands) -> Any:
    return np.array(operands.bounds)


@_RULES.register(Join, props=("axis",))
def _propagate_join(op: Any, node: Apply, operands: Operands) -> Any:
    return np.concatenate(operands.bounds, op.axis)


@_RULES.register(Repeat, props=("axis",))
def _propagate_repeat(op: Any, node: Apply, operands: Operands) -> Any:
    if operands.is_varying[1]:
        raise NotImplementedError(f"{op} has counts that vary from point to point")
    return operands.bounds[0].repeat(operands.values[1], op.axis)


@_RULES.register(Choose, props=("mode",))  # any choice may be selected, in every mode
def _propagate_choose(op: Any, node: Apply, operands: Operands) -> Any:
    selector, choices = operands.bounds
    return np.maximum(selector, _merge_axes(choices, 0, keepdims=False))


@_RULES.register(Subtensor, AdvancedSubtensor, props=("idx_list",))
def _propagate_gather(op: Any, node: Apply, operands: Operands) -> Any:
    index, varying_axes, index_bounds = _resolve_index(op, operands, first_index_input=1)
    return np.maximum(_merge_axes(operands.bounds[0], varying_axes)[index], index_bounds)


@_RULES.register(IncSubtensor, AdvancedIncSubtensor, props=SCATTER_PROPS)
def _propagate_scatter(op: Any, node: Apply, operands: Operands) -> Any:
    index, varying_axes, index_bounds = _resolve_index(op, operands, first_index_input=2)
    destination, updates = operands.bounds[:2]
    written = np.zeros_like(_merge_axes(destination, varying_axes))
    np.maximum.at(written, index, np.maximum(updates, index_bounds))
    return np.maximum(destination, written)


def _resolve_index(op: Any, operands: Operands, first_index_input: int) -> tuple[Any, tuple[int, ...], Array]:
    """A varying index could select any position on its axis, so the caller merges that axis to length one.

    Returns:
        The NumPy index into the merged array, the axes to merge, and the bounds of the index inputs, which
        broadcast against the indexed result.
    """
    values, bounds = operands.values[first_index_input:], operands.bounds[first_index_input:]
    is_varying = operands.is_varying[first_index_input:]
    if not any(is_varying):
        return indices_from_subtensor(values, op.idx_list), (), EMPTY_BOUNDS
    input_by_axis = {axis: entry for axis, entry in enumerate(op.idx_list) if isinstance(entry, int)}
    varying_axes = tuple(axis for axis, entry in input_by_axis.items() if is_varying[entry])
    if len(varying_axes) < sum(is_varying) or any(np.asarray(value).dtype == bool for value in values):
        raise NotImplementedError(f"{op} has a slice or a mask that varies from point to point")
    pairs = zip(values, is_varying, strict=True)
    merged_values = [np.zeros_like(value) if varies else value for value, varies in pairs]
    # NumPy leaves the index arrays' axes in position if they are adjacent, and otherwise puts them first.
    are_adjacent = max(input_by_axis) - min(input_by_axis) < len(input_by_axis)
    leading_count = min(input_by_axis) if are_adjacent else 0
    trailing_count = operands.bounds[0].ndim - 1 - len(input_by_axis) - leading_count
    index_bounds = reduce(np.maximum, (bounds[entry] for entry in input_by_axis.values()))
    index_bounds = index_bounds.reshape(*index_bounds.shape[:-1], *(1,) * trailing_count, 2)
    return indices_from_subtensor(merged_values, op.idx_list), varying_axes, index_bounds
