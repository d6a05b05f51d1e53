"""The sparsity pattern of the log joint's Hessian with respect to the predictors.

Each value has a pattern: the predictors that each of its elements reads. A curved node couples all those that
one of its elements reads, and a product only those of different factors.
"""

from collections.abc import Iterator
from itertools import combinations, combinations_with_replacement
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply, Variable
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.special import LogSoftmax, Softmax
from scipy import sparse

from vbrefine_pymc.analysis.latent.operators import (
    build_matrix,
    build_summand_matrices,
    enumerate_elements,
    get_read_indices,
    get_scalar_op,
    get_summand_indices,
    index_matrix_product,
    is_matrix_product,
    require_sparse,
)
from vbrefine_pymc.analysis.latent.partition import Degree, Partition
from vbrefine_pymc.graph.interpreter import get_known_value

type Pattern = sparse.csr_array  # (element, predictor), with positive entries


def find_curvature_pattern(partition: Partition, values: dict[Variable, Any]) -> Pattern:
    """Return a symmetric pattern that includes the diagonal. `values` has every variable at one point."""
    ends = np.cumsum([np.size(values[predictor]) for predictor in partition.predictors])
    hessian = identity = sparse.eye_array(ends[-1], format="csr")
    patterns = {
        x: identity[end - np.size(values[x]) : end] for x, end in zip(partition.predictors, ends, strict=True)
    }
    for node in partition.nodes:
        is_curved = node in partition.curved_nodes
        operands = {
            index: patterns[node.inputs[index]]
            for index in get_read_indices(node)
            if node.inputs[index] in patterns
        }
        for output_index, output in enumerate(node.outputs):
            is_required = output in partition.curvature_inputs and not partition.is_traced(output)
            if not (operands and (is_curved or is_required)):
                continue
            inputs = [get_known_value(operand, values) for operand in node.inputs]
            aligned, reduction = _align_operands(
                partition, node, operands, inputs, output_index, np.shape(values[output])
            )
            for left, right in _iterate_coupled_operands(node, aligned) if is_curved else ():
                require_sparse(np.diff(left.indptr).astype(float) @ np.diff(right.indptr), node)
                hessian = hessian + left.T @ right
            if is_required:
                patterns[output] = reduction @ sum(aligned[1:], aligned[0])
    hessian = sparse.csr_array(hessian + hessian.T)
    hessian.sum_duplicates()
    return hessian


def _iterate_coupled_operands(node: Apply, aligned: list[Pattern]) -> Iterator[tuple[Pattern, Pattern]]:
    if isinstance(get_scalar_op(node), ps.Mul) or is_matrix_product(node):
        return combinations(aligned, 2)
    return combinations_with_replacement(aligned, 2)


def _align_operands(
    partition: Partition,
    node: Apply,
    operands: dict[int, Pattern],
    inputs: list[Any],
    output_index: int,
    shape: tuple[int, ...],
) -> tuple[list[Pattern], Pattern]:
    """Return the operands' patterns with a row for each scalar operation, and their map to the output."""
    op, outputs = node.op, enumerate_elements(shape)
    identity = sparse.eye_array(outputs.size, format="csr")
    if get_scalar_op(node) is not None:
        elements = {
            index: np.broadcast_to(enumerate_elements(np.shape(inputs[index])), shape) for index in operands
        }
        return [pattern[elements[index].ravel()] for index, pattern in operands.items()], identity
    if set(operands) <= set(get_summand_indices(node)) and node not in partition.curved_nodes:
        matrices = build_summand_matrices(node, inputs, output_index, shape)
        return [abs(matrices[index]) @ pattern for index, pattern in operands.items()], identity
    if is_matrix_product(node):
        index = max(operands)
        matrix = inputs[1 - index]
        is_constant = partition.get_degree(node.inputs[1 - index]) == Degree.CONSTANT
        indices = index_matrix_product(
            matrix if is_constant else np.ones(matrix.shape, bool), inputs[index].shape, index == 1
        )
        rows, entries, columns = (array.ravel() for array in np.broadcast_arrays(*indices))
        aligned = [pattern[columns if key == index else entries] for key, pattern in operands.items()]
        return aligned, build_matrix(rows, np.arange(len(rows)), (outputs.size, len(rows)))
    if isinstance(op, CAReduce | Softmax | LogSoftmax):
        columns = enumerate_elements(np.shape(inputs[0]))
        axes = np.arange(columns.ndim) if op.axis is None else np.atleast_1d(op.axis) % columns.ndim
        groups = enumerate_elements(
            tuple(1 if axis in axes else length for axis, length in enumerate(columns.shape))
        )
        grouping = build_matrix(groups, columns, (groups.size, columns.size))
        return [grouping @ operands[0]], identity if isinstance(op, CAReduce) else grouping.T.tocsr()
    raise NotImplementedError(f"{op} has no rule for the pattern of its Hessian")
