"""Proves that a log joint is concave, by the rules of disciplined convex programming (Grant et al. 2006)."""

import logging
from enum import Flag, auto
from functools import reduce
from operator import and_
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply, Variable

from vbrefine_pymc.analysis.latent.operators import (
    get_factor_indices,
    get_read_indices,
    get_scalar_op,
    get_summand_indices,
    is_matrix_product,
)
from vbrefine_pymc.graph.extraction import Graph, inline_graphs
from vbrefine_pymc.graph.interpreter import interpret_graph
from vbrefine_pymc.graph.rewriting import iterate_nodes

logger = logging.getLogger(__name__)


class Curvature(Flag):
    """What is proved of every element of a value."""

    UNKNOWN = 0
    CONVEX = auto()
    CONCAVE = auto()
    AFFINE = CONVEX | CONCAVE
    ALWAYS_FALSE = auto()  # a test for -inf, which only an underflow passes

    def negate(self) -> Curvature:
        return {Curvature.CONVEX: Curvature.CONCAVE, Curvature.CONCAVE: Curvature.CONVEX}.get(self, self)


def is_concave(graph: Graph) -> bool:
    """Return whether the graph's output is proved concave in its inputs, on the current data."""
    (output,) = inline_graphs(graph.outputs)
    curvatures, data = dict.fromkeys(graph.inputs, Curvature.AFFINE), graph.get_data_by_input()
    for node in iterate_nodes([output]):
        if any(node.inputs[index] in curvatures for index in get_read_indices(node)):
            if not (curvature := _infer_curvature(node, curvatures, data)):
                logger.debug("The log joint is not proved concave, because of %s", node.op)
                return False
            curvatures |= dict.fromkeys(node.outputs, curvature)
    return Curvature.CONCAVE in curvatures.get(output, Curvature.UNKNOWN)


def _infer_curvature(
    node: Apply, curvatures: dict[Variable, Curvature], data: dict[Variable, Any]
) -> Curvature:
    """`curvatures` omits the constants."""
    varying = {
        index: curvatures[node.inputs[index]]
        for index in get_read_indices(node)
        if node.inputs[index] in curvatures
    }
    op, (first, *_) = get_scalar_op(node), varying.values()

    def get_constants() -> list[Any]:
        constants = [operand for index, operand in enumerate(node.inputs) if index not in varying]
        # A constant may read a variable's shape.
        zeros = {x: np.zeros(x.type.shape) for x in curvatures if x.owner is None}
        return interpret_graph(constants, data | zeros)

    if isinstance(op, ps.EQ) and len(varying) == 1 and np.all(np.isneginf(get_constants()[0])):
        return Curvature.ALWAYS_FALSE
    if isinstance(op, ps.AND) and Curvature.ALWAYS_FALSE in varying.values():
        return Curvature.ALWAYS_FALSE
    if isinstance(op, ps.Switch) and varying.get(0) == Curvature.ALWAYS_FALSE:
        return varying.get(2, Curvature.AFFINE)
    if not all("float" in getattr(x.type, "dtype", "") for x in node.outputs):
        return Curvature.UNKNOWN
    if isinstance(op, ps.Exp | ps.Softplus):  # convex and increasing
        return first & Curvature.CONVEX
    is_square = isinstance(op, ps.Pow) and set(varying) == {0} and np.all(get_constants()[0] == 2)
    if is_square or isinstance(op, ps.Sqr | ps.Abs):
        return Curvature.CONVEX if first == Curvature.AFFINE else Curvature.UNKNOWN
    if set(varying) <= set(get_summand_indices(node)):
        negated_index = {ps.Neg: 0, ps.Sub: 1}.get(type(op))
        terms = (term.negate() if index == negated_index else term for index, term in varying.items())
        return reduce(and_, terms, Curvature.AFFINE)
    if len(varying) == 1 and set(varying) <= set(get_factor_indices(node)):
        if first == Curvature.AFFINE:
            return first
        if op is None and not is_matrix_product(node):
            return Curvature.UNKNOWN
        for factor in map(np.asarray, get_constants()):
            if factor.dtype == object or not (np.all(factor >= 0) or np.all(factor <= 0)):  # object if sparse
                return Curvature.UNKNOWN
            first = first.negate() if np.any(factor < 0) else first
        return first & Curvature.AFFINE
    return Curvature.UNKNOWN
