"""Tabulates the marginal of a coordinate from its profile, on a grid that is refined by bisection."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, log_sum_exp
from vbrefine.modes.profiles import Nodes, Profiler
from vbrefine.modes.scans import label_regions
from vbrefine.transforms.quantile_map import QuantileMap


class TabulationConfig(NamedTuple):
    """Log densities are in nats, and distances in marginal sd of the fit. The values are empirical."""

    negligible_log_mass: float = 10.0  # below the heaviest cell
    max_volume_gain: float = 10.0  # that the other coordinates' widening may add to a node
    max_interpolation_error: float = 0.7
    min_retry_error: float = 3.0
    resolved_log_mass: float = 7.0  # a cell this far below the heaviest is not bisected further
    max_rounds: int = 24
    max_node_count: int = 1500  # for each coordinate
    min_mode_barrier: float = 2.0  # a shallower minimum may be noise in the profile
    cells_per_mode_gap: float = 4.0
    max_step_count: int = 1000  # of ascent, for each coordinate: a profile that needs more is noise
    subdivision_count: int = 3  # knots for each cell
    # The mass that is spread evenly over the cells, so that an underestimated region is still proposed.
    defensive_fraction: float = 0.03
    max_bound_correction: float = 4.0  # by which the table follows a lower bound below the profile
    min_cell_mass: float = 1e-9  # keeps the knots strictly increasing
    min_shift: float = 0.2  # below this, a coordinate is not treated as dependent


TABULATION = TabulationConfig()


class Marginal(NamedTuple):
    """One coordinate's nodes in increasing order, with columns only for the coordinates that depend on it."""

    coordinate: int
    offsets: Array
    distances: Array  # see `Profiler.compute_distances`
    log_densities: Array  # unnormalised, and -inf where excluded
    lower_bounds: Array  # the conditional ELBO, on the same scale
    dependent_indices: Array
    shifts: Array  # (node, dependent), in marginal sd
    log_scales: Array  # (node, dependent)

    def compute_log_masses(self) -> Array:
        """Return each cell's mass, by log-linear interpolation."""
        return _integrate_cells(self.offsets, self.log_densities)


def refine_marginals(
    profiler: Profiler, node_sets: Sequence[Nodes], is_excluded: Callable[[Array], Array]
) -> list[Marginal]:
    """Bisect each coordinate's cells until their mass is resolved.

    Args:
        profiler: Evaluates new nodes.
        node_sets: Each coordinate's first nodes. Of two at one offset, the higher is kept.
        is_excluded: Returns a mask of the points, of shape (node, flat), whose mass is not to be counted.
    """
    indices = np.array([nodes.indices[0] for nodes in node_sets])
    new = Nodes.concatenate([profiler.evaluate(indices, np.zeros(len(indices))), *node_sets])
    grids, thresholds = dict.fromkeys(indices.tolist(), new[:0]), np.zeros(len(profiler.mean))
    volume_gains = np.full(len(profiler.mean), TABULATION.max_volume_gain)
    for _ in range(TABULATION.max_rounds):
        min_values = (
            (thresholds - volume_gains)[new.indices]
            - np.log1p(np.abs(new.offsets))
            - TABULATION.negligible_log_mass
        )
        new = profiler.maximize(new, min_values)
        new = profiler.add_log_scales(new, new.values > min_values)
        new.values[is_excluded(new.points)] = -np.inf
        requests = []
        for index in np.unique(new.indices).tolist():
            nodes = Nodes.concatenate([grids[index], new[new.indices == index]])
            nodes = nodes[np.argsort(-nodes.values, kind="stable")]
            volume_gains[index] = TABULATION.max_volume_gain + 2 * max(nodes.log_scales.sum(axis=1).max(), 0)
            grids[index] = nodes = nodes[np.unique(nodes.offsets, return_index=True)[1]]
            log_masses = _integrate_cells(nodes.offsets, nodes.log_marginals)
            thresholds[index] = max(log_masses.max(), 0)
            offsets, starts = _select_new_nodes(profiler, nodes, thresholds[index])
            requests.append((np.full(len(offsets), index), offsets, starts))
        new_indices, new_offsets, new_starts = map(np.concatenate, zip(*requests, strict=True))
        if not len(new_indices):
            break
        new = profiler.evaluate(new_indices, new_offsets, new_starts)
    return [_compress_nodes(profiler, nodes, thresholds[index]) for index, nodes in grids.items()]


