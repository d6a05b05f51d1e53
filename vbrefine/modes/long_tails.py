"""Finds coordinates with a long exponential tail, and builds the map that makes their conditionals normal.

A density like x^(a - 1) at a bound has the tail exp(a log x) on the log scale. For a small a, as with a vague
Gamma or Dirichlet prior and a zero count, that tail is 1 / a long while the other side ends within a few
units, so no Gaussian fits and no step size suits. Each coordinate's conditional is read from its own element
of the gradient, so that all of them are scanned in the same evaluations.
"""

import logging
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import LOG_2PI, Array, split_into_slices
from vbrefine.protocols import Differentiable
from vbrefine.target.layout import Layout
from vbrefine.transforms.log_ratios import LogRatios
from vbrefine.transforms.monotone_spline import MonotoneSpline
from vbrefine.transforms.transport import TransformedDensity, Transport

logger = logging.getLogger(__name__)


class LongTailConfig(NamedTuple):
    """Distances are unconstrained, where a log or a logit has features of width one. All are empirical."""

    probe_distance: float = 50.0  # from zero. A tail is tested here and at twice this, where exp is finite
    min_slope: float = 1e-6  # of a tail; a flatter one may be improper
    slope_tolerance: float = 1e-3  # relative, between the two probes
    coarse_spacing: float = 4.0  # of the grid that locates the mode
    fine_spacing: float = 0.25
    fine_extent: float = 12.0  # on each side of the mode
    tail_node_count: int = 8  # beyond that, in geometric progression
    max_score: float = 100.0  # the density is negligible where it falls faster
    concavity_depth: float = 15.0  # nats below the mode, to which the conditional must be log-concave
    # The elements of one simplex compete for its mass, so they are scanned in up to this many groups.
    max_group_count: int = 32
    max_batch_values: int = 2**21  # 16 MB of points
    knot_bound: float = 5.0  # standard normal quantiles
    knot_count: int = 101


LONG_TAIL = LongTailConfig()


class LongTailMap(NamedTuple):
    transport: Transport  # a `MonotoneSpline`, then any `LogRatios`
    indices: Array  # (mapped,) of the spline
    modes: Array  # (mapped,) of the conditionals, as outputs of the spline

    def move_to_modes(self, point: Array) -> Array:
        """Return `point` with the mapped coordinates at their modes, where they affect the others most."""
        ratios = Transport(self.transport.layers[1:])
        inputs = ratios.inverse(point[None])[0].copy()
        inputs[0, self.indices] = self.modes
        return ratios.forward(inputs)[0][0]


def fit_long_tail_map(
    density: Differentiable, layout: Layout, point: Array, excluded_indices: Array, max_slope: float
) -> LongTailMap | None:
    """Return the map of the conditionals given the rest of the flat `point`, or None if none needs one.

    A tail is long if its log density falls by under `max_slope` for each unit.
    """
    log_ratios = _select_references(density, layout, point)
    ratios = Transport(log_ratios)
    scanner = _Scanner(TransformedDensity(density, ratios), ratios.inverse(point[None])[0][0])
    indices = _find_exponential_tails(scanner, layout, excluded_indices, max_slope)
    if not len(indices):
        return None
    groups = np.zeros(layout.size, int)
    for layer in log_ratios:
        groups[layer.indices] = np.arange(layer.indices.shape[1]) % LONG_TAIL.max_group_count
    nodes, scores, modes = _scan_conditionals(scanner, indices, groups[indices])
    log_densities = np.cumulative_sum(
        np.diff(nodes) * (scores[:, 1:] + scores[:, :-1]) / 2, axis=1, include_initial=True
    )
    log_densities -= log_densities.max(axis=1, keepdims=True)
    is_concave = np.diff(scores) <= LONG_TAIL.slope_tolerance * np.abs(scores[:, 1:])
    is_usable = np.all(is_concave | (log_densities[:, 1:] < -LONG_TAIL.concavity_depth), axis=1)
    is_usable &= (scores[:, 0] > LONG_TAIL.min_slope) & (scores[:, -1] < -LONG_TAIL.min_slope)
    logger.debug("%d coordinates have a long tail, and %d are log-concave", len(indices), is_usable.sum())
    if not is_usable.any():
        return None
    indices = indices[is_usable]
    spline = _build_spline(indices, nodes[is_usable], scores[is_usable], log_densities[is_usable])
    used_ratios = (layer for layer in log_ratios if np.isin(layer.indices, indices).any())
    return LongTailMap(Transport((spline, *used_ratios)), indices, modes[is_usable])


