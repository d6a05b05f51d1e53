"""The latent Gaussian family, for fields, Gaussian processes, time series and large mixed models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.distributions.mixture import MixtureComponent
from vbrefine.errors import ModelError
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.families.base import Family
from vbrefine.latent.assembly import get_analysis
from vbrefine.latent.ordering import ORDERING
from vbrefine.latent.sites import Expansion
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace
from vbrefine.target.base import Target
from vbrefine.target.capabilities import SupportsLatentStructure, get_latent_structure, require_capability
from vbrefine.target.hierarchy import Site
from vbrefine.target.latent_structure import LatentStructure
from vbrefine.vi.latent_gaussian import LatentGaussianFitter


class SuitabilityConfig(NamedTuple):
    """The values are empirical."""

    max_factorization_nanoseconds: float = 5e8  # a run makes thousands
    max_structured_effect_count: int = 200
    max_effects_per_predictor: int = 16  # more are the coefficients of a basis, as in HSGP
    min_latents_per_hyperparameter: int = 5
    # For each predictor. Above this, a factorisation costs as much as a whole trajectory of HMC.
    max_relative_nanoseconds: float = 50.0


SUITABILITY = SuitabilityConfig()


@dataclass(frozen=True)
class LatentGaussian(Family):
    """A mixture over a few hyperparameters, and a Gaussian over the other parameters given those."""

    name: ClassVar[str] = "latentgaussian"
    has_own_search: ClassVar[bool] = True

    def validate_target(self, target: Target) -> None:
        require_capability(target, SupportsLatentStructure, "family='latentgaussian'")
        if reason := explain_unsupported_target(target):
            raise ModelError(
                f"family='latentgaussian' does not support this model: {reason}. Use family='auto'."
            )

    def fit(
        self,
        evaluator: DensityEvaluator,
        start: Array,
        rng: Rng,
        trace: OptimizationTrace,
        is_at_mode: bool = False,
    ) -> OptimizationResult[MixtureComponent]:
        structure = get_latent_structure(evaluator.target)
        assert structure is not None
        fit, converged = LatentGaussianFitter(evaluator, structure, rng).fit(start[None], trace)
        return OptimizationResult(fit.component, converged)


def explain_unsupported_target(target: Target) -> str:
    """Return why the family cannot fit `target`, or "" if it can."""
    if not target.has_gradient or (structure := get_latent_structure(target)) is None:
        return "it has no block of continuous latents that enter linearly, given 1 to 16 other parameters"
    try:
        cost = get_analysis(structure).cost_nanoseconds
    except NotImplementedError as error:
        return str(error)
    return (
        "its precision matrix is too large and dense"
        if cost > SUITABILITY.max_factorization_nanoseconds
        else ""
    )


def explain_faster_family(structure: LatentStructure, sites: Sequence[Site]) -> str:
    """Return why the structured family, with these `sites`, is expected to be faster, or "" if it is not."""
    analysis, predictor_count = get_analysis(structure), structure.curvature_pattern.shape[0]
    if structure.latent_count < SUITABILITY.min_latents_per_hyperparameter * len(structure.hyper_indices):
        return "too many of the parameters are hyperparameters, which it fits without gradients"
    if sites and analysis.ordering.is_block_diagonal:
        return "the latents form small independent groups"
    effect_count = sum(site.indices.size for site in sites if site.cosine_transform is None)
    fixed_count = structure.latent_count - effect_count
    if analysis.is_dense or structure.latent_map is not None or fixed_count > ORDERING.min_border_degree:
        return ""
    has_basis = np.diff(structure.predictors.constants.indptr).max() > SUITABILITY.max_effects_per_predictor
    if has_basis and structure.curvature_pattern.nnz > predictor_count:  # as with a field for the noise
        return ""
    if fixed_count <= 0 and not has_basis and effect_count <= SUITABILITY.max_structured_effect_count:
        return "there are few effects"
    if analysis.ordering.cost_nanoseconds > SUITABILITY.max_relative_nanoseconds * predictor_count:
        expansion = Expansion(
            np.zeros(len(structure.hyper_indices)), np.zeros(predictor_count), np.ones(predictor_count)
        )
        is_quadratic, _ = analysis.sites.inspect_curvature(structure, expansion)
        if not is_quadratic:
            return "the effects need both MCMC and an expensive factorisation"
    return ""
