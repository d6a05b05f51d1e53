"""Multistart search for the modes that one fit omits.

Neither Pareto k nor chains started from q detect them.
"""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng, split_into_slices
from vbrefine.diagnostics.checks import Check, check_at_most, make_failed_check
from vbrefine.distributions.mixture import NEGLIGIBLE_LOG_MASS, Mixture, MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.modes.candidates import generate_dispersed_starts, move_from_boundary
from vbrefine.modes.known_modes import KnownModes
from vbrefine.modes.scans import find_multimodal_axes, scan_prior
from vbrefine.modes.scored_fit import ScoredFit
from vbrefine.modes.screening import SCREENING, Candidate, Minibatch, is_above_fit, screen_starts
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace

logger = logging.getLogger(__name__)

# Takes a start, the trace to append to, and whether an optimiser has converged at that start.
type FitFunction = Callable[[Array, OptimizationTrace, bool], OptimizationResult[MixtureComponent]]


class SearchConfig(NamedTuple):
    """The counts are empirical."""

    max_modes: int = 16  # more than this are not enumerated, and the result is untrusted
    max_high_dimension_modes: int = 4  # there, each costs a whole fit, and no sampler weighs many
    # Evaluations since the last new mode, after which further fits would only follow a ridge or a funnel.
    max_unproductive_evaluations: int = 20_000
    low_dimension_evaluation_factor: int = 5
    unproductive_start_count: int = 2  # that a scan may still contribute then
    max_rounds: int = 16
    # Rounds without a new mode that end the search, if there are several modes or few runs reach the best.
    confirmation_rounds: int = 4
    high_dimension_confirmation_rounds: int = 3
    min_convergence_count: int = 3  # runs that must reach a single mode for one round to suffice
    unscreened_start_count: int = 3  # for each round, where every start costs a whole fit
    max_elbo_gap: float = 20.0  # nats for each coordinate by which an exact ELBO may underestimate its mode


SEARCH = SearchConfig()


class SearchResult(NamedTuple):
    q: Mixture
    check: Check  # that the search ended
    mode_count: int  # fits on one ridge count once, and a table may have several


class ComponentFitter(NamedTuple):
    """How the search fits q around a start. The flags are those of `Family`."""

    fit: FitFunction
    has_exact_elbo: bool = False
    screens_starts_by_fitting: bool = False
    screening_fit: FitFunction | None = None  # a cheaper fit that must find a new mode before `fit` is run
    # Returns a minibatch that is accurate around a fit, or None if there is none.
    draw_minibatch: Callable[[MixtureComponent], Minibatch | None] = lambda component: None


