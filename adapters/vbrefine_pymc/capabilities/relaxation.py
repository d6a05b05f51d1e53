"""A model's log joint as a function of the constrained values of its bounded fields, without their bounds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vbrefine.arrays import Array
from vbrefine.target.bounds import BoundsMap
from vbrefine_pymc.analysis.latent.partition import PARTITION, remove_support_checks
from vbrefine_pymc.analysis.log_joint import build_log_joint
from vbrefine_pymc.cache import GraphCache
from vbrefine_pymc.compat import view_without_transforms
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph.extraction import Graph
from vbrefine_pymc.graph_target import GraphTarget

SATURATED_COORDINATE = 800.0  # at which exp overflows in float64, and the logistic function is exactly 0 or 1


class RelaxedModel:
    """A `LogJointProvider`.

    Raises:
        NotImplementedError: No large variable has constant bounds and an elementwise transform.
    """

    def __init__(self, context: ModelContext) -> None:
        self.context, self.layout, self.backend = context, context.layout, context.backend
        model = context.model
        candidates = {
            block.name: _find_bounds(context, block.name)
            for block in context.layout.blocks
            if block.size > PARTITION.max_hyperparameter_count
            and model.rvs_to_transforms[model[block.name]] is not None
        }
        maps = {name: bounds for name, bounds in candidates.items() if bounds is not None}
        if not maps:
            raise NotImplementedError("no large variable has constant bounds")
        self._names, self.data_cache = tuple(maps), GraphCache()
        self.graph_cache = context.graph_cache.get_or_build(("relaxed", self._names), GraphCache)
        self.bounds = BoundsMap(
            *map(np.concatenate, zip(*((x.indices, x.origins, x.limits) for x in maps.values()), strict=True))
        )

    def extract_log_joint(self) -> Graph:
        def build_graph() -> Graph:
            model = view_without_transforms(self.context.model, self._names)
            return remove_support_checks(self.context.extract_graph([build_log_joint(model)]))

        return self.graph_cache.get_or_build("extracted", build_graph)


class RelaxedTarget(GraphTarget):
    def __init__(self, model: RelaxedModel) -> None:
        super().__init__(model)
        self._model = model

    def initial_point(self, initvals: Mapping[str, Any]) -> Array:
        return self._model.bounds.inverse(self._model.context.compute_initial_point(initvals)[None])[0][0]

    def constrain(self, points: Array, deterministics: Sequence[str]) -> dict[str, Array]:
        return self._model.context.constrain_points(self._model.bounds.forward(points)[0], deterministics)


def _find_bounds(context: ModelContext, name: str) -> BoundsMap | None:
    """Return the map that reproduces the variable's transform at random points, if there is one."""
    indices = context.layout.get_indices(name)
    points = context.initial_point + np.random.default_rng(0).standard_normal((4, context.layout.size))
    points[0, indices], points[1, indices] = -SATURATED_COORDINATE, SATURATED_COORDINATE
    with np.errstate(all="ignore"):
        values = context.constrain_points(points)[name].reshape(len(points), -1)
        if values.shape[1] != len(indices) or not np.isfinite(values[0]).all():
            return None
        bounds = BoundsMap(indices, values[0], values[1])
        return (
            bounds if np.allclose(bounds.inverse(points[2:])[0][:, indices], values[2:], rtol=1e-9) else None
        )
