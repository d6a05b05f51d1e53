"""Factors the terms that are equal for all rows out of a sum over rows.

The sum is distributed over additions and scalar factors: sum(c * (a + b)) becomes c * (sum(a) + sum(b)), and
the sum of a broadcast operand becomes a product. A normal likelihood then makes two passes over its residuals
instead of six.
"""

import math

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Sum

from vbrefine.deadline import check_deadline
from vbrefine_pymc.graph.branches import merge_data_branches
from vbrefine_pymc.graph.matching import get_scalar_op_type, is_square
from vbrefine_pymc.graph.rewriting import find_dependents, iterate_nodes

# For each variable and axis of unknown length, an earlier variable with the same length.
type LengthSources = dict[tuple[Variable, int], Variable]


def build_simplified_sum(terms: Variable, free_inputs: set[Variable]) -> Variable:
    """Return the sum of all elements of `terms`. `free_inputs` are the graph's inputs that are not data."""
    terms = merge_data_branches(terms, free_inputs)
    nodes, dependents = list(iterate_nodes([terms])), find_dependents([terms], free_inputs)
    length_sources = _find_length_sources(nodes)
    operands, required = {}, {terms}
    for node in reversed(nodes):
        if node.outputs[0] in required:
            operands[node.outputs[0]] = _select_summed_operands(node)
            required.update(operands[node.outputs[0]])
    sums = {
        variable: pt.sum(variable.astype("float64")) for variable in required if not operands.get(variable)
    }
    for variable in reversed(operands):
        check_deadline()
        if operand_sums := [sums[operand] for operand in operands[variable]]:
            sums[variable] = _combine_sums(variable, operand_sums, length_sources)
        elif (sum_of_squares := _build_scaled_sum_of_squares(variable, dependents)) is not None:
            sums[variable] = sum_of_squares
    return sums[terms]


def _select_summed_operands(node: Apply) -> list[Variable]:
    """Return the inputs whose sums determine the output's sum. The list is empty if there are none."""
    if getattr(node.outputs[0], "dtype", None) != "float64":
        return []
    scalar_op = get_scalar_op_type(node.outputs[0])
    if isinstance(node.op, Sum) or scalar_op in (ps.Add, ps.Sub):
        return list(node.inputs)
    array_factors = [x for x in node.inputs if not _is_scalar(x)] if scalar_op is ps.Mul else []
    return array_factors if len(array_factors) == 1 else []


def _combine_sums(output: Variable, operand_sums: list[Variable], length_sources: LengthSources) -> Variable:
    """Return the sum of `output`, given those of the operands from `_select_summed_operands`."""
    node = output.owner
    if isinstance(node.op, Sum):
        return operand_sums[0]
    if isinstance(node.op.scalar_op, ps.Mul):
        return pt.mul(*(factor.squeeze() for factor in node.inputs if _is_scalar(factor)), *operand_sums)
    terms = [
        operand_sum * _count_repetitions(operand, output, length_sources) if output.ndim else operand_sum
        for operand_sum, operand in zip(operand_sums, node.inputs, strict=True)
    ]
    return pt.add(*terms) if isinstance(node.op.scalar_op, ps.Add) else terms[0] - terms[1]


def _count_repetitions(operand: Variable, output: Variable, length_sources: LengthSources) -> Variable:
    """Return how many times broadcasting to the shape of `output` repeats each element of `operand`."""
    lengths = (
        length_sources.get((output, axis), output).shape[axis] if length is None else length
        for axis, length in enumerate(output.type.shape)
        if operand.type.broadcastable[axis]
    )
    return pt.as_tensor(math.prod(lengths)).astype("float64")


def _find_length_sources(nodes: list[Apply]) -> LengthSources:
    """Trace each elementwise output's lengths to an operand, so that the output need not be computed."""
    sources: LengthSources = {}
    for node in nodes:
        for axis, length in enumerate(node.outputs[0].type.shape if isinstance(node.op, Elemwise) else ()):
            if length is None:
                # After a rewrite, the operands' types may be more specific than the output's.
                operand = min(node.inputs, key=lambda x: x.type.broadcastable[axis])
                sources[node.outputs[0], axis] = sources.get((operand, axis), operand)
    return sources


def _build_scaled_sum_of_squares(variable: Variable, dependents: set[Variable]) -> Variable | None:
    """Return sum(r ** 2) / s ** 2 if `variable` is (r / s) ** 2, for r = data - mean and a scalar s.

    The residual of a latent variable is excluded: it shrinks with s, until its square underflows to zero.
    """
    if not (is_square(variable) and get_scalar_op_type(variable.owner.inputs[0]) is ps.TrueDiv):
        return None
    residual, scale = variable.owner.inputs[0].owner.inputs
    is_float64 = scale.dtype == residual.dtype == "float64"
    if not (_is_scalar(scale) and is_float64 and get_scalar_op_type(residual) is ps.Sub):
        return None
    minuend = residual.owner.inputs[0]
    if _is_scalar(minuend) or minuend in dependents:
        return None
    return pt.sum(pt.sqr(residual)) / pt.sqr(scale.squeeze())


def _is_scalar(variable: Variable) -> bool:
    return all(variable.type.broadcastable)
