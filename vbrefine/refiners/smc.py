"""A tempered sequential Monte Carlo sampler (Del Moral, Doucet and Jasra 2006) along q^(1 - t) p^t.

The sequence starts from q and not from the prior. Each chain of the result is a separate population. The
populations have only their tuning in common, so R-hat and the standard error of the evidence compare nearly
independent runs.
"""

import logging
import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from vbrefine.adaptation.incremental_mixture import add_defensive_component_if_multimodal
from vbrefine.adaptation.step_size import update_smc_step_size
from vbrefine.adaptation.tempering import select_next_temperature
from vbrefine.arrays import Array, Rng, compute_log_ratios, log_sum_exp
from vbrefine.diagnostics.checks import Check, check_at_least, check_at_most
from vbrefine.diagnostics.resampling import resample_systematic
from vbrefine.distributions.mixture import Mixture, StudentTMixing
from vbrefine.kernels.composite import apply_metropolis_kernel, get_initial_step_count
from vbrefine.kernels.discrete import sweep_discrete_latents
from vbrefine.kernels.hamiltonian import QUARTER_PERIOD, apply_hmc_transition
from vbrefine.kernels.metropolis import apply_independence_move, get_initial_step_size
from vbrefine.kernels.whitened_target import WhitenedTarget
from vbrefine.refiners.base import Refiner, require_unit_interval
from vbrefine.refiners.checks import check_divergences, check_mixing
from vbrefine.refiners.evidence import estimate_evidence
from vbrefine.refiners.initialization import adopt_hierarchical_coordinates
from vbrefine.runtime.budget import EvaluationBudget
from vbrefine.runtime.config import MAX_SAMPLE_VALUES
from vbrefine.runtime.run import Run
from vbrefine.runtime.stage import Stage, reshape_to_chains
from vbrefine.target.layout import Layout

logger = logging.getLogger(__name__)

# Trajectories diverge at a region that they cannot enter about as often as its posterior probability.
MAX_DIVERGENCE_FRACTION = 0.001


class SMCConfig(NamedTuple):
    """The values are empirical."""

    student_t_fraction: float = 0.1  # of q's draws, which bounds the weights in the tails
    particles_per_ess: int = 2  # in the first attempt
    min_population_size: int = 200
    max_temperature_count: int = 200
    max_drift: float = 5.0  # standard errors; large, as it is a maximum over all coordinates
    # A failed attempt is repeated with more particles.
    max_attempt_count: int = 3
    growth_margin: float = 1.3  # on the ratio of `target_ess` to the ESS
    growth_factor_range: tuple[float, float] = (2.0, 5.0)
    max_value_count: float = MAX_SAMPLE_VALUES / 8  # a mutation holds several copies of the particles


class MutationConfig(NamedTuple):
    """The values are empirical."""

    max_move_count: int = 12  # per temperature
    min_final_move_count: int = 2  # at temperature 1
    # Moves end when every coordinate's mean squared displacement reaches this multiple of its variance.
    # For a correlation r with the starting points the multiple is 2 * (1 - r).
    min_displacement: float = 1.0
    min_final_displacement: float = 1.5
    hmc_initial_step_size: float = 0.5
    hmc_target_accept: float = 0.85
    hmc_step_count_range: tuple[int, int] = (4, 32)  # the dimension, clipped to this, limits a trajectory
    random_walk_target_accept: float = 0.3
    random_walk_max_step_size: float = 10.0  # in whitened coordinates


SMC_CONFIG = SMCConfig()
MUTATION = MutationConfig()


@dataclass(frozen=True, eq=False)
class SMCState:
    """Equally weighted particles at the last of `temperatures`. It is stored in checkpoints."""

    q: Mixture
    points: Array  # (population * particle, flat)
    log_p: Array  # (population * particle,)
    log_evidence: Array  # (population,): the log normalising constant at this temperature
    step_size: float
    temperatures: tuple[float, ...] = (0.0,)
    attempt: int = 1


