"""Screens starts by short optimisation runs, so that only those that lead to a new mode get a whole fit.

The runs use the best fit's whitened coordinates, in which a start in the same basin converges in a few steps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import LOG_2PI, Array, Rng, compute_squared_norms
from vbrefine.distributions.mixture import NEGLIGIBLE_LOG_MASS
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.modes.known_modes import is_near_centre
from vbrefine.modes.scans import count_local_minima
from vbrefine.modes.scored_fit import ScoredFit
from vbrefine.optimize.coroutines import run_batched
from vbrefine.optimize.newton import maximize_newton
from vbrefine.optimize.trace import OptimizationTrace, transform_traces
from vbrefine.protocols import Differentiable
from vbrefine.transforms.transport import TransformedDensity, TransformedObjective, pull_back
from vbrefine.vi.elbo import optimize_mean
from vbrefine.vi.laplace import is_newton_suitable


class ScreeningConfig(NamedTuple):
    """The values are empirical."""

    start_count: int = 8  # optimisation runs in a round
    max_evaluations: int = 60  # for each run
    high_dimension: int = 30  # above this, whole fits are expensive and few runs converge
    high_dimension_candidate_count: int = 2
    outward_start_count: int = 3  # starts chosen because their gradient leads away from every known mode
    prior_start_count: int = 2  # starts taken in order, which are draws from the prior
    log_mass_margin: float = 3.0  # nats, for the noise in the best fit's estimate
    max_log_width_ratio: float = 7.0  # for each coordinate, of a lower but wider mode to the best one
    max_unconverged_gain: float = (
        20.0  # nats that an unconverged run may still gain, at half a nat a coordinate
    )
    min_excess: float = (
        2.0  # nats, plus one for each coordinate, by which a run must exceed a fit to discredit it
    )
    max_minibatch_loss: float = 10.0  # nats for each coordinate, times `row_ratio`: 20 times its expectation
    line_point_count: int = 16  # between the best mode and the end of a run


SCREENING = ScreeningConfig()


class Candidate(NamedTuple):
    """A start that deserves a whole fit."""

    point: Array
    trace: OptimizationTrace
    is_at_mode: bool = False


class Minibatch(NamedTuple):
    """An estimate of the log density from some of the rows, which is accurate around the best fit."""

    density: Differentiable
    row_ratio: float  # of all rows to those in the minibatch


class ScreeningResult(NamedTuple):
    candidates: list[Candidate]  # the highest first
    traces: list[OptimizationTrace]  # of every run
    convergence_count: int  # runs that ended in the best fit
    has_other_maximum: bool  # whether a run converged elsewhere


def screen_starts(
    evaluator: DensityEvaluator,
    points: Array,
    best: ScoredFit,
    fits: Sequence[ScoredFit],
    rng: Rng,
    minibatch: Minibatch | None = None,
) -> ScreeningResult:
    """Optimise from some of `points`, of shape (point, flat).

    Args:
        fits: The known modes, `best` among them.
        minibatch: If given, it selects the starts and runs the optimiser first.
    """
    transport, size = best.component.transport, best.component.size
    objective = TransformedObjective(evaluator, transport)
    starts = _select_starts(evaluator if minibatch is None else minibatch.density, points, best, fits, rng)
    if not len(starts):
        return ScreeningResult([], [], 0, False)
    whitened_traces = [OptimizationTrace() for _ in starts]
    if minibatch is not None:
        ends, converged_flags = _maximize_on_minibatch(minibatch, objective, best, starts, whitened_traces)
    elif is_newton_suitable(evaluator):
        ends, converged_flags = maximize_newton(objective, starts, whitened_traces, is_near_centre)
    else:
        ends, converged_flags = _maximize_lbfgs(objective, starts, whitened_traces)
    runs = zip(ends, transform_traces(whitened_traces, transport), converged_flags.tolist(), strict=True)
    is_at_best = is_near_centre(ends)
    result = ScreeningResult([], [], int(is_at_best.sum()), bool(np.any(converged_flags & ~is_at_best)))
    for end, trace, converged in sorted(runs, key=lambda run: -run[1].elbo[-1]):
        result.traces.append(trace)
        # A run that ends in any known mode must not use up the few candidates of a high dimension.
        is_elsewhere = not any(
            is_near_centre(fit.component.whiten(trace.centres[-1][None])[0]) for fit in fits
        )
        allowance = (
            SCREENING.max_log_width_ratio * size
            if converged
            else min(size / 2, SCREENING.max_unconverged_gain)
        )
        allowance += NEGLIGIBLE_LOG_MASS + SCREENING.log_mass_margin
        may_be_new = is_elsewhere and trace.elbo[-1] > best.median_log_ratio - allowance
        if is_above_fit(trace, best) or (may_be_new and _has_minimum_towards(objective, end)):
            result.candidates.append(Candidate(trace.centres[-1], trace, converged))
    is_high_dimension = size > SCREENING.high_dimension
    del result.candidates[
        SCREENING.high_dimension_candidate_count if is_high_dimension else SCREENING.start_count :
    ]
    return result


def is_above_fit(trace: OptimizationTrace, fit: ScoredFit) -> bool:
    """Return whether a run ended so far above `fit` that the fit is unconverged or spans several modes."""
    return (
        bool(trace.elbo) and trace.elbo[-1] > fit.median_log_ratio + SCREENING.min_excess + fit.component.size
    )


def _maximize_on_minibatch(
    minibatch: Minibatch,
    objective: TransformedObjective,
    best: ScoredFit,
    starts: Array,
    traces: list[OptimizationTrace],
) -> tuple[Array, Array]:
    """As `_maximize_lbfgs`. Each trace ends with an exact value, since the minibatch errs by many nats.

    A run continues on all rows unless it ends far below `best`. It would gain about half of `row_ratio` nats
    for each coordinate, which is the loss from the sampling error of a maximum.
    """
    ends, converged = _maximize_lbfgs(
        TransformedDensity(minibatch.density, objective.transform), starts, traces
    )
    size = best.component.size
    values = objective.density(ends) + size * LOG_2PI / 2
    for trace, value, end in zip(traces, values, ends.copy(), strict=True):
        trace.append_step(value, end)
    min_value = best.median_log_ratio - SCREENING.max_minibatch_loss * size * minibatch.row_ratio
    is_outside_support = np.isneginf(values)  # the minibatch lacks the rows that bound it
    ends[is_outside_support] = starts[is_outside_support]
    rows = np.flatnonzero(is_outside_support | ((values > min_value) & ~is_near_centre(ends)))
    if len(rows):
        ends[rows], converged[rows] = _maximize_lbfgs(objective, ends[rows], [traces[row] for row in rows])
    return ends, converged


def _maximize_lbfgs(
    objective: Differentiable, starts: Array, traces: list[OptimizationTrace]
) -> tuple[Array, Array]:
    """Return each run's whitened end point, and whether it converged. A run stops inside the best fit."""
    no_draws = np.zeros_like(starts[:1])
    runs = [
        optimize_mean(start, no_draws, SCREENING.max_evaluations, trace, is_near_centre)
        for start, trace in zip(starts, traces, strict=True)
    ]
    ends, converged = zip(*run_batched(objective, runs), strict=True)
    return np.array(ends), np.array(converged)


