"""Looks for mass that a Gaussian omits among the latents of a model that is not log-concave in them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.distributions.mixture import NEGLIGIBLE_LOG_MASS
from vbrefine.errors import UnsuitableFamilyError
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.latent.assembly import get_analysis
from vbrefine.modes.omitted_mass import generate_omitted_points
from vbrefine.modes.probes import PROBE
from vbrefine.modes.profiles import Profiler
from vbrefine.modes.scans import count_local_minima
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.vi.latent_sites import SiteFit, find_conditional_mode


class RegionSearchConfig(NamedTuple):
    """The values are empirical."""

    draw_count: int = 32  # to estimate the variables' sd
    start_scale: float = 10.0  # of the dispersed starts, in sd
    line_point_count: int = 12
    # More starts than the mode search accepts modes, so that it fails if their combinations are too many.
    max_start_count: int = 20
    max_coordinate_count: int = 5


REGION_SEARCH = RegionSearchConfig()


@dataclass(frozen=True)
class VariableDensity:
    """The density as a function of the variables alone, in which one element of a field is one coordinate."""

    evaluator: DensityEvaluator
    sites: SiteFit

    def convert_points(self, variables: Array) -> Array:
        conditionals, conditional = self.sites
        return conditionals.structure.join_points(
            conditionals.expansion.hyperparameters, conditional.convert_variables(variables)
        )

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        conditionals, conditional = self.sites
        values, gradients = self.evaluator.evaluate(self.convert_points(points))
        return values, conditional.convert_gradients(gradients[:, conditionals.structure.latent_indices])


def require_single_region(evaluator: DensityEvaluator, sites: SiteFit, starts: Array, rng: Rng) -> None:
    """Raise UnsuitableFamilyError if the latents have a plateau or another mode. `starts` are the user's."""
    with evaluator.ignore_nonfinite_gradients():
        points = _scan_variables(evaluator, sites, rng)
    if points := points or [*_search_from_starts(evaluator, sites, starts, rng)]:
        raise UnsuitableFamilyError(
            "the latents have a plateau or another mode", [sites.get_centre(), *points]
        )


def _scan_variables(evaluator: DensityEvaluator, sites: SiteFit, rng: Rng) -> list[Array]:
    """Return combinations of the regions of the variables that have several."""
    config, structure, density = (
        REGION_SEARCH,
        sites.conditionals.structure,
        VariableDensity(evaluator, sites),
    )
    draws = rng.standard_normal((config.draw_count, structure.latent_count))
    variables = sites.reference_map.compute_variables(np.vstack([draws, -draws]))
    profiler = Profiler(density, Gaussian.diagonal(variables.mean(axis=0), variables.std(axis=0)), rng)
    groups = get_analysis(structure).group_variables(PROBE.max_group_count)
    found = generate_omitted_points(profiler, groups, evaluator.cost_nanoseconds)
    if not (regions := list(islice(found, config.max_coordinate_count))):
        return []
    combinations = np.array(list(islice(product(*regions), config.max_start_count)))
    return list(density.convert_points(profiler.mean + np.sum(combinations - profiler.mean, axis=1)))


def _search_from_starts(
    evaluator: DensityEvaluator, sites: SiteFit, starts: Array, rng: Rng
) -> Iterator[Array]:
    """Yield the conditional modes, beyond a barrier, that Newton's method reaches from a few points."""
    config, structure, centre = REGION_SEARCH, sites.conditionals.structure, sites.get_centre()
    mean = centre[structure.latent_indices]
    (offset,) = sites.reference_map.forward(config.start_scale * rng.standard_normal((1, len(mean)))) - mean
    latents = np.vstack([mean + offset, mean - offset, 0 * mean, -mean, starts[:, structure.latent_indices]])
    for start in structure.join_points(centre[structure.hyper_indices], latents):
        with suppress(UnsuitableFamilyError):
            end = find_conditional_mode(evaluator, structure, start).get_centre()
            values = evaluator.density(np.linspace(centre, end, config.line_point_count))
            if values[-1] > values[0] - NEGLIGIBLE_LOG_MASS and count_local_minima(values):
                yield end
