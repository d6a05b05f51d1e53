"""The fit of the latent Gaussian family, with the search for the mass that it would omit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.distributions.moment_matching import make_gaussian_component
from vbrefine.errors import UnsuitableFamilyError
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.latent.distribution import LatentGaussianDistribution
from vbrefine.latent.truncation import TRUNCATION, TruncatedLatentGaussian
from vbrefine.modes.latent_block import require_single_region
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace
from vbrefine.target.capabilities import get_latent_structure
from vbrefine.target.latent_structure import LatentStructure
from vbrefine.vi.latent_gaussian import LATENT_FIT, LatentFit, LatentGaussianFitter


def fit_latent_gaussian(
    evaluator: DensityEvaluator, starts: Array, rng: Rng, trace: OptimizationTrace
) -> OptimizationResult[LatentFit]:
    """Raises UnsuitableFamilyError if the family cannot cover the posterior. `starts` are flat points."""
    structure = get_latent_structure(evaluator.target)
    assert structure is not None
    if structure.relaxation is None:
        return _fit_without_bounds(evaluator, structure, starts, rng, trace)
    target, bounds = structure.relaxation

    def convert_points(points: Sequence[Array]) -> list[Array]:
        return list(bounds.forward(np.reshape(points, (-1, starts.shape[1])))[0])

    relaxed_evaluator = replace(evaluator, substitute=target, executor=None)
    try:
        fit, converged = _fit_without_bounds(
            relaxed_evaluator, structure, bounds.inverse(starts)[0], rng, trace
        )
    except UnsuitableFamilyError as error:
        raise UnsuitableFamilyError(str(error), convert_points(error.starts)) from error
    finally:
        trace.centres[:] = convert_points(trace.centres)
    assert isinstance(fit.component.base_distribution, LatentGaussianDistribution)
    distribution = TruncatedLatentGaussian.truncate(fit.component.base_distribution, rng)
    if distribution.probability < TRUNCATION.min_probability:
        raise UnsuitableFamilyError("the Gaussian approximation is mostly beyond the latents' bounds")
    draws = distribution.sample(LATENT_FIT.scale_draw_count, rng)
    component = make_gaussian_component(draws.mean(axis=0), draws.std(axis=0))
    return OptimizationResult(
        fit._replace(component=replace(component, base_distribution=distribution)), converged
    )


def _fit_without_bounds(
    evaluator: DensityEvaluator, structure: LatentStructure, starts: Array, rng: Rng, trace: OptimizationTrace
) -> OptimizationResult[LatentFit]:
    result = LatentGaussianFitter(evaluator, structure, rng).fit(starts, trace)
    if not result.value.is_log_concave:
        require_single_region(evaluator, result.value.sites, starts[1:], rng)
    return result