@dataclass(frozen=True)
class SMC(Refiner):
    """Sequential Monte Carlo with adaptive tempering.

    Args:
        ess_share: The relative ESS of the incremental weights at each increase in temperature.
        particles: The minimum number of particles, summed over the populations.
    """

    name: ClassVar[str] = "smc"
    budget: ClassVar[EvaluationBudget] = EvaluationBudget(  # empirical
        evaluations_per_draw=4000, min_draw_count=800, discrete_discount=0.25
    )
    ess_share: float = 0.7
    particles: int = 0

    def __post_init__(self) -> None:
        require_unit_interval(ess_share=self.ess_share)

    def refine(self, run: Run, q: Mixture) -> Stage:
        return run.iterate(
            lambda rng: self._initialize_state(run, q, rng),
            lambda state, rng: self._advance_state(run, state, rng),
            lambda state: self._build_stage(run, state) if len(state.temperatures) > 1 else None,
        )

    def _initialize_state(self, run: Run, q: Mixture, rng: Rng) -> SMCState:
        config = run.config
        particle_count = max(SMC_CONFIG.particles_per_ess * config.target_ess, self.particles)
        population_size = max(particle_count / config.chains, config.draws, SMC_CONFIG.min_population_size)
        q = add_defensive_component_if_multimodal(q, run.evaluator.layout, rng)
        q = replace(q, tails=StudentTMixing(SMC_CONFIG.student_t_fraction))
        return _sample_populations(run, q, math.ceil(population_size), rng)

    def _advance_state(self, run: Run, state: SMCState, rng: Rng) -> SMCState | Stage:
        """Raise the temperature, resample and mutate. At temperature 1, check convergence."""
        q, temperature = state.q, state.temperatures[-1]
        run.progress.update_display(f"smc: inverse temperature {temperature:.2g}", temperature)
        if temperature == 1:
            return self._check_convergence(run, state, rng)
        log_p = q.restrict_to_canonical_labels(state.points, state.log_p)
        log_ratios = reshape_to_chains(
            compute_log_ratios(log_p, q.log_density(state.points)), run.config.chains
        )
        if reason := self._find_stop_reason(run, state, log_ratios):
            logger.debug("smc: stopping at temperature %.3g: %s", temperature, reason)
            return replace(
                self._build_stage(run, state), checks=(check_at_least("temperature", temperature, 1),)
            )

        next_temperature = select_next_temperature(log_ratios.ravel(), temperature, self.ess_share)
        state = _resample_populations(state, (next_temperature - temperature) * log_ratios, rng)
        state = replace(state, temperatures=(*state.temperatures, next_temperature))
        return _mutate_particles(run, state, rng)[0]

    def _find_stop_reason(self, run: Run, state: SMCState, log_ratios: Array) -> str | None:
        """Return why tempering cannot continue, or None. `log_ratios` has shape (population, particle)."""
        if len(state.temperatures) > SMC_CONFIG.max_temperature_count:
            return f"more than {SMC_CONFIG.max_temperature_count} temperatures"
        if self.budget.is_exhausted(run):
            return "the evaluation budget is exhausted"
        if np.isinf(log_ratios.max(axis=1)).any():
            return "a population has no particle with a finite log ratio"
        return None

    def _check_convergence(self, run: Run, state: SMCState, rng: Rng) -> SMCState | Stage:
        """Mutate once more and check the particles. Return the stage, or the start of another attempt."""
        population_size = len(state.points) // run.config.chains
        if (q := adopt_hierarchical_coordinates(run, state.q, state.points)) is not state.q:
            return _sample_populations(run, q, population_size, rng)
        mutated, is_divergent = _mutate_particles(run, state, rng)
        stage = self._build_stage(run, mutated)
        mixing = run.compute_mixing(q, stage.points)
        checks = (
            check_divergences(is_divergent, MAX_DIVERGENCE_FRACTION),
            _check_drift(run.evaluator.layout, state, mutated, mixing.ess),
            *check_mixing(run, mixing),
        )
        stage = replace(stage, checks=checks)
        if not stage.failed_checks:
            return replace(stage, attrs=stage.attrs | estimate_evidence(run, q, state.log_evidence))
        required_growth = SMC_CONFIG.growth_margin * run.config.target_ess / mixing.ess
        growth = np.clip(required_growth, *SMC_CONFIG.growth_factor_range)
        if not self._should_retry(run, state, stage, growth):
            return stage
        state_with_more_particles = _sample_populations(run, q, int(growth * population_size), rng)
        return replace(state_with_more_particles, attempt=state.attempt + 1)

    def _should_retry(self, run: Run, state: SMCState, stage: Stage, growth: float) -> bool:
        """Return whether `growth` times as many particles could pass the checks within the limits."""
        value_count = growth * state.points.size
        projected_budget_fraction = self.budget.compute_used_fraction(run) * (1 + growth)
        should_stop = (
            stage.has_failed("divergences")
            or state.attempt == SMC_CONFIG.max_attempt_count
            or value_count > SMC_CONFIG.max_value_count
            or projected_budget_fraction > 1
        )
        logger.debug(
            "smc: retry=%s: failed checks %r, attempt %d (limit %d), %.0f values (limit %.0f), "
            "projected budget use %.2f (limit 1)",
            not should_stop,
            stage.failed_checks,
            state.attempt,
            SMC_CONFIG.max_attempt_count,
            value_count,
            SMC_CONFIG.max_value_count,
            projected_budget_fraction,
        )
        return not should_stop

    def _build_stage(self, run: Run, state: SMCState) -> Stage:
        return Stage(
            self.name,
            state.q,
            reshape_to_chains(state.points, run.config.chains),
            stats={"lp": reshape_to_chains(state.log_p, run.config.chains)},
            groups={"tempering": {"temperature": (("step",), np.array(state.temperatures))}},
        )


