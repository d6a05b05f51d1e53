"""The affine layer, which represents mean-field, low-rank and full-rank Gaussians alike.

The map is `x -> shift + diag(scale) (I + V.T diag(s - 1) V) x`, where the rows of V are orthonormal. At rank
r in d dimensions, it and its inverse cost O(r d) for each point.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from vbrefine.arrays import Array
from vbrefine.protocols import Pullback

# Coordinates. Up to this, dense matrix operations cost little compared with the density (empirical).
MAX_LOW_COST_DENSE_DIMENSION = 100
# Coordinates. A dense matrix of this order takes 128 MB, and factorising it takes cubic time.
MAX_DENSE_DIMENSION = 4000


class GaussianConfig(NamedTuple):
    # Keeps the map invertible when a covariance factor is rank deficient.
    min_singular_value: float = 1e-12
    # Relative to `scale**2`: keeps a marginal variance positive under cancellation.
    min_relative_variance: float = 1e-24
    # Absolute log singular value. A direction rescaled by under about 5% is not stored (empirical).
    min_log_singular_value: float = 0.05


GAUSSIAN_CONFIG = GaussianConfig()


@dataclass(frozen=True, eq=False)
class Gaussian:
    """Rescales along `directions`, then scales and shifts each coordinate.

    Attributes:
        shift: The mean, of shape (dimension,).
        scale: Shape (dimension,).
        directions: Orthonormal rows, of shape (rank, dimension).
        singular_values: The factor along each direction, of shape (rank,).
    """

    shift: Array
    scale: Array
    directions: Array
    singular_values: Array

    @classmethod
    def diagonal(cls, shift: Array, scale: Array | float) -> Self:
        return cls(shift, np.full(shift.shape, scale), np.zeros((0, len(shift))), np.zeros(0))

    @classmethod
    def from_factor(cls, shift: Array, factor: Array) -> Self:
        """Build the Gaussian with covariance `factor @ factor.T`.

        The map uses the symmetric square root of the correlation matrix, so that each input stays as
        correlated as possible with the output of the same index.
        """
        scale = np.linalg.norm(factor, axis=1)
        vectors, singular_values, _ = np.linalg.svd(factor / scale[:, None], full_matrices=False)
        return cls(shift, scale, vectors.T, np.maximum(singular_values, GAUSSIAN_CONFIG.min_singular_value))

    @cached_property
    def log_jacobian(self) -> float:
        return float(np.log(self.scale).sum() + np.log(self.singular_values).sum())

    @cached_property
    def factor(self) -> Array:
        """The dense matrix of the linear part. The covariance is `factor @ factor.T`."""
        return self.scale[:, None] * self._scale_directions(np.eye(len(self.shift)), self.singular_values)

    @cached_property
    def inverse_factor(self) -> Array:
        return self._scale_directions(np.eye(len(self.shift)), 1 / self.singular_values) / self.scale

    def compute_marginal_sd(self) -> Array:
        relative_variance = 1 + (self.singular_values**2 - 1) @ self.directions**2
        return self.scale * np.sqrt(np.maximum(relative_variance, GAUSSIAN_CONFIG.min_relative_variance))

    def forward(self, inputs: Array) -> tuple[Array, float, Pullback]:
        if len(self.singular_values) == len(self.shift) <= MAX_LOW_COST_DENSE_DIMENSION:
            factor = self.factor
            return self.shift + inputs @ factor.T, self.log_jacobian, lambda gradient: gradient @ factor

        def pullback(gradient: Array) -> Array:
            return self._scale_directions(gradient * self.scale, self.singular_values)

        outputs = self.shift + self.scale * self._scale_directions(inputs, self.singular_values)
        return outputs, self.log_jacobian, pullback

    def inverse(self, outputs: Array) -> tuple[Array, float]:
        standardized = (outputs - self.shift) / self.scale
        return self._scale_directions(standardized, 1 / self.singular_values), self.log_jacobian

    def compose(self, inner: Gaussian, rank: int) -> Gaussian:
        """Return one layer for the distribution that `inner` followed by `self` produces.

        If the dimension exceeds `rank`, the result is truncated by `select_extreme_singular_values`.
        """
        shift = self.forward(inner.shift[None])[0][0]
        if len(shift) <= rank:
            return Gaussian.from_factor(shift, self.factor @ inner.factor)
        scale = self.scale * inner.scale
        # After division by `scale`, the composition is the identity outside the span of these rows.
        span = np.vstack([self.directions / inner.scale, self.directions * inner.scale, inner.directions])
        if not len(span):
            return Gaussian.diagonal(shift, scale)
        basis = np.linalg.qr(span.T)[0].T
        outer_images = self._scale_directions(basis / inner.scale, self.singular_values) * inner.scale
        images = inner._scale_directions(outer_images, inner.singular_values)
        rotation, singular_values, _ = np.linalg.svd(np.linalg.qr(images.T, mode="r").T)
        selected = select_extreme_singular_values(singular_values, rank)
        return Gaussian(shift, scale, rotation[:, selected].T @ basis, singular_values[selected])

    def _scale_directions(self, points: Array, factors: Array) -> Array:
        if not len(factors):
            return points
        return points + ((points @ self.directions.T) * (factors - 1)) @ self.directions


def select_extreme_singular_values(singular_values: Array, rank: int) -> Array:
    """Return up to `rank` indices, by decreasing absolute log singular value, omitting values near one."""
    magnitudes = np.abs(np.log(singular_values))
    order = np.argsort(-magnitudes)[:rank]
    return order[magnitudes[order] > GAUSSIAN_CONFIG.min_log_singular_value]
