"""Grid scans of the density: for local minima along lines, and for maxima with tiny basins."""

from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng, split_into_slices
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.evaluation.prior_draws import sample_prior_points


class ScanConfig(NamedTuple):
    """The values are empirical."""

    min_depth: float = 0.3  # nats, for a local minimum to count
    prior_line_count: int = 6
    prior_line_draw_count: int = 31
    prior_draw_count: int = 128  # for the prior's quantiles
    prior_overdispersion: float = 1.5  # a sharp likelihood can put its mode beyond all of those draws
    prior_point_count: int = 2048
    batch_size: int = 256


SCAN = ScanConfig()


def label_regions(log_densities: Array, min_barrier: float) -> Array:
    """Return each node's region, numbered from the left. Regions are separated by minima of this depth."""
    left_maxima = np.maximum.accumulate(log_densities)
    right_maxima = np.maximum.accumulate(log_densities[::-1])[::-1]
    is_deep = log_densities < np.minimum(left_maxima, right_maxima) - min_barrier
    return np.cumsum(np.diff(is_deep, prepend=False) & is_deep)


def count_local_minima(log_densities: Array) -> int:
    """Count the local minima of `log_densities` that are deeper than `SCAN.min_depth` on both sides."""
    return int(label_regions(log_densities, SCAN.min_depth)[-1])


def find_multimodal_axes(evaluator: DensityEvaluator, initial: Array, centre: Array, rng: Rng) -> Array:
    """Return those coordinates of the smallest variables on which the prior's range has a local minimum."""
    axes = np.hstack(evaluator.layout.get_indices_by_size())[: SCAN.prior_line_count]
    draws = sample_prior_points(evaluator, initial, SCAN.prior_line_draw_count, rng)
    grids = np.sort(np.vstack([centre, draws])[:, axes], axis=0).T
    values = evaluator.density(np.concatenate(_build_lines(centre, axes, grids))).reshape(grids.shape)
    return axes[[count_local_minima(line) > 0 for line in values]]


def scan_prior(
    evaluator: DensityEvaluator, initial: Array, centre: Array, axes: Array, max_count: int, rng: Rng
) -> Array:
    """Return the highest local maxima of a Latin hypercube sample of the prior on `axes`."""
    draw_count, point_count = SCAN.prior_draw_count, SCAN.prior_point_count
    quantiles = np.sort(sample_prior_points(evaluator, initial, draw_count, rng)[:, axes], axis=0).T
    medians = np.median(quantiles, axis=1, keepdims=True)
    quantiles = medians + SCAN.prior_overdispersion * (quantiles - medians)
    ranks = rng.permuted(np.tile(np.linspace(0, draw_count - 1, point_count), (len(axes), 1)), axis=1)
    coordinates = np.transpose(
        [np.interp(rank, range(draw_count), row) for rank, row in zip(ranks, quantiles, strict=True)]
    )

    def build_points(rows: Array | slice) -> Array:
        points = np.tile(centre, (len(coordinates[rows]), 1))
        points[:, axes] = coordinates[rows]
        return points

    values = np.hstack(
        [evaluator.density(build_points(rows)) for rows in split_into_slices(point_count, SCAN.batch_size)]
    )
    distances = sum((rank[:, None] - rank) ** 2 for rank in ranks.astype(np.float32))
    neighbours = np.argpartition(distances, 2 * len(axes), axis=1)[:, : 2 * len(axes) + 1]
    maxima = np.flatnonzero(np.isfinite(values) & (values == values[neighbours].max(axis=1)))
    return build_points(maxima[np.argsort(-values[maxima])[:max_count]])


def _build_lines(point: Array, axes: Array, grids: Array) -> Array:
    """Return copies of `point`, of shape (axis, grid, flat), with each axis set to its row of `grids`."""
    lines = np.tile(point, (len(axes), grids.shape[1], 1))
    lines[np.arange(len(axes)), :, axes] = grids
    return lines