def _sample_populations(run: Run, q: Mixture, population_size: int, rng: Rng) -> SMCState:
    """Return the state at temperature 0."""
    evaluator, population_count = run.evaluator, run.config.chains
    logger.debug("smc: starting %d populations of %d particles", population_count, population_size)
    points = q.sample(population_size * population_count, rng)
    if evaluator.has_gradient:
        step_size = MUTATION.hmc_initial_step_size
    else:
        step_size = get_initial_step_size(evaluator.layout.continuous_size)
    return SMCState(q, points, evaluator.density(points), np.zeros(population_count), step_size)


def _resample_populations(state: SMCState, log_weights: Array, rng: Rng) -> SMCState:
    """Resample within each population, and update its evidence. `log_weights` is (population, particle)."""
    population_size = log_weights.shape[1]
    indices = np.concatenate(
        [
            population_index * population_size + resample_systematic(row, population_size, rng)
            for population_index, row in enumerate(log_weights)
        ]
    )
    log_evidence = state.log_evidence + log_sum_exp(log_weights, axis=1) - np.log(population_size)
    return replace(state, points=state.points[indices], log_p=state.log_p[indices], log_evidence=log_evidence)


def _mutate_particles(run: Run, state: SMCState, rng: Rng) -> tuple[SMCState, Array]:
    """Apply MCMC moves until the particles decorrelate. Also return which transitions diverged."""
    evaluator, temperature = run.evaluator, state.temperatures[-1]
    target = WhitenedTarget(evaluator, state.q, evaluator.has_gradient, temperature)
    apply_move = _apply_hmc_move if evaluator.has_gradient else _apply_gradient_free_move
    min_move_count, min_displacement = 1, MUTATION.min_displacement
    if temperature == 1:
        min_move_count, min_displacement = MUTATION.min_final_move_count, MUTATION.min_final_displacement
    # Particles seldom change mode, so decorrelation is measured against the variance within modes.
    thresholds = min_displacement * _compute_within_component_variance(state.q, state.points)

    mutated, divergences = state, []
    for move_count in range(1, MUTATION.max_move_count + 1):
        mutated, is_divergent = apply_move(target, mutated, rng)
        divergences.append(is_divergent)
        is_decorrelated = np.mean((mutated.points - state.points) ** 2, axis=0) >= thresholds
        if move_count >= min_move_count and is_decorrelated.all():
            break
    logger.debug(
        "smc: temperature %.4g: %d moves (limit %d) decorrelated %d of %d coordinates, step size %.3g",
        temperature,
        move_count,
        MUTATION.max_move_count,
        is_decorrelated.sum(),
        len(is_decorrelated),
        mutated.step_size,
    )
    return mutated, np.array(divergences)


