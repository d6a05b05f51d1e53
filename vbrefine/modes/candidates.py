"""Starting points for the mode search."""

from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.distributions.mixture import MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.evaluation.prior_draws import sample_perturbations, sample_prior_points


class DispersionConfig(NamedTuple):
    """How many starts of each kind a round has, and their ranges of scale. The values are empirical."""

    prior_count: int = 32
    initial_count: int = 16  # at each of two scales around the initial point
    fit_count: int = 24  # around the best fit
    scale_draw_count: int = 16  # to estimate the fit's sd
    min_fit_scale: float = 3.0  # in sd
    scale_range: float = 30.0  # the ratio of the largest perturbation to the smallest
    displacement_range: float = 4.0  # the same, for those on the scale of the fit's distance from its start
    max_reflected_variables: int = 8


class BoundaryConfig(NamedTuple):
    """Distances are in nats of log density, along the gradient."""

    min_squared_gradient: float = 1e-6  # below this the point is an interior maximum
    probe_distance: float = 0.02
    min_retreat: float = 1e-3
    retreat_count: int = 12


DISPERSION, BOUNDARY = DispersionConfig(), BoundaryConfig()


def generate_dispersed_starts(
    evaluator: DensityEvaluator, initial: Array, best: MixtureComponent, rng: Rng
) -> Array:
    """Return prior draws, perturbations of `initial` and of the centre of `best`, then its reflections."""
    config, centre, size = DISPERSION, best.get_centre(), best.size
    displacement = np.abs(centre - initial)[:size]
    sd = best.sample(config.scale_draw_count, rng)[:, :size].std(axis=0)
    blocks = [block for block in evaluator.layout.blocks if not block.is_discrete]
    reflections = centre[None].repeat(min(len(blocks), config.max_reflected_variables) + 1, axis=0)
    reflections[0, :size] *= -1
    for row, index in zip(reflections[1:], rng.permutation(len(blocks)), strict=False):
        row[evaluator.layout.slices[blocks[index].name]] *= -1
    return np.vstack(
        [
            sample_prior_points(evaluator, initial, config.prior_count, rng),
            sample_perturbations(evaluator, initial, 1.0, config.scale_range, config.initial_count, rng),
            sample_perturbations(
                evaluator, initial, displacement + sd, config.displacement_range, config.initial_count, rng
            ),
            sample_perturbations(
                evaluator, centre, config.min_fit_scale * sd, config.scale_range, config.fit_count, rng
            ),
            reflections[len(blocks) == 1 :],  # a single variable's reflection is the whole point's
        ]
    )


def move_from_boundary(evaluator: DensityEvaluator, point: Array) -> Array:
    """Return a point up to one nat lower if `point` is on the support's boundary, where no ELBO is finite."""
    (value,), (gradient,) = evaluator.evaluate(point[None])
    step_per_nat = np.nan_to_num(gradient / (gradient @ gradient), posinf=0, neginf=0)
    if not gradient @ gradient > BOUNDARY.min_squared_gradient:
        return point
    if np.isfinite(evaluator.density((point + BOUNDARY.probe_distance * step_per_nat)[None])[0]):
        return point
    retreats = point - np.geomspace(BOUNDARY.min_retreat, 1, BOUNDARY.retreat_count)[:, None] * step_per_nat
    return np.vstack([point, retreats])[
        np.logical_and.accumulate(evaluator.density(retreats) > value - 1).sum()
    ]