def _select_starts(
    density: Differentiable, points: Array, best: ScoredFit, fits: Sequence[ScoredFit], rng: Rng
) -> Array:
    """Return whitened starts: first those whose gradient leads away from every known mode, then a variety."""
    values, gradients = density.evaluate(points)
    whitened, gradients = pull_back(best.component.transport, points, gradients)
    is_usable = np.isfinite(values + compute_squared_norms(whitened) + compute_squared_norms(gradients))
    is_usable &= ~is_near_centre(whitened)
    centres = best.component.whiten(np.array([fit.component.get_centre() for fit in fits]))
    to_nearest = (
        centres[np.argmin([compute_squared_norms(whitened - centre) for centre in centres], axis=0)]
        - whitened
    )
    cosines = np.sum(to_nearest * gradients, axis=1) / np.sqrt(
        compute_squared_norms(to_nearest) * compute_squared_norms(gradients) + 1e-300
    )
    by_density = np.argsort(-values)
    by_density = by_density[is_usable[by_density]]
    upper_half = by_density[: len(by_density) // 2 + 1]
    ranked = [
        *by_density[cosines[by_density] <= 0][: SCREENING.outward_start_count],
        *by_density[:1],
        *upper_half[np.argsort(cosines[upper_half])][:1],
        *np.flatnonzero(is_usable)[: SCREENING.prior_start_count],
        *rng.permutation(upper_half),
        *by_density,
    ]
    return whitened[list(dict.fromkeys(ranked))[: SCREENING.start_count]]


def _has_minimum_towards(objective: TransformedObjective, whitened: Array) -> bool:
    """Return whether the density has a local minimum between the best mode's centre and `whitened`."""
    line = np.linspace(0, 1, SCREENING.line_point_count)[:, None] * whitened
    return count_local_minima(objective.density(line)) > 0
