"""The driver of adaptive MCMC in the coordinates of a transport (Parno and Marzouk 2018).

`HMC` and `Metropolis` supply the kernel. Warm-up uses expanding windows, as Stan does, but it refits the
transport in place of a mass matrix, and it ends as soon as a refit stops helping. The phases are:

    "initial"  moves the chains to the typical set
    "window"   collects draws for a refit, and repeats while the refits help
    "tune"     adapts only the step size and the trajectory length
    "sample"   keeps its draws; `stopping.py` decides when to end it, to refit, or to return to "tune"
"""

import logging
import math
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from vbrefine.adaptation.incremental_mixture import add_defensive_component_if_multimodal
from vbrefine.arrays import Array, Rng
from vbrefine.diagnostics.checks import Check
from vbrefine.distributions.mixture import Mixture, StudentTMixing
from vbrefine.kernels.whitened_target import WhitenedTarget
from vbrefine.refiners.base import Refiner
from vbrefine.refiners.checks import (
    MODE_VISIT_TOLERANCE,
    check_mixing,
    check_secondary_modes,
    compute_mode_projections,
)
from vbrefine.refiners.initialization import adopt_hierarchical_coordinates, sample_chain_starts
from vbrefine.refiners.kernel_adaptation import adapt_kernel, restore_tables
from vbrefine.refiners.mcmc_state import DrawBlock, IterationRecord, MCMCState
from vbrefine.refiners.regions import add_chain_regions
from vbrefine.refiners.stopping import SamplingStatus
from vbrefine.runtime.budget import EvaluationBudget
from vbrefine.runtime.run import Run
from vbrefine.runtime.stage import Stage

logger = logging.getLogger(__name__)


class ScheduleConfig(NamedTuple):
    """Lengths of the phases, in iterations. The values are empirical."""

    checkpoint_interval: int = 25
    mode_escape: int = 40  # in which chains must leave a secondary mode for it to be dropped
    first_window: int = 25
    hierarchical_window: int = 30  # the first one after a change to hierarchical coordinates
    window_growth_factor: float = 1.4
    max_phase_step_count: int = 2500  # of each chain's integrator, in a window or before the first check
    min_phase: int = 20
    tune: int = 10
    tune_after_restart: int = 15
    tune_after_divergences: int = 20
    min_first_check: int = 100  # sampling iterations before the first convergence check
    first_check_fraction: float = 0.25  # of `draws`, if that is more


class WarmUpConfig(NamedTuple):
    """The values are empirical. An improvement is the factor by which a refit should speed up mixing."""

    student_t_fraction: float = 0.3  # of q's draws, so that independence moves reach the tails
    min_window_improvement: float = 1.5  # for another window
    # Chains that are still in separate regions after this fraction of the budget are not expected to meet.
    min_separation_budget_fraction: float = 0.05
    max_window_count: int = 7
    max_window_budget_fraction: float = 0.1
    # To discard the sampling phase. Draws that mix half as fast as later ones add nothing to the ESS.
    min_restart_improvement: float = 1.9
    max_retained_rhat: float = 1.2  # above this the draws may not be from the posterior, and less suffices:
    min_unconverged_restart_improvement: float = 1.2
    # After divergences, these divide the target rejection rate and the step size.
    rejection_rate_divisor: float = 2.5
    step_size_divisor: float = 1.5
    # Gradients are stored only for the latest blocks, which are the ones that a refit uses.
    max_gradient_value_count: int = 2**23  # 64 MB
    max_gradient_block_count: int = 16


SCHEDULE = ScheduleConfig()
WARM_UP = WarmUpConfig()


