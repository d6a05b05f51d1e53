"""`CrossedEffects` where one scale governs every prior precision that varies, as with one grouping factor.

The effects' conditional precision is then A + t B, for constant matrices and a scalar t. One generalised
eigendecomposition diagonalises it for every t (as in FaST-LMM, Lippert et al. 2011), so no point needs a
factorisation. Vectors here have shape (latents, points).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from vbrefine.arrays import Array
from vbrefine.protocols import Pullback
from vbrefine.target.hierarchy import PriorTerms
from vbrefine.transforms.conditional_gaussian import ConditionalGaussian
from vbrefine.transforms.crossed_effects import CrossedEffects

LOG_PRECISION_TOLERANCE = 1e-9  # far above rounding error
MIN_EFFECT_SCALE = 1e-100  # the map has reached its limit there, and the square does not underflow


class _Basis(NamedTuple):
    vectors: Array  # columns, in which the conditional precision is diagonal
    inverse: Array
    squares: Array  # of the elements of `vectors`
    rotation: Array  # from the inputs to that basis, so that each input moves mostly its own latent
    likelihood_precision: Array  # (latents, 1): the diagonal in that basis
    log_determinant: float


class _Conditional(NamedTuple):
    """The distribution of the effects at each point. `mean` and `variance` are in the basis."""

    prior: PriorTerms
    scale: Array  # of each latent in its effect
    prior_precision: Array
    prior_precision_mean: Array
    mean: Array
    variance: Array
    log_jacobian: Array


@dataclass(frozen=True, eq=False)
class SharedScaleEffects(ConditionalGaussian):
    """The inherited fields are those of `CrossedEffects`.

    Attributes:
        prior_precision: Of each effect, at a typical point. Shape (latents,).
        is_scaled: Whether that precision varies with the shared scale. Shape (latents,).
    """

    prior_precision: Array
    is_scaled: Array

    @classmethod
    def from_crossed(cls, layer: CrossedEffects, points: Array) -> Self | None:
        """Return a layer for the same distribution, or None if several scales vary over `points`."""
        precision, _, scale = _flatten_terms(layer.site.compute_terms(points.T[layer.site.parent_indices]))
        log_precisions = np.log(precision / scale**2)
        typical = log_precisions.mean(axis=1)
        deviations = log_precisions - typical[:, None]
        is_scaled = np.abs(deviations).max(axis=1) > LOG_PRECISION_TOLERANCE
        if not (np.isfinite(typical).all() and np.isfinite(layer.precision).all() and is_scaled.any()):
            return None
        if np.ptp(deviations[is_scaled], axis=0).max() > LOG_PRECISION_TOLERANCE:
            return None
        surrogate = layer.centre, layer.precision, layer.score, layer.response
        return cls(layer.site, layer.global_indices, *surrogate, np.exp(typical), is_scaled)

    def forward(self, inputs: Array) -> tuple[Array, Array, Pullback]:
        (indices,), parents, basis = self.site.indices, inputs.T[self.site.parent_indices], self._basis
        prior, scale, precision, precision_mean, mean, variance, log_jacobian = self._condition(
            inputs, parents
        )
        signs, sd = np.sign(scale), np.sqrt(variance)
        coefficients = mean + sd * (basis.rotation @ (signs * inputs.T[indices]))
        outputs = inputs.copy()
        outputs.T[indices] = latents = basis.vectors @ coefficients / scale

        def pullback(gradient: Array) -> Array:
            # d_x is the gradient with respect to x.
            d_latents = gradient.T[indices]
            d_coefficients = basis.vectors.T @ (d_latents / scale)
            d_precision = basis.squares @ (-0.5 * variance * (d_coefficients * (coefficients + mean) + 1))
            d_score = basis.vectors @ (variance * d_coefficients)
            d_log_scale = -(d_latents * latents + 1 + 2 * d_precision * precision + d_score * precision_mean)
            d_terms = (d_precision / scale**2, d_score / scale, d_log_scale / scale)
            d_prior = (
                d_term.reshape(*term.shape[:-1], -1) for d_term, term in zip(d_terms, prior, strict=True)
            )
            d_inputs = gradient.copy()
            d_inputs.T[indices] = signs * (basis.rotation.T @ (sd * d_coefficients))
            d_inputs.T[self.site.parent_indices] += self.site.pullback(parents, PriorTerms(*d_prior))
            d_inputs[:, self.global_indices] += d_score.T @ self.response
            return d_inputs

        return outputs, log_jacobian, pullback

    def inverse(self, outputs: Array) -> tuple[Array, Array]:
        (indices,), basis = self.site.indices, self._basis
        conditional = self._condition(outputs, outputs.T[self.site.parent_indices])
        scale, mean, sd = conditional.scale, conditional.mean, np.sqrt(conditional.variance)
        whitened = (basis.inverse @ (scale * outputs.T[indices]) - mean) / sd
        inputs = outputs.copy()
        inputs.T[indices] = np.sign(scale) * (basis.rotation.T @ whitened)
        inputs[np.abs(mean / sd).max(axis=0) > self.MAX_WHITENED_MEAN] = np.nan
        return inputs, conditional.log_jacobian

    def _condition(self, points: Array, parents: Array) -> _Conditional:
        prior, basis = self.site.compute_terms(parents), self._basis
        precision, precision_mean, scale = _flatten_terms(prior)
        magnitude = np.maximum(np.abs(scale), MIN_EFFECT_SCALE)
        scale = np.copysign(magnitude, scale)
        precision, precision_mean = precision / scale**2, precision_mean / scale
        score = self.score[:, 0] + self.response @ (points[:, self.global_indices] - self.centre).T
        variance = 1 / (basis.likelihood_precision + basis.squares.T @ precision)
        mean = variance * (basis.vectors.T @ (precision_mean + score))
        log_jacobian = np.log(np.sqrt(variance) / magnitude).sum(axis=0) + basis.log_determinant
        return _Conditional(prior, scale, precision, precision_mean, mean, variance, log_jacobian)

    @cached_property
    def _basis(self) -> _Basis:
        """Eliminate the unscaled effects first. The exact zeros of that form survive any extreme scale."""
        scaled, fixed, identity = self.is_scaled, ~self.is_scaled, np.eye(len(self.is_scaled))
        likelihood, fixed_precision = self.precision[..., 0, 0], np.diag(fixed * self.prior_precision)
        sd = (self.prior_precision + fixed * np.diag(likelihood)) ** -0.5
        matrix = (likelihood + fixed_precision) * np.outer(sd, sd)
        regression, eigenvectors = np.zeros((2, *matrix.shape))
        regression[np.ix_(fixed, scaled)] = np.linalg.lstsq(
            matrix[fixed][:, fixed], matrix[fixed][:, scaled]
        )[0]
        block_diagonal = (identity - regression).T @ matrix @ (identity - regression)
        for block in (np.ix_(fixed, fixed), np.ix_(scaled, scaled)):
            eigenvectors[block] = np.linalg.eigh(block_diagonal[block]).eigenvectors
        vectors = sd[:, None] * ((identity - regression) @ eigenvectors)
        return _Basis(
            vectors,
            eigenvectors.T @ (identity + regression) / sd,
            vectors**2,
            eigenvectors.T,
            np.maximum(np.sum(vectors * (likelihood @ vectors), axis=0), 0)[:, None],
            float(np.log(sd).sum()),
        )


def _flatten_terms(prior: PriorTerms) -> list[Array]:
    return [term.reshape(term.shape[-2:]) for term in prior]
