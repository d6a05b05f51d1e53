"""Reverse-mode automatic differentiation (Griewank and Walther, 2008) of a PyTensor graph.

The optional guards depart from the plain chain rule: they take 0 * inf to be 0 instead of NaN, where the zero
is a cotangent or an element of the data.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import add, or_
from typing import Any, override

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, NullTypeGradError, disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.graph.null_type import NullType
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.type import discrete_dtypes

from vbrefine.deadline import check_deadline
from vbrefine_pymc.compat import ElemwiseWithGradientHook
from vbrefine_pymc.graph.eigendecomposition import (
    is_symmetric_eigendecomposition,
    pull_back_eigendecomposition,
)
from vbrefine_pymc.graph.inner_graphs import apply_op, has_inner_graph, transform_inner_graph
from vbrefine_pymc.graph.rewriting import (
    copy_node,
    find_dependents,
    iterate_nodes,
    rebuild_graph,
    use_float64,
)

# Their pullbacks only copy, negate or select the cotangent, so a zero stays a zero.
_LINEAR_SCALAR_OPS = (ps.Add, ps.Sub, ps.Neg, ps.Switch, ps.Second, ps.Cast, ps.Identity)


def build_gradients(cost: Variable, inputs: Sequence[Variable], guarded: bool = False) -> list[Variable]:
    """`pytensor.grad` without its recursion, and with deadline checks. A disconnected input gets zeros.

    With `guarded`, a zero cotangent stays zero even where the local derivative is not finite.

    Raises:
        NotImplementedError, NullTypeGradError: An op between `inputs` and `cost` has no gradient.
    """
    if guarded:
        (cost,) = guard_graph([cost], inputs)
    connected, nodes = _trace_connections(cost, inputs)
    terms = defaultdict[Variable, list[Variable]](list)
    with use_float64():
        if cost in connected:
            terms[cost].append(pt.constant(1.0, dtype=cost.dtype))
        for node in reversed(nodes):
            check_deadline()
            if not any(output in terms for output in node.outputs):
                continue
            cotangents = [
                _sum_terms(terms[output], output) if output in terms else disconnected_type()
                for output in node.outputs
            ]
            if is_symmetric_eigendecomposition(node):
                input_terms = pull_back_eigendecomposition(node, cotangents)
            else:
                input_terms = node.op.pullback(list(node.inputs), node.outputs, cotangents)
            for variable, term in zip(node.inputs, input_terms, strict=True):
                if variable not in connected or isinstance(term.type, DisconnectedType):
                    continue
                if isinstance(term.type, NullType):
                    raise NullTypeGradError(term.type.why_null)
                terms[variable].append(_guard_term(node, term, cotangents) if guarded else term)
        return [_sum_terms(terms[x], x) if x in terms else pt.zeros_like(x) for x in inputs]


def _trace_connections(cost: Variable, inputs: Sequence[Variable]) -> tuple[set[Variable], list[Apply]]:
    """Return the variables that depend differentiably on `inputs`, and the nodes that read them, in order."""
    connected, nodes = set(inputs), []
    for node in iterate_nodes([cost]):
        if connected.isdisjoint(node.inputs):
            continue
        pattern = _get_connection_pattern(node)
        rows = [row for x, row in zip(node.inputs, pattern, strict=True) if x in connected]
        connected.update(
            output
            for index, output in enumerate(node.outputs)
            if getattr(output.type, "dtype", None) not in discrete_dtypes and any(row[index] for row in rows)
        )
        nodes.append(node)
    return connected, nodes


def _get_connection_pattern(node: Apply) -> list[list[bool]]:
    if hasattr(node.op, "connection_pattern"):
        return node.op.connection_pattern(node)
    return [[True] * len(node.outputs)] * len(node.inputs)


def _sum_terms(terms: list[Variable], variable: Variable) -> Variable:
    total = reduce(add, terms)
    return total if total.dtype == variable.dtype else total.astype(variable.dtype)


def _guard_term(node: Apply, term: Variable, cotangents: list[Variable]) -> Variable:
    """Zero the term of a non-elementwise op, such as a Cholesky factor, whose cotangents are all zero."""
    cotangents = [cotangent for cotangent in cotangents if not isinstance(cotangent.type, DisconnectedType)]
    is_dense = all(type(x.type) is pt.TensorType for x in (term, *cotangents))
    if isinstance(node.op, Elemwise | DimShuffle | Sum) or not is_dense:
        return term
    return pt.switch(reduce(or_, (pt.neq(cotangent, 0).any() for cotangent in cotangents)), term, 0)


class GuardedElemwise(ElemwiseWithGradientHook):
    """An Elemwise whose gradient is zero wherever its cotangent, or an absorbing operand, is zero.

    An unselected branch has a zero cotangent. An absorbing operand is data that makes the result constant
    where it is zero, as in `exposure * rate`.
    """

    __props__ = ("scalar_op", "inplace_pattern", "absorbing_indices")

    def __init__(self, *args: Any, absorbing_indices: tuple[int, ...] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.absorbing_indices = absorbing_indices

    @override
    def transform_gradient_terms(
        self, terms: list[Variable], inputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        for index, term in enumerate(terms):
            if not isinstance(term.type, NullType | DisconnectedType):
                factors = [cotangents[0], *(inputs[i] for i in self.absorbing_indices if i != index)]
                terms[index] = pt.switch(reduce(or_, (pt.eq(factor, 0) for factor in factors)), 0, term)
        return terms


def guard_graph(outputs: Sequence[Variable], inputs: Sequence[Variable]) -> list[Variable]:
    """Copy the graph with `GuardedElemwise` ops. Operands that do not depend on `inputs` may absorb."""
    dependents = find_dependents(outputs, inputs)

    def guard_node(node: Apply, new_inputs: list[Variable]) -> list[Variable]:
        op = node.op
        if has_inner_graph(op):  # any of its inputs may be data
            return apply_op(transform_inner_graph(op, lambda xs, ys: (xs, guard_graph(ys, ()))), new_inputs)
        if (
            not isinstance(op, Elemwise)
            or isinstance(op.scalar_op, _LINEAR_SCALAR_OPS)
            or len(node.outputs) > 1
            or node.outputs[0].dtype in discrete_dtypes
        ):
            return copy_node(node, new_inputs)
        # Any factor of a product may absorb, and so may a numerator or a base.
        candidate_count = {ps.Mul: len(node.inputs), ps.TrueDiv: 1, ps.Pow: 1}.get(type(op.scalar_op), 0)
        absorbing = tuple(index for index in range(candidate_count) if node.inputs[index] not in dependents)
        return apply_op(GuardedElemwise(op.scalar_op, absorbing_indices=absorbing), new_inputs)

    return rebuild_graph(outputs, transform=guard_node)
