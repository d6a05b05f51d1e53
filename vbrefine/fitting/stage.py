"""The fit stage: a variational fit, a search for other modes, and the checks that no later stage can make."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng, compute_log_ratios
from vbrefine.diagnostics.checks import Check
from vbrefine.diagnostics.pareto import compute_weights_ess, get_k_threshold, smooth_log_weights
from vbrefine.distributions.discrete import fit_discrete_factors
from vbrefine.distributions.mixture import Mixture, MixtureComponent
from vbrefine.errors import UnsuitableFamilyError
from vbrefine.evaluation.cache import EvaluationCache
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.families.base import Family
from vbrefine.families.gaussian import FullRank, LowRank, MeanField
from vbrefine.families.selection import select_general_family
from vbrefine.families.structured import Structured
from vbrefine.families.supplied import UserApproximation
from vbrefine.fitting.dispatch import fit_component, get_minibatches
from vbrefine.fitting.groups import build_parameters_group, build_paths_group
from vbrefine.fitting.initial_point import find_finite_start, reject_singular_model
from vbrefine.fitting.long_tails import check_underflow
from vbrefine.fitting.minibatch import draw_matching_minibatch
from vbrefine.fitting.previous_fit import PreviousFit, update_component
from vbrefine.fitting.propriety import check_propriety
from vbrefine.modes.scored_fit import ScoredFit
from vbrefine.modes.screening import Minibatch
from vbrefine.modes.search import ComponentFitter, ModeSearch, SearchResult
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace
from vbrefine.runtime.run import Run, Snapshot, snapshot_on_interrupt
from vbrefine.runtime.stage import Stage, reshape_to_chains, round_up_to_multiple
from vbrefine.target.capabilities import SupportsConcavityProof, get_sites, is_expensive
from vbrefine.target.layout import Layout
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.quantile_map import get_tabulated_indices
from vbrefine.transforms.transport import Transport
from vbrefine.vi.initialization import INITIAL_SCALE

logger = logging.getLogger(__name__)


class FitStageConfig(NamedTuple):
    """Values are empirical unless a reason is given."""

    max_attempts: int = 3  # fits from the first start, while each appears improper or has no finite weights
    # An unweighted stage stores as many draws as fit in 32 MB, within this range.
    max_stored_values: int = 2**22
    min_draw_count: int = 128
    max_draw_count: int = 1000
    elbo_draw_count: int = 256  # where no log ratios are already known
    max_unsearched_log_ratio_sd: float = 0.8  # nats
    progress_before_search: float = 0.6  # fraction of the progress bar


FIT_STAGE = FitStageConfig()


class FitStage:
    """Fits q from the first of `starts`, of shape (start, flat), and searches for the modes that it omits.

    The fit has no state to resume from. A stored run caches its evaluations, which the same seed requests
    again. A `previous` fit, to other data, is updated where possible. It never replaces the search, because
    new data can create a mode.
    """

    def __init__(self, run: Run, family: Family, starts: Array, previous: PreviousFit | None = None) -> None:
        self._run, self._family, self._starts, self._rng = run, family, starts, run.create_rng()
        self._previous = previous
        if previous is not None:
            centres = (centre for centre in previous.other_centres if len(centre) == starts.shape[1])
            self._starts = np.vstack([starts, *centres])
        self._traces = [OptimizationTrace()]  # one for each start; the first is that of the reported fit
        self._first_component: MixtureComponent | None = None
        self._converged, self._mode_count = False, 1
        cache = None
        if (request_snapshot := run.request_snapshot) is not None:
            cache = EvaluationCache(run.checkpoint.state, lambda: request_snapshot(self._take_snapshot))
        self._evaluator = replace(
            run.evaluator, cache=cache, surrogate=family.create_surrogate(run.evaluator.target)
        )

    def compute(self, weighted_draw_count: int = 0) -> Stage:
        """Return the stage. With a `weighted_draw_count`, that many draws get weights and a Pareto k."""
        with snapshot_on_interrupt(self._take_snapshot):
            start = find_finite_start(self._evaluator, self._starts[0], self._rng)
            if self._family.has_own_search:
                try:
                    return self._compute_latent_stage(start, weighted_draw_count)
                except UnsuitableFamilyError as error:
                    logger.debug("abandoned the latent Gaussian family: %s", error)
                    self._starts = np.vstack([self._starts, *error.starts])
                    self._family, self._traces = (
                        select_general_family(self._evaluator.target),
                        [OptimizationTrace()],
                    )
            first_fit, checks = self._fit_first_mode(start)
            if not np.isfinite(first_fit.log_p).all():
                reject_singular_model(self._evaluator, self._starts[0])
            self._first_component = first_fit.component
            q, family, fits = Mixture.from_component(first_fit.component), self._family, [first_fit]
            if all(check.passed for check in checks) and self._is_search_needless(first_fit):
                logger.debug("skipping the mode search: the density is log-concave, and the fit is accurate")
            elif all(check.passed for check in checks):
                self._run.progress.update_display(
                    "fit: looking for other modes", FIT_STAGE.progress_before_search
                )
                search_family = select_search_family(family, self._evaluator)
                logger.debug("searching for other modes with family %r", search_family.name)
                (q, search_check, self._mode_count), found_fits = self._search_modes(
                    search_family, first_fit, self._select_search_origin(start)
                )
                checks, fits = (*checks, search_check), [first_fit, *found_fits]
                if isinstance(family, UserApproximation) and first_fit.component not in map(
                    _get_unextended_component, q.components
                ):
                    logger.debug("dropped the user's approximation, whose mass is negligible")
                    family = search_family
            else:
                logger.debug("skipping the mode search after a failed check")
            log_ratios = next((fit.log_ratios for fit in fits if (fit.component,) == q.components), None)
            stage = replace(self._build_stage(family, q, self._rng, weighted_draw_count), checks=checks)
            return self._add_estimates(stage, family, log_ratios, weighted_draw_count > 0)

    def _select_search_origin(self, start: Array) -> Array:
        """After a warm start, disperse the search's starts from the model's initial point, as without one."""
        if self._previous is None:
            return start
        default = self._evaluator.target.initial_point({})
        return default if np.isfinite(self._evaluator.density(default[None])[0]) else start

    def _is_search_needless(self, fit: ScoredFit) -> bool:
        """A poor fit of a log-concave density may still omit a long tail, which the search tabulates."""
        target = self._evaluator.target
        return (
            isinstance(target, SupportsConcavityProof)
            and float(fit.log_ratios.std()) < FIT_STAGE.max_unsearched_log_ratio_sd
            and self._evaluator.surrogate is None
            and (self._previous is not None or is_expensive(target))
            and target.is_log_concave()
        )

    def _compute_latent_stage(self, start: Array, weighted_draw_count: int) -> Stage:
        from vbrefine.fitting.latent_gaussian import fit_latent_gaussian  # imports SciPy's sparse modules

        starts = np.vstack([start, self._starts[1:]])
        fit, self._converged = fit_latent_gaussian(self._evaluator, starts, self._rng, self._traces[0])
        self._first_component, self._mode_count = fit.component, fit.mode_count
        checks = (check_propriety(self._evaluator, fit.component, self._rng),)
        if not checks[0].passed:
            self._first_component = None
            raise UnsuitableFamilyError("the posterior appears improper, which another family may explain")
        q = Mixture.from_component(fit.component)
        # Each draw costs a factorisation.
        stage = self._build_stage(self._family, q, self._rng, weighted_draw_count or FIT_STAGE.min_draw_count)
        return self._add_estimates(replace(stage, checks=checks), self._family, None, weighted_draw_count > 0)

    def _take_snapshot(self) -> Snapshot:
        evaluator, checkpoint = self._evaluator, self._run.checkpoint
        component = self._first_component or build_provisional_component(
            evaluator.layout, self._starts[0], self._traces[0]
        )
        return Snapshot(
            checkpoint if evaluator.cache is None else replace(checkpoint, state=evaluator.cache.to_arrays()),
            self._build_stage(self._family, Mixture.from_component(component), self._run.create_rng(1)),
        )

    def _fit_component(
        self, family: Family, start: Array, trace: OptimizationTrace, is_at_mode: bool = False
    ) -> OptimizationResult[MixtureComponent]:
        return fit_component(family, self._evaluator, start, self._rng, trace, is_at_mode)

    def _refit_component(self, family: Family, component: MixtureComponent) -> MixtureComponent:
        return self._fit_component(family, component.get_centre(), OptimizationTrace()).value

    def _draw_minibatch(self, family: Family, component: MixtureComponent) -> Minibatch | None:
        batches = get_minibatches(family, self._evaluator.target)
        return (
            None
            if batches is None
            else draw_matching_minibatch(batches, self._evaluator, self._rng, component)
        )

    def _update_previous_fit(self) -> OptimizationResult[MixtureComponent] | None:
        if self._previous is None or self._previous.component is None:
            return None
        previous, trace = _get_unextended_component(self._previous.component), OptimizationTrace()
        if (component := update_component(previous, self._family, self._evaluator, self._rng, trace)) is None:
            return None
        self._traces[-1] = trace
        # The posterior has changed little, so the search that a large model gets suffices to confirm it.
        self._evaluator = replace(self._evaluator, minimizes_evaluations=True)
        return OptimizationResult(component, True)

    def _fit_first_mode(self, start: Array) -> tuple[ScoredFit, tuple[Check, ...]]:
        """Return the fit from `start` and its checks.

        An optimiser that diverges resembles an improper posterior, so a failed fit is repeated, and the
        attempt with the highest median log ratio is returned.
        """
        evaluator, family, traces, attempts = self._evaluator, self._family, self._traces, []
        for attempt in range(FIT_STAGE.max_attempts):
            if attempt:
                traces.append(OptimizationTrace())
            updated = None if attempt else self._update_previous_fit()
            component, self._converged = updated or self._fit_component(family, start, traces[-1])
            fit = ScoredFit.from_component(component, evaluator, family.has_exact_elbo, self._rng)
            logger.debug(
                "fit attempt %d with family %r: converged=%s, median log ratio %.6g",
                attempt + 1,
                family.name,
                self._converged,
                fit.median_log_ratio,
            )
            if checks := family.get_failed_checks() or check_underflow(evaluator, component):
                return fit, checks
            propriety = check_propriety(evaluator, component, self._rng)
            attempts.append((fit, propriety, self._converged))
            if propriety.passed and fit.median_log_ratio > -np.inf:
                break
        best_index = int(np.argmax([fit.median_log_ratio for fit, *_ in attempts]))
        traces.insert(0, traces.pop(best_index))
        fit, propriety, self._converged = attempts[best_index]
        return fit, (propriety,)

    def _search_modes(
        self, search_family: Family, first_fit: ScoredFit, start: Array
    ) -> tuple[SearchResult, list[ScoredFit]]:
        """Return the result of the search, and all its fits."""
        fitter = ComponentFitter(
            partial(self._fit_component, search_family),
            search_family.has_exact_elbo,
            search_family.screens_starts_by_fitting,
            partial(self._fit_component, Structured()) if search_family.is_expensive else None,
            partial(self._draw_minibatch, search_family),
        )
        search = ModeSearch(self._evaluator, fitter, self._rng, self._traces, self._starts[1:])
        if search_family is self._family or isinstance(self._family, UserApproximation):
            return search.run(first_fit, start), search.known_modes.fits
        # The search uses another family, so the requested one is refitted to each mode that it finds.
        first_refit = self._refit_component(search_family, first_fit.component)
        result = search.run(
            ScoredFit.from_component(first_refit, self._evaluator, fitter.has_exact_elbo, self._rng), start
        )

        def refit(component: MixtureComponent) -> MixtureComponent:
            original = _get_unextended_component(component)
            refitted = (
                first_fit.component
                if original is first_refit
                else self._refit_component(self._family, original)
            )
            return refitted if original is component else replace(component, base_distribution=refitted)

        components = tuple(map(refit, result.q.components))
        return result._replace(q=replace(result.q, components=components)), search.known_modes.fits

    def _build_stage(self, family: Family, q: Mixture, rng: Rng, draw_count: int = 0) -> Stage:
        """Return a stage with draws of q, without evaluating the target. `draw_count=0` is automatic."""
        layout, chain_count, traces = self._evaluator.layout, self._run.config.chains, self._traces
        draw_count = draw_count or np.clip(
            FIT_STAGE.max_stored_values // layout.size, FIT_STAGE.min_draw_count, FIT_STAGE.max_draw_count
        )
        points = q.sample(round_up_to_multiple(draw_count, chain_count), rng)
        final_elbos = [trace.elbo[-1] for trace in traces if trace.elbo and np.isfinite(trace.elbo[-1])]
        attrs: dict[str, Any] = {
            "family": family.name,
            "converged": int(self._converged),
            "starts": len(traces),
            "elbo_spread": float(np.ptp(final_elbos)) if final_elbos else np.nan,
            "modes": self._mode_count,
        }
        fitted = replace(q, components=tuple(map(_get_unextended_component, q.components)))
        groups = {
            "paths": build_paths_group(layout, traces),
            "parameters": build_parameters_group(fitted, points),
        }
        return Stage("fit", q, reshape_to_chains(points, chain_count), attrs=attrs, groups=groups)

    def _add_estimates(
        self, stage: Stage, family: Family, log_ratios: Array | None, is_weighted: bool
    ) -> Stage:
        """Add the ELBO, from `log_ratios` if there are any, and if `is_weighted` the weights and Pareto k."""
        evaluator, q, stats, attrs = self._evaluator, stage.approximation, {}, dict(stage.attrs)
        points = stage.points.reshape(-1, evaluator.layout.size)
        if is_weighted or log_ratios is None:
            evaluated_points = points if is_weighted else points[: FIT_STAGE.elbo_draw_count]
            log_p, log_q = evaluator.density(evaluated_points), q.log_density(evaluated_points)
            log_ratios = compute_log_ratios(log_p, log_q)
        if is_weighted:
            log_weights, pareto_k = smooth_log_weights(q.restrict_to_canonical_labels(points, log_ratios))
            stats = {
                name: reshape_to_chains(values, self._run.config.chains)
                for name, values in {"log_p": log_p, "log_q": log_q, "log_weight": log_weights}.items()
            }
            attrs |= {
                "pareto_k": pareto_k,
                "pareto_k_threshold": get_k_threshold(len(points)),
                "ess": compute_weights_ess(log_weights),
            }
        attrs |= {"elbo": log_ratios.mean(), "elbo_se": log_ratios.std() / np.sqrt(len(log_ratios))}
        if family.has_exact_elbo and len(q.components) == 1:
            attrs |= {"elbo": max(trace.elbo[-1] for trace in self._traces if trace.elbo), "elbo_se": 0.0}
        surrogate = evaluator.surrogate
        return replace(
            stage,
            stats=stats,
            attrs=attrs,
            groups=stage.groups | family.build_stage_groups(_get_unextended_component(q.components[0])),
            reference_evaluations=None if surrogate is None else surrogate.reference_evaluations,
        )


def select_search_family(family: Family, evaluator: DensityEvaluator) -> Family:
    """Return the family for the mode search. To a plain Gaussian, each slice of a funnel is a mode."""
    if isinstance(family, MeanField | FullRank | LowRank) and get_sites(evaluator.target):
        return Structured(batch_size=family.batch_size)
    return Structured() if isinstance(family, UserApproximation) else family


def _get_unextended_component(component: MixtureComponent) -> MixtureComponent:
    """Return the fit that the scan for omitted mass extended, or `component` if there was none."""
    base = component.base_distribution
    return (
        base
        if len(get_tabulated_indices(component.transport)) and isinstance(base, MixtureComponent)
        else component
    )


def build_provisional_component(layout: Layout, initial: Array, trace: OptimizationTrace) -> MixtureComponent:
    """Return a narrow Gaussian at the latest centre in `trace`, to report for an interrupted first fit."""
    dimension, factors = layout.continuous_size, None
    if layout.discrete_size:
        factors = fit_discrete_factors(layout.get_discrete_bounds(), initial[None, dimension:])
    centre = (trace.centres[-1] if trace.centres else initial)[:dimension]
    return MixtureComponent(dimension, Transport((Gaussian.diagonal(centre, INITIAL_SCALE),)), factors)
