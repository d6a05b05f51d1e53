"""Adapts an importance proposal to a pilot sample: its mixture weights, its tails and its transports.

The weights and transports follow one step of mixture population Monte Carlo (Cappé et al. 2008), with score
matching in place of moment matching where gradients are available. The pilot sample is then discarded, so the
final draws are independent of the choices made here.
"""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from vbrefine.adaptation.moment_matching import match_moments
from vbrefine.adaptation.score_matching import ScoreSample, match_scores
from vbrefine.arrays import Array, log_sum_exp, normalize_log_weights
from vbrefine.diagnostics.pareto import compute_weights_ess
from vbrefine.distributions.mixture import Mixture, StudentTMixing
from vbrefine.target.base import Target
from vbrefine.transforms.gaussian import MAX_LOW_COST_DENSE_DIMENSION

logger = logging.getLogger(__name__)


class TailSelectionConfig(NamedTuple):
    """The values are empirical."""

    candidates: tuple[StudentTMixing, ...] = (
        StudentTMixing(0.1),
        StudentTMixing(0.5),
        StudentTMixing(0.9, 1.1),
        StudentTMixing(1.0, 1.5),
    )
    moment_order: int = 6  # of the weights; above 2, so that the largest weights decide
    # A pilot sample seldom reaches the far tails, so scores are scaled by 1 + bonus * Student t fraction.
    heavy_tail_bonus: float = 0.25
    refit_heavy_tail_bonus: float = 0.6  # a posterior that needs a refit is less likely to be elliptical
    # The tails of the pilot sample itself. In high dimensions most Student t draws get negligible weight.
    max_wide_pilot_dimension: int = 12
    wide_pilot_tails: StudentTMixing = StudentTMixing(0.9, 1.5)
    narrow_pilot_tails: StudentTMixing = StudentTMixing(0.3)


class ProposalRefitConfig(NamedTuple):
    """The values are empirical."""

    # A refit is adopted above this ratio of efficiencies. It is below 1 because the estimates are noisy.
    min_efficiency_ratio: float = 0.75
    # The mixture weights are bounded away from zero, in case the pilot sample missed a component's mass.
    uniform_weight_fraction: float = 0.1
    min_defensive_weight: float = 0.15
    defensive_weight_range: float = 0.75
    min_component_mass: float = 1e-300  # prevents 0 / 0 if only the defensive component has mass
    # With fewer finite log ratios than this the support is bounded, and scores do not locate a boundary.
    min_finite_fraction: float = 0.98
    max_log_weight_range: float = 30.0  # nats below a component's largest weight; smaller ones are dropped
    min_draw_count: int = 16  # to refit a component
    # Weights are tempered until their ESS is `min_ess + min_ess_per_dimension * dimension`.
    min_ess: float = 20.0
    min_ess_per_dimension: float = 2.0
    tempering_factor: float = 0.7  # between successive exponents
    max_tempering_step_count: int = 20  # then the weights are made uniform


TAIL_SELECTION = TailSelectionConfig()
PROPOSAL_REFIT = ProposalRefitConfig()


@dataclass(frozen=True)
class PilotSample:
    points: Array  # (draw, flat)
    log_p: Array  # (draw,)
    log_ratios: Array  # (draw,): log p - log q, for the q that was sampled
    gradients: Array | None  # (draw, continuous): of log p

    def estimate_efficiency(self, log_q: Array, order: int = 2) -> Any:
        """Estimate exp(-D), for D the Rényi divergence of this `order` between p and another proposal.

        For order 2 that is the relative ESS of the importance weights. `log_q` is the proposal's log density
        at `points`, of shape (..., draw), and the result has shape (...).
        """
        is_finite = np.isfinite(self.log_ratios)
        log_ratios, new_log_ratios = self.log_ratios[is_finite], (self.log_p - log_q)[..., is_finite]
        log_draw_count = math.log(len(self.points))
        log_mass = log_sum_exp(log_ratios) - log_draw_count
        log_moment = log_sum_exp(log_ratios + (order - 1) * new_log_ratios, axis=-1) - log_draw_count
        return np.fmax(np.exp(np.minimum((order * log_mass - log_moment) / (order - 1), 0)), 0)


def get_pilot_tails(q: Mixture) -> StudentTMixing:
    if q.components[0].size <= TAIL_SELECTION.max_wide_pilot_dimension:
        return TAIL_SELECTION.wide_pilot_tails
    return TAIL_SELECTION.narrow_pilot_tails