def _select_new_nodes(profiler: Profiler, nodes: Nodes, max_log_mass: float) -> tuple[Array, Array]:
    """Return the offsets and starts of the unresolved cells' midpoints, and of each tail's extension."""
    offsets, values, marginals = nodes.offsets, nodes.values, nodes.log_marginals
    slopes = profiler.compute_slopes(nodes)
    is_dependent = np.count_nonzero(np.ptp(nodes.points, axis=0)) > 1
    widths, rises = np.diff(offsets), np.diff(values)
    errors = np.maximum(np.abs(rises - slopes[:-1] * widths), np.abs(rises - slopes[1:] * widths))
    errors += np.abs(np.diff(nodes.log_scales.sum(axis=1)))
    is_finite, min_log_mass = np.isfinite(values), max_log_mass - TABULATION.negligible_log_mass
    has_maximum = (slopes[:-1] > 0) & is_finite[:-1] & ((slopes[1:] < 0) | (rises < 0))
    has_maximum |= (slopes[1:] < 0) & is_finite[1:] & (rises > 0)
    # A maximum between two nodes can be any height, until their tangents are close.
    is_relevant = (np.maximum(marginals[:-1], marginals[1:]) + np.log(widths) > min_log_mass) | (
        has_maximum & ~(errors < 2)
    )
    is_unresolved = is_relevant & ~(errors < TABULATION.max_interpolation_error)
    cell_log_masses = np.maximum(marginals[:-1], marginals[1:]) + np.log(widths)
    is_unresolved &= has_maximum | (cell_log_masses > max_log_mass - TABULATION.resolved_log_mass)
    is_unresolved |= _may_hide_modes(nodes, has_maximum & is_relevant)
    cells = np.flatnonzero(is_unresolved)
    is_affordable = profiler.step_counts[nodes.indices[0]] <= TABULATION.max_step_count
    max_cell_count = max(TABULATION.max_node_count - len(offsets), 0) * is_affordable
    cells = cells[np.argsort(-cell_log_masses[cells])][:max_cell_count]
    higher = cells + (values[cells + 1] > values[cells])
    lower = 2 * cells + 1 - higher
    # The lower end may have been dismissed, or maximised on a poorer branch, so it is tried from the higher.
    is_retried = (errors[cells] > TABULATION.min_retry_error) & is_finite[lower] & is_dependent
    midpoints = (
        nodes.points[higher] + nodes.points[np.where(is_retried | ~is_finite[lower], higher, lower)]
    ) / 2
    ends = np.array([0, -1])[marginals[[0, -1]] + np.log(np.abs(offsets[[0, -1]])) > min_log_mass]
    return (
        np.concatenate([offsets[cells] + widths[cells] / 2, offsets[lower[is_retried]], 2 * offsets[ends]]),
        np.vstack([midpoints, nodes.points[higher[is_retried]], nodes.points[ends]]),
    )


def _may_hide_modes(nodes: Nodes, has_mode: Array) -> Array:
    """Return a mask of the cells near several modes that are wide enough to hold more like them."""
    offsets, regions = nodes.offsets, label_regions(nodes.values, TABULATION.min_mode_barrier)[1:][has_mode]
    modes = (offsets[:-1] + offsets[1:])[has_mode][np.unique(regions, return_index=True)[1]] / 2
    if len(modes) < 2:
        return np.zeros_like(has_mode)
    extent = modes[-1] - modes[0]
    is_near = (offsets[1:] > modes[0] - extent) & (offsets[:-1] < modes[-1] + extent)
    return is_near & (np.diff(offsets) > np.median(np.diff(modes)) / TABULATION.cells_per_mode_gap)