@dataclass
class ModeSearch:
    """Optimises from dispersed starts until a round of them finds no new mode."""

    evaluator: DensityEvaluator
    fitter: ComponentFitter
    rng: Rng
    traces: list[OptimizationTrace]  # every start's trace is appended
    initial_points: Array  # (start, flat), from the user: each gets a whole fit
    # The number of runs that ended at each best fit.
    convergence_counts: Counter[ScoredFit] = field(default_factory=Counter)
    has_other_maximum: bool = False  # whether a run has converged outside the best fit

    def __post_init__(self) -> None:
        self.known_modes = KnownModes(self.evaluator, self.rng)
        self._productive_count = self._count_evaluations()  # at the last new mode

    def run(self, first: ScoredFit, initial: Array) -> SearchResult:
        """Search from the fit `first`. `initial` is where it began."""
        known = self.known_modes
        known.add(first)
        for start in self.initial_points[np.isfinite(self.evaluator.density(self.initial_points))]:
            self.traces.append(OptimizationTrace())
            self._fit_if_new(Candidate(start, self.traces[-1]))
        rounds_without_new_mode, is_prior_scanned = 0, not self._uses_screening
        for _ in range(SEARCH.max_rounds):
            fits = known.get_modes()
            self._try_starts(generate_dispersed_starts(self.evaluator, initial, fits[0].component, self.rng))
            self._try_permuted_starts()
            self._scan_new_fits()  # only now, as the first fit may lie on a saddle between labellings
            is_prior_scanned = is_prior_scanned or self._try_prior_scan(initial)
            self._scan_new_fits()
            new_fits = known.get_modes()
            is_unchanged = new_fits == fits or (self._is_unproductive() and len(new_fits) <= len(fits))
            rounds_without_new_mode = rounds_without_new_mode + 1 if is_unchanged else 0
            logger.debug("%d modes, unchanged for %d rounds", len(new_fits), rounds_without_new_mode)
            if self._has_failed():
                rounds_without_new_mode = 0
                break
            if rounds_without_new_mode >= (1 if self._is_unproductive() else self._get_required_rounds()):
                break
        q = known.build_mixture()
        separation, layout = (
            q.components[0].whiten(q.components[-1].get_centre()[None]),
            self.evaluator.layout,
        )
        variable = layout.get_label(int(np.abs(separation).argmax()))
        check = check_at_most("unexplored_modes", rounds_without_new_mode == 0, 0, variable)
        if known.overflow_index is not None:
            check = make_failed_check("overflow", layout.get_label(known.overflow_index))
        return SearchResult(q, check, known.count_modes())

    @property
    def _uses_screening(self) -> bool:
        return not (self.evaluator.layout.discrete_size or self.fitter.screens_starts_by_fitting)

    def _count_evaluations(self) -> int:
        return self.evaluator.counts.gradients + self.evaluator.counts.densities

    @property
    def _has_expensive_fits(self) -> bool:
        return self._uses_screening and self.evaluator.layout.size > SCREENING.high_dimension

    def _is_unproductive(self) -> bool:
        limit = SEARCH.max_unproductive_evaluations
        # In few dimensions, each fit along a ridge improves the importance proposal.
        limit *= 1 if self._has_expensive_fits else SEARCH.low_dimension_evaluation_factor
        return self._count_evaluations() - self._productive_count > limit

    def _has_failed(self) -> bool:
        """Return whether the density has overflowed or has too many modes. Either ends the search."""
        known = self.known_modes
        if known.overflow_index is not None:
            return True
        if self._has_expensive_fits:
            return len(known.get_modes()) > SEARCH.max_high_dimension_modes
        return len(known.get_significant_fits()) > SEARCH.max_modes

    def _get_best_fit(self) -> ScoredFit:
        return self.known_modes.get_significant_fits()[0]

    def _try_prior_scan(self, initial: Array) -> bool:
        """Among many local maxima, the highest may have a tiny basin. Return whether the scan was made."""
        best = self._get_best_fit().component
        # In high dimensions few runs converge, so they cannot show that there are no other maxima.
        if not self.has_other_maximum and best.size <= SCREENING.high_dimension:
            return False
        centre = best.get_centre()
        axes = find_multimodal_axes(self.evaluator, initial, centre, self.rng)
        if len(axes):
            maxima = scan_prior(self.evaluator, initial, centre, axes, 3 * SCREENING.start_count, self.rng)
            for rows in split_into_slices(len(maxima), SCREENING.start_count):
                self._try_starts(maxima[rows])
        return True

    def _scan_new_fits(self) -> None:
        """Scan each significant fit once. A surrogate density has no gradient, which the scan needs."""
        known = self.known_modes
        while self.evaluator.surrogate is None and self.evaluator.layout.continuous_size:
            fits = known.get_modes() if self._is_unproductive() else known.get_significant_fits()
            fit = next((fit for fit in fits if fit not in known.extensions), None)
            if fit is None or self._has_failed() or len(known.extensions) > 2 * SEARCH.max_modes:
                return
            for index, start in enumerate(known.extend(fit)[: SEARCH.max_modes]):
                if index >= SEARCH.unproductive_start_count and self._is_unproductive():
                    break
                self._fit_if_new(Candidate(start, OptimizationTrace(), is_at_mode=True))

    def _try_permuted_starts(self) -> None:
        known = self.known_modes
        while known.permuted_starts and known.label_symmetry is None and len(known.fits) <= SEARCH.max_modes:
            self._fit_if_new(Candidate(known.permuted_starts.pop(0), OptimizationTrace()))

    def _get_required_rounds(self) -> int:
        """Several modes suggest more, and so does a mode that few runs reach."""
        fits = self.known_modes.get_modes()
        if fits[0].component.size > SCREENING.high_dimension:  # few runs converge there in any case
            return min(len(fits), SEARCH.high_dimension_confirmation_rounds)
        is_seldom_reached = self.convergence_counts.get(fits[0], np.inf) < SEARCH.min_convergence_count
        return SEARCH.confirmation_rounds if len(fits) > 1 or is_seldom_reached else 1

    def _try_starts(self, points: Array) -> None:
        best, candidates = self._get_best_fit(), self._select_candidates(points)
        while candidates:
            self._fit_if_new(candidates.pop(0))
            if candidates and best not in self.known_modes.get_significant_fits():
                # The others were screened against a fit that has proved negligible.
                return self._try_starts(np.array([candidate.point for candidate in candidates]))

    def _select_candidates(self, points: Array) -> list[Candidate]:
        if self._uses_screening:
            best = self._get_best_fit()
            minibatch = self.fitter.draw_minibatch(best.component)
            screened = screen_starts(self.evaluator, points, best, self.known_modes.fits, self.rng, minibatch)
            if screened.traces:
                self.convergence_counts[best] += screened.convergence_count
            self.has_other_maximum |= screened.has_other_maximum
            self.traces += screened.traces
            return screened.candidates
        compute_density = self.evaluator.compute_approximate_log_density
        finite_points = (
            point
            for rows in split_into_slices(len(points), SEARCH.unscreened_start_count)
            for point in points[rows][np.isfinite(compute_density(points[rows]))]
        )
        candidates = [
            Candidate(point, OptimizationTrace())
            for point in islice(finite_points, SEARCH.unscreened_start_count)
        ]
        self.traces += [candidate.trace for candidate in candidates]
        return candidates

    def _fit_if_new(self, candidate: Candidate) -> None:
        known, fitter, (start, trace, is_at_mode) = self.known_modes, self.fitter, candidate
        if self._has_failed():
            return
        if known.register_start(start) or (
            known.contains_point(start) and not is_above_fit(trace, self._get_best_fit())
        ):
            return
        if known.is_tabulated(start):
            return
        start = known.canonicalize_labels(start)
        if trace.elbo:
            start = move_from_boundary(self.evaluator, start)
        if fitter.screening_fit is not None:
            component, is_at_mode = fitter.screening_fit(start, trace, is_at_mode)
            if not known.is_new(component):
                return
        component, converged = fitter.fit(start, trace, is_at_mode)
        allowance = NEGLIGIBLE_LOG_MASS + SEARCH.max_elbo_gap * self.evaluator.layout.size
        if fitter.has_exact_elbo and trace.elbo[-1] < self._get_best_fit().median_log_ratio - allowance:
            logger.debug("discarded a fit with a negligible ELBO of %.1f", trace.elbo[-1])
            return
        canonical_centre = known.canonicalize_labels(component.get_centre())
        if known.is_new(component) and np.any(canonical_centre != component.get_centre()):
            component = fitter.fit(canonical_centre, trace, converged).value
        if known.is_new(component):
            fit = ScoredFit.from_component(component, self.evaluator, fitter.has_exact_elbo, self.rng)
            logger.debug("fitted another mode, with log mass %.1f", fit.log_mass)
            best, mode_count = self._get_best_fit(), len(known.get_modes())
            known.add(fit)
            if len(known.get_modes()) > mode_count or fit.log_mass > best.log_mass + NEGLIGIBLE_LOG_MASS:
                self._productive_count = self._count_evaluations()
