"""Which ops are linear, and the sparse matrix of each on the flattened elements of its inputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector, Split
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    indices_from_subtensor,
)
from scipy import sparse

from vbrefine.arrays import Array
from vbrefine_pymc.graph.inner_graphs import get_core_op
from vbrefine_pymc.graph.interpreter import make_node_function

# Entries of one sparse matrix: 240 MB. A model that needs more is not sparse.
MAX_ENTRY_COUNT = 20_000_000

# Each output element is a copy of one element of the first input or, for `_JOINS`, of any input.
_GATHERS = (Alloc, DimShuffle, ExtractDiag, Repeat, Reshape, Split, Subtensor, AdvancedSubtensor)
_IDENTITIES = (CheckAndRaise, DeepCopyOp, SpecifyAssumptions, SpecifyShape, TypeCastingOp)
_JOINS = (Join, MakeVector)
_SCATTERS = (IncSubtensor, AdvancedIncSubtensor)


def get_scalar_op(node: Apply) -> Any:
    return node.op.scalar_op if isinstance(node.op, Elemwise) else None


def get_read_indices(node: Apply) -> range:
    """Return the indices of the inputs whose values, and not only shapes, the outputs depend on."""
    if isinstance(node.op, Shape | Shape_i):
        return range(0)
    if isinstance(node.op, _IDENTITIES):
        return range(1)
    return range(isinstance(get_scalar_op(node), ps.Second), len(node.inputs))


def get_summand_indices(node: Apply) -> Sequence[int]:
    """Return the inputs in which the node is jointly linear, with a matrix that its other inputs fix."""
    op, scalar_op = node.op, get_scalar_op(node)
    if isinstance(op, _JOINS) or isinstance(scalar_op, ps.Add | ps.Sub | ps.Neg | ps.Identity | ps.Cast):
        return range(len(node.inputs))
    if isinstance(scalar_op, ps.Switch | ps.Second):
        return range(1, len(node.inputs))
    if isinstance(op, _SCATTERS):
        return range(2)
    is_cumulative_sum = isinstance(op, CumOp) and op.mode == "add"
    return range(is_cumulative_sum or isinstance(op, (*_GATHERS, *_IDENTITIES, Sum)))


def get_factor_indices(node: Apply) -> Sequence[int]:
    """Return the inputs in each of which the node is linear while the others are fixed."""
    if isinstance(get_scalar_op(node), ps.Mul) or is_matrix_product(node):
        return range(len(node.inputs))
    if isinstance(get_scalar_op(node), ps.TrueDiv):
        return [0]
    return [1] if isinstance(get_core_op(node.op), SolveBase) else []


def is_matrix_product(node: Apply) -> bool:
    op = get_core_op(node.op)
    # Matched by name, as importing `pytensor.sparse` is slow.
    is_sparse = type(op).__module__.startswith("pytensor.sparse") and type(op).__name__.endswith("Dot")
    return isinstance(op, Dot) or (is_sparse and len(node.inputs) == 2)


def require_sparse(entry_count: float, node: Apply) -> None:
    if entry_count > MAX_ENTRY_COUNT:
        raise NotImplementedError(f"{node.op} needs {entry_count:,.0f} entries, above {MAX_ENTRY_COUNT:,}")


def enumerate_elements(shape: tuple[int, ...]) -> Array:
    return np.arange(math.prod(shape)).reshape(shape)


def build_matrix(rows: Any, columns: Any, shape: tuple[int, int], values: Any = 1.0) -> sparse.csr_array:
    """Return the matrix with these entries, which broadcast together. Zeros are dropped."""
    rows, columns, values = (array.ravel() for array in np.broadcast_arrays(rows, columns, values))
    is_nonzero = values != 0
    return sparse.csr_array(
        (values[is_nonzero].astype(float), (rows[is_nonzero], columns[is_nonzero])), shape
    )


def build_summand_matrices(
    node: Apply, inputs: Sequence[Any], output_index: int, shape: tuple[int, ...]
) -> dict[int, sparse.csr_array]:
    """Return the matrix that maps each of `get_summand_indices` to one output, whose shape is `shape`.

    `inputs` are the values at one point. A cumulative sum is not supported, as its matrix is dense.
    """
    op, scalar_op, outputs = node.op, get_scalar_op(node), enumerate_elements(shape)
    elements = {index: enumerate_elements(np.shape(inputs[index])) for index in get_summand_indices(node)}

    def build(index: int, rows: Any, columns: Any, values: Any = 1.0) -> sparse.csr_array:
        return build_matrix(rows, columns, (outputs.size, elements[index].size), values)

    if scalar_op is not None or isinstance(op, _IDENTITIES):
        weights: dict[int, Any] = {ps.Neg: {0: -1}, ps.Sub: {1: -1}}.get(type(scalar_op), {})
        if isinstance(scalar_op, ps.Switch):
            weights = {1: inputs[0] != 0, 2: inputs[0] == 0}
        return {index: build(index, outputs, elements[index], weights.get(index, 1)) for index in elements}
    if isinstance(op, Sum):
        rows = outputs if op.axis is None else np.expand_dims(outputs, op.axis)
        return {0: build(0, rows, elements[0])}
    if isinstance(op, _SCATTERS):
        written = outputs[indices_from_subtensor(inputs[2:], op.idx_list)]
        is_kept = ~np.isin(outputs, written) if op.set_instead_of_inc else 1
        if op.set_instead_of_inc and len(np.unique(written)) < np.size(written):
            raise NotImplementedError(f"{op} writes an element twice")
        return {0: build(0, outputs, outputs, is_kept), 1: build(1, written, elements[1])}
    if isinstance(op, CumOp):
        raise NotImplementedError(f"{op} follows a nonlinear op")
    # The op is applied to the indices of the elements, counted across all the inputs.
    offsets = np.cumsum([0, *(array.size for array in elements.values())])
    arguments = [
        np.asarray(elements[index] + offsets[index], float) if index in elements else value
        for index, value in enumerate(inputs)
    ]
    sources = np.asarray(make_node_function(node)(*arguments)[output_index], int)
    matrices = {}
    for index in elements:
        is_read = (sources >= offsets[index]) & (sources < offsets[index + 1])
        matrices[index] = build(index, outputs[is_read], sources[is_read] - offsets[index])
    return matrices


def index_matrix_product(
    pattern: Any, operand_shape: tuple[int, ...], is_left: bool
) -> tuple[Array, Array, Array]:
    """List the multiplications in a product of an operand and a matrix with the nonzeros of `pattern`.

    Args:
        pattern: A dense array with any batch axes, or a sparse matrix.
        operand_shape: Of the other factor, which has at least two axes.
        is_left: Whether the matrix is the left factor.

    Returns:
        The flat indices of the output, the matrix and the operand, which broadcast together.
    """
    batch_shape = np.broadcast_shapes(pattern.shape[:-2], operand_shape[:-2])
    left, right = (pattern.shape, operand_shape) if is_left else (operand_shape, pattern.shape)
    outputs = enumerate_elements((*batch_shape, left[-2], right[-1]))
    operands = np.broadcast_to(enumerate_elements(operand_shape), (*batch_shape, *operand_shape[-2:]))
    broadcast = np.broadcast_to(pattern, (*batch_shape, *pattern.shape[-2:])) if batch_shape else pattern
    *batch, rows, columns = broadcast.nonzero()
    entries = np.ravel_multi_index((*batch, rows, columns)[-pattern.ndim :], pattern.shape, mode="clip")
    if len(rows) * (right[-1] if is_left else left[-2]) > MAX_ENTRY_COUNT:
        raise NotImplementedError(f"a product of shapes {left} and {right} is too large")
    if is_left:
        return outputs[*batch, rows], entries[:, None], operands[*batch, columns]
    return outputs.mT[*batch, columns], entries[:, None], operands.mT[*batch, rows]