class _Scanner(NamedTuple):
    density: Differentiable
    point: Array

    def compute_scores(self, indices: Array, values: Array) -> Array:
        """Return the gradient in `indices` at each row of `values`, or NaN where the density is zero."""
        scores = np.empty((len(values), len(indices)))
        for rows in split_into_slices(len(values), LONG_TAIL.max_batch_values // len(self.point)):
            points = np.tile(self.point, (len(scores[rows]), 1))
            points[:, indices] = values[rows]
            log_densities, gradients = self.density.evaluate(points)
            scores[rows] = np.where(np.isfinite(log_densities)[:, None], gradients[:, indices], np.nan)
        return scores


def _select_references(density: Differentiable, layout: Layout, point: Array) -> tuple[LogRatios, ...]:
    """Select in each simplex the category that would gain most mass from equal probabilities."""
    layers = []
    for block in layout.blocks:
        if block.drops_last_value and block.size:
            indices, uniform = layout.get_indices(block.name).reshape(-1, block.shape[-1]), point.copy()
            uniform[indices] = 0
            # Each element of the gradient is a category's gain less that of the last.
            gains = np.pad(density.evaluate(uniform[None])[1][0, indices], [(0, 0), (0, 1)])
            layers.append(LogRatios(indices, gains.argmax(axis=1)))
    return tuple(layers)


def _find_exponential_tails(
    scanner: _Scanner, layout: Layout, excluded_indices: Array, max_slope: float
) -> Array:
    """Return the coordinates whose log density is linear and nearly flat, far out on either side."""
    config, signs, found = LONG_TAIL, np.array([[-1.0], [1.0]]), [np.zeros(0, int)]
    owners = np.full(layout.size, -1)  # each variable is displaced in its own pair of points
    for owner, indices in enumerate(variables := layout.get_indices_by_size()):
        owners[indices] = owner
    owners[excluded_indices] = -1

    def compute_slopes(indices: Array, distance: float) -> Array:
        """Return the slopes towards zero, of shape (side, coordinate)."""
        rows, columns = np.unique(owners[indices], return_inverse=True)[1], np.arange(len(indices))
        values = np.tile(scanner.point[indices], (2, int(rows.max()) + 1, 1))
        values[:, rows, columns] = signs * distance
        scores = scanner.compute_scores(indices, np.concatenate(values)).reshape(values.shape)
        return -signs * scores[:, rows, columns]

    for chunk in split_into_slices(len(variables), config.max_batch_values // (2 * layout.size)):
        indices = np.concatenate(variables[chunk])
        if not len(indices := indices[owners[indices] >= 0]):
            continue
        slopes = compute_slopes(indices, config.probe_distance)
        if (is_flat := (slopes > config.min_slope) & (slopes < max_slope)).any():
            errors = np.abs(compute_slopes(indices, 2 * config.probe_distance) - slopes)
            found.append(indices[np.any(is_flat & (errors < config.slope_tolerance * slopes), axis=0)])
    return np.concatenate(found)


def _scan_conditionals(scanner: _Scanner, indices: Array, groups: Array) -> tuple[Array, Array, Array]:
    """Return increasing nodes and their scores, of shape (coordinate, node), and each approximate mode."""
    config = LONG_TAIL

    def compute_scores(nodes: Array, centres: Array | float) -> Array:
        scores = np.empty_like(nodes)
        for group in np.unique(groups):
            scores[groups == group] = scanner.compute_scores(
                indices[groups == group], nodes[groups == group].T
            ).T
        scores = np.where(np.isnan(scores), np.copysign(np.inf, centres - nodes), scores)
        return np.clip(scores, -config.max_score, config.max_score)

    limit = 2 * config.probe_distance
    coarse = np.tile(np.arange(-limit, limit + 1, config.coarse_spacing), (len(indices), 1))
    centres = -limit + config.coarse_spacing * (
        np.sum(compute_scores(coarse, 0.0) > 0, axis=1, keepdims=True) - 1 / 2
    )
    offsets = np.append(
        np.arange(config.fine_spacing / 2, config.fine_extent, config.fine_spacing),
        np.geomspace(config.fine_extent, limit, config.tail_node_count + 1)[1:],
    )
    nodes = centres + np.append(-offsets[::-1], offsets)
    scores = compute_scores(nodes, centres)
    return nodes, scores, nodes[np.arange(len(indices)), np.argmax(scores < 0, axis=1)]


def _build_spline(indices: Array, nodes: Array, scores: Array, log_densities: Array) -> MonotoneSpline:
    """Invert the distribution functions. Each log density is linear between its nodes, and beyond them."""
    normals = np.linspace(-LONG_TAIL.knot_bound, LONG_TAIL.knot_bound, LONG_TAIL.knot_count)
    levels = np.array([*map(NormalDist().cdf, normals.tolist())])
    quantiles, knot_log_densities = np.empty((2, len(indices), len(normals)))
    for row, (values, score, log_density) in enumerate(zip(nodes, scores, log_densities, strict=True)):
        # Within a cell of slope s, the density rises by s times the mass.
        densities, slopes = np.exp(log_density), np.diff(log_density) / np.diff(values)
        slopes = np.concatenate([score[:1], np.where(slopes == 0, LONG_TAIL.min_slope, slopes), score[-1:]])
        masses = np.diff(densities, prepend=0, append=0) / slopes
        cumulative = np.cumsum(masses)
        cells = cumulative.searchsorted(levels * cumulative[-1])
        starts = np.maximum(cells - 1, 0)
        knot_densities = densities[starts] + slopes[cells] * (levels * cumulative[-1] - cumulative[starts])
        quantiles[row] = values[starts] + (np.log(knot_densities) - log_density[starts]) / slopes[cells]
        knot_log_densities[row] = np.log(knot_densities / cumulative[-1])
    derivatives = np.exp(-(normals**2 + LOG_2PI) / 2 - knot_log_densities)
    return MonotoneSpline.from_quantiles(indices, LONG_TAIL.knot_bound, quantiles, derivatives)
