"""Refits a transport by minimising the Fisher divergence (Seyboldt, Carlson and Carpenter 2026).

Under a perfect transport the whitened posterior is a standard normal, whose score is minus the point. The
Fisher divergence is the mean square of the score residual, point + score. No new evaluations are needed.

The diagonal and dense estimators are those of the paper. The low-rank estimator, the non-linear layers and
the validation on held-out draws are specific to this library.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from vbrefine.adaptation.gaussian_layer import compose_with_rank_limit, split_gaussian_layer
from vbrefine.arrays import Array, compute_squared_norms
from vbrefine.protocols import Layer
from vbrefine.target.base import Target
from vbrefine.target.capabilities import get_sites
from vbrefine.transforms.conditional_scale import ConditionalScale
from vbrefine.transforms.gaussian import (
    MAX_LOW_COST_DENSE_DIMENSION,
    Gaussian,
    select_extreme_singular_values,
)
from vbrefine.transforms.hierarchy import fit_hierarchical_layers
from vbrefine.transforms.quantile_map import QuantileMap, decouple_coordinates, get_tabulated_indices
from vbrefine.transforms.sinh_arcsinh import SinhArcsinh
from vbrefine.transforms.transport import Transport, pull_back

logger = logging.getLogger(__name__)


class ScoreMatchingConfig(NamedTuple):
    """The values are empirical."""

    training_fraction: float = 0.75  # of the draws; the others validate the refit
    min_dense_ess_per_dimension: float = 4.0  # below this a dense covariance is too noisy
    max_update_rank: int = 32  # directions in one low-rank update
    draws_per_direction: int = 6  # limits the rank that a small sample can support
    min_log_singular_value: float = 0.15  # in absolute value; a smaller correction is treated as noise
    min_skew_residual: float = 0.01  # the Fisher divergence along an axis that merits a sinh-arcsinh map
    max_skew_value_count: int = 150_000  # draws times axes, which bounds the cost of fitting those maps
    # Where the density is flat the scores vanish. This floor on the product of the scales of points and
    # scores, which is 1 for a Gaussian, keeps the fitted scale finite.
    min_score_scale: float = 1e-3
    ridge: float = 1e-8  # added to covariances, which are singular if the draws span too few directions
    min_sd: float = 1e-150  # prevents division by zero
    min_variance: float = 1e-300  # likewise


SCORE_MATCHING = ScoreMatchingConfig()


@dataclass(frozen=True)
class ScoreSample:
    """Weighted draws from the posterior, with their scores."""

    points: Array  # (draw, continuous)
    gradients: Array  # (draw, continuous): of the log density
    weights: Array  # (draw,): they sum to one

    @classmethod
    def from_unweighted(cls, points: Array, gradients: Array) -> Self:
        return cls(points, gradients, np.full(len(points), 1 / len(points)))

    def __getitem__(self, rows: slice | Array) -> ScoreSample:
        weights = self.weights[rows]
        return ScoreSample(self.points[rows], self.gradients[rows], weights / weights.sum())

    def split_rows(self, fraction: float) -> tuple[ScoreSample, ScoreSample]:
        """Return the first `fraction` of the draws, and the remainder."""
        index = int(fraction * len(self.points))
        return self[:index], self[index:]

    def pull_back(self, layer: Layer) -> ScoreSample:
        """Return the sample in the input coordinates of `layer`."""
        return ScoreSample(*pull_back(layer, self.points, self.gradients), self.weights)

    def compute_deviations(self) -> tuple[Array, Array]:
        """Return points and gradients, centred and scaled so that their cross products are covariances."""
        sqrt_weights = np.sqrt(self.weights)[:, None]
        return (
            sqrt_weights * (self.points - self.weights @ self.points),
            sqrt_weights * (self.gradients - self.weights @ self.gradients),
        )


def compute_fisher_divergence(transport: Transport, sample: ScoreSample) -> float:
    """Estimate the divergence between the whitened posterior and a standard normal. NaN becomes inf."""
    whitened = sample.pull_back(transport)
    divergence = whitened.weights @ compute_squared_norms(whitened.points + whitened.gradients)
    return float(np.nan_to_num(divergence, nan=np.inf))


def match_scores(transport: Transport, sample: ScoreSample, target: Target) -> tuple[Transport, float]:
    """Refit `transport`, or replace it by hierarchical coordinates, if that helps on held-out draws.

    Returns:
        The new transport and the fraction of the Fisher divergence that remains, or `(transport, 1.0)`.
    """
    training, held_out = sample.split_rows(SCORE_MATCHING.training_fraction)
    initial_divergence = compute_fisher_divergence(transport, held_out)
    estimators = {"refit": partial(_refit_transport, transport)}
    if get_sites(target) and not len(get_tabulated_indices(transport)):  # a table belongs to its hierarchy
        estimators["hierarchy"] = partial(match_hierarchy, target)
    divergences = {}
    for name, estimate_transport in estimators.items():
        try:
            divergences[name] = compute_fisher_divergence(estimate_transport(training), held_out)
        except np.linalg.LinAlgError:  # chains that never moved have a singular covariance
            divergences[name] = np.inf
    best = min(divergences, key=divergences.__getitem__)
    is_improved = divergences[best] < initial_divergence
    logger.debug(
        "score matching selected %s: held-out Fisher divergences %s, current %.3g",
        best if is_improved else "no change",
        divergences,
        initial_divergence,
    )
    if is_improved:
        with suppress(np.linalg.LinAlgError):  # a held-out draw can make the covariance singular too
            return estimators[best](sample), divergences[best] / initial_divergence
    return transport, 1.0


def estimate_transport_gain(transport: Transport, sample: ScoreSample) -> float:
    """Return the factor by which `transport` has a lower Fisher divergence than the best diagonal map."""
    diagonal = Transport((_match_diagonal(sample),))
    return compute_fisher_divergence(diagonal, sample) / (compute_fisher_divergence(transport, sample) + 1)


def match_hierarchy(target: Target, sample: ScoreSample) -> Transport:
    """Fit a new transport whose outer layers follow the model's hierarchy."""
    hierarchy = fit_hierarchical_layers(target, sample.points, sample.gradients)
    gaussian = _match_diagonal(sample.pull_back(hierarchy))
    return _refit_transport(Transport((gaussian, *hierarchy.layers)), sample)


