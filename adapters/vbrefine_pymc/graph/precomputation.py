"""Separates the part of a graph that depends only on the data, to compute it once for each dataset."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
from pytensor.graph import Variable
from pytensor.graph.basic import Constant
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.type import TensorType

from vbrefine_pymc.graph.extraction import Graph
from vbrefine_pymc.graph.interpreter import get_known_value, is_vectorized_node, make_node_function
from vbrefine_pymc.graph.rewriting import iterate_nodes, rebuild_graph

# Storing such an output would duplicate its input or, if it is a shape, hide a constant from a compiler.
_UNSTORED_OPS = (Alloc, DimShuffle, Shape, Shape_i)


def compute_values(outputs: Sequence[Variable], known_values: Mapping[Variable, Any]) -> list[Any]:
    """`interpret_graph`, except that each intermediate value is freed after its last use."""
    nodes, values = list(iterate_nodes(outputs, known_values)), dict(known_values)
    use_counts = Counter([*outputs, *(variable for node in nodes for variable in node.inputs)])
    for node in nodes:
        results = make_node_function(node)(*[get_known_value(x, values) for x in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
        use_counts.subtract(node.inputs)
        for variable in node.inputs:
            if not use_counts[variable]:
                values.pop(variable, None)
    return [get_known_value(output, values) for output in outputs]


def find_precomputed_variables(graph: Graph) -> list[Variable]:
    """Return the arrays, computed from the data alone, that the rest of the graph reads."""
    nodes, reads_data, remaining = list(iterate_nodes(graph.outputs)), set(graph.data), set(graph.inputs)
    for node in nodes:
        if not (remaining.isdisjoint(node.inputs) and is_vectorized_node(node)):
            remaining.update(node.outputs)
        elif not reads_data.isdisjoint(node.inputs):
            reads_data.update(node.outputs)

    def is_stored(variable: Variable) -> bool:
        if variable not in reads_data or isinstance(variable, Constant):
            return False
        node = variable.owner
        # An integer scalar may be a length.
        is_array = type(variable.type) is TensorType and (variable.ndim or "int" not in variable.dtype)
        return node is None or (is_array and not isinstance(node.op, _UNSTORED_OPS))

    required = dict.fromkeys(graph.outputs)
    for node in reversed(nodes):
        if any(output in required and not is_stored(output) for output in node.outputs):
            required |= dict.fromkeys(node.inputs)
    return list(filter(is_stored, required))


def replace_by_data(graph: Graph, values: Mapping[Variable, Any]) -> Graph:
    """Return `graph` with the keys of `values` as its only data, in that order and with static shapes."""
    sources = {old: pytensor.shared(np.asarray(value), borrow=True) for old, value in values.items()}
    inputs = {old: TensorType(old.dtype, np.shape(value))(old.name) for old, value in values.items()}
    data = {inputs[old]: source for old, source in sources.items()}
    return Graph(graph.inputs, data, rebuild_graph(graph.outputs, inputs))
