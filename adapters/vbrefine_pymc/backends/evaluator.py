"""Selects the back end for a graph.

The selection uses a static cost estimate and never a timing, so that seeded runs are reproducible.
"""

import logging
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pytensor
from pytensor.graph import Variable

from vbrefine.arrays import Array
from vbrefine.errors import DeadlineExceededError, ModelError
from vbrefine.target.layout import Layout
from vbrefine_pymc.backends.cross_check import CrossCheckedFunction
from vbrefine_pymc.backends.gradient_repair import add_gradient_repair
from vbrefine_pymc.backends.jax_backend import JaxBackend
from vbrefine_pymc.backends.numpy_backend import NumPyBackend
from vbrefine_pymc.backends.numpy_program import NumPyProgram
from vbrefine_pymc.backends.pytensor_backend import PyTensorBackend
from vbrefine_pymc.backends.specification import BatchFunction, FunctionSpecification
from vbrefine_pymc.graph.extraction import Graph, is_random
from vbrefine_pymc.graph.reduction.tiles import add_tile_gradients

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "numpy", "jax", "pytensor")
# Nanoseconds; empirical. Above this estimated NumPy cost, importing JAX and compiling saves time.
JIT_COST_THRESHOLD_NS = 1.5e9
# Nanoseconds; empirical. What each node in the body of a scalar loop adds to that threshold.
LOOP_NODE_JIT_COST_NS = 1e7
# Points; empirical. Some callers only evaluate batches this small, and need not wait for a compilation.
MAX_UNCOMPILED_BATCH_SIZE = 4


class BoundFunction(NamedTuple):
    backend: str
    run: BatchFunction


