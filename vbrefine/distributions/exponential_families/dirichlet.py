"""Dirichlet factors, and beta factors as the case of two categories. The sufficient statistic is "log"."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import digamma, gammaln

from vbrefine.arrays import Array, Rng, log_sum_exp
from vbrefine.distributions.exponential_families.base import Coefficients, Factor, Moments, sample_log_gamma

# The point estimate for a category with zero count. Zero itself has no unconstrained value.
MIN_PROBABILITY = 1e-15


@dataclass(frozen=True, eq=False)
class Dirichlet(Factor):
    """Unconstrained values are centred log ratios, without the last category's.

    `concentration` has shape (simplices, categories).
    """

    concentration: Array = field(default_factory=lambda: np.zeros((0, 0)))

    @property
    def category_count(self) -> int:
        return self.shape[-1]

    def update(self, coefficients: Coefficients) -> Self:
        concentration = coefficients["log"].reshape(-1, self.category_count) + 1
        self.require_valid(concentration > 0)
        return replace(self, concentration=concentration)

    def find_maximum(self, coefficients: Coefficients) -> Array:
        counts = coefficients["log"].reshape(-1, self.category_count)
        self.require_valid(counts >= 0, "has no maximum")
        totals = counts.sum(axis=1, keepdims=True)
        return self._unconstrain(np.log(counts + MIN_PROBABILITY * np.where(totals > 0, totals, 1)))

    def compute_moments(self) -> Moments:
        totals = self.concentration.sum(axis=1, keepdims=True)
        return {"log": (digamma(self.concentration) - digamma(totals)).ravel()}

    def compute_statistics(self, value: Array) -> Moments:
        return {"log": self._compute_log_probabilities(value[None])[0]}

    def compute_entropy(self) -> float:
        expected_log_kernel = float((self.concentration.ravel() - 1) @ self.compute_moments()["log"])
        return self._compute_log_normalizer() - expected_log_kernel

    def get_centre(self) -> Array:
        return self._unconstrain(digamma(self.concentration))

    def sample(self, count: int, rng: Rng) -> Array:
        return self._unconstrain(sample_log_gamma(self.concentration, count, rng))

    def log_density(self, values: Array) -> Array:
        log_kernel = self._compute_log_probabilities(values) @ (self.concentration.ravel() - 1)
        return log_kernel - self._compute_log_normalizer() + self.log_jacobian(values)

    def log_jacobian(self, values: Array) -> Array:
        simplex_count = values.shape[1] / (self.category_count - 1)
        constant = simplex_count * np.log(self.category_count)
        return self._compute_log_probabilities(values).sum(axis=1) + constant

    def get_parameters(self) -> dict[str, Array]:
        return {"concentration": self.concentration.reshape(self.shape)}

    def _unconstrain(self, log_weights: Array) -> Array:
        """Map unnormalised log probabilities, of shape (..., simplices, categories), to flat values."""
        centred = log_weights - log_weights.mean(axis=-1, keepdims=True)
        return centred[..., :-1].reshape(*log_weights.shape[:-2], -1)

    def _compute_log_probabilities(self, values: Array) -> Array:
        """Map rows of unconstrained values to shape (draws, simplices * categories)."""
        free = values.reshape(len(values), -1, self.category_count - 1)
        centred = np.concatenate([free, -free.sum(axis=-1, keepdims=True)], axis=-1)
        return (centred - log_sum_exp(centred, axis=-1)[..., None]).reshape(len(values), -1)

    def _compute_log_normalizer(self) -> float:
        return float(gammaln(self.concentration).sum() - gammaln(self.concentration.sum(axis=1)).sum())


@dataclass(frozen=True, eq=False)
class Beta(Dirichlet):
    """Unconstrained values are logits, which are twice the centred log ratios."""

    @property
    def category_count(self) -> int:
        return 2

    def log_jacobian(self, values: Array) -> Array:
        return self._compute_log_probabilities(values).sum(axis=1)

    def get_parameters(self) -> dict[str, Array]:
        alpha, beta = self.concentration.T
        return {"alpha": alpha.reshape(self.shape), "beta": beta.reshape(self.shape)}

    def _unconstrain(self, log_weights: Array) -> Array:
        return 2 * super()._unconstrain(log_weights)

    def _compute_log_probabilities(self, values: Array) -> Array:
        return super()._compute_log_probabilities(values / 2)
