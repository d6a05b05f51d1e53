"""Whitens each group of latents by a Gaussian approximation of its posterior given the other variables.

This is the reparametrisation of reparametrised variational Bayes (Tan 2021), a form of partial non-centring
(Papaspiliopoulos, Roberts and Sköld 2007). The conditional posterior is the prior, read from the model, times
a Gaussian surrogate for the likelihood. Their precisions add, so the layer is centred where the data are
informative and non-centred where they are not. Unlike Tan's Taylor expansion, the surrogate is fitted by
regression, and so needs only gradients.

Arrays follow `batched_linalg`: there are J groups of K latents, and B points.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from vbrefine.arrays import Array
from vbrefine.protocols import Pullback
from vbrefine.target.hierarchy import PriorTerms, Site
from vbrefine.transforms.batched_linalg import (
    compute_inverse_cholesky,
    matmul,
    matvec,
    outer,
    pull_back_inverse_cholesky,
    solve,
    solve_upper,
    sum_log_determinants,
    transpose,
)
from vbrefine.transforms.likelihood_regression import fit_gaussian_likelihood


@dataclass(frozen=True, eq=False)
class ConditionalGaussian:
    """Maps standard normal inputs to a site's latents, and leaves the other coordinates unchanged.

    The surrogate likelihood's score is `score + response @ (globals - centre) - precision @ effect`.

    Attributes:
        site: The latents and their prior.
        global_indices: The flat indices of the globals, none of which is in a site.
        centre: Shape (globals,).
        precision: Shape (K, K, J, 1).
        score: Shape (K, J, 1).
        response: Shape (K * J, globals).
    """

    # Conditional standard deviations from zero. Beyond this, float64 cannot resolve a latent's distribution,
    # so `inverse` returns NaN and q has zero density.
    MAX_WHITENED_MEAN: ClassVar[float] = 1e13
    # Strength of the ridge penalty that shrinks `precision` towards a diagonal matrix (empirical).
    DIAGONAL_SHRINKAGE: ClassVar[float] = 10.0
    # Of the likelihood to the prior. Below this at most points, as under a collapsed scale, the regression
    # would extrapolate noise to every larger scale, so the latent is left non-centred (empirical).
    MIN_RELATIVE_SCORE: ClassVar[float] = 1e-3

    site: Site
    global_indices: Array
    centre: Array
    precision: Array
    score: Array
    response: Array

    @classmethod
    def fit(cls, site: Site, global_indices: Array, points: Array, gradients: Array) -> Self:
        """Fit the surrogate to `points` and the log posterior's `gradients`, of shape (B, dimension)."""
        prior = site.compute_terms(points.T[site.parent_indices])
        latents = _gather_latents(site, points)
        effects = matvec(prior.effect_matrix, latents)
        prior_scores = prior.precision_mean - matvec(prior.precision, latents)
        latent_scores = _gather_latents(site, gradients) - prior_scores
        is_influenced = np.abs(latent_scores) >= cls.MIN_RELATIVE_SCORE * np.abs(prior_scores)
        mask = cls._arrange_groups(is_influenced.mean(axis=-1, keepdims=True) > 0.5)
        scores = np.nan_to_num(solve(transpose(prior.effect_matrix), latent_scores), posinf=0, neginf=0)
        centre, precision, intercept, response = fit_gaussian_likelihood(
            mask * cls._arrange_groups(effects),
            mask * cls._arrange_groups(scores),
            points[:, global_indices],
            cls.DIAGONAL_SHRINKAGE,
        )
        precision = np.where(mask & mask[:, None], precision, 0)
        return cls(
            site, global_indices, centre, precision, intercept, response.reshape(site.indices.size, -1)
        )

    @staticmethod
    def _arrange_groups(values: Array) -> Array:
        """Put the latents that have a common precision matrix along the first axis."""
        return values

    def forward(self, inputs: Array) -> tuple[Array, Array, Pullback]:
        site = self.site
        parents = inputs.T[site.parent_indices]
        prior, score, weighted_effect_matrix, inverse_factor, whitened_mean = self._compute_conditional(
            inputs, parents
        )
        whitened = whitened_mean + inputs.T[site.indices]
        latents = matvec(transpose(inverse_factor), whitened)
        outputs = inputs.copy()
        outputs.T[site.indices] = _apply_cosine_transform(site, latents, inverse=True)

        def pullback(gradient: Array) -> Array:
            # d_x is the gradient with respect to x.
            d_whitened = matvec(inverse_factor, _gather_latents(site, gradient))
            d_precision_mean = matvec(transpose(inverse_factor), d_whitened)
            d_precision = pull_back_inverse_cholesky(
                inverse_factor, outer(whitened, d_whitened) + outer(d_whitened, whitened_mean)
            )
            d_effect_matrix = 2 * matmul(weighted_effect_matrix, d_precision) + outer(score, d_precision_mean)
            d_terms = (d_precision, d_precision_mean, d_effect_matrix)
            d_prior = PriorTerms(*map(_sum_broadcast_groups, d_terms, prior, strict=True))
            d_score = matvec(prior.effect_matrix, d_precision_mean)
            d_inputs = gradient.copy()
            d_inputs.T[site.indices] = d_whitened
            d_inputs.T[site.parent_indices] += site.pullback(parents, d_prior)
            d_inputs[:, self.global_indices] += d_score.reshape(-1, len(inputs)).T @ self.response
            return d_inputs

        return outputs, sum_log_determinants(inverse_factor), pullback

    def inverse(self, outputs: Array) -> tuple[Array, Array]:
        site = self.site
        *_, inverse_factor, whitened_mean = self._compute_conditional(outputs, outputs.T[site.parent_indices])
        whitened = solve_upper(transpose(inverse_factor), _gather_latents(site, outputs))
        inputs = outputs.copy()
        inputs.T[site.indices] = whitened - whitened_mean
        inputs[np.abs(whitened_mean).max(axis=(0, 1)) > self.MAX_WHITENED_MEAN] = np.nan
        return inputs, sum_log_determinants(inverse_factor)

    def _compute_conditional(
        self, points: Array, parents: Array
    ) -> tuple[PriorTerms, Array, Array, Array, Array]:
        """Combine the prior and the surrogate likelihood at each point.

        Returns:
            The prior's terms; the likelihood's score at zero effect; its precision times the effect matrix;
            the inverse Cholesky factor R of the conditional precision; and the conditional mean times
            `inv(R.T)`.
        """
        prior = self.site.compute_terms(parents)
        score_shift = self.response @ (points[:, self.global_indices] - self.centre).T
        score = self.score + score_shift.reshape(*self.site.indices.shape, -1)
        weighted_effect_matrix = matmul(self.precision, prior.effect_matrix)
        transposed = transpose(prior.effect_matrix)
        inverse_factor = compute_inverse_cholesky(
            prior.precision + matmul(transposed, weighted_effect_matrix)
        )
        whitened_mean = matvec(inverse_factor, prior.precision_mean + matvec(transposed, score))
        return prior, score, weighted_effect_matrix, inverse_factor, whitened_mean


def _gather_latents(site: Site, points: Array) -> Array:
    """Return the site's coordinates in the basis where its groups are independent: shape (K, J, B)."""
    return _apply_cosine_transform(site, points.T[site.indices], inverse=False)


def _apply_cosine_transform(site: Site, values: Array, inverse: bool) -> Array:
    if site.cosine_transform is None:
        return values
    from scipy import fft  # slow to import

    transform_type, series_length = site.cosine_transform
    series = values.reshape(-1, series_length, values.shape[-1])
    transform = fft.idct if inverse else fft.dct
    return transform(series, transform_type, axis=1, norm="ortho").reshape(values.shape)


def _sum_broadcast_groups(gradient: Array, term: Array) -> Array:
    """Sum `gradient` over the J axis if `term` was broadcast along it."""
    return gradient.sum(axis=-2, keepdims=True) if term.shape[-2] == 1 else gradient