class GraphEvaluator:
    """Caches what is independent of the data's values, so that it can be bound again after `pm.set_data`.

    Args:
        graph: A function of one point.
        layout: The indices of the graph's inputs in a flat point.
        with_gradient: The graph's one output is a log density, and is followed by its flat gradient.
        is_density: At a point that fails an assertion or an index bound, the output is -inf, not NaN.
        guarded: See `build_gradients`. That gradient is slower, so by default it only replaces a NaN one.

    Raises:
        NotImplementedError, NullTypeGradError: `with_gradient` is set, and an op has no gradient.
    """

    def __init__(
        self,
        graph: Graph,
        layout: Layout,
        with_gradient: bool = False,
        *,
        is_density: bool = False,
        guarded: bool = False,
    ) -> None:
        self.graph = graph
        if with_gradient:
            graph = replace(graph, outputs=add_tile_gradients(graph.outputs, guarded))
        self._specification = FunctionSpecification(
            graph, layout, with_gradient, is_density or with_gradient, guarded
        )
        self._is_random = is_random(graph.outputs)
        self._numpy = NumPyBackend(self._specification)
        self._jax = JaxBackend(self._specification)
        self._pytensor = PyTensorBackend(self._specification)

    def bind(self, backend: str, point_count: float) -> BoundFunction:
        """Return a function of the current data.

        Args:
            backend: One of `BACKENDS`.
            point_count: The expected total number of points, which decides whether "auto" compiles.
                Zero stands for too few to repay even the simplification of the graph.

        Raises:
            ModelError: The requested back end does not support the graph, or the data do not fit it.
        """
        specification, bound = self._specification, self._select_backend(backend, point_count)
        run = bound.run
        if specification.with_gradient and not specification.guarded:
            data = self.graph.get_data_by_input()

            def bind_guarded(is_recurring: bool) -> BatchFunction:
                return self._get_guarded_evaluator(data).bind(backend, point_count if is_recurring else 0).run

            run = add_gradient_repair(run, bind_guarded)
        return bound._replace(
            run=lambda batch: run(batch) if len(batch) else specification.make_empty_outputs(bound.run)
        )

    def estimate_cost_ns(self, backend: str) -> float:
        """Return NumPy's time for one point, or inf if `backend` cannot use NumPy. Nothing is compiled."""
        has_program = backend in ("auto", "numpy") and not self._is_random
        program = self._bind_numpy_program(backend) if has_program else None
        return np.inf if program is None else program.cost_ns

    def prefers_numpy(self, backend: str, point_count: float) -> bool:
        """Return whether "auto" would select NumPy."""
        program = self._bind_numpy_program(backend) if backend == "auto" else None
        return program is not None and program.cost_ns * point_count <= _estimate_jit_cost_ns(program)

    def _select_backend(self, backend: str, point_count: float) -> BoundFunction:
        if backend == "pytensor" or self._is_random:
            logger.debug("Using PyTensor: backend=%r, graph is random: %s", backend, self._is_random)
            return BoundFunction("pytensor", self._pytensor.make_function(point_count))
        program = None if backend == "jax" else self._bind_numpy_program(backend, point_count > 0)
        if program is None:
            return self._select_compiled_backend(backend, point_count, None)
        cost_ns, threshold_ns = program.cost_ns * point_count, _estimate_jit_cost_ns(program)
        uses_numpy = backend == "numpy" or cost_ns <= threshold_ns
        logger.debug(
            "%s: backend=%r, estimated NumPy cost %.3g ns for %.3g points, compilation threshold %.3g ns",
            "Using NumPy" if uses_numpy else "Selecting JAX",
            backend,
            cost_ns,
            point_count,
            threshold_ns,
        )
        if uses_numpy:
            return BoundFunction("numpy", self._numpy.make_function(program))
        if self._specification.with_gradient:
            return self._select_compiled_backend(backend, point_count, program)
        return self._defer_compilation(backend, point_count, program)

    def _bind_numpy_program(self, backend: str, is_simplified: bool = True) -> NumPyProgram | None:
        """Return None if NumPy does not support the graph and `backend` allows another back end."""
        try:
            return self._numpy.bind_program(is_simplified)
        except NotImplementedError as error:
            if backend == "numpy":
                raise _make_unsupported_error(backend, error) from error
            logger.debug("NumPy does not support the graph: %s", error)
            return None

    def _select_compiled_backend(
        self, backend: str, point_count: float, program: NumPyProgram | None
    ) -> BoundFunction:
        """Return JAX if it supports the graph; otherwise NumPy if there is a `program`, or else PyTensor."""
        try:
            run = self._jax.make_function()
        except DeadlineExceededError:
            raise
        except Exception as error:  # JAX rejects a graph with exceptions of a dozen classes
            if backend == "jax":
                raise _make_unsupported_error(backend, error) from error
            if program is None:
                logger.debug("Using PyTensor: JAX does not support the graph: %s", error)
                return BoundFunction("pytensor", self._pytensor.make_function(point_count))
            logger.debug("Using NumPy: JAX does not support the graph: %s", error)
            return BoundFunction("numpy", self._numpy.make_function(program))
        logger.debug("Using JAX: backend=%r, cross-checked with NumPy: %s", backend, program is not None)
        # The check applies even if NumPy has not run in this process, so that a resumed run selects the same.
        if program is not None:
            run = CrossCheckedFunction(run, self._numpy.make_function(program))
        return BoundFunction("jax", run)

    def _defer_compilation(self, backend: str, point_count: float, program: NumPyProgram) -> BoundFunction:
        """Run small batches in NumPy, and compile at the first larger one."""
        run_numpy = self._numpy.make_function(program)
        get_compiled = cache(lambda: self._select_compiled_backend(backend, point_count, program).run)

        def run_batch(points: Array) -> list[Array]:
            return run_numpy(points) if len(points) <= MAX_UNCOMPILED_BATCH_SIZE else get_compiled()(points)

        return BoundFunction("jax", run_batch)

    def _get_guarded_evaluator(self, data: dict[Variable, Array]) -> GraphEvaluator:
        """Return the evaluator for `data`, which the shared variables may no longer hold."""
        logger.debug("Binding the guarded gradient: a gradient is NaN at a finite log density")
        if all(value is data[variable] for variable, value in self.graph.get_data_by_input().items()):
            return self._guarded_evaluator
        sources = {variable: pytensor.shared(value, borrow=True) for variable, value in data.items()}
        graph = replace(self.graph, data=sources)
        return GraphEvaluator(graph, self._specification.layout, with_gradient=True, guarded=True)

    @cached_property
    def _guarded_evaluator(self) -> GraphEvaluator:
        return GraphEvaluator(self.graph, self._specification.layout, with_gradient=True, guarded=True)


def _estimate_jit_cost_ns(program: NumPyProgram) -> float:
    return JIT_COST_THRESHOLD_NS + LOOP_NODE_JIT_COST_NS * program.loop_node_count


def _make_unsupported_error(backend: str, error: Exception) -> ModelError:
    return ModelError(f"backend={backend!r} cannot run this model: {error}. Use backend='auto'.")
