"""The density and gradient of a target whose log joint is one PyTensor graph."""

import copy
import logging
from dataclasses import replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from pytensor.gradient import NullTypeGradError
from pytensor.scan.op import Scan

from vbrefine.arrays import Array
from vbrefine.target.base import SHORT_RUN_EVALUATIONS, Target
from vbrefine.target.layout import Layout
from vbrefine_pymc.backends.evaluator import BoundFunction, GraphEvaluator
from vbrefine_pymc.cache import GraphCache
from vbrefine_pymc.context import TYPICAL_SAMPLE_SIZE
from vbrefine_pymc.graph.extraction import Graph
from vbrefine_pymc.graph.inner_graphs import uses_op
from vbrefine_pymc.graph.reduction.reducer import reduce_graph
from vbrefine_pymc.graph.sums import build_simplified_sum

logger = logging.getLogger(__name__)

# The extra density evaluations to expect for each discrete coordinate, which no gradient serves (empirical).
EVALUATIONS_PER_DISCRETE_COORDINATE = 2 * TYPICAL_SAMPLE_SIZE


class LogJointProvider(Protocol):
    """What `GraphTarget` needs of a model. `ModelContext` documents the attributes."""

    layout: Layout
    backend: str
    graph_cache: GraphCache
    data_cache: GraphCache

    def extract_log_joint(self) -> Graph:
        """Return the log joint, which is built once and kept in `graph_cache`."""


class GraphTarget(Target):
    """Evaluates a log joint on the back end that suits the expected number of evaluations.

    All graphs and bound functions are in the provider's caches, so the target is cheap to copy and pickle.
    """

    def __init__(self, provider: LogJointProvider) -> None:
        self._provider = provider
        self.layout, self.backend = provider.layout, provider.backend
        self._expected_evaluation_count: float = SHORT_RUN_EVALUATIONS

    @cached_property
    def has_gradient(self) -> bool:  # type: ignore[override]
        return self._get_gradient_evaluator() is not None

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        log_densities, gradients = self._get_gradient_function().run(points)
        return log_densities, gradients

    def density(self, points: Array) -> Array:
        return self._get_density_function().run(points)[0]

    def work(self) -> float:
        if (evaluator := self._get_gradient_evaluator()) is None:
            return np.inf
        return self._provider.data_cache.get_or_build(
            "cost", lambda: evaluator.estimate_cost_ns(self.backend)
        )

    def expect(self, points: float) -> Self:
        target = copy.copy(self)
        target._expected_evaluation_count = points
        return target

    def _get_reduced_log_joint(self) -> Graph | None:
        cache = self._provider.data_cache
        return cache.get_or_build("reduced", lambda: reduce_graph(self._provider.extract_log_joint()))

    def _get_log_joint(self) -> Graph:
        def build_graph() -> Graph:
            graph = self._provider.extract_log_joint()
            return replace(graph, outputs=[build_simplified_sum(graph.outputs[0], set(graph.inputs))])

        return self._get_reduced_log_joint() or self._provider.graph_cache.get_or_build(
            "log_joint", build_graph
        )

    def _get_cache(self) -> GraphCache:
        """Return the cache for the evaluators. A reduced log joint holds for the current data only."""
        provider = self._provider
        return provider.graph_cache if self._get_reduced_log_joint() is None else provider.data_cache

    def _get_gradient_evaluator(self) -> GraphEvaluator | None:
        return self._get_cache().get_or_build("gradient", self._build_gradient_evaluator)

    def _build_gradient_evaluator(self) -> GraphEvaluator | None:
        if not self.layout.continuous_size:
            return None
        try:
            return GraphEvaluator(self._get_log_joint(), self.layout, with_gradient=True)
        except (NotImplementedError, NullTypeGradError) as error:
            logger.debug("The log joint has no gradient: %r", error)
            return None

    def _get_gradient_function(self) -> BoundFunction:
        key = ("gradient", self._expected_evaluation_count)
        return self._provider.data_cache.get_or_build(key, self._bind_gradient)

    def _get_density_function(self) -> BoundFunction:
        key = ("density", self._expected_evaluation_count)
        return self._provider.data_cache.get_or_build(key, self._bind_density)

    def _bind_gradient(self) -> BoundFunction:
        evaluator = self._get_gradient_evaluator()
        assert evaluator is not None
        return evaluator.bind(self.backend, self._expected_evaluation_count)

    def _bind_density(self) -> BoundFunction:
        evaluator = self._get_cache().get_or_build(
            "density", lambda: GraphEvaluator(self._get_log_joint(), self.layout, is_density=True)
        )
        evaluation_count = (
            self._expected_evaluation_count + EVALUATIONS_PER_DISCRETE_COORDINATE * self.layout.discrete_size
        )
        # On small data, a second compilation costs more than computing the unused gradient does.
        can_reuse_gradient = (
            not evaluator.graph.is_large() and not self.layout.discrete_size and self.has_gradient
        )
        # The gradient may need a compilation that the density does not, and may never be asked for.
        # A compiled scan is so much faster that it is worth that risk.
        has_scan = uses_op(evaluator.graph.outputs, Scan)
        if (
            can_reuse_gradient
            and (has_scan or not evaluator.prefers_numpy(self.backend, evaluation_count))
            and self._get_gradient_function().backend == "jax"
        ):
            logger.debug("The density reuses the compiled gradient function")
            return self._get_gradient_function()
        return evaluator.bind(self.backend, evaluation_count)
