"""Finds the coordinates along which the density stops falling outside the fit: at a plateau or a second mode.

The test is the decay exponent, -d log p / d log distance. It is at least 9 beyond three sd of a normal, near
zero on a plateau, and negative on the way up to another mode.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, split_into_slices
from vbrefine.modes.profiles import Nodes, Profiler


class ProbeConfig(NamedTuple):
    """Distances are in marginal sd of the fit, and log densities in nats below its mean.

    All are empirical.
    """

    min_tail_distance: float = 3.0
    min_exponent: float = 3.0  # below this, a tail has no variance
    min_near_exponent: float = -0.3  # nearer than the tail, only a clear rise counts: the fit spans two modes
    min_rise: float = 0.3  # from one probe to the next
    first_profile_distance: float = 6.0
    max_profile_depth: float = 16.0  # a deeper plateau needs 20,000 times the fit's volume to matter
    max_ridge_depth: float = 8.0
    min_ridge_distance: float = 9.0
    batch_size: int = 16  # coordinates
    direct_nanoseconds: float = 3e6  # for probing coordinates one at a time, beyond the first batch
    max_group_count: int = 16


PROBE = ProbeConfig()
# A ratio of 2 puts a probe between a second mode and the minimum halfway to it.
DISTANCES = 0.75 * 2.0 ** np.arange(14)
OFFSETS = np.concatenate([-DISTANCES[::-1], DISTANCES])


def select_coordinates(
    profiler: Profiler, variables: list[Array], cost_nanoseconds: float
) -> Iterator[tuple[Array, bool]]:
    """Yield batches of coordinates to probe, and whether each batch comes from a joint displacement.

    The smallest `variables`, each an array of flat indices, are probed in full. The elements of each other
    variable are first displaced all at once: where they are conditionally independent, each element's
    gradient is then that of its own probe. Those with low exponents are yielded, the lowest first.
    """
    affordable_count = max(
        PROBE.batch_size, int(PROBE.direct_nanoseconds / (len(OFFSETS) * cost_nanoseconds))
    )
    direct_count = int(np.searchsorted(np.cumsum([*map(len, variables)]), affordable_count, "right"))
    if direct_count:
        direct = np.concatenate(variables[:direct_count])
        yield from ((direct[rows], False) for rows in split_into_slices(len(direct), 4 * PROBE.batch_size))
    groups = variables[direct_count:]
    if len(groups) > PROBE.max_group_count:
        groups = [
            np.concatenate(groups[start :: PROBE.max_group_count]) for start in range(PROBE.max_group_count)
        ]
    scores = np.full(len(profiler.mean), np.inf)
    for group in groups:
        points = np.tile(profiler.mean, (len(OFFSETS), 1))
        points[:, group] += OFFSETS[:, None] * profiler.sd[group]
        values, gradients = profiler.density.evaluate(points)
        excesses = _compute_exponent_excess(OFFSETS[:, None], gradients[:, group] * profiler.sd[group])
        scores[group] = excesses[np.isfinite(values)].min(axis=0, initial=np.inf)
    flagged = np.argsort(scores)[: np.sum(scores < 0)]
    yield from ((flagged[rows], True) for rows in split_into_slices(len(flagged), PROBE.batch_size))


def probe_coordinates(profiler: Profiler, indices: Array) -> list[Nodes]:
    """Return the nodes of each coordinate in `indices` that may have mass outside the fit."""
    axis_nodes = profiler.evaluate(indices.repeat(len(OFFSETS)), np.tile(OFFSETS, len(indices)))
    nodes = Nodes.concatenate([*_follow_profiles(profiler, axis_nodes), axis_nodes])
    # Probes on both sides of a narrow second mode can both be falling, but the outer one is then higher.
    values = axis_nodes.values.reshape(len(indices), 2, -1)
    has_risen = np.hstack(
        [
            np.diff(values[:, 0], append=np.inf) < -PROBE.min_rise,
            np.diff(values[:, 1], prepend=np.inf) > PROBE.min_rise,
        ]
    )
    has_risen = np.append(np.zeros(len(nodes.indices) - has_risen.size, bool), has_risen)
    # On a curved ridge even a fast tail lies outside the fit.
    is_outside = has_risen | (
        (nodes.values > -PROBE.max_ridge_depth)
        & (profiler.compute_distances(nodes) > PROBE.min_ridge_distance)
    )
    is_flagged = is_outside | _is_flat(profiler, nodes)
    flagged = nodes[is_flagged]
    # A coordinate that is far narrower on the plateau than in the fit would otherwise ruin the average.
    averaged = profiler.average_over_others(profiler.add_log_scales(flagged, flagged.values > -np.inf))
    is_confirmed = is_outside[is_flagged] | _is_flat(profiler, averaged)
    is_confirmed &= averaged.values > flagged.values - PROBE.max_profile_depth
    return [nodes[nodes.indices == index] for index in np.unique(averaged.indices[is_confirmed])]


def _is_flat(profiler: Profiler, nodes: Nodes) -> Array:
    """Return a mask of the nodes beyond which the density decays too slowly to be negligible."""
    slopes = profiler.compute_slopes(nodes)
    # The height of a second mode is unknown until it has been located.
    is_rising = nodes.offsets * slopes > -PROBE.min_near_exponent
    is_relevant = np.isfinite(nodes.values) & (is_rising | (nodes.values > -PROBE.max_profile_depth))
    return is_relevant & (_compute_exponent_excess(nodes.offsets, slopes) < 0)


def _follow_profiles(profiler: Profiler, axis_nodes: Nodes) -> Iterator[Nodes]:
    """Yield maximised nodes at doubling distances, until each profile has fallen."""
    nodes = axis_nodes[np.abs(axis_nodes.offsets) == PROBE.first_profile_distance]
    min_value = -PROBE.max_profile_depth
    while len(profiler.mean) > 1:
        nodes = profiler.maximize(nodes, min_value)
        min_value = -np.inf  # beyond a flat node, a predicted gain is no ground for dismissal
        yield (nodes := nodes[nodes.values > -PROBE.max_profile_depth])
        if not len(nodes.indices) or abs(nodes.offsets[0]) >= DISTANCES[-1]:
            return
        nodes = profiler.evaluate(nodes.indices, 2 * nodes.offsets, nodes.points)


def _compute_exponent_excess(offsets: Array, slopes: Array) -> Array:
    """Return the decay exponent less the least that is unremarkable at that distance."""
    distances = np.abs(offsets)
    limits = np.where(distances >= PROBE.min_tail_distance, PROBE.min_exponent, PROBE.min_near_exponent)
    return -offsets * slopes - limits