class MCMCRefiner(Refiner):
    use_gradient: ClassVar[bool]
    budget: ClassVar[EvaluationBudget]

    @abstractmethod
    def get_initial_tuning(self, dimension: int) -> tuple[float, float, float]:
        """Return the step size, the trajectory length and the target acceptance rate."""

    @abstractmethod
    def run_transitions(
        self, run: Run, state: MCMCState, iteration_count: int, rng: Rng
    ) -> tuple[MCMCState, list[IterationRecord]]:
        """Advance the chains, and adapt the step size and HMC's length unless the phase is "sample"."""

    def compute_kernel_checks(self, state: MCMCState) -> tuple[Check, ...]:
        """Return the checks that are specific to the kernel, on the draws of this phase."""
        return ()

    def find_stop_check(self, run: Run, state: MCMCState, status: SamplingStatus) -> Check | None:
        """Return a failed check that ends the stage early, if there is one."""
        return None

    def refine(self, run: Run, q: Mixture) -> Stage:
        last_state_with_draws: MCMCState | None = None  # each phase starts with none

        def advance_state(state: MCMCState, rng: Rng) -> MCMCState | Stage:
            nonlocal last_state_with_draws
            if state.blocks:
                last_state_with_draws = state
            return self._advance_state(run, state, rng)

        def build_partial_stage(state: MCMCState) -> Stage:
            source = state if state.blocks else last_state_with_draws
            if source is None:
                return Stage(self.name, state.q, state.points[:, None], stats={"lp": state.log_p[:, None]})
            return self._build_stage(source, source.concatenate_blocks("points"), ())

        return run.iterate(
            lambda rng: self._initialize_state(run, q, rng), advance_state, build_partial_stage
        )

    def _initialize_state(self, run: Run, q: Mixture, rng: Rng) -> MCMCState:
        q = replace(q, tails=StudentTMixing(WARM_UP.student_t_fraction))
        indices = [
            index
            for index in range(len(q.components))
            if index == 0 or not self._chains_escape_mode(run, q, index, rng)
        ]
        components, weights = tuple(q.components[index] for index in indices), q.weights[indices]
        q = replace(q, components=components, weights=weights / weights.sum())
        q = add_defensive_component_if_multimodal(q, run.evaluator.layout, rng)
        return self._create_state(run, q, sample_chain_starts(run, q, run.config.chains, rng))

    def _chains_escape_mode(self, run: Run, q: Mixture, component_index: int, rng: Rng) -> bool:
        """Return whether all chains that start in this secondary mode soon reach the main mode.

        Such a mode is not metastable. By detailed balance the chains also enter it as often as its mass
        requires, so it needs neither a component nor a check.
        """
        if not self.use_gradient:  # independence moves would leave any mode, however isolated
            return False
        component = q.components[component_index]
        starts = sample_chain_starts(run, Mixture.from_component(component), run.config.chains, rng)
        _, records = self.run_transitions(run, self._create_state(run, q, starts), SCHEDULE.mode_escape, rng)
        points = np.stack([record["points"] for record in records], axis=1)
        ((projections, _),) = compute_mode_projections(run, [component], q, points)
        has_escaped = projections.min(axis=1) < MODE_VISIT_TOLERANCE
        logger.debug(
            "%d of %d chains escaped from mode %d in %d iterations; it is dropped if all did",
            has_escaped.sum(),
            len(has_escaped),
            component_index,
            SCHEDULE.mode_escape,
        )
        return bool(has_escaped.all())

    def _create_state(self, run: Run, q: Mixture, points: Array) -> MCMCState:
        log_p, gradient = WhitenedTarget(run.evaluator, q, self.use_gradient).evaluate(points)
        tuning = self.get_initial_tuning(run.evaluator.layout.continuous_size)
        return MCMCState(q, points, log_p, gradient, *tuning)

    def _advance_state(self, run: Run, state: MCMCState, rng: Rng) -> MCMCState | Stage:
        """Run one block of iterations, or end the phase if its planned iterations are complete."""
        activity = "sampling" if state.phase == "sample" else "warming up"
        iteration_count = state.iteration_count
        run.progress.update_display(
            f"{self.name}: {activity}", iteration_count / state.planned_iteration_count
        )
        if (remaining_count := state.planned_iteration_count - iteration_count) > 0:
            return self._sample_block(run, state, min(SCHEDULE.checkpoint_interval, remaining_count), rng)
        match state.phase:
            case "initial":
                return state.enter_phase("window", SCHEDULE.first_window)
            case "window":
                return self._end_window(run, state)
            case "tune":
                return state.enter_phase("sample", self._plan_first_check(run, state))
        return self._check_convergence(run, state)

    def _sample_block(self, run: Run, state: MCMCState, iteration_count: int, rng: Rng) -> MCMCState:
        state, records = self.run_transitions(run, state, iteration_count, rng)
        block = {name: np.stack([record[name] for record in records], axis=1) for name in records[0]}
        return replace(state, blocks=_drop_old_gradients((*state.blocks, block)))

    def _end_window(self, run: Run, state: MCMCState) -> MCMCState:
        """Adapt to the draws of the window, then start another window or the final tuning."""
        if not state.window_count:
            q = adopt_hierarchical_coordinates(
                run, state.q, np.concatenate(state.concatenate_blocks("points"))
            )
            if q is not state.q:
                step_size, length, _ = self.get_initial_tuning(run.evaluator.layout.continuous_size)
                state = replace(state, q=q, step_size=step_size, trajectory_length=length, window_count=1)
                return state.enter_phase("window", SCHEDULE.hierarchical_window)
        lengths = (
            state.concatenate_blocks("n_steps") * state.concatenate_blocks("step_size")
            if self.use_gradient
            else None
        )
        state, improvement = self._adapt_kernel(run, state)
        if lengths is not None:  # a trajectory that is still growing needs another window
            first, second = np.array_split(lengths, 2, axis=1)
            improvement = max(improvement, (np.median(second) / np.median(first)) ** 2)
        if not self._should_add_window(run, state, improvement):
            return state.enter_phase("tune", SCHEDULE.tune)
        iteration_count = min(
            int(SCHEDULE.window_growth_factor * state.planned_iteration_count),
            self._limit_iteration_count(run, state),
        )
        return replace(state, window_count=state.window_count + 1).enter_phase("window", iteration_count)

    def _plan_first_check(self, run: Run, state: MCMCState) -> int:
        iteration_count = max(SCHEDULE.min_first_check, int(SCHEDULE.first_check_fraction * run.config.draws))
        return min(iteration_count, self._limit_iteration_count(run, state))

    def _limit_iteration_count(self, run: Run, state: MCMCState) -> int:
        """Return the most iterations before the next decision, which is fewer for long trajectories."""
        step_count = state.trajectory_length / (state.step_size if self.use_gradient else math.inf)
        return max(int(SCHEDULE.max_phase_step_count / max(step_count, 1)), SCHEDULE.min_phase)

    def _add_chain_regions(self, q: Mixture, points: Array) -> Mixture:
        return add_chain_regions(q, points)

    def _should_add_window(self, run: Run, state: MCMCState, improvement: float) -> bool:
        used_fraction = self.budget.compute_used_fraction(run)
        should_add = (
            improvement > WARM_UP.min_window_improvement
            and state.window_count + 1 < WARM_UP.max_window_count
            and used_fraction < WARM_UP.max_window_budget_fraction
        )
        logger.debug(
            "another window=%s: improvement %.2f (threshold %g), windows %d (limit %d), "
            "budget used %.3f (limit %g)",
            should_add,
            improvement,
            WARM_UP.min_window_improvement,
            state.window_count + 1,
            WARM_UP.max_window_count,
            used_fraction,
            WARM_UP.max_window_budget_fraction,
        )
        return should_add

    def _check_convergence(self, run: Run, state: MCMCState) -> MCMCState | Stage:
        """Finish, extend the sampling phase, or adapt to its draws and restart it."""
        points = state.concatenate_blocks("points")
        mixing = run.compute_mixing(state.q, points)
        checks = (
            *check_secondary_modes(run, state.q, points),
            *self.compute_kernel_checks(state),
            *check_mixing(run, mixing),
        )
        failed_checks = frozenset(check.name for check in checks if not check.passed)
        logger.debug("%s: checks after %d iterations: %r", self.name, state.iteration_count, checks)
        if not failed_checks and state.iteration_count >= run.config.draws:
            return self._build_stage(state, points, checks)

        used_fraction = self.budget.compute_used_fraction(run)
        is_late = used_fraction > WARM_UP.min_separation_budget_fraction
        if (
            is_late
            and "rhat" in failed_checks
            and (q := self._add_chain_regions(state.q, points)) is not state.q
        ):
            checks = (*check_secondary_modes(run, q, points), *checks)
            return replace(self._build_stage(state, points, checks), approximation=q)
        status = SamplingStatus(
            run.config, points.shape, mixing, failed_checks, used_fraction, state.warm_up_count
        )
        if failed_checks and (check := self.find_stop_check(run, state, status)) is not None:
            return self._build_stage(state, points, (*checks, check))
        if status.should_readapt(state.restart_count):
            state = self._readapt(run, replace(state, restart_count=state.restart_count + 1), status)
            if state.phase != "sample":
                return state
        planned_count = status.plan_iteration_count()
        if reason := status.find_stop_reason(planned_count):
            logger.debug("%s: stopping with failed checks: %s", self.name, reason)
            return self._build_stage(state, points, checks)
        logger.debug("%s: extending the run to %d iterations", self.name, planned_count)
        return replace(state, planned_iteration_count=planned_count)

    def _readapt(self, run: Run, state: MCMCState, status: SamplingStatus) -> MCMCState:
        """Adapt to the draws of the sampling phase, and discard them only if they would harm the result.

        Finitely many adaptations leave the chains' averages consistent.
        """
        has_divergences = "divergences" in status.failed_checks
        if has_divergences and state.tabulated_q is not None:
            return restore_tables(state).enter_phase("tune", SCHEDULE.tune_after_divergences)
        state, improvement = self._adapt_kernel(run, state)
        if has_divergences:
            target_accept = 1 - (1 - state.target_accept) / WARM_UP.rejection_rate_divisor
            logger.debug("restarting after divergences, with target_accept=%.4f", target_accept)
            step_size = state.step_size / WARM_UP.step_size_divisor
            state = replace(state, target_accept=target_accept, step_size=step_size)
            return state.enter_phase("tune", SCHEDULE.tune_after_divergences)
        threshold = WARM_UP.min_restart_improvement
        if status.has_divergences_or_low_bfmi or status.mixing.rhat > WARM_UP.max_retained_rhat:
            threshold = WARM_UP.min_unconverged_restart_improvement
        should_restart = improvement > threshold
        logger.debug("restart=%s: improvement %.2f, threshold %g", should_restart, improvement, threshold)
        return state.enter_phase("tune", SCHEDULE.tune_after_restart) if should_restart else state

    def _adapt_kernel(self, run: Run, state: MCMCState) -> tuple[MCMCState, float]:
        return adapt_kernel(run, state, self.use_gradient)

    def _build_stage(self, state: MCMCState, points: Array, checks: tuple[Check, ...]) -> Stage:
        names = [name for name in state.blocks[-1] if name not in ("points", "gradient")]
        stats = {name: state.concatenate_blocks(name) for name in names}
        stats["acceptance_rate"] = np.nan_to_num(stats["acceptance_rate"])
        attrs = {
            "tuning_steps": state.warm_up_count,
            "step_size": state.step_size,
            "length": state.trajectory_length,
        }
        return Stage(self.name, state.tabulated_q or state.q, points, checks, stats, attrs)


def _drop_old_gradients(blocks: tuple[DrawBlock, ...]) -> tuple[DrawBlock, ...]:
    block_size = blocks[-1]["points"].size
    recent_count = min(WARM_UP.max_gradient_value_count // block_size + 1, WARM_UP.max_gradient_block_count)
    old_blocks = (
        {name: values for name, values in block.items() if name != "gradient"}
        for block in blocks[:-recent_count]
    )
    return (*old_blocks, *blocks[-recent_count:])
