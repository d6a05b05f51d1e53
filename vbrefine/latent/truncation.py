"""A latent Gaussian approximation truncated to its latents' bounds, and sampled by rejection."""

import logging
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.distributions.mixture import BlockApproximation
from vbrefine.latent.conditional_map import ConditionalMaps
from vbrefine.latent.distribution import LatentGaussianDistribution
from vbrefine.target.bounds import BoundsMap

logger = logging.getLogger(__name__)


class TruncationConfig(NamedTuple):
    """The values are empirical."""

    # The draws that estimate the probability within the bounds.
    hyperparameter_draw_count: int = 256
    latent_draw_count: int = 16  # for each of those
    min_probability: float = 0.02  # each rejected draw costs a factorisation
    max_batch_values: int = 2**22  # bounds the memory of the rejected draws


TRUNCATION = TruncationConfig()


@dataclass(frozen=True, eq=False)
class TruncatedLatentGaussian(BlockApproximation):
    """A distribution over unconstrained points.

    Attributes:
        untruncated: The distribution over points whose bounded latents have their constrained values.
        probability: An estimate of its mass within the bounds.
        log_density_se: The standard error of the logarithm of that estimate.
    """

    untruncated: LatentGaussianDistribution
    probability: float
    log_density_se: float

    @classmethod
    def truncate(cls, untruncated: LatentGaussianDistribution, rng: Rng) -> Self:
        config, structure = TRUNCATION, untruncated.conditionals.structure
        hyperparameters = untruncated.hyperparameters.sample(config.hyperparameter_draw_count, rng)
        seed, bounds = int(rng.integers(2**63)), _get_bounds(untruncated)

        def estimate_probabilities(indices: Array, maps: ConditionalMaps) -> Array:
            rows = indices.repeat(config.latent_draw_count)
            whitened = np.random.default_rng([seed, indices[0]]).standard_normal(
                (len(rows), structure.latent_count)
            )
            _, log_jacobians = bounds.forward(
                structure.join_points(hyperparameters[rows], maps.forward(whitened))
            )
            return np.isfinite(log_jacobians).reshape(len(indices), -1).mean(axis=1)

        estimates = untruncated.conditionals.apply(hyperparameters, estimate_probabilities)
        probability = estimates.mean()
        logger.debug("%.3f of the approximation is within the latents' bounds", probability)
        return cls(
            untruncated, float(probability), float(estimates.std() / probability / len(estimates) ** 0.5)
        )

    def sample(self, count: int, rng: Rng) -> Array:
        structure = self.untruncated.conditionals.structure
        points = np.empty((count, structure.latent_count + len(structure.hyper_indices)))
        max_batch_size, filled_count = 1 + TRUNCATION.max_batch_values // points.shape[1], 0
        while (missing_count := count - filled_count) > 0:
            batch_size = min(math.ceil(missing_count / self.probability), max_batch_size)
            draws, log_jacobians = _get_bounds(self.untruncated).forward(
                self.untruncated.sample(batch_size, rng)
            )
            draws = draws[np.isfinite(log_jacobians)][:missing_count]
            points[filled_count : (filled_count := filled_count + len(draws))] = draws
        return points

    def log_density(self, points: Array) -> Array:
        bounded_points, log_jacobians = _get_bounds(self.untruncated).inverse(points)
        return self.untruncated.log_density(bounded_points) - log_jacobians - math.log(self.probability)

    def build_proposal(self, rng: Rng) -> Self:
        """The proposal has other hyperparameters, and so another probability within the bounds."""
        return self.truncate(self.untruncated.build_proposal(rng), rng)


def _get_bounds(distribution: LatentGaussianDistribution) -> BoundsMap:
    relaxation = distribution.conditionals.structure.relaxation
    assert relaxation is not None
    return relaxation.bounds
