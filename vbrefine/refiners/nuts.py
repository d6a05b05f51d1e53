"""The No-U-Turn Sampler (Hoffman and Gelman 2014), as implemented by nutpie: the fallback after HMC.

Where q's coordinates help, it runs in them, for a posterior that no single trajectory length suits. Where
they do not, it runs as `pm.sample` does, on a compiled density, which costs far less for each gradient.
"""

import logging
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from vbrefine.adaptation.score_matching import ScoreSample, estimate_transport_gain
from vbrefine.arrays import Array, Rng
from vbrefine.distributions.mixture import Mixture
from vbrefine.refiners.base import Refiner
from vbrefine.refiners.checks import check_bfmi, check_divergences, check_mixing, check_secondary_modes
from vbrefine.refiners.initialization import sample_chain_starts
from vbrefine.refiners.mcmc_state import DrawBlock
from vbrefine.refiners.nutpie_chains import (
    ModelFactory,
    NutpieSettings,
    run_compiled_chains,
    run_python_chains,
)
from vbrefine.refiners.regions import check_coverage
from vbrefine.refiners.stopping import SamplingStatus
from vbrefine.runtime.budget import EvaluationBudget
from vbrefine.runtime.run import Run
from vbrefine.runtime.stage import Stage
from vbrefine.target.capabilities import SupportsCompiledSampling
from vbrefine.transforms.transport import TransformedDensity

logger = logging.getLogger(__name__)


class NUTSConfig(NamedTuple):
    """The values are empirical."""

    # The warm-up is short, as the chains start in the typical set.
    whitened_settings: NutpieSettings = NutpieSettings(tune=200, target_accept=0.9, maxdepth=7)
    compiled_settings: NutpieSettings = NutpieSettings(tune=200, target_accept=0.85, maxdepth=10)
    draws_per_ess: int = 2  # in the first round
    min_draws_per_chain: int = 100
    max_round_values: int = 2**25  # 256 MB of draws before thinning
    thinned_draws_per_ess: int = 5  # draws are thinned while at least this many remain for each effective one
    # The factor by which q's coordinates must reduce the Fisher divergence, to outweigh a compiled density.
    min_transport_gain: float = 10.0
    gain_draw_count: int = 256


NUTS_CONFIG = NUTSConfig()


class _BudgetExhaustedError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class NUTSState:
    """The state between rounds, each of which has its own warm-up. It is stored in checkpoints."""

    is_compiled: bool
    points: Array  # (chain, flat): where the chains continue from
    planned_draw_count: int  # for each chain, after thinning
    draws: DrawBlock | None = None
    thinning: int = 1

    @property
    def draw_count(self) -> int:
        return 0 if self.draws is None else self.draws["lp"].shape[1]


