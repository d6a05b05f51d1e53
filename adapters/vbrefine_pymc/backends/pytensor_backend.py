"""The PyTensor back end: calls a `pytensor.function` on one point at a time. It supports every op."""

import logging
import threading
import warnings
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pymc.pytensorf import compile as compile_with_updates
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise

from vbrefine.arrays import Array
from vbrefine_pymc.backends.specification import BatchFunction, FunctionSpecification
from vbrefine_pymc.compat import find_numpy_declaration
from vbrefine_pymc.graph.assertions import CheckedGraph, lift_checks
from vbrefine_pymc.graph.costs import estimate_node_cost_ns
from vbrefine_pymc.graph.extraction import inline_and_canonicalize
from vbrefine_pymc.graph.inner_graphs import uses_op
from vbrefine_pymc.graph.interpreter import FLAGS_LOCK, disable_compilers

logger = logging.getLogger(__name__)


class CompilationConfig(NamedTuple):
    """Estimated nanoseconds, which decide between the Python linker and Numba. The values are empirical."""

    python_node_cost_ns: float = 8e3
    loop_slowdown: float = 200  # relative to NumPy, for an elementwise op that runs as a Python loop
    fixed_compilation_cost_ns: float = 2e9
    node_compilation_cost_ns: float = 5e7


CONFIG = CompilationConfig()


class PyTensorBackend:
    """Compiles at the first call in each thread, because a compiled function is not thread-safe."""

    def __init__(self, specification: FunctionSpecification) -> None:
        self._specification = specification
        self._thread_state = threading.local()

    def make_function(self, point_count: float) -> BatchFunction:
        """Return a function of the current data, which is expected to evaluate `point_count` points."""
        specification, functions = self._specification, self._thread_state
        layout, data = specification.layout, specification.graph.get_data_values()
        gradient_end = 1 + specification.continuous_block_count
        linker = "native" if self._is_worth_compiling(point_count, data) else "python"
        logger.debug("PyTensor runs %s code for %.3g points", linker, point_count)

        def run_batch(points: Array) -> list[Array]:
            if not hasattr(functions, linker):
                setattr(functions, linker, self._compile_function(linker == "native"))
            function = getattr(functions, linker)
            results = [function(*layout.split(point).values(), *data) for point in points]
            outputs = [np.array(values) for values in zip(*results, strict=True)]
            if specification.with_gradient:
                gradient = np.hstack([output.reshape(len(points), -1) for output in outputs[1:gradient_end]])
                return [outputs[0], gradient, *outputs[gradient_end:]]
            return outputs

        return specification.add_status_handling(run_batch, self._checked)

    @cached_property
    def _checked(self) -> CheckedGraph:
        return lift_checks(self._specification.graph, all_checks=True)

    @cached_property
    def _outputs(self) -> list[Variable]:
        outputs = self._specification.build_outputs(self._checked)
        if self._specification.with_gradient and not uses_op(outputs, Scan):
            return inline_and_canonicalize(outputs)  # moves factors into switches, which avoids most NaNs
        return outputs

    def _is_worth_compiling(self, point_count: float, data: list[Array]) -> bool:
        if uses_op(self._outputs, Scan):
            return True
        nodes = list(toposort(self._outputs))
        max_length = max((length for value in data for length in np.shape(value)), default=1)
        looped_cost_ns = sum(
            estimate_node_cost_ns(node, max_length)
            for node in nodes
            if isinstance(node.op, Elemwise) and find_numpy_declaration(type(node.op.scalar_op)) is None
        )
        point_cost_ns = len(nodes) * CONFIG.python_node_cost_ns + looped_cost_ns * CONFIG.loop_slowdown
        compilation_cost_ns = CONFIG.fixed_compilation_cost_ns + len(nodes) * CONFIG.node_compilation_cost_ns
        return point_count * point_cost_ns > compilation_cost_ns

    def _compile_function(self, is_native: bool) -> Any:
        """Native code is that of PyTensor's configured mode, which is Numba by default."""
        graph = self._specification.graph
        with FLAGS_LOCK if is_native else disable_compilers(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Numba will use object mode")  # for the user's Python op
            return compile_with_updates(
                [*graph.inputs, *graph.data], self._outputs, random_seed=0, on_unused_input="ignore"
            )
