"""Fits the sites of a latent Gaussian model at fixed hyperparameters.

Newton's method finds the conditional mode. Fixed-point passes then match the expected curvature and gradient,
which are the stationarity conditions of the ELBO (Opper and Archambeau 2009).
"""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.errors import UnsuitableFamilyError
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.latent.conditional import ConditionalGaussians
from vbrefine.latent.conditional_map import ConditionalMaps
from vbrefine.latent.sites import Expansion
from vbrefine.target.latent_structure import LatentStructure

logger = logging.getLogger(__name__)


class SiteFitConfig(NamedTuple):
    """The values are empirical."""

    max_newton_steps: int = 40
    step_fractions: tuple[float, ...] = (1, 0.5, 0.2, 0.03, 1e-3)
    newton_tolerance: float = 0.5  # nats
    dampings: tuple[float, ...] = (0, 0.01, 0.1, 1)
    # Secants' half-widths, relative to one plus the predictor's magnitude.
    newton_secant: float = 1e-4
    min_secant: float = 1e-7
    max_pass_count: int = 5
    pass_tolerance: float = 0.05  # the root mean square move of the predictors, in sd
    draw_count: int = 48  # to estimate the predictors' sd
    max_draw_values: int = 2**22
    elbo_draw_count: int = 4  # antithetic pairs


SITE_FIT = SiteFitConfig()


class SiteFit(NamedTuple):
    conditionals: ConditionalGaussians
    reference_map: ConditionalMaps

    def get_centre(self) -> Array:
        """Return the flat point whose latents are at their conditional mean."""
        structure = self.conditionals.structure
        latents = self.reference_map.forward(np.zeros((1, structure.latent_count)))
        return structure.join_points(self.conditionals.expansion.hyperparameters, latents)[0]


def fit_sites(evaluator: DensityEvaluator, structure: LatentStructure, start: Array, rng: Rng) -> SiteFit:
    """Fit at the hyperparameters of the flat point `start`. Raises UnsuitableFamilyError if that fails."""
    fit = find_conditional_mode(evaluator, structure, start)
    hyperparameters, row_count = start[structure.hyper_indices], len(fit.conditionals.expansion.centres)
    draw_count = np.clip(SITE_FIT.max_draw_values // row_count, SITE_FIT.elbo_draw_count, SITE_FIT.draw_count)
    draws = rng.standard_normal((draw_count + 1, structure.latent_count))
    draws[0] = 0
    antithetic = np.vstack([sign * draws[1 : 1 + SITE_FIT.elbo_draw_count] for sign in (1, -1)])

    def compute_log_ratios(conditional: ConditionalMaps) -> Array:
        return (
            evaluator.density(structure.join_points(hyperparameters, conditional.forward(antithetic)))
            + conditional.log_jacobians
        )

    log_ratios = compute_log_ratios(fit.reference_map)
    for index in range(SITE_FIT.max_pass_count):
        predictors, previous = fit.reference_map.compute_predictors(draws), fit.conditionals.expansion
        centres, sd = predictors[0], np.sqrt(np.mean((predictors[1:] - predictors[0]) ** 2, axis=0))
        steps = np.maximum(sd, SITE_FIT.min_secant * (1 + np.abs(centres)))
        if index and np.sqrt(np.mean(((centres - previous.centres) / steps) ** 2)) < SITE_FIT.pass_tolerance:
            break
        if (proposed := _build_fit(structure, Expansion(hyperparameters, centres, steps))) is None:
            break
        proposed_ratios = compute_log_ratios(proposed.reference_map)
        changes = proposed_ratios - log_ratios
        if not (changes.mean() > -changes.std() - SITE_FIT.newton_tolerance or changes.mean() == np.inf):
            logger.debug("a pass over the sites lowered the ELBO by %.3g", -changes.mean())
            break
        fit, log_ratios = proposed, proposed_ratios
    return fit


def find_conditional_mode(evaluator: DensityEvaluator, structure: LatentStructure, start: Array) -> SiteFit:
    """Return the Laplace approximation of the latents, at the hyperparameters of the flat point `start`."""
    hyperparameters, latents = start[structure.hyper_indices], start[structure.latent_indices]
    coefficients, (value,) = (
        structure.compute_coefficients(hyperparameters[None]),
        evaluator.density(start[None]),
    )
    fractions, fit = np.array(SITE_FIT.step_fractions)[:, None], None
    for _ in range(SITE_FIT.max_newton_steps):
        centres = structure.compute_predictors(
            coefficients, structure.solve_variables(coefficients, latents[None, :, None])
        ).ravel()
        steps = SITE_FIT.newton_secant * (1 + np.abs(centres))
        if (fit := _build_fit(structure, Expansion(hyperparameters, centres, steps))) is None:
            break
        candidates = latents + fractions * (fit.get_centre()[structure.latent_indices] - latents)
        values = evaluator.density(structure.join_points(hyperparameters, candidates))
        if not values.max() > value + SITE_FIT.newton_tolerance:
            break
        latents, value = candidates[values.argmax()], values.max()
    if fit is None:
        raise UnsuitableFamilyError("the latents have no positive definite precision matrix")
    return fit


def _build_fit(structure: LatentStructure, expansion: Expansion) -> SiteFit | None:
    """Return the fit with the least damping at which the precision matrix is positive definite."""
    for damping in SITE_FIT.dampings:
        conditionals = ConditionalGaussians(structure, replace(expansion, damping=damping))
        try:
            return SiteFit(conditionals, conditionals.build_reference_map())
        except np.linalg.LinAlgError:
            logger.debug("the precision matrix is not positive definite with a damping of %g", damping)
    return None
