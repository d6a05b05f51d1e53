"""q for a latent Gaussian model: a mixture over the hyperparameters, times the conditional Gaussian."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vbrefine.arrays import LOG_2PI, Array, Rng, compute_squared_norms
from vbrefine.distributions.mixture import BlockApproximation, Mixture
from vbrefine.latent.conditional import ConditionalGaussians
from vbrefine.latent.conditional_map import ConditionalMaps

# Of the components' weights in an importance proposal. At a fifth of the efficiency, it keeps the
# importance weights small in the tails that the minor components cover. Empirical.
PROPOSAL_WEIGHT_EXPONENT = 0.5


@dataclass(frozen=True, eq=False)
class LatentGaussianDistribution(BlockApproximation):
    """Each draw costs one factorisation."""

    hyperparameters: Mixture
    conditionals: ConditionalGaussians

    def sample(self, count: int, rng: Rng) -> Array:
        structure = self.conditionals.structure
        hyperparameters = self.hyperparameters.sample(count, rng)
        points = structure.join_points(
            hyperparameters, whitened := rng.standard_normal((count, structure.latent_count))
        )

        def transform_rows(indices: Array, maps: ConditionalMaps) -> Array:
            points[indices[:, None], structure.latent_indices] = maps.forward(whitened[indices])
            return maps.log_jacobians

        log_jacobians = self.conditionals.apply(hyperparameters, transform_rows)
        self._latest_sample.clear()
        self._latest_sample[self._compute_key(points)] = self._combine_densities(
            hyperparameters, compute_squared_norms(whitened), log_jacobians
        )
        return points

    def log_density(self, points: Array) -> Array:
        """That of the latest sample is cached, which halves the cost of importance sampling."""
        if (log_densities := self._latest_sample.get(self._compute_key(points))) is not None:
            return log_densities.copy()
        structure = self.conditionals.structure
        hyperparameters = points[:, structure.hyper_indices]

        def whiten_rows(indices: Array, maps: ConditionalMaps) -> Array:
            squared_norms = compute_squared_norms(maps.inverse(points[indices][:, structure.latent_indices]))
            return np.column_stack(np.broadcast_arrays(squared_norms, maps.log_jacobians))

        columns = self.conditionals.apply(hyperparameters, whiten_rows).reshape(-1, 2).T
        return self._combine_densities(hyperparameters, *columns)

    def build_proposal(self, rng: Rng) -> LatentGaussianDistribution:
        weights = self.hyperparameters.weights**PROPOSAL_WEIGHT_EXPONENT
        return replace(self, hyperparameters=replace(self.hyperparameters, weights=weights / weights.sum()))

    def _combine_densities(self, hyperparameters: Array, squared_norms: Array, log_jacobians: Array) -> Array:
        constant = self.conditionals.structure.latent_count * LOG_2PI
        return (
            self.hyperparameters.log_density(hyperparameters) - (squared_norms + constant) / 2 - log_jacobians
        )

    @cached_property
    def _latest_sample(self) -> dict[bytes, Array]:
        return {}

    @staticmethod
    def _compute_key(points: Array) -> bytes:
        return (points @ np.cos(np.arange(points.shape[1]))).tobytes()