def _apply_hmc_move(target: WhitenedTarget, state: SMCState, rng: Rng) -> tuple[SMCState, Array]:
    """Apply an independence move, a discrete sweep and an HMC transition. Also return the divergences."""
    layout = target.evaluator.layout
    points, log_p = apply_independence_move(target, state.points, state.log_p, rng)
    if layout.discrete_size:
        points, log_p = sweep_discrete_latents(target, points, log_p, rng)
    target = target.assign_components(points, rng)
    particles = target.whiten_points(points, *target.evaluate(points))
    max_step_count = int(np.clip(layout.size, *MUTATION.hmc_step_count_range))
    length = min(QUARTER_PERIOD, max_step_count * state.step_size)
    # Divergences are checked only at temperature 1, so only there are they worth retrying.
    particles, stats, _ = apply_hmc_transition(
        target, particles, state.step_size, length, rng, retry_divergences=target.temperature == 1
    )
    step_size = update_smc_step_size(state.step_size, stats["acceptance_rate"], MUTATION.hmc_target_accept)
    step_size = min(step_size, QUARTER_PERIOD)
    return replace(state, points=particles.points, log_p=particles.log_p, step_size=step_size), stats[
        "diverging"
    ]


def _apply_gradient_free_move(target: WhitenedTarget, state: SMCState, rng: Rng) -> tuple[SMCState, Array]:
    """As `_apply_hmc_move`, with a random walk in place of HMC. It has no divergences."""
    step_count = int(get_initial_step_count(target.evaluator.layout.continuous_size))
    points, log_p, acceptance_rates = apply_metropolis_kernel(
        target, state.points, state.log_p, state.step_size, step_count, rng
    )
    step_size = update_smc_step_size(state.step_size, acceptance_rates, MUTATION.random_walk_target_accept)
    step_size = min(step_size, MUTATION.random_walk_max_step_size)
    return replace(state, points=points, log_p=log_p, step_size=step_size), np.zeros(len(points), bool)


def _compute_within_component_variance(q: Mixture, points: Array) -> Array:
    """Return each coordinate's variance, pooled over the points' most probable components."""
    assignments = q.compute_component_log_densities(points).argmax(axis=0)
    masks = (assignments == index for index in np.unique(assignments))
    return sum((points[mask].var(axis=0) * np.mean(mask) for mask in masks), np.zeros(points.shape[1]))


def _check_drift(layout: Layout, before: SMCState, after: SMCState, ess: float) -> Check:
    """Check that a mutation changed no mean or mean absolute deviation, as holds for posterior draws."""
    old, new = (np.column_stack([state.points, state.log_p]) for state in (before, after))
    centre = old.mean(axis=0)
    changes = np.hstack([new - old, np.abs(new - centre) - np.abs(old - centre)])
    z_scores = np.nan_to_num(np.abs(changes.mean(axis=0)) / changes.std(axis=0)) * np.sqrt(min(ess, len(new)))
    index = int(z_scores.argmax()) % old.shape[1]
    label = layout.get_label(index) if index < layout.size else "the log density"
    return check_at_most("drift", z_scores.max(), SMC_CONFIG.max_drift, label)
