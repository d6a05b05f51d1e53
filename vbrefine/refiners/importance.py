"""Pareto-smoothed importance sampling (PSIS; Vehtari et al. 2024) with an adapted proposal.

Pilot samples tune the proposal and are then discarded, so the checks use draws that had no part in choosing
it. The stage holds the weighted draws and their multiplicities under systematic resampling.
"""

import logging
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from vbrefine.adaptation.incremental_mixture import (
    add_defensive_component,
    add_defensive_component_if_multimodal,
    add_mixture_components,
)
from vbrefine.adaptation.proposal import PilotSample, get_pilot_tails, tune_proposal
from vbrefine.arrays import Array, Rng, append_rows, compute_log_ratios
from vbrefine.diagnostics.checks import check_at_least, check_at_most
from vbrefine.diagnostics.pareto import (
    compute_weights_ess,
    get_k_threshold_with_margin,
    smooth_log_weights,
)
from vbrefine.diagnostics.resampling import resample_systematic
from vbrefine.distributions.mixture import GAUSSIAN_TAILS, BlockApproximation, Mixture
from vbrefine.refiners.base import Refiner, require_unit_interval
from vbrefine.refiners.checks import check_moment_tails, check_pooled_mixing
from vbrefine.refiners.draw_counts import (
    DRAW_COUNT,
    get_batch_size,
    get_max_draw_count,
    get_resample_size,
    plan_draw_count,
    select_growth_factor,
)
from vbrefine.refiners.evidence import estimate_evidence
from vbrefine.refiners.initialization import add_hierarchical_tails
from vbrefine.refiners.pilots import PILOT, get_pilot_size, should_repeat_pilot
from vbrefine.runtime.run import Run
from vbrefine.runtime.stage import Stage, build_resampled_stage, reshape_to_chains, round_up_to_multiple
from vbrefine.target.base import SHORT_RUN_EVALUATIONS
from vbrefine.target.capabilities import is_expensive
from vbrefine.transforms.gaussian import MAX_LOW_COST_DENSE_DIMENSION

logger = logging.getLogger(__name__)

type DrawBatch = tuple[Array, Array, Array]  # points of shape (draw, flat), log p and log q


@dataclass(frozen=True, eq=False)
class ImportanceState:
    """The state between rounds. It is stored in checkpoints."""

    proposal: Mixture
    pilot_count: int = 0
    expected_efficiency: float = 0.0  # of `proposal`, as the previous pilot sample estimated it
    planned_draw_count: int = 0  # zero while the proposal is being tuned
    batches: tuple[DrawBatch, ...] = ()  # only a checkpoint from an earlier release has several
    refit_skipped: bool = False  # a refit was skipped only because the density has a low cost

    @property
    def draw_count(self) -> int:
        return sum(len(points) for points, _, _ in self.batches)

    def concatenate_batches(self) -> DrawBatch:
        if len(self.batches) == 1:
            return self.batches[0]
        points, log_p, log_q = map(np.concatenate, zip(*self.batches, strict=True))
        return points, log_p, log_q

    def append_batch(self, batch: DrawBatch, capacity: int) -> Self:
        """Return a state with one batch of all draws. `capacity` is the number that the sample may reach."""
        earlier = self.concatenate_batches() if self.batches else [values[:0].copy() for values in batch]
        points, log_p, log_q = (append_rows(*pair, capacity) for pair in zip(earlier, batch, strict=True))
        return replace(self, batches=((points, log_p, log_q),))


