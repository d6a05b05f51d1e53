"""The forms of HMC that the policy runs where a full run may be wasted."""

import logging
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from vbrefine.adaptation.jumps import estimate_required_steps, find_slowest_coordinate
from vbrefine.diagnostics.checks import Check, check_at_most
from vbrefine.distributions.mixture import Mixture
from vbrefine.refiners.hmc import HMC
from vbrefine.refiners.mcmc_state import MCMCState
from vbrefine.refiners.nuts import NUTS_CONFIG, prefers_compiled_nuts
from vbrefine.refiners.stopping import SamplingStatus
from vbrefine.runtime.budget import EvaluationBudget
from vbrefine.runtime.run import Run
from vbrefine.runtime.stage import Stage

logger = logging.getLogger(__name__)


class HandoverConfig(NamedTuple):
    """The values are empirical."""

    min_gradient_count: int = 20_000  # in which the adaptation has had its chance
    max_remaining_gradient_count: int = 150_000  # which take about as long as compiling the model
    # For an independent draw. Beyond this NUTS reaches its greatest depth, and no length meets the budget.
    max_required_step_count: int = 400
    max_recent_block_count: int = 16


HANDOVER = HandoverConfig()


@dataclass(frozen=True)
class ProvisionalHMC(HMC):
    """Fails early: "gradient_cost" if compiled NUTS should finish sooner, "trajectory" if neither can."""

    def find_stop_check(self, run: Run, state: MCMCState, status: SamplingStatus) -> Check | None:
        if run.evaluator.counts.gradients < HANDOVER.min_gradient_count or "ess" not in status.failed_checks:
            return None
        recent_blocks = state.blocks[-HANDOVER.max_recent_block_count :]
        points = np.concatenate([block["points"] for block in recent_blocks], axis=1)
        if self._add_chain_regions(state.q, points) is not state.q:  # separate modes, which NUTS cannot join
            return None
        index, autocorrelation = find_slowest_coordinate(points[..., : run.evaluator.layout.continuous_size])
        step_check = check_at_most(
            "trajectory",
            estimate_required_steps(state.concatenate_blocks("n_steps").mean(), autocorrelation),
            HANDOVER.max_required_step_count,
            run.evaluator.layout.get_label(index),
        )
        cost_check = check_at_most(
            "gradient_cost",
            state.concatenate_blocks("n_steps").sum() / status.mixing.ess,
            HANDOVER.max_remaining_gradient_count / (run.config.target_ess - status.mixing.ess),
        )
        logger.debug("checks for an early stop: %r, %r", step_check, cost_check)
        # NUTS has no delayed rejection, so it would diverge more.
        is_only_slow = state.target_accept == self.target_accept and status.failed_checks <= {"ess", "rhat"}
        # Only in better coordinates can NUTS need fewer steps.
        max_gain = NUTS_CONFIG.min_transport_gain if step_check.passed else 1
        if is_only_slow and not cost_check.passed and prefers_compiled_nuts(run, state.q, points, max_gain):
            return cost_check
        return None if step_check.passed else step_check


@dataclass(frozen=True)
class BriefHMC(HMC):
    """Gives the best draws of one mode, to a result that a failed check of the fit has made untrusted."""

    budget: ClassVar[EvaluationBudget] = EvaluationBudget(  # empirical
        evaluations_per_draw=30, min_draw_count=500, discrete_discount=1
    )

    def refine(self, run: Run, q: Mixture) -> Stage:
        main = replace(
            q, components=q.components[:1], weights=q.weights[:1] / q.weights[0], defensive_component=None
        )
        return replace(super().refine(run, main), approximation=q)