@dataclass(frozen=True)
class NUTS(Refiner):
    """The NUTS fallback.

    Args:
        failed_stage: The preceding stage, which is returned if this one fails and its draws are no better.
    """

    name: ClassVar[str] = "hmc"
    # Empirical, and smaller than that of HMC: points are evaluated one at a time, so each costs more.
    budget: ClassVar[EvaluationBudget] = EvaluationBudget(
        evaluations_per_draw=300, min_draw_count=500, density_cost=0
    )
    # Empirical: what `pm.sample` spends by default if half of its trees reach their greatest depth.
    compiled_budget: ClassVar[EvaluationBudget] = replace(budget, evaluations_per_draw=4000)
    failed_stage: Stage

    def refine(self, run: Run, q: Mixture) -> Stage:
        return run.iterate(
            lambda rng: self._initialize_state(run, q, rng),
            lambda state, rng: self._advance_state(run, q, state, rng),
            lambda state: (
                self._build_stage(run, q, state) if state.draws else replace(self.failed_stage, attrs={})
            ),
        )

    def _initialize_state(self, run: Run, q: Mixture, rng: Rng) -> NUTSState:
        config, stage = run.config, self.failed_stage
        is_compiled = (
            stage.kind == "hmc"
            and (
                stage.has_failed("gradient_cost")
                or prefers_compiled_nuts(run, stage.approximation, stage.points)
            )
            and _get_model_factory(run) is not None
        )
        starts = (
            stage.points[:, -1] if is_compiled and len(q.components) == 1 else _select_starts(run, q, rng)
        )
        draw_count = int(NUTS_CONFIG.draws_per_ess * config.target_ess / config.chains)
        return NUTSState(is_compiled, starts, max(config.draws, draw_count, NUTS_CONFIG.min_draws_per_chain))

    def _advance_state(self, run: Run, q: Mixture, state: NUTSState, rng: Rng) -> NUTSState | Stage:
        run.progress.update_display("hmc: falling back on NUTS", state.draw_count / state.planned_draw_count)
        if state.draw_count >= state.planned_draw_count:
            return self._check_convergence(run, q, state, rng)
        max_count = 1 + NUTS_CONFIG.max_round_values // (state.points.size * state.thinning)
        draw_count = min(state.planned_draw_count - state.draw_count, max_count) * state.thinning
        try:
            block = (self._sample_compiled if state.is_compiled else self._sample_whitened)(
                run, q, state.points, draw_count, rng
            )
        except _BudgetExhaustedError:
            logger.debug("NUTS: budget exhausted after %d gradients", run.evaluator.counts.gradients)
            return self._check_convergence(run, q, state, rng) if state.draws else self.failed_stage
        draws = _thin_draws(block, state.thinning)
        if state.draws is not None:
            draws = {name: np.concatenate([state.draws[name], draws[name]], axis=1) for name in draws}
        return replace(state, points=draws["points"][:, -1], draws=draws)

    def _sample_compiled(self, run: Run, q: Mixture, starts: Array, draw_count: int, rng: Rng) -> DrawBlock:
        create_model, settings = _get_model_factory(run), _get_settings(run, is_compiled=True)
        assert create_model is not None
        block = run_compiled_chains(create_model, starts, draw_count, settings, rng)
        # The steps of the warm-up are not stored, and are taken to be like the others.
        run.evaluator.counts.gradients += int(block["n_steps"].sum() * (1 + settings.tune / draw_count))
        return block

    def _sample_whitened(self, run: Run, q: Mixture, starts: Array, draw_count: int, rng: Rng) -> DrawBlock:
        main = q.components[0]
        density = TransformedDensity(_BudgetedDensity(run, self.budget), main.transport)
        settings = _get_settings(run, is_compiled=False)
        block = run_python_chains(density, main.whiten(starts), draw_count, settings, rng)
        points, log_jacobian, _ = main.transport.forward(np.concatenate(block["points"]))
        log_p = (block["lp"].ravel() - log_jacobian).reshape(block["lp"].shape)
        return block | {"points": points.reshape(block["points"].shape), "lp": log_p}

    def _check_convergence(self, run: Run, q: Mixture, state: NUTSState, rng: Rng) -> NUTSState | Stage:
        """Finish, or plan more draws if those can pass the checks within the budget."""
        assert state.draws is not None
        points = state.draws["points"]
        mixing = run.compute_mixing(q, points)
        checks = (
            *check_secondary_modes(run, q, points),
            check_divergences(state.draws["diverging"]),
            check_bfmi(state.draws["energy"]),
            *check_mixing(run, mixing),
        )
        if state.is_compiled and all(check.passed for check in checks):
            checks = (*checks, check_coverage(run, self.failed_stage, points, rng))
        stage = replace(self._build_stage(run, q, state), checks=checks)
        logger.debug("NUTS: checks after %d draws per chain: %r", state.draw_count, checks)
        if not (failed_checks := frozenset(check.name for check in stage.failed_checks)):
            return stage
        used_fraction = (self.compiled_budget if state.is_compiled else self.budget).compute_used_fraction(
            run
        )
        status = SamplingStatus(
            run.config,
            points.shape,
            mixing,
            failed_checks,
            used_fraction,
            _get_settings(run, state.is_compiled).tune // state.thinning,
        )
        planned_count = status.plan_iteration_count()
        if failed_checks - {"ess", "rhat"} or status.find_stop_reason(planned_count):
            is_worse = stage.has_failed("divergences") or mixing.ess < self.failed_stage.get_value("ess")
            return self.failed_stage if is_worse else stage
        factor = max(int(state.draws["lp"].size / mixing.ess / NUTS_CONFIG.thinned_draws_per_ess), 1)
        factor = min(factor, max(planned_count // max(run.config.draws, state.draw_count), 1))
        return replace(
            state,
            planned_draw_count=planned_count // factor,
            draws=_thin_draws(state.draws, factor),
            thinning=state.thinning * factor,
        )

    def _build_stage(self, run: Run, q: Mixture, state: NUTSState) -> Stage:
        stats = dict(state.draws or {})
        attrs = {
            "sampler": "nuts",
            "tuning_steps": _get_settings(run, state.is_compiled).tune,
            "compiled": int(state.is_compiled),
        }
        return Stage(self.name, q, stats.pop("points"), (), stats, attrs | {"thinning": state.thinning})


class _BudgetedDensity(NamedTuple):
    run: Run
    budget: EvaluationBudget

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        if self.budget.is_exhausted(self.run):
            raise _BudgetExhaustedError
        return self.run.evaluator.evaluate(points)


def prefers_compiled_nuts(
    run: Run, q: Mixture, points: Array, max_gain: float = NUTS_CONFIG.min_transport_gain
) -> bool:
    """Return whether q's coordinates gain little at the draws `points`, and a compiled density may exist."""
    if not isinstance(run.evaluator.target, SupportsCompiledSampling) or run.evaluator.layout.discrete_size:
        return False
    draws = np.concatenate(points[:, :: 1 + len(points) * points.shape[1] // NUTS_CONFIG.gain_draw_count])
    sample = ScoreSample.from_unweighted(draws, run.evaluator.evaluate(draws)[1])
    gain = estimate_transport_gain(q.components[0].transport, sample)
    logger.debug("q's coordinates gain a factor of %.3g, threshold %g", gain, max_gain)
    return gain < max_gain


def _get_settings(run: Run, is_compiled: bool) -> NutpieSettings:
    settings = NUTS_CONFIG.compiled_settings if is_compiled else NUTS_CONFIG.whitened_settings
    return settings._replace(target_accept=run.config.target_accept or settings.target_accept)


def _get_model_factory(run: Run) -> ModelFactory | None:
    assert isinstance(run.evaluator.target, SupportsCompiledSampling)
    run.progress.update_display("hmc: compiling the model for NUTS")
    return run.evaluator.target.compile_for_nutpie()


def _select_starts(run: Run, q: Mixture, rng: Rng) -> Array:
    """Return distinct starts, from each component in turn. Half of each one's are overdispersed."""
    chain_count, component_count = run.config.chains, len(q.components)
    starts = [
        sample_chain_starts(run, Mixture.from_component(each), chain_count, rng) for each in q.components
    ]
    indices = np.arange(chain_count)
    return np.array(starts)[indices // 2 % component_count, indices]


def _thin_draws(draws: DrawBlock, factor: int) -> DrawBlock:
    """Keep the last of every `factor` draws. It is marked as divergent if any of them is."""
    kept = np.s_[:, (draws["diverging"].shape[1] - 1) % factor :: factor]
    divergence_counts = np.diff(draws["diverging"].cumsum(axis=1)[kept], prepend=0)
    return {name: values[kept] for name, values in draws.items()} | {"diverging": divergence_counts > 0}
