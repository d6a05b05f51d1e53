"""The ensemble sampler of emcee (Goodman and Weare 2010; Foreman-Mackey et al. 2013) in q's coordinates.

The run is extended until it spans enough integrated autocorrelation times. Walkers are not independent, so
that check comes first. A step below is one stored step, which is several of emcee's iterations.
Once the run is long enough, the walkers are joined end to end into `chains` chains, as ArviZ's thresholds
assume a few long chains.
"""

import logging
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.diagnostics.checks import check_at_least
from vbrefine.distributions.mixture import Mixture
from vbrefine.errors import ModelError
from vbrefine.refiners.base import Refiner
from vbrefine.refiners.checks import check_pooled_mixing, check_secondary_modes
from vbrefine.refiners.initialization import adopt_hierarchical_coordinates, sample_chain_starts
from vbrefine.refiners.thinning import select_draws
from vbrefine.runtime.budget import EvaluationBudget
from vbrefine.runtime.config import MAX_SAMPLE_VALUES
from vbrefine.runtime.run import Run
from vbrefine.runtime.stage import Stage
from vbrefine.target.base import Target
from vbrefine.target.layout import Layout

logger = logging.getLogger(__name__)


class EnsembleConfig(NamedTuple):
    """The values are empirical unless a source is given."""

    min_autocorrelation_times: int = 50  # emcee's default: a shorter run underestimates that time
    max_dimension: int = 500  # both the walker count and the autocorrelation time grow with the dimension
    walkers_per_dimension: int = 3  # emcee requires 2
    min_walker_count: int = 8
    de_move_weight: float = 0.8
    stretch_move_weight: float = 0.2
    dimensions_per_iteration: int = 2  # a step has one iteration for every this many dimensions
    checkpoint_interval: int = 100  # steps
    initial_step_count: int = 300
    burn_in_divisor: int = 5  # the first fifth of the steps is discarded
    draws_per_autocorrelation_time: int = 3  # after the final thinning; more would be nearly redundant
    growth_margin: float = 1.1  # on the factor by which the checks require the run to grow
    growth_factor_range: tuple[float, float] = (1.2, 2.0)
    # Values in the draws. The autocorrelation estimate works on several copies of them.
    max_value_count: float = MAX_SAMPLE_VALUES / 12


ENSEMBLE = EnsembleConfig()


@dataclass(frozen=True, eq=False)
class EnsembleState:
    """The state of the walkers between rounds. It is stored in checkpoints."""

    q: Mixture
    whitened: Array  # (walker, dimension)
    planned_step_count: int
    blocks: tuple[tuple[Array, Array], ...] = ()  # whitened points and their log density, (step, walker, ...)

    @property
    def step_count(self) -> int:
        return sum(len(whitened) for whitened, _ in self.blocks)

    def discard_burn_in(self) -> tuple[Array, Array]:
        """Return the whitened points and their log densities after burn-in, of shape (step, walker, ...)."""
        whitened, log_densities = map(np.concatenate, zip(*self.blocks, strict=True))
        burn_in_count = len(whitened) // ENSEMBLE.burn_in_divisor
        return whitened[burn_in_count:], log_densities[burn_in_count:]


