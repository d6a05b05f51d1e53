"""Hamiltonian Monte Carlo (Duane et al. 1987) in q's coordinates, as in NeuTra (Hoffman et al. 2019).

Unlike in NeuTra, the transport continues to adapt during warm-up. `kernels/hamiltonian.py` has the
transition, and `mcmc.py` the warm-up schedule.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from vbrefine.adaptation.snaper import SnaperState
from vbrefine.adaptation.step_size import update_step_size, update_step_size_factors
from vbrefine.arrays import Rng
from vbrefine.diagnostics.checks import Check
from vbrefine.errors import ModelError
from vbrefine.kernels.coordinate import sweep_tabulated_coordinates
from vbrefine.kernels.discrete import sweep_discrete_latents
from vbrefine.kernels.hamiltonian import INTEGRATOR, QUARTER_PERIOD, apply_hmc_transition
from vbrefine.kernels.metropolis import apply_de_moves
from vbrefine.kernels.whitened_target import ChainState, WhitenedTarget
from vbrefine.refiners.base import require_unit_interval
from vbrefine.refiners.checks import check_bfmi, check_divergences
from vbrefine.refiners.mcmc import MCMCRefiner
from vbrefine.refiners.mcmc_state import IterationRecord, MCMCState
from vbrefine.runtime.budget import EvaluationBudget
from vbrefine.runtime.run import Run
from vbrefine.target.base import Target


class HMCTuningConfig(NamedTuple):
    """Integration times in whitened coordinates. The values are empirical."""

    initial_step_size: float = 0.6
    min_step_size: float = 1e-4
    max_step_size: float = 1.3 * QUARTER_PERIOD  # one step spans the longest jittered initial trajectory
    max_trajectory_length: float = 32 * QUARTER_PERIOD
    steps_per_table_sweep: int = 8  # so that tables that mix slowly take about a third of the evaluations


HMC_TUNING = HMCTuningConfig()


@dataclass(frozen=True)
class HMC(MCMCRefiner):
    """Hamiltonian Monte Carlo, with Metropolis updates for any discrete latents.

    Args:
        target_accept: The acceptance rate that warm-up aims for. It is raised if transitions diverge.
    """

    name: ClassVar[str] = "hmc"
    use_gradient: ClassVar[bool] = True
    budget: ClassVar[EvaluationBudget] = EvaluationBudget(  # empirical
        evaluations_per_draw=800, min_draw_count=500, discrete_discount=1
    )
    target_accept: float = 0.85

    def __post_init__(self) -> None:
        require_unit_interval(target_accept=self.target_accept)

    def validate_target(self, target: Target) -> None:
        if not (target.has_gradient and target.layout.continuous_size):
            names = ", ".join(block.name for block in target.layout.blocks)
            raise ModelError(
                f"HMC needs a gradient, and the density of {names} has none. Use method='smc' or 'auto'."
            )

    def get_initial_tuning(self, dimension: int) -> tuple[float, float, float]:
        return HMC_TUNING.initial_step_size, QUARTER_PERIOD, self.target_accept

    def compute_kernel_checks(self, state: MCMCState) -> tuple[Check, ...]:
        divergence_check = check_divergences(state.concatenate_blocks("diverging"))
        if state.q.components[0].discrete_factors is not None:
            return (divergence_check,)  # discrete updates also change the energy, which invalidates E-BFMI
        return divergence_check, check_bfmi(state.concatenate_blocks("energy"))

    def run_transitions(
        self, run: Run, state: MCMCState, iteration_count: int, rng: Rng
    ) -> tuple[MCMCState, list[IterationRecord]]:
        target = WhitenedTarget(run.evaluator, state.q, use_gradient=True)
        chains = target.whiten_points(state.points, state.log_p, state.gradient)
        step_size, step_size_factors = state.step_size, np.ones((len(state.points), 1))
        length, snaper = state.trajectory_length, state.snaper or SnaperState.create(chains.whitened.shape[1])
        # With discrete latents, their updates limit the mixing, and longer trajectories would not help.
        adapts_length = state.phase in ("window", "tune") and not run.evaluator.layout.discrete_size
        is_sampling, records = state.phase == "sample", []
        for iteration in range(state.iteration_count, state.iteration_count + iteration_count):
            chains = _apply_gradient_free_moves(target, chains, state, rng)
            chains, stats, proposal = apply_hmc_transition(
                target,
                chains,
                step_size,
                length,
                rng,
                step_size_factors,
                retry_divergences=is_sampling,
            )
            acceptance_rates = stats["acceptance_rate"]
            if not is_sampling:
                step_size = update_step_size(step_size, acceptance_rates, state.target_accept, iteration)
            step_size = min(max(step_size, HMC_TUNING.min_step_size), HMC_TUNING.max_step_size)
            if adapts_length:
                snaper, factor = snaper.update(*proposal)
                max_length = min(HMC_TUNING.max_trajectory_length, INTEGRATOR.max_step_count * step_size)
                length = max(min(length * factor, max_length), QUARTER_PERIOD)
            if state.phase in ("initial", "window"):  # "tune" must find one step size for all chains
                step_size_factors = update_step_size_factors(step_size_factors, acceptance_rates)
            records.append(stats | {"points": chains.points, "gradient": chains.gradient, "lp": chains.log_p})
        state = replace(
            state, points=chains.points, log_p=chains.log_p, gradient=chains.gradient, step_size=step_size
        )
        return replace(state, trajectory_length=length, snaper=snaper), records


def _apply_gradient_free_moves(
    target: WhitenedTarget, chains: ChainState, state: MCMCState, rng: Rng
) -> ChainState:
    """Update any discrete latents, and make the moves of the state's archive and tables, if it has them."""
    points, log_p = chains.points, chains.log_p
    if target.evaluator.layout.discrete_size:
        points, log_p = sweep_discrete_latents(target, points, log_p, rng)
    if state.archive is not None:
        points, log_p = apply_de_moves(target, points, log_p, state.archive, rng)
    step_count = state.trajectory_length / state.step_size
    if state.tabulated_q is not None and rng.random() < step_count / HMC_TUNING.steps_per_table_sweep:
        tabulated = WhitenedTarget(target.evaluator, state.tabulated_q, use_gradient=False)
        start = tabulated.whiten_points(points, log_p, chains.gradient[:, :0])
        points = sweep_tabulated_coordinates(tabulated, start, rng).points
    return chains if points is chains.points else target.whiten_points(points, *target.evaluate(points))
