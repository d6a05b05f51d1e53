"""Gradient-free Metropolis-Hastings, with q as an independence proposal and as a preconditioner.

`kernels/metropolis.py` defines and cites the moves, and `mcmc.py` has the warm-up schedule.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from vbrefine.adaptation.step_size import update_step_size
from vbrefine.arrays import Rng
from vbrefine.kernels.composite import apply_metropolis_kernel, get_initial_step_count
from vbrefine.kernels.metropolis import apply_de_moves, get_initial_step_size
from vbrefine.kernels.whitened_target import WhitenedTarget
from vbrefine.refiners.base import require_unit_interval
from vbrefine.refiners.mcmc import MCMCRefiner
from vbrefine.refiners.mcmc_state import IterationRecord, MCMCState
from vbrefine.runtime.budget import EvaluationBudget
from vbrefine.runtime.run import Run


@dataclass(frozen=True)
class Metropolis(MCMCRefiner):
    """Metropolis-Hastings, which needs no gradient.

    Args:
        target_accept: The acceptance rate that warm-up aims for in the random walk.
    """

    name: ClassVar[str] = "metropolis"
    use_gradient: ClassVar[bool] = False
    budget: ClassVar[EvaluationBudget] = EvaluationBudget(  # empirical
        evaluations_per_draw=1500, min_draw_count=500, discrete_discount=1
    )
    target_accept: float = 0.3

    def __post_init__(self) -> None:
        require_unit_interval(target_accept=self.target_accept)

    def get_initial_tuning(self, dimension: int) -> tuple[float, float, float]:
        return get_initial_step_size(dimension), get_initial_step_count(dimension), self.target_accept

    def run_transitions(
        self, run: Run, state: MCMCState, iteration_count: int, rng: Rng
    ) -> tuple[MCMCState, list[IterationRecord]]:
        target = WhitenedTarget(run.evaluator, state.q, use_gradient=False)
        points, log_p, step_size, records = state.points, state.log_p, state.step_size, []
        for iteration in range(state.iteration_count, state.iteration_count + iteration_count):
            points, log_p, acceptance_rates = apply_metropolis_kernel(
                target, points, log_p, step_size, round(state.trajectory_length), rng
            )
            if state.archive is not None:
                points, log_p = apply_de_moves(target, points, log_p, state.archive, rng)
            if state.phase != "sample":
                step_size = update_step_size(step_size, acceptance_rates, state.target_accept, iteration)
            records.append(
                {
                    "points": points,
                    "gradient": state.gradient,
                    "lp": log_p,
                    "acceptance_rate": acceptance_rates,
                }
            )
        return replace(state, points=points, log_p=log_p, step_size=step_size), records