@dataclass(frozen=True)
class Emcee(Refiner):
    """emcee's ensemble sampler, for continuous models. It needs no gradient.

    Args:
        walkers: The minimum number of walkers. At least three per dimension are used.
    """

    name: ClassVar[str] = "emcee"
    budget: ClassVar[EvaluationBudget] = EvaluationBudget(  # empirical
        evaluations_per_draw=2000, min_draw_count=1000, gradient_cost=0
    )
    walkers: int = 48

    def validate_target(self, target: Target) -> None:
        layout = target.layout
        if layout.discrete_size:
            raise ModelError(
                f"emcee cannot move {layout.blocks[-1].name}, which is discrete. Use method='metropolis'."
            )
        if layout.size > ENSEMBLE.max_dimension:
            raise ModelError(
                f"emcee is limited to {ENSEMBLE.max_dimension} dimensions; this model has {layout.size:,}. "
                "Use method='hmc'."
            )

    def refine(self, run: Run, q: Mixture) -> Stage:
        return run.iterate(
            lambda rng: self._initialize_state(run, q, rng),
            lambda state, rng: self._advance_state(run, state, rng),
            lambda state: self._build_stage(state.q, *state.discard_burn_in()) if state.blocks else None,
        )

    def _initialize_state(self, run: Run, q: Mixture, rng: Rng) -> EnsembleState:
        walker_count = max(
            self.walkers,
            ENSEMBLE.walkers_per_dimension * run.evaluator.layout.size,
            run.config.chains,
            ENSEMBLE.min_walker_count,
        )
        logger.debug("emcee: %d walkers, for walkers=%r", walker_count, self.walkers)
        starts = sample_chain_starts(run, q, walker_count, rng)
        return EnsembleState(q, q.components[0].whiten(starts), ENSEMBLE.initial_step_count)

    def _advance_state(self, run: Run, state: EnsembleState, rng: Rng) -> EnsembleState | Stage:
        if len(state.blocks) == 1:
            points = self._build_stage(state.q, *state.discard_burn_in()).points
            if (q := adopt_hierarchical_coordinates(run, state.q, np.concatenate(points))) is not state.q:
                return EnsembleState(q, q.components[0].whiten(points[:, -1]), state.planned_step_count)
        run.progress.update_display("emcee: sampling", state.step_count / state.planned_step_count)
        if (remaining_count := state.planned_step_count - state.step_count) <= 0:
            return self._check_convergence(run, state)
        whitened, log_densities = _run_emcee(
            run, state, min(ENSEMBLE.checkpoint_interval, remaining_count), rng
        )
        return replace(state, whitened=whitened[-1], blocks=(*state.blocks, (whitened, log_densities)))

    def _check_convergence(self, run: Run, state: EnsembleState) -> EnsembleState | Stage:
        """Return the finished stage, or the state with more steps planned."""
        q, layout = state.q, run.evaluator.layout
        whitened, log_densities = state.discard_burn_in()
        step_count = len(whitened)
        autocorrelation_time, label = _estimate_max_autocorrelation_time(layout, whitened, log_densities)
        thinning = int(autocorrelation_time / ENSEMBLE.draws_per_autocorrelation_time)
        thinning = max(1, min(thinning, step_count // max(run.config.draws, 1)))
        stage = self._build_stage(q, whitened[::thinning], log_densities[::thinning])
        mode_checks = check_secondary_modes(run, q, stage.points)
        time_check = check_at_least(
            "autocorrelation", step_count / autocorrelation_time, ENSEMBLE.min_autocorrelation_times, label
        )
        if all(check.passed for check in (*mode_checks, time_check)):
            stage = select_draws(stage, (run.config.chains, stage.stats["lp"].size // run.config.chains))
        ess_check, *rhat_checks = check_pooled_mixing(run, q, stage.points)
        length_checks = (time_check, ess_check)
        stage = replace(
            stage,
            checks=(*mode_checks, *length_checks, *(rhat_checks if time_check.passed else ())),
            attrs={"autocorrelation_time": autocorrelation_time * _get_iterations_per_step(layout.size)},
        )
        required_growth = max(
            *(check.threshold / check.value for check in length_checks), run.config.draws / step_count
        )
        should_stop = (
            (required_growth <= 1 and not stage.failed_checks)
            or stage.has_failed("rival_mode")
            or self.budget.is_exhausted(run)
            or whitened.size > ENSEMBLE.max_value_count
        )
        logger.debug(
            "emcee: stop=%s: required growth %.2f, budget used %.3f, %d values (limit %d), checks %r",
            should_stop,
            required_growth,
            self.budget.compute_used_fraction(run),
            whitened.size,
            ENSEMBLE.max_value_count,
            stage.checks,
        )
        if should_stop:
            return stage
        growth = np.clip(ENSEMBLE.growth_margin * required_growth, *ENSEMBLE.growth_factor_range)
        return replace(state, planned_step_count=int(state.step_count * growth))

    def _build_stage(self, q: Mixture, whitened: Array, log_densities: Array) -> Stage:
        """Return the draws, given as (step, walker, ...), with one chain for each walker."""
        by_walker = whitened.swapaxes(0, 1)
        points, log_jacobian, _ = q.components[0].transport.forward(by_walker.reshape(-1, whitened.shape[-1]))
        log_p = (log_densities.T.ravel() - log_jacobian).reshape(by_walker.shape[:2])
        return Stage(self.name, q, points.reshape(by_walker.shape), stats={"lp": log_p})


def _get_iterations_per_step(dimension: int) -> int:
    return max(1, dimension // ENSEMBLE.dimensions_per_iteration)


def _estimate_max_autocorrelation_time(
    layout: Layout, whitened: Array, log_densities: Array
) -> tuple[float, str]:
    """Return the longest integrated autocorrelation time, in steps, and the label of its variable."""
    import emcee

    # Squares and the log density reveal slow changes of scale, which the coordinates alone can hide.
    squares = (whitened - whitened.mean(axis=(0, 1))) ** 2
    series = np.concatenate([whitened, squares, log_densities[..., None]], axis=-1)
    times = np.nan_to_num(emcee.autocorr.integrated_time(series, tol=0), nan=len(whitened))
    index = int(times.argmax())
    label = layout.get_label(index % layout.size) if index < 2 * layout.size else "the log density"
    return times.max(), label


def _run_emcee(run: Run, state: EnsembleState, step_count: int, rng: Rng) -> tuple[Array, Array]:
    """Run `step_count` steps. Return the whitened points and log densities, each (step, walker, ...)."""
    import emcee

    def compute_log_density(whitened: Array) -> Array:
        points, log_jacobian, _ = state.q.components[0].transport.forward(whitened)
        log_densities = run.evaluator.density(points) + log_jacobian
        return np.where(np.isfinite(log_densities), log_densities, -np.inf)  # emcee raises on NaN

    walker_count, dimension = state.whitened.shape
    moves = [
        (emcee.moves.DEMove(), ENSEMBLE.de_move_weight),
        (emcee.moves.StretchMove(), ENSEMBLE.stretch_move_weight),
    ]
    sampler = emcee.EnsembleSampler(walker_count, dimension, compute_log_density, moves=moves, vectorize=True)
    # emcee ignores any seed other than the state of a RandomState.
    start = emcee.State(state.whitened, random_state=np.random.RandomState(rng.integers(2**32)).get_state())
    thinning = _get_iterations_per_step(dimension)
    sampler.run_mcmc(start, step_count, thin_by=thinning, skip_initial_state_check=True)
    return sampler.get_chain(), sampler.get_log_prob()
