"""The pilot samples of importance sampling: their size, and whether another should follow."""

import logging
from typing import NamedTuple

from vbrefine.adaptation.proposal import PilotSample
from vbrefine.diagnostics.pareto import compute_weights_ess
from vbrefine.distributions.mixture import Mixture

logger = logging.getLogger(__name__)


class PilotConfig(NamedTuple):
    """The values are empirical. An efficiency is the ESS of the weights divided by the number of draws."""

    draws_per_component: int = 320
    defensive_component_equivalent: int = 3  # the defensive component gets the draws of this many others
    max_component_count: int = 8  # more components get no more draws
    high_dimension: int = 1000  # above this the proposal is not refitted, so few draws suffice
    high_dimension_draw_count: int = 128
    max_pilot_count: int = 5
    refit_threshold: float = 0.9  # the efficiency above which the proposal is not refitted
    # For a low-cost density, additional draws cost less than a refit or a second round of checks.
    low_cost_nanoseconds: int = 5_000  # per point
    low_cost_refit_threshold: float = 0.65
    min_trial_efficiency: float = 0.6  # below this a refit saves more draws than its gradients cost
    # A pilot sample of low efficiency predicts poorly, so another follows while the proposal improves.
    min_reliable_efficiency: float = 0.25
    min_improvement: float = 1.3  # a ratio of efficiencies
    min_gradient_free_pilot_count: int = 3  # moment matching converges more slowly than score matching


PILOT = PilotConfig()


def get_pilot_size(q: Mixture) -> int:
    if q.components[0].size > PILOT.high_dimension or q.has_blocks:
        return PILOT.high_dimension_draw_count
    component_count = len(q.components)
    if q.defensive_component is not None:
        component_count += PILOT.defensive_component_equivalent
    return PILOT.draws_per_component * min(component_count, PILOT.max_component_count)


def should_repeat_pilot(
    q: Mixture, pilot: PilotSample, pilot_count: int, previous_efficiency: float, expected_efficiency: float
) -> bool:
    """Return whether to draw another pilot sample, after `pilot` from q.

    `previous_efficiency` was expected of q, and `expected_efficiency` is expected of the tuned proposal.
    """
    observed_efficiency = compute_weights_ess(pilot.log_ratios) / len(pilot.points)
    threshold = PILOT.min_improvement * max(observed_efficiency, previous_efficiency)
    is_improving = expected_efficiency > threshold or (
        pilot.gradients is None and not q.has_blocks and pilot_count < PILOT.min_gradient_free_pilot_count
    )
    should_repeat = observed_efficiency < PILOT.min_reliable_efficiency and is_improving
    logger.debug(
        "importance: repeat pilot %d=%s: observed efficiency %.3f (reliable from %g), "
        "expected %.3f (improving above %.3f)",
        pilot_count,
        should_repeat,
        observed_efficiency,
        PILOT.min_reliable_efficiency,
        expected_efficiency,
        threshold,
    )
    return should_repeat
