"""Triangular factors of tall matrices, by tall-skinny QR (Demmel, Grigori, Hoemmen and Langou, 2012).

If A = Q R, then A x and R x have equal norms. Unlike the Gram matrix, R does not square the condition number,
so a residual that is small beside the data keeps its accuracy.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, split_into_slices
from vbrefine.deadline import check_deadline
from vbrefine.threads import map_on_cores


class SegmentConfig(NamedTuple):
    """The values are empirical."""

    segment_size: int = 2**14  # elements that one LAPACK call factorises; they fit the L2 cache
    min_aspect_ratio: int = 8  # rows per column of a segment, and so the factor by which one pass shrinks it
    batch_size: int = 2**17  # elements that one NumPy call factorises


CONFIG = SegmentConfig()


def compute_triangular_factors(
    read_rows: Callable[[Array], Array], row_counts: Array, column_count: int
) -> tuple[Array, Array]:
    """Factorise several matrices whose rows are stored consecutively.

    Args:
        read_rows: Maps row indices to an array of shape (len(indices), column_count).
        row_counts: The positive number of rows of each matrix.

    Returns:
        The rows of the factors, likewise consecutive, and their counts, which are at most `column_count`.
    """
    max_length = max(CONFIG.segment_size // column_count, CONFIG.min_aspect_ratio * column_count)
    segment_counts = -(-row_counts // max_length)
    groups, positions = enumerate_members(segment_counts)
    lengths = np.minimum(row_counts[groups] - positions * max_length, max_length)
    factor_lengths = np.minimum(lengths, column_count)
    starts, factor_starts = lengths.cumsum() - lengths, factor_lengths.cumsum() - factor_lengths
    factors = np.empty((factor_lengths.sum(), column_count))

    def factorize_batch(segments: Array) -> None:
        check_deadline()
        length = lengths[segments[0]]
        rows = read_rows((starts[segments, None] + np.arange(length)).ravel())
        destinations = factor_starts[segments, None] + np.arange(min(length, column_count))
        factors[destinations] = np.linalg.qr(rows.reshape(-1, length, column_count), mode="r")

    batches = []
    for length in np.unique(lengths):
        segments = np.flatnonzero(lengths == length)
        batch_length = CONFIG.batch_size // (length * column_count)
        batches += [segments[indices] for indices in split_into_slices(len(segments), batch_length)]
    map_on_cores(factorize_batch, batches)
    factor_counts = np.bincount(groups, factor_lengths).astype(int)
    if np.all(segment_counts == 1):
        return factors, factor_counts
    return compute_triangular_factors(factors.__getitem__, factor_counts, column_count)


def enumerate_members(counts: Array) -> tuple[Array, Array]:
    """For consecutive groups with `counts` members, return each member's group and its index there."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (counts.cumsum() - counts)[groups]