def _compress_nodes(profiler: Profiler, nodes: Nodes, max_log_mass: float) -> Marginal:
    """Drop the negligible tails, and the coordinates that do not depend on this one."""
    index, log_masses = int(nodes.indices[0]), _integrate_cells(nodes.offsets, nodes.log_marginals)
    is_significant = log_masses >= min(max_log_mass, log_masses.max()) - TABULATION.negligible_log_mass
    cells = np.flatnonzero(is_significant)
    is_used = np.append(is_significant, False) | np.append(False, is_significant)
    rows = slice(cells[0], cells[-1] + 2)
    nodes, is_used = nodes[rows], is_used[rows] & np.isfinite(nodes.values[rows])
    shifts = (nodes.points - profiler.mean) / profiler.sd
    shifts[:, index] = 0
    is_dependent = ((np.abs(shifts) > TABULATION.min_shift) | (nodes.log_scales != 0))[is_used].any(axis=0)
    # Negligible nodes were not maximised, so they take the effects of their neighbours.
    positions = (
        np.interp(np.arange(len(is_used)), np.flatnonzero(is_used), np.arange(is_used.sum()))
        if is_used.any()
        else np.zeros(len(is_used))
    )
    nearest = np.append(np.flatnonzero(is_used), 0)[positions.round().astype(int)]
    lower_bounds = nodes.log_marginals
    lower_bounds[is_used] = profiler.average_over_others(nodes[is_used]).log_marginals
    return Marginal(
        index,
        nodes.offsets,
        profiler.compute_distances(nodes),
        nodes.log_marginals,
        lower_bounds,
        np.flatnonzero(is_dependent),
        shifts[:, is_dependent][nearest],
        nodes.log_scales[:, is_dependent][nearest],
    )


def _integrate_cells(offsets: Array, log_densities: Array) -> Array:
    """Return the log integral over each cell of the density whose logarithm is linear between the nodes."""
    falls = np.maximum(np.nan_to_num(np.abs(np.diff(log_densities)), nan=np.inf, posinf=np.inf), 1e-9)
    # Beside the support's boundary, bisection has left the cell narrow, so any finite factor will do.
    factors = np.where(np.isfinite(falls), -np.expm1(-falls) / falls, 0.5)
    return np.maximum(log_densities[:-1], log_densities[1:]) + np.log(np.diff(offsets) * factors)


def build_quantile_map(marginals: Sequence[Marginal], mean: Array, sd: Array) -> QuantileMap:
    """Return the layer with these marginals. `mean` and `sd`, of the fit, convert offsets to coordinates."""
    indices = np.array([marginal.coordinate for marginal in marginals])
    dependent = np.setdiff1d(np.concatenate([marginal.dependent_indices for marginal in marginals]), indices)
    tables = [_tabulate_quantiles(marginal) for marginal in marginals]
    knot_count = max(len(offsets) for offsets, _ in tables)
    input_knots, output_knots = np.zeros((2, len(indices), knot_count))
    shifts, log_scales = np.zeros((2, len(indices), knot_count, len(dependent)))
    for row, (marginal, (offsets, normals)) in enumerate(zip(marginals, tables, strict=True)):
        # Shorter rows are padded by continuing their last cell.
        padding = np.arange(1, knot_count - len(offsets) + 1) / knot_count
        offsets, input_knots[row] = (
            np.append(knots, knots[-1] + padding * (knots[-1] - knots[-2])) for knots in (offsets, normals)
        )
        output_knots[row] = mean[marginal.coordinate] + sd[marginal.coordinate] * offsets
        for column in np.flatnonzero(np.isin(marginal.dependent_indices, dependent)):
            index = marginal.dependent_indices[column]
            target = (row, slice(None), np.searchsorted(dependent, index))
            shifts[target] = sd[index] * np.interp(offsets, marginal.offsets, marginal.shifts[:, column])
            log_scales[target] = np.interp(offsets, marginal.offsets, marginal.log_scales[:, column])
    return QuantileMap(indices, input_knots, output_knots, dependent, mean[dependent], shifts, log_scales)


def _tabulate_quantiles(marginal: Marginal) -> tuple[Array, Array]:
    """Return knots, as offsets, and the standard normal quantile of each."""
    count = len(marginal.offsets)
    positions = np.linspace(0, count - 1, TABULATION.subdivision_count * (count - 1) + 1)
    offsets = np.interp(positions, range(count), marginal.offsets)
    profile = marginal.log_densities
    log_densities = np.clip(marginal.lower_bounds, profile - TABULATION.max_bound_correction, profile)
    finite = np.maximum(log_densities, log_densities.max() - 100)
    log_masses = _integrate_cells(offsets, np.interp(positions, range(count), finite))
    masses = np.exp(log_masses - log_sum_exp(log_masses))
    is_significant = log_masses > log_masses.max() - TABULATION.negligible_log_mass
    masses += TABULATION.defensive_fraction * is_significant / is_significant.sum() + TABULATION.min_cell_mass
    # Each end keeps as much mass for extrapolation as its last cell has.
    levels = np.cumsum([masses[0], *masses]) / (masses.sum() + masses[0] + masses[-1])
    return offsets, np.array([*map(NormalDist().inv_cdf, levels.tolist())])
