"""Finds the large sums in a log joint, and replaces each by its reduced form."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import AdvancedSubtensor

from vbrefine_pymc.graph.costs import estimate_node_cost_ns
from vbrefine_pymc.graph.extraction import Graph, is_random
from vbrefine_pymc.graph.inner_graphs import uses_op
from vbrefine_pymc.graph.matching import get_scalar_op_type
from vbrefine_pymc.graph.reduction.blocks import build_block_sums
from vbrefine_pymc.graph.reduction.expansion import Expander
from vbrefine_pymc.graph.reduction.rows import DataGraph, RowTracer
from vbrefine_pymc.graph.reduction.squares import reduce_square
from vbrefine_pymc.graph.reduction.tiles import TiledSum
from vbrefine_pymc.graph.rewriting import copy_node, iterate_nodes, rebuild_graph
from vbrefine_pymc.graph.sums import build_simplified_sum

logger = logging.getLogger(__name__)


class ReductionConfig(NamedTuple):
    """Which graphs are worth reducing. The values are empirical."""

    min_row_count: int = 200  # of one sum
    # Estimated nanoseconds per point. Over a run, a cheaper graph takes less time than its reduction does.
    min_cost_ns: float = 3e4
    # A graph for data of any length is built once for many datasets, whereas a reduced one serves only one.
    min_reusable_cost_ns: float = 3e5
    # The factor by which a sum's estimated cost must fall, since the reduced form has more ops.
    min_gain: float = 1.25


CONFIG = ReductionConfig()

# Their output is not finite if an operand that they read is not. For a switch, that is the selected branch.
_PROPAGATING_SCALAR_OPS = (ps.Add, ps.Sub, ps.Neg, ps.Mul, ps.Switch)


def reduce_graph(graph: Graph) -> Graph | None:
    """Return a log density that equals the output of `graph` on the current data, or None to keep `graph`."""
    if not _is_worth_reducing(graph) or is_random(graph.outputs):
        return None
    graph = graph.with_static_shapes()
    data_graph, replacements = DataGraph(graph), {}
    for total in _find_additive_sums(graph.outputs[0]):
        try:
            with np.errstate(all="ignore"):
                reduced = _reduce_sum(data_graph, total.owner.inputs[0])
        # An op may reject other shapes, and data may not fit the model, which the back end then reports.
        except (NotImplementedError, AssertionError, IndexError, TypeError, ValueError) as error:
            logger.debug("A sum of shape %s is not reduced: %r", total.owner.inputs[0].type.shape, error)
            continue
        if _is_faster(data_graph, reduced, build_simplified_sum(total, set(graph.inputs))):
            replacements[total] = reduced
    if not replacements:
        return None
    (output,) = rebuild_graph(graph.outputs, replacements)
    output = build_simplified_sum(output, set(graph.inputs))
    output = pt.switch(pt.isnan(output), -np.inf, output)  # a failed check is now added to the other terms
    data = {x: data_graph.sources[x] for x in graph_inputs([output]) if x in data_graph.sources}
    return Graph(graph.inputs, data, [output])


def _is_worth_reducing(graph: Graph) -> bool:
    max_length = max((length for value in graph.get_data_values() for length in value.shape), default=1)
    cost_ns = sum(estimate_node_cost_ns(node, max_length) for node in iterate_nodes(graph.outputs))
    is_reusable = any(None in x.type.shape for x in graph.data)
    return cost_ns >= (CONFIG.min_reusable_cost_ns if is_reusable else CONFIG.min_cost_ns)


def _is_faster(graph: DataGraph, reduced: Variable, original: Variable) -> bool:
    def estimate_cost_ns(total: Variable) -> float:
        nodes = (node for node in iterate_nodes([total]) if graph.is_varying(node.outputs[0]))
        return sum(estimate_node_cost_ns(node, unknown_length=1) for node in nodes)

    if uses_op([reduced], TiledSum):
        return True
    gain = estimate_cost_ns(original) / max(estimate_cost_ns(reduced), 1)
    logger.debug("Reducing a sum divides its cost by %.3g; the threshold is %g", gain, CONFIG.min_gain)
    return gain >= CONFIG.min_gain


def _find_additive_sums(log_density: Variable) -> Iterator[Variable]:
    """Yield the sums that cannot be infinite or NaN unless `log_density` is too."""
    stack, visited = [log_density], set()
    while stack:
        variable = stack.pop()
        if variable in visited or variable.owner is None or variable.dtype != "float64":
            continue
        visited.add(variable)
        op, operands = variable.owner.op, variable.owner.inputs
        lengths = [length or 0 for length in operands[0].type.shape] if type(op) is Sum else []
        if not variable.ndim and max(lengths, default=0) >= CONFIG.min_row_count:
            yield variable
        elif (
            isinstance(op, Sum | MakeVector | DimShuffle)
            or get_scalar_op_type(variable) in _PROPAGATING_SCALAR_OPS
        ):
            stack += operands


def _reduce_sum(graph: DataGraph, terms: Variable) -> Variable:
    lengths = [length or 0 for length in terms.type.shape]
    row_count, axis = max(lengths), int(np.argmax(lengths))
    (terms,) = _replace_row_selections(graph, pt.moveaxis(terms, axis, 0) if axis else terms)
    tracer = RowTracer(graph, row_count)
    if not graph.is_varying(terms) or all(graph.is_varying(x) for x, _ in tracer.find_leaves([terms])):
        raise NotImplementedError("it does not combine data with parameters")
    sums, remaining = [], []
    for monomial in Expander(tracer).expand(terms):
        if monomial.atom is None:
            sums.append(monomial.apply_scalars(monomial.compute_weights(row_count).sum()))
        elif (total := reduce_square(tracer, monomial)) is not None:
            sums.append(total)
        else:
            remaining.append(monomial)
    return pt.add(np.float64(0), *sums, *build_block_sums(tracer, remaining))


def _replace_row_selections(graph: DataGraph, terms: Variable) -> list[Variable]:
    """Rewrite each `x[arange(len(x)), labels]`, as in a categorical likelihood, as a sum over a mask."""

    def replace_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
        is_selection = type(node.op) is AdvancedSubtensor and tuple(node.op.idx_list) == (0, 1)
        if is_selection and inputs[0].ndim == 2 and not any(map(graph.is_varying, node.inputs[1:])):
            rows, labels = map(graph.get_value, node.inputs[1:])
            row_count, column_count = graph.get_shape(node.inputs[0])
            is_column = rows.shape == labels.shape and rows.shape in [(row_count,), (row_count, 1)]
            if is_column and labels.dtype != bool and np.array_equal(rows.ravel(), np.arange(row_count)):
                mask = graph.add_data(
                    np.arange(column_count)[labels.reshape(-1, 1)] == np.arange(column_count)
                )
                selected = pt.switch(mask, inputs[0], 0).sum(axis=1, keepdims=rows.ndim == 2)
                return [selected.astype(node.outputs[0].dtype)]
        return node.outputs if inputs == node.inputs else copy_node(node, inputs)

    return rebuild_graph([terms], transform=replace_node)
