"""Refits a mixture of Gaussians to weighted draws, as in population Monte Carlo.

Each moment is estimated as a correction to the component's own, so a mixture that is right does not change.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, log_sum_exp, normalize_log_weights
from vbrefine.distributions.mixture import GAUSSIAN_TAILS, Mixture, MixtureComponent
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.transport import Transport


class PopulationConfig(NamedTuple):
    """The values are empirical."""

    iteration_count: int = 3  # of expectation maximisation
    prior_draw_count: float = 4.0  # plus one for each coordinate; they hold a component to its old moments
    variance_ratio_range: tuple[float, float] = (0.5, 2.0)  # for each iteration
    min_weight: float = 0.003  # a region that few draws reached keeps its component


POPULATION = PopulationConfig()


def make_component(mean: Array, factor: Array) -> MixtureComponent:
    return MixtureComponent(len(mean), Transport((Gaussian.from_factor(mean, factor),)))


def get_gaussian(component: MixtureComponent) -> Gaussian:
    (gaussian,) = component.transport.layers
    assert isinstance(gaussian, Gaussian)
    return gaussian


def refit_mixture(q: Mixture, points: Array, log_weights: Array, log_proposal: Array | None) -> Mixture:
    """Return q, whose components are Gaussians, closer to the weighted `points`.

    `log_proposal` is the log density from which they were drawn. Without it there is no control variate.
    """
    config, weights, size = POPULATION, normalize_log_weights(log_weights), points.shape[1]
    prior_mass = (config.prior_draw_count + size) * np.sum(weights**2)
    for _ in range(config.iteration_count):
        terms = replace(q, tails=GAUSSIAN_TAILS).compute_component_log_densities(points)
        log_q = log_sum_exp(terms, axis=0)
        controls = np.zeros(1) if log_proposal is None else normalize_log_weights(log_q - log_proposal)
        component_excesses = np.nan_to_num(np.exp(terms - log_q)) * (weights - controls)
        masses = component_excesses.sum(axis=1) + controls.sum() * q.weights
        masses, components = np.maximum(masses, config.min_weight), []
        for component, row, mass in zip(q.components, component_excesses, masses, strict=True):
            whitened, row, gaussian = (
                component.whiten(points),
                row / (mass + prior_mass),
                get_gaussian(component),
            )
            mean = row @ whitened
            variances, vectors = np.linalg.eigh(
                (whitened.T * row) @ whitened + (1 - row.sum()) * np.eye(size) - np.outer(mean, mean)
            )
            factor = gaussian.factor @ vectors * np.sqrt(np.clip(variances, *config.variance_ratio_range))
            components.append(make_component(gaussian.shift + gaussian.factor @ mean, factor))
        q = replace(q, components=tuple(components), weights=masses / masses.sum())
    return q