def match_without_tables(transport: Transport, sample: ScoreSample) -> Transport:
    """Fit a smooth transport that has the layers of `transport` outside its `QuantileMap`."""
    gaussian, outer = split_gaussian_layer(transport, sample.points.shape[1])
    indices = get_tabulated_indices(outer)
    outer = Transport(tuple(layer for layer in outer.layers if not isinstance(layer, QuantileMap)))
    marginals = _match_diagonal(sample.pull_back(outer))
    shift, scale = marginals.shift, gaussian.scale.copy()
    scale[indices] = marginals.scale[indices]
    return _refit_transport(Transport((replace(gaussian, shift=shift, scale=scale), *outer.layers)), sample)


def _refit_transport(transport: Transport, sample: ScoreSample) -> Transport:
    """Update the Gaussian layer, and fit new non-linear layers inside it. The outer layers are unchanged."""
    dimension = sample.points.shape[1]
    gaussian, outer = split_gaussian_layer(transport, dimension)
    sample = sample.pull_back(outer)
    ess = 1 / np.sum(sample.weights**2)
    min_dense_ess = SCORE_MATCHING.min_dense_ess_per_dimension * dimension
    is_dense = dimension <= MAX_LOW_COST_DENSE_DIMENSION and ess >= min_dense_ess
    for estimate_update in (_match_dense,) if is_dense else (_match_diagonal, _match_low_rank):
        gaussian = compose_with_rank_limit(gaussian, estimate_update(sample.pull_back(gaussian)))

    tabulated_indices = get_tabulated_indices(outer)
    gaussian = decouple_coordinates(gaussian, tabulated_indices)
    sample, layers = sample.pull_back(gaussian), [gaussian, *outer.layers]
    if is_dense and not len(tabulated_indices):
        scaling = ConditionalScale.fit(sample.points, sample.gradients, sample.weights)
        if scaling is not None:
            sample, layers = sample.pull_back(scaling), [scaling, *layers]
    skew = SinhArcsinh.fit(sample.points, sample.gradients, sample.weights, _select_skewed_axes(sample))
    return Transport((skew, *layers) if len(skew.axes) else tuple(layers))


