"""HMC within Gibbs for a latent Gaussian model. `kernels/block.py` has the updates.

The fit has tuned the hyperparameters' proposal, so warm-up adapts only the step size and the number of moves.
If the chains then mix slowly, the proposal is refitted to their draws.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from vbrefine.adaptation.population import refit_mixture
from vbrefine.adaptation.step_size import update_step_size
from vbrefine.arrays import Array, Rng
from vbrefine.diagnostics.checks import Check
from vbrefine.distributions.mixture import Mixture
from vbrefine.kernels.block import ChainMaps, update_hyperparameters
from vbrefine.kernels.hamiltonian import apply_hmc_transition
from vbrefine.kernels.whitened_target import ChainState, WhitenedTarget
from vbrefine.latent.distribution import LatentGaussianDistribution
from vbrefine.latent.truncation import TruncatedLatentGaussian
from vbrefine.refiners.hmc import HMC, HMC_TUNING
from vbrefine.refiners.mcmc_state import IterationRecord, MCMCState
from vbrefine.runtime.budget import EvaluationBudget
from vbrefine.runtime.run import Run
from vbrefine.runtime.stage import Stage


class BlockConfig(NamedTuple):
    """The values are empirical."""

    # Moves are repeated until all are rejected with this probability: those of the hyperparameters, and
    # trajectories that leave a field's bounds.
    max_rejection_probability: float = 0.15
    max_move_count: int = 3
    max_transition_count: int = 8
    warm_up_count: int = 20  # iterations
    expected_ess_per_draw: float = 0.35
    max_refit_draw_count: int = 600
    first_refit_improvement: float = 2.0  # large enough to discard the draws so far
    start_attempt_count: int = 5
    overdispersion: float = 1.5  # of alternate chains' hyperparameters


BLOCK = BlockConfig()


@dataclass(frozen=True)
class BlockHMC(HMC):
    """Requires that q is a `LatentGaussianDistribution`."""

    # Empirical: fifteen times what a good approximation needs. A poor one leaves the budget to general HMC.
    budget: ClassVar[EvaluationBudget] = EvaluationBudget(evaluations_per_draw=250, min_draw_count=500)

    def run_transitions(
        self, run: Run, state: MCMCState, iteration_count: int, rng: Rng
    ) -> tuple[MCMCState, list[IterationRecord]]:
        q, evaluator, is_sampling = _get_distribution(state.q), run.evaluator, state.phase == "sample"
        q = replace(q, hyperparameters=state.hyper_proposal or q.hyperparameters)
        maps = ChainMaps.build(q.conditionals, state.points[:, q.conditionals.structure.hyper_indices])
        chains = maps.create_state(evaluator, maps.inverse(state.points)[0], state.points)
        step_size, records = state.step_size, []
        for iteration in range(state.iteration_count, state.iteration_count + iteration_count):
            move_count = int((iteration + 1) * state.hyper_move_count) - int(
                iteration * state.hyper_move_count
            )
            maps, chains, probabilities = update_hyperparameters(evaluator, q, maps, chains, move_count, rng)
            chains, stats = _repeat_transition(
                maps.create_target(evaluator), chains, replace(state, step_size=step_size), rng
            )
            if not is_sampling:
                step_size = update_step_size(
                    step_size, stats["acceptance_rate"], state.target_accept, iteration
                )
            step_size = min(max(step_size, HMC_TUNING.min_step_size), HMC_TUNING.max_step_size)
            records.append(
                stats | {"points": chains.points, "lp": chains.log_p, "hyper_acceptance_rate": probabilities}
            )
        state = replace(
            state, points=chains.points, log_p=chains.log_p, gradient=chains.gradient, step_size=step_size
        )
        return state if is_sampling else _adapt_move_counts(state, records), records

    def _initialize_state(self, run: Run, q: Mixture, rng: Rng) -> MCMCState:
        distribution, chain_count = _get_distribution(q), run.config.chains
        structure, mixture = distribution.conditionals.structure, distribution.hyperparameters
        wide = replace(mixture, tails=replace(mixture.tails, scale=BLOCK.overdispersion))
        points = np.tile(q.components[0].get_centre(), (chain_count, 1))
        is_pending = np.ones(chain_count, bool)
        for _ in range(BLOCK.start_attempt_count):
            hyperparameters = mixture.sample(chain_count, rng)
            hyperparameters[1::2] = wide.sample(chain_count // 2, rng)
            whitened = rng.standard_normal((chain_count, structure.latent_count))
            maps = ChainMaps.build(distribution.conditionals, hyperparameters)
            candidates, log_jacobians, _ = maps.forward(whitened)
            is_found = is_pending & np.isfinite(run.evaluator.density(candidates) + log_jacobians)
            points[is_found], is_pending = candidates[is_found], is_pending & ~is_found
            if not is_pending.any():
                break
        return self._create_state(run, q, points).enter_phase("tune", BLOCK.warm_up_count)

    def _plan_first_check(self, run: Run, state: MCMCState) -> int:
        """A check of thousands of latents costs as much as fifty iterations."""
        if _needs_refit(state):
            return super()._plan_first_check(run, state)
        return max(
            super()._plan_first_check(run, state),
            int(run.config.target_ess / (BLOCK.expected_ess_per_draw * run.config.chains)),
        )

    def _add_chain_regions(self, q: Mixture, points: Array) -> Mixture:
        return q  # q's transport does not whiten these draws

    def _adapt_kernel(self, run: Run, state: MCMCState) -> tuple[MCMCState, float]:
        """Refit the hyperparameters' proposal: the fit underestimates their density where sites are poor."""
        q = _get_distribution(state.q)
        draws = state.concatenate_blocks("points")[..., q.conditionals.structure.hyper_indices]
        draws = np.concatenate(draws[:, :: 1 + draws[..., 0].size // BLOCK.max_refit_draw_count])
        fitted = q.hyperparameters
        refitted = refit_mixture(fitted, draws, np.zeros(len(draws)), None)
        # The fit's components stay, as the refit follows the repeated draws of a rejecting chain too closely.
        weights = np.append(fitted.weights, refitted.weights) / 2
        proposal = replace(fitted, components=(*fitted.components, *refitted.components), weights=weights)
        improvement = BLOCK.first_refit_improvement if state.hyper_proposal is None else 1.0
        return replace(state, hyper_proposal=proposal), improvement

    def _build_stage(self, state: MCMCState, points: Array, checks: tuple[Check, ...]) -> Stage:
        stage = super()._build_stage(state, points, checks)
        stats = dict(stage.stats)
        attrs = {
            "sampler": "block",
            "hyper_acceptance_rate": float(np.mean(stats.pop("hyper_acceptance_rate"))),
        }
        return replace(stage, stats=stats, attrs=stage.attrs | attrs)


def _repeat_transition(
    target: WhitenedTarget, chains: ChainState, state: MCMCState, rng: Rng
) -> tuple[ChainState, IterationRecord]:
    """Return the last transition's statistics, but with the steps and the divergences of all."""
    step_counts, is_sampling = np.zeros(len(chains.points), int), state.phase == "sample"
    is_divergent = step_counts > 0
    for _ in range(state.transition_count):
        chains, stats, _ = apply_hmc_transition(
            target, chains, state.step_size, state.trajectory_length, rng, retry_divergences=is_sampling
        )
        step_counts, is_divergent = step_counts + stats["n_steps"], is_divergent | stats["diverging"]
    return chains, stats | {"n_steps": step_counts, "diverging": is_divergent}


def _adapt_move_counts(state: MCMCState, records: list[IterationRecord]) -> MCMCState:
    def count_attempts(failure_rate: np.floating, max_count: int) -> float:
        count = math.log(BLOCK.max_rejection_probability, np.clip(failure_rate, 0.01, 0.99))
        return min(max(count, 1), max_count)

    rejection_rate = 1 - np.mean([record["hyper_acceptance_rate"] for record in records])
    boundary_rate = np.isnan([record["acceptance_rate"] for record in records]).mean()
    return replace(
        state,
        hyper_move_count=count_attempts(rejection_rate, BLOCK.max_move_count),
        transition_count=round(count_attempts(boundary_rate, BLOCK.max_transition_count)),
    )


def _needs_refit(state: MCMCState) -> bool:
    return state.hyper_proposal is None and state.hyper_move_count == BLOCK.max_move_count


def _get_distribution(q: Mixture) -> LatentGaussianDistribution:
    distribution = q.components[0].base_distribution
    if isinstance(distribution, TruncatedLatentGaussian):
        return distribution.untruncated
    assert isinstance(distribution, LatentGaussianDistribution)
    return distribution
