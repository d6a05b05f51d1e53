"""A model's initial point and draws from its prior, in unconstrained space, without compilation."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.initial_point import make_initial_point_expression
from pytensor.graph import Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.random.basic import ScipyRandomVariable
from pytensor.tensor.random.type import RandomType

from vbrefine.arrays import Array, Rng
from vbrefine_pymc.analysis.components import get_distribution_op
from vbrefine_pymc.backends.numpy_program import ExecutionPlan
from vbrefine_pymc.graph.extraction import as_tensor, inline_graphs
from vbrefine_pymc.graph.interpreter import make_graph_function

# Flat priors have no sampler, a Scan is slow to interpret, and `scipy.stats` takes half a second to import.
UNSAMPLED_OPS = (FlatRV, HalfFlatRV, Scan, ScipyRandomVariable)


class InitialPointSampler:
    """Computes an unconstrained value for every free variable. The model's own generators are not advanced.

    Args:
        strategies: PyMC's initial-value strategy for each variable: a value, "prior" or "support_point".
    """

    def __init__(self, model: Any, strategies: Mapping[Variable, Any]) -> None:
        outputs = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=dict(strategies),
            return_transformed=True,
        )
        self._names = [variable.name for variable in model.free_RVs]
        self._outputs = [as_tensor(output) for output in outputs]
        if any(hasattr(output.type, "dims") for output in outputs):
            # Not `apply_rewrites`, for the reason given in `lower_to_tensor`.
            tags = ("lower_xtensor", "canonicalize")
            self._outputs = rewrite_graph(self._outputs, include=tags, clone=True)
        leaves = [variable for variable in ancestors(self._outputs) if variable.owner is None]
        self._rng_inputs = [leaf for leaf in leaves if isinstance(leaf.type, RandomType)]
        self._function = make_graph_function(self._rng_inputs, self._outputs, advance_generators=True)

    def sample_point(self, rng: Rng) -> dict[str, Array]:
        values = self._function(*[rng] * len(self._rng_inputs))
        return dict(zip(self._names, map(np.asarray, values), strict=True))

    def sample_batch(self, draw_count: int, rng: Rng) -> dict[str, Array]:
        """Return values with draws on the last axis. Raises NotImplementedError for an unsupported op."""
        # Binding evaluates the graph once, which must not advance `rng`.
        example_rngs, rngs = np.full(1, np.random.default_rng(0), object), np.full(draw_count, rng, object)
        program = self._plan.bind({}, [example_rngs] * len(self._rng_inputs))
        return dict(zip(self._names, program(*[rngs] * len(self._rng_inputs)), strict=True))

    @cached_property
    def _plan(self) -> ExecutionPlan:
        return ExecutionPlan(self._rng_inputs, inline_graphs(self._outputs))


def select_prior_strategies(model: Any) -> dict[Variable, Any]:
    """Return "prior" for each variable, or its existing strategy if it uses one of `UNSAMPLED_OPS`."""
    strategies = dict(model.rvs_to_initial_values)
    for variable in model.free_RVs:
        others = [other for other in model.basic_RVs if other is not variable]
        ops = [
            get_distribution_op(ancestor)
            for ancestor in ancestors([variable], blockers=others)
            if ancestor.owner and ancestor not in others
        ]
        inner_ops = [node.op for op in ops if hasattr(op, "fgraph") for node in op.fgraph.apply_nodes]
        if not any(isinstance(op, UNSAMPLED_OPS) for op in ops + inner_ops):
            strategies[variable] = "prior"
    return strategies