@dataclass(frozen=True)
class Importance(Refiner):
    """Pareto-smoothed importance sampling.

    Args:
        least_efficiency: The stage fails if the expected ESS per draw is below this.
    """

    name: ClassVar[str] = "importance"
    expected_evaluation_count: ClassVar[int] = SHORT_RUN_EVALUATIONS
    least_efficiency: float = 0.01

    def __post_init__(self) -> None:
        require_unit_interval(least_efficiency=self.least_efficiency)

    def refine(self, run: Run, q: Mixture) -> Stage:
        return run.iterate(
            lambda rng: _initialize_state(run, q, rng),
            lambda state, rng: self._advance_state(run, state, rng),
            lambda state: self._build_stage(run, state, run.create_rng()) if state.batches else None,
        )

    def _advance_state(self, run: Run, state: ImportanceState, rng: Rng) -> ImportanceState | Stage:
        if not state.planned_draw_count:
            run.progress.update_display("importance: tuning the proposal")
            return self._run_pilot(run, state, rng)
        run.progress.update_display("importance: sampling", state.draw_count / state.planned_draw_count)
        if (remaining_count := state.planned_draw_count - state.draw_count) <= 0:
            return self._check_convergence(run, state, rng)
        q, batch_size = state.proposal, get_batch_size(run)
        points = q.sample(min(remaining_count, batch_size), rng)
        batch = _build_batch(q, points, run.evaluator.density(points))
        capacity = max(
            state.planned_draw_count,
            round_up_to_multiple(get_max_draw_count(run, self.least_efficiency), run.config.chains),
        )
        state = state.append_batch(batch, capacity)
        log_ratios = compute_log_ratios(*state.batches[0][1:])
        if np.isfinite(log_ratios.max()):
            run.progress.update_ess(compute_weights_ess(log_ratios), run.config.target_ess)
        return state

    def _run_pilot(self, run: Run, state: ImportanceState, rng: Rng) -> ImportanceState | Stage:
        """Tune the proposal on a pilot sample. Then plan another pilot or the final sample, or fail."""
        q, evaluator, config = state.proposal, run.evaluator, run.config
        # On large data the fit is usually accurate, which a small pilot without gradients can show.
        is_trial = not (state.pilot_count or q.has_blocks) and is_expensive(evaluator.target)
        pilot_size = PILOT.high_dimension_draw_count if is_trial else get_pilot_size(q)
        points = q.sample(round_up_to_multiple(pilot_size, config.chains), rng)
        use_scores = evaluator.has_gradient and not (
            evaluator.layout.discrete_size or config.is_family_fixed or q.has_blocks or is_trial
        )
        log_p, gradients = evaluator.evaluate(points) if use_scores else (evaluator.density(points), None)
        _, log_p, log_q = batch = _build_batch(q, points, log_p)
        pilot = PilotSample(points, log_p, compute_log_ratios(log_p, log_q), gradients)

        is_low_cost = use_scores and evaluator.cost_nanoseconds < PILOT.low_cost_nanoseconds
        refit_threshold = PILOT.refit_threshold
        if is_low_cost and not state.pilot_count:
            refit_threshold = PILOT.low_cost_refit_threshold
        proposal, efficiency = tune_proposal(
            q, pilot, evaluator.target, 0 if config.is_family_fixed or is_trial else refit_threshold
        )
        if (
            is_trial
            and efficiency < PILOT.min_trial_efficiency
            and q.components[0].size <= MAX_LOW_COST_DENSE_DIMENSION
        ):
            return ImportanceState(q, pilot_count=1)
        if (pilot_count := state.pilot_count + 1) < PILOT.max_pilot_count:
            if not config.is_family_fixed:
                extended = add_mixture_components(proposal, points, pilot.log_ratios, rng)
                if extended is not proposal:
                    return ImportanceState(extended, pilot_count)
            if should_repeat_pilot(q, pilot, pilot_count, state.expected_efficiency, efficiency):
                return ImportanceState(proposal, pilot_count, efficiency)

        if efficiency < self.least_efficiency:
            logger.debug(
                "importance: stopping: expected efficiency %.3g, least_efficiency=%g",
                efficiency,
                self.least_efficiency,
            )
            stage = self._build_stage(run, replace(state, batches=(batch,)), rng)
            efficiency_check = check_at_least("efficiency", efficiency, self.least_efficiency)
            return replace(stage, checks=(efficiency_check, *stage.checks[1:]))
        return ImportanceState(
            proposal,
            planned_draw_count=plan_draw_count(run, efficiency, self.least_efficiency, is_low_cost),
            refit_skipped=proposal.components is q.components
            and refit_threshold <= efficiency < PILOT.refit_threshold,
        )

    def _check_convergence(self, run: Run, state: ImportanceState, rng: Rng) -> ImportanceState | Stage:
        """Finish, extend the sample, or return to the pilot phase for the refit that was skipped."""
        stage = self._build_stage(run, state, rng)
        draw_count, max_draw_count = state.draw_count, get_max_draw_count(run, self.least_efficiency)
        logger.debug(
            "importance: checks after %d draws (limit %d): %r", draw_count, max_draw_count, stage.checks
        )
        if state.refit_skipped and stage.has_failed("efficiency", "pareto_k", "moment_k"):
            logger.debug("importance: discarding the draws, to make the refit that was skipped")
            q = state.proposal
            return ImportanceState(replace(q, tails=get_pilot_tails(q)), pilot_count=1)
        if draw_count >= max_draw_count or (growth := select_growth_factor(run.config, stage)) is None:
            return stage
        planned_count = round_up_to_multiple(min(draw_count * growth, max_draw_count), run.config.chains)
        logger.debug("importance: extending the sample to %d draws", planned_count)
        return replace(state, planned_draw_count=planned_count)

    def _build_stage(self, run: Run, state: ImportanceState, rng: Rng) -> Stage:
        """Weight, resample and check the draws. The first check is always that of the efficiency."""
        q, chain_count, draw_count = state.proposal, run.config.chains, state.draw_count
        points, log_p, log_q = state.concatenate_batches()
        log_ratios = compute_log_ratios(log_p, log_q)
        log_weights, pareto_k = smooth_log_weights(log_ratios)
        ess = compute_weights_ess(log_weights) if np.isfinite(log_ratios.max()) else 0.0
        indices = resample_systematic(log_weights, get_resample_size(run.config, draw_count, ess), rng)
        multiplicities = np.bincount(indices, minlength=draw_count)
        stats = {"log_p": log_p, "log_q": log_q, "log_weight": log_weights, "copies": multiplicities}
        stats = {name: reshape_to_chains(values, chain_count) for name, values in stats.items()}
        stage = Stage(self.name, q, reshape_to_chains(points, chain_count), stats=stats)

        attrs = {"pareto_k": pareto_k, "ess": ess, "tail_share": q.tails.fraction}
        min_efficiency = self.least_efficiency / DRAW_COUNT.efficiency_tolerance
        checks = [
            check_at_least("efficiency", ess / draw_count, min_efficiency),
            check_at_most("pareto_k", pareto_k, get_k_threshold_with_margin(draw_count)),
        ]
        if all(check.passed for check in checks):
            checks.append(check_moment_tails(run.evaluator.layout, points, log_ratios))
            checks += check_pooled_mixing(run, q, build_resampled_stage(stage).points, ess)
        if all(check.passed for check in checks):
            attrs |= estimate_evidence(run, q, log_ratios)
        return replace(stage, checks=tuple(checks), attrs=attrs)


@dataclass(frozen=True)
class IncrementalMixtureImportance(Importance):
    """Incremental mixture importance sampling (Raftery and Bao 2010), for very low dimensions.

    With a defensive component, each pilot sample adds Gaussian components where q has too little mass.
    """

    def refine(self, run: Run, q: Mixture) -> Stage:
        return super().refine(run, add_defensive_component(q, run.create_rng()))


def _initialize_state(run: Run, q: Mixture, rng: Rng) -> ImportanceState:
    if q.has_blocks:
        main = q.components[0]
        assert isinstance(main.base_distribution, BlockApproximation)
        q = q.with_main_component(replace(main, base_distribution=main.base_distribution.build_proposal(rng)))
        return ImportanceState(replace(q, tails=GAUSSIAN_TAILS))
    q = add_hierarchical_tails(run, q, rng)
    q = add_defensive_component_if_multimodal(q, run.evaluator.layout, rng)
    return ImportanceState(replace(q, tails=get_pilot_tails(q)))


def _build_batch(q: Mixture, points: Array, log_p: Array) -> DrawBatch:
    return points, q.restrict_to_canonical_labels(points, log_p), q.log_density(points)
