"""The Laplace approximation (Tierney and Kadane 1986), as the start of a dense Gaussian fit."""

import logging
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.optimize.newton import NEWTON, estimate_hessians, search_newton_direction
from vbrefine.optimize.trace import OptimizationTrace
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.vi.base_draws import sample_rademacher
from vbrefine.vi.elbo import compute_gaussian_entropy

logger = logging.getLogger(__name__)


class LaplaceConfig(NamedTuple):
    """Values are empirical unless a reason is given."""

    max_dimension: int = 16
    max_step_nanoseconds: int = 150_000  # estimated cost of one Newton step
    extra_evaluations_per_step: int = 6  # a step costs about this many gradients, plus one for each dimension
    tolerance: float = 1.0  # on the squared Newton decrement: within one standard deviation of the mode
    validation_draw_count: int = 16
    # Nats in each dimension, from the mode to the draws. This is within a factor of 2 of a Gaussian's 0.5.
    min_decrease: float = 0.25
    max_decrease: float = 1.0


LAPLACE = LaplaceConfig()


def is_newton_suitable(evaluator: DensityEvaluator) -> bool:
    """Whether the target is differentiable, and small and fast enough for finite-difference Hessians."""
    dimension = evaluator.layout.size
    if not evaluator.has_gradient or evaluator.layout.discrete_size or dimension > LAPLACE.max_dimension:
        return False
    evaluation_count = dimension + LAPLACE.extra_evaluations_per_step
    return evaluation_count * evaluator.cost_nanoseconds <= LAPLACE.max_step_nanoseconds


def fit_laplace(
    evaluator: DensityEvaluator, start: Array, rng: Rng, trace: OptimizationTrace
) -> Gaussian | None:
    """Return the Laplace approximation at the mode of the basin of `start`.

    Returns None, and leaves `trace` unchanged, if Newton's method finds no mode or the density around the
    mode is far from Gaussian.
    """
    point, dimension, local_trace = start[None], len(start), OptimizationTrace()
    for _ in range(NEWTON.max_iterations):
        values, whitened_gradients, factors, is_concave = estimate_hessians(evaluator, point)
        local_trace.append_step(values[0], point[0])
        squared_decrement = whitened_gradients[0] @ whitened_gradients[0]
        if squared_decrement < LAPLACE.tolerance:
            break
        point, new_values = search_newton_direction(evaluator, point, values, whitened_gradients, factors)
        if new_values[0] <= values[0]:
            break
    if not (is_concave[0] and squared_decrement < LAPLACE.tolerance):
        logger.debug(
            "no Laplace approximation: concave=%s, squared Newton decrement %.3g, tolerance %g",
            is_concave[0],
            squared_decrement,
            LAPLACE.tolerance,
        )
        return None
    mode, factor = point + np.matvec(factors, whitened_gradients), factors[0]
    draws = mode + sample_rademacher(LAPLACE.validation_draw_count, dimension, rng) @ factor.T
    log_densities = evaluator.density(np.vstack([mode, draws]))
    decrease = log_densities[0] - log_densities[1:].mean()
    is_accepted = LAPLACE.min_decrease * dimension < decrease < LAPLACE.max_decrease * dimension
    logger.debug(
        "Laplace approximation accepted=%s: log density decreases by %.3g, and by %g if Gaussian",
        is_accepted,
        decrease,
        dimension / 2,
    )
    if not is_accepted:
        return None
    elbo_offset = compute_gaussian_entropy(np.linalg.slogdet(factor)[1], dimension) - decrease
    trace.extend(OptimizationTrace([value + elbo_offset for value in local_trace.elbo], local_trace.centres))
    return Gaussian.from_factor(mode[0], factor)