def tune_proposal(
    q: Mixture, pilot: PilotSample, target: Target, refit_threshold: float
) -> tuple[Mixture, float]:
    """Return the best proposal found, and the expected relative ESS of its weights.

    The transports are refitted only if the efficiency without a refit is below `refit_threshold`.
    """
    if not np.isfinite(pilot.log_ratios).any():
        logger.debug("proposal unchanged: no pilot draw has a finite log ratio")
        return q, 0.0
    if q.has_blocks:  # its fit has tuned it
        return q, compute_weights_ess(pilot.log_ratios) / len(pilot.points)
    if len(q.components) > 1 or q.defensive_component is not None:
        q = _update_mixture_weights(q, pilot)
    proposal, efficiency = _select_tails(q, pilot, TAIL_SELECTION.heavy_tail_bonus)
    dimension = q.components[0].size
    if not (0 < dimension <= MAX_LOW_COST_DENSE_DIMENSION and efficiency < refit_threshold):
        logger.debug(
            "proposal not refitted: efficiency %.3f (threshold %.3f), dimension %d (limit %d)",
            efficiency,
            refit_threshold,
            dimension,
            MAX_LOW_COST_DENSE_DIMENSION,
        )
        return proposal, efficiency

    refitted = _refit_components(q, pilot, target)
    pairs = zip(refitted.components, q.components, strict=True)
    if all(new.transport is old.transport for new, old in pairs):
        logger.debug("proposal refit changed no transport: efficiency %.3f", efficiency)
        return proposal, efficiency
    refitted, refitted_efficiency = _select_tails(refitted, pilot, TAIL_SELECTION.refit_heavy_tail_bonus)
    min_efficiency = PROPOSAL_REFIT.min_efficiency_ratio * efficiency
    is_adopted = refitted_efficiency > min_efficiency
    logger.debug(
        "proposal refit adopted=%s: efficiency %.3f, threshold %.3f",
        is_adopted,
        refitted_efficiency,
        min_efficiency,
    )
    return (refitted, refitted_efficiency) if is_adopted else (proposal, efficiency)


def _update_mixture_weights(q: Mixture, pilot: PilotSample) -> Mixture:
    """Set each component's weight from the posterior mass for which it is responsible."""
    config, is_finite = PROPOSAL_REFIT, np.isfinite(pilot.log_ratios)
    points, weights = pilot.points[is_finite], normalize_log_weights(pilot.log_ratios[is_finite])
    responsibilities = np.exp(q.compute_component_log_densities(points) - q.log_density(points))
    masses = responsibilities @ weights + config.min_component_mass
    if q.defensive_component is not None:
        defensive_mass = 1 - (1 - q.defensive_component.weight) * float(masses.sum())
        weight = config.min_defensive_weight + config.defensive_weight_range * defensive_mass
        q = replace(q, defensive_component=replace(q.defensive_component, weight=weight))
    fraction = config.uniform_weight_fraction
    return replace(q, weights=(1 - fraction) * masses / masses.sum() + fraction / len(masses))


def _select_tails(q: Mixture, pilot: PilotSample, heavy_tail_bonus: float) -> tuple[Mixture, float]:
    """Return q with the best of the candidate tails, and its expected efficiency."""
    candidates, main = TAIL_SELECTION.candidates, q.components[0]
    extra_distributions = (q.defensive_component, main.base_distribution, main.discrete_factors)
    if len(q.components) > 1 or any(distribution is not None for distribution in extra_distributions):
        log_densities = [replace(q, tails=tails).log_density(pilot.points) for tails in candidates]
    else:  # one inversion of the transport serves all candidates
        squared_radii, offsets = main.compute_squared_radius(pilot.points, q.tails)
        log_densities = [offsets + tails.log_density(squared_radii, main.size) for tails in candidates]
    bonus_factors = [1 + heavy_tail_bonus * tails.fraction for tails in candidates]
    scores = pilot.estimate_efficiency(np.array(log_densities), TAIL_SELECTION.moment_order) * bonus_factors
    index = int(scores.argmax())
    logger.debug("selected tails %s from scores %s", candidates[index], scores)
    return replace(q, tails=candidates[index]), float(pilot.estimate_efficiency(log_densities[index]))


def _refit_components(q: Mixture, pilot: PilotSample, target: Target) -> Mixture:
    """Refit each transport to the weighted pilot sample: by scores if they are usable, else by moments."""
    config, is_finite = PROPOSAL_REFIT, np.isfinite(pilot.log_ratios)
    points = pilot.points[is_finite]
    gradients = None
    if pilot.gradients is not None and is_finite.mean() >= config.min_finite_fraction:
        gradients = pilot.gradients[is_finite]
    component_log_densities = q.compute_component_log_densities(points)
    log_q = q.add_defensive_log_density(points, log_sum_exp(component_log_densities, axis=0))
    component_log_weights = pilot.log_ratios[is_finite] + component_log_densities - log_q

    components = []
    for component, log_weights in zip(q.components, component_log_weights, strict=True):
        is_selected = log_weights > log_weights.max() - config.max_log_weight_range
        transport, selected_points = component.transport, points[is_selected, : component.size]
        if len(selected_points) >= config.min_draw_count:
            min_ess = config.min_ess + config.min_ess_per_dimension * component.size
            weights = _temper_weights(log_weights[is_selected], min_ess)
            if gradients is None:
                transport = match_moments(transport, selected_points, weights)
            else:
                sample = ScoreSample(selected_points, gradients[is_selected], weights)
                transport, _ = match_scores(transport, sample, target)
        components.append(replace(component, transport=transport, base_distribution=None))
    return replace(q, components=tuple(components))


def _temper_weights(log_weights: Array, min_ess: float) -> Array:
    """Return normalised weights, raised to the largest candidate exponent that gives an ESS of `min_ess`."""
    for exponent in PROPOSAL_REFIT.tempering_factor ** np.arange(PROPOSAL_REFIT.max_tempering_step_count):
        if compute_weights_ess(exponent * log_weights) >= min_ess:
            return normalize_log_weights(exponent * log_weights)
    return np.full(len(log_weights), 1 / len(log_weights))