def _select_skewed_axes(sample: ScoreSample) -> Array:
    """Return the sorted indices of the axes with the largest mean squared score residuals."""
    residuals = sample.weights @ (sample.points + sample.gradients) ** 2
    max_axis_count = SCORE_MATCHING.max_skew_value_count // len(sample.points)
    axis_count = min(np.sum(residuals > SCORE_MATCHING.min_skew_residual), max_axis_count)
    return np.sort(np.argsort(-residuals)[:axis_count])


def _match_diagonal(sample: ScoreSample) -> Gaussian:
    """Return the diagonal map under which points and scores have equal standard deviations."""
    config = SCORE_MATCHING
    points, gradients = sample.compute_deviations()
    point_sd = np.maximum(np.linalg.norm(points, axis=0), config.min_sd)
    gradient_sd = np.maximum(np.linalg.norm(gradients, axis=0), config.min_score_scale / point_sd)
    scale = np.sqrt(point_sd / gradient_sd)
    # The score has zero mean, so it is a control variate for the mean of the points.
    gradient_variance = np.maximum(np.sum(gradients**2, axis=0), config.min_variance)
    coefficients = np.clip(-np.sum(points * gradients, axis=0) / gradient_variance, 0, scale**2)
    return Gaussian.diagonal(sample.weights @ (sample.points + coefficients * sample.gradients), scale)


def _match_dense(sample: ScoreSample) -> Gaussian:
    """Return the map whose covariance is the geometric mean of Cov(points) and the inverse of Cov(scores)."""
    points, gradients = sample.compute_deviations()
    ridge = SCORE_MATCHING.ridge * np.eye(points.shape[1])
    cholesky = np.linalg.cholesky(points.T @ points + ridge)
    eigenvalues, eigenvectors = np.linalg.eigh(cholesky.T @ (gradients.T @ gradients + ridge) @ cholesky)
    factor = cholesky @ eigenvectors * np.maximum(eigenvalues, SCORE_MATCHING.min_score_scale) ** -0.25
    shift = sample.weights @ sample.points + factor @ (factor.T @ (sample.weights @ sample.gradients))
    return Gaussian.from_factor(shift, factor)


def _match_low_rank(sample: ScoreSample) -> Gaussian:
    """Rescale the principal directions of the score residual, where the variance is too large or too small.

    One half of the sample selects the directions and the other estimates their scales, to avoid overfitting.
    """
    config, dimension = SCORE_MATCHING, sample.points.shape[1]
    selection, estimation = sample.split_rows(1 / 2)
    residuals = np.add(*selection.compute_deviations())
    _, eigenvectors = np.linalg.eigh(residuals @ residuals.T)
    rank = min(config.max_update_rank, len(residuals) // config.draws_per_direction, dimension)
    basis = np.linalg.qr(residuals.T @ eigenvectors[:, len(residuals) - rank :])[0]

    projected = ScoreSample(estimation.points @ basis, estimation.gradients @ basis, estimation.weights)
    rotation, singular_values, _ = np.linalg.svd(_match_dense(projected).factor)
    indices = select_extreme_singular_values(singular_values, rank)
    indices = indices[np.abs(np.log(singular_values[indices])) > config.min_log_singular_value]
    directions = (basis @ rotation[:, indices]).T
    return Gaussian(np.zeros(dimension), np.ones(dimension), directions, singular_values[indices])
