"""Evaluates a graph node by node in Python, without compiling it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, Variable
from pytensor.graph.basic import Constant
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i

from vbrefine.deadline import check_deadline
from vbrefine_pymc.graph.elementwise import get_elementwise_function

PYTHON_MODE = Mode("py", None)  # the Python linker, with no rewrites
# PyTensor's flags are global. Threads that interleaved changing and restoring them would leave them changed.
FLAGS_LOCK = RLock()

# Maps the values of the inputs of a node, or of a graph, to the list of its output values.
type NodeFunction = Callable[..., list[Any]]
type Schedule = list[tuple[Apply, NodeFunction]]


@contextmanager
def disable_compilers() -> Iterator[None]:
    """Run PyTensor in Python. Compiling an op's inner graph would take seconds, even to fold a constant."""
    with FLAGS_LOCK, pytensor.config.change_flags(mode=PYTHON_MODE, cxx=""):
        yield


def interpret_graph(outputs: Sequence[Variable], known_values: dict[Variable, Any]) -> list[Any]:
    """Return the values of `outputs`. All intermediate values are added to `known_values`."""
    return _run_schedule(
        _build_schedule(known_values, outputs, advance_generators=False), outputs, known_values
    )


def is_vectorized_in_interpreter(outputs: Sequence[Variable]) -> bool:
    """Return whether the graph has no op that would run as a Python loop over rows."""
    return all(map(is_vectorized_node, toposort(outputs)))


def is_vectorized_node(node: Apply) -> bool:
    if isinstance(node.op, OpFromGraph):
        return is_vectorized_in_interpreter(node.op.inner_outputs)
    if isinstance(node.op, Elemwise):
        return get_elementwise_function(node) is not None
    return not isinstance(node.op, Blockwise | HasInnerGraph)


def get_known_value(variable: Variable, known_values: dict[Variable, Any]) -> Any:
    """Return the value of a key of `known_values`, a constant or a shared variable."""
    if variable in known_values:
        return known_values[variable]
    return variable.data if isinstance(variable, Constant) else variable.get_value(borrow=True)


def make_graph_function(
    inputs: Sequence[Variable], outputs: Sequence[Variable], advance_generators: bool
) -> NodeFunction:
    """Return a function for a graph that is evaluated repeatedly.

    See `make_node_function` for `advance_generators`.
    """
    schedule = _build_schedule(inputs, outputs, advance_generators)
    return lambda *values: _run_schedule(schedule, outputs, dict(zip(inputs, values, strict=True)))


def make_node_function(node: Apply, advance_generators: bool = False) -> NodeFunction:
    """Return a function that evaluates `node`.

    With `advance_generators`, a random variable advances the generator that it receives, instead of a copy.
    """
    check_deadline()
    op = node.op
    if isinstance(op, Elemwise) and (function := get_elementwise_function(node)) is not None:
        if len(node.outputs) > 1:
            return function
        dtype = node.outputs[0].dtype
        return lambda *values: [np.asarray(function(*values), dtype)]
    # These ops are frequent, and cost less than making a thunk does.
    if isinstance(op, DimShuffle | Shape | Shape_i | MakeVector):
        return partial(_call_perform, node)
    if isinstance(op, OpFromGraph):
        return make_graph_function(op.inner_inputs, op.inner_outputs, advance_generators)
    if advance_generators and type(op).perform is RandomVariable.perform:
        return lambda rng, size, *parameters: [
            rng,
            np.asarray(op.rng_fn(rng, *parameters, None if size is None else tuple(size)), op.dtype),
        ]
    return partial(_call_thunk, node)


def _build_schedule(
    inputs: Iterable[Variable], outputs: Sequence[Variable], advance_generators: bool
) -> Schedule:
    return [
        (node, make_node_function(node, advance_generators)) for node in toposort(outputs, blockers=inputs)
    ]


def _run_schedule(
    schedule: Schedule, outputs: Sequence[Variable], known_values: dict[Variable, Any]
) -> list[Any]:
    for node, function in schedule:
        results = function(*[get_known_value(variable, known_values) for variable in node.inputs])
        known_values.update(zip(node.outputs, results, strict=True))
    return [get_known_value(output, known_values) for output in outputs]


def _call_perform(node: Apply, *values: Any) -> list[Any]:
    """Evaluate a node that has one output."""
    output_storage = [None]
    node.op.perform(node, [np.asarray(value) for value in values], [output_storage])
    return output_storage


def _call_thunk(node: Apply, *values: Any) -> list[Any]:
    storage_map = {variable: [value] for variable, value in zip(node.inputs, values, strict=True)}
    storage_map |= {output: [None] for output in node.outputs}
    compute_map = {variable: [variable not in node.outputs] for variable in storage_map}
    if isinstance(node.op, HasInnerGraph):
        with disable_compilers():
            node.op.make_thunk(node, storage_map, compute_map, [], impl="py")()
    else:
        node.op.make_thunk(node, storage_map, compute_map, [], impl="py")()
    return [storage_map[output][0] for output in node.outputs]
