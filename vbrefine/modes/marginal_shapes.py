"""Reads a tabulated marginal: its modes, its tails, and whether it has mass that the fit omits."""

from typing import NamedTuple

import numpy as np

from vbrefine.arrays import LOG_2PI, Array, log_sum_exp, normalize_log_weights
from vbrefine.modes.probes import PROBE
from vbrefine.modes.profiles import Profiler
from vbrefine.modes.scans import label_regions
from vbrefine.modes.tabulation import TABULATION, Marginal


class MarginalShapeConfig(NamedTuple):
    """Distances are in marginal sd of the fit. The values are empirical."""

    min_fraction: float = 0.002  # of the mass: two draws in a thousand
    bound_slack: float = 3.0  # nats by which a lower bound may fall short of that fraction
    far_distance: float = 5.0  # importance sampling and chains reach what is nearer
    # A coordinate that others depend on mixes better under HMC than under Metropolis steps, so its tail
    # within twice that distance counts for less.
    dependent_tail_weight: float = 0.1
    min_barrier: float = 1.0  # nats; a normal fits modes that a shallower minimum separates
    # A mode beyond such a barrier that moves another coordinate this far needs a fit of its own.
    min_separate_barrier: float = 8.0
    max_mode_shift: float = 4.0
    max_jump_width: float = 0.01
    max_converged_dependent_count: int = 16
    tail_test_depth: float = 7.0  # nats
    max_tail_length: float = 50.0
    max_tail_convexity: float = 1.0  # nats
    normal_test_depth: float = 6.0  # nats below the profile's maximum
    min_normal_test_node_count: int = 6
    max_normal_residual: float = 0.25  # nats


SHAPE = MarginalShapeConfig()


def split_off_modes(marginal: Marginal, profiler: Profiler) -> tuple[Marginal, list[Array]]:
    """Return the marginal without the modes that move other coordinates far, and a point in each of those."""
    regions, log_densities, points = (
        label_regions(marginal.log_densities, SHAPE.min_separate_barrier),
        marginal.log_densities.copy(),
        [],
    )
    for region in np.setdiff1d(regions, regions[np.abs(marginal.offsets).argmin()]):
        nodes = np.flatnonzero(regions == region)
        best = nodes[log_densities[nodes].argmax()]
        if np.abs(marginal.shifts[best]).max(initial=0) > SHAPE.max_mode_shift:
            log_densities[nodes] = -np.inf
            if marginal.lower_bounds[nodes].max() < -PROBE.max_profile_depth:
                continue
            points.append(build_point(marginal, best, profiler))
    return marginal._replace(log_densities=log_densities), points


def find_far_points(marginal: Marginal, profiler: Profiler) -> list[Array]:
    """Return the point at the median of the mass that lies far from the fit, on each side that has any."""
    masses, points = normalize_log_weights(marginal.compute_log_masses()), []
    for is_far in (
        marginal.offsets[1:] < -SHAPE.far_distance,
        marginal.offsets[:-1] > SHAPE.far_distance,
    ):
        cumulative = np.cumsum(masses * is_far)
        if cumulative[-1] > SHAPE.min_fraction:
            points.append(build_point(marginal, int(cumulative.searchsorted(cumulative[-1] / 2)), profiler))
    return points


def build_point(marginal: Marginal, node: int, profiler: Profiler) -> Array:
    offsets = np.zeros(len(profiler.mean))
    offsets[marginal.dependent_indices] = marginal.shifts[node]
    offsets[marginal.coordinate] = marginal.offsets[node]
    return profiler.mean + profiler.sd * offsets


def has_omitted_mass(marginal: Marginal) -> bool:
    """Return whether the profile shows mass outside the fit, and its lower bound confirms that."""
    log_masses = marginal.compute_log_masses()
    if _sum_omitted_mass(marginal, normalize_log_weights(log_masses)) < SHAPE.min_fraction:
        return False
    if _is_normal(marginal):
        return False
    bounds = np.where(np.isfinite(marginal.log_densities), marginal.lower_bounds, -np.inf)
    log_masses = marginal._replace(log_densities=bounds).compute_log_masses()
    # The table may end short of the fit's own mass, which is that of a standard normal on this scale.
    fractions = np.exp(log_masses - max(log_sum_exp(log_masses), LOG_2PI / 2) + SHAPE.bound_slack)
    return _sum_omitted_mass(marginal, fractions) > SHAPE.min_fraction


def find_mode_nodes(marginal: Marginal) -> list[int]:
    """Return the highest node of each region whose mass is not negligible."""
    regions = label_regions(marginal.log_densities, TABULATION.min_mode_barrier)
    masses = np.bincount(regions[:-1], normalize_log_weights(marginal.compute_log_masses()))
    return [
        int(np.where(regions == region, marginal.log_densities, -np.inf).argmax())
        for region in np.flatnonzero(masses > SHAPE.min_fraction)
    ]


def is_smooth_tail(marginal: Marginal) -> bool:
    """Return whether the profile is short, and never far below a chord from its peak."""
    values = marginal.log_densities - marginal.log_densities.max()
    is_significant = values > -SHAPE.tail_test_depth
    nodes = np.arange(
        max(is_significant.argmax() - 1, 0), len(values) - max(is_significant[::-1].argmax() - 1, 0)
    )
    offsets, values = marginal.offsets[nodes] - marginal.offsets[values.argmax()], values[nodes]
    fractions = offsets[:, None] / offsets  # of the way from the peak to each node
    deficits = np.where((fractions > 0) & (fractions < 1), fractions * values - values[:, None], 0)
    return bool(np.abs(offsets).max() < SHAPE.max_tail_length and deficits.max() < SHAPE.max_tail_convexity)


def _is_normal(marginal: Marginal) -> bool:
    """Return whether the profile is quadratic. The fit is then merely too narrow, which Pareto k reports."""
    is_significant = marginal.log_densities > marginal.log_densities.max() - SHAPE.normal_test_depth
    offsets, values = marginal.offsets[is_significant], marginal.log_densities[is_significant]
    # A normal profile that excludes the fit's mean is another, far heavier mode.
    if len(offsets) < SHAPE.min_normal_test_node_count or not offsets[0] < 0 < offsets[-1]:
        return False
    residuals = np.polynomial.Polynomial.fit(offsets, values, 2)(offsets) - values
    return bool(np.abs(residuals).max() < SHAPE.max_normal_residual and not is_significant[[0, -1]].any())


def _sum_omitted_mass(marginal: Marginal, masses: Array) -> float:
    """Sum `masses` over the far cells, or over all regions but the heaviest, whichever is more."""
    distances = (marginal.distances[:-1] + marginal.distances[1:]) / 2 / SHAPE.far_distance
    tail_weight = SHAPE.dependent_tail_weight if len(marginal.dependent_indices) else 1
    weights = np.select([distances > 2, distances > 1], [1, tail_weight])
    by_region = np.bincount(label_regions(marginal.log_densities, SHAPE.min_barrier)[:-1], masses)
    return float(max(masses @ weights, 0 if _is_noisy(marginal) else by_region.sum() - by_region.max()))


def _is_noisy(marginal: Marginal) -> bool:
    """Return whether the profile jumps, as it does where its many maximisations have not converged.

    Its local minima then show nothing.
    """
    is_close = np.diff(marginal.offsets) < SHAPE.max_jump_width
    jumps = np.abs(np.diff(marginal.log_densities))[is_close]
    has_jump = np.any(np.isfinite(jumps) & (jumps > SHAPE.min_barrier))
    return bool(has_jump and len(marginal.dependent_indices) > SHAPE.max_converged_dependent_count)
