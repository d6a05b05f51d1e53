"""Rank normalisation (Vehtari et al. 2021): replaces each value by the normal score of its rank.

Arrays have shape (quantity, chain, draw). Tied values get their mean rank.
"""

from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array


class RankConfig(NamedTuple):
    # Memoised normal-score tables. There is one per sample size, and a run uses a few sizes.
    score_table_cache_size: int = 64
    # For a normal quantity, the bins are 0.01 sd wide and reach 5 sd from the median.
    bins_per_side: int = 512
    bins_per_width: int = 320
    # Of the draws, in the fullest bin. Ties among fewer change ESS and R-hat - 1 by about 1%; empirical.
    max_bin_fraction: float = 0.02


RANKS = RankConfig()


def compute_normal_scores(series: Array) -> Array:
    values = series.reshape(len(series), -1)
    quantity_count, sample_size = values.shape
    flat_order = (np.argsort(values) + sample_size * np.arange(quantity_count)[:, None]).ravel()
    sorted_values = values.take(flat_order).reshape(values.shape)

    # The forward pass finds the first rank of each run of ties, and the backward pass the distance of the
    # last from the maximum rank.
    ranks = np.arange(sample_size, dtype=np.int32)
    is_run_boundary = sorted_values[:, 1:] != sorted_values[:, :-1]
    rank_offsets = np.zeros(values.shape, np.int32)
    np.maximum.accumulate(is_run_boundary * ranks[1:], axis=1, out=rank_offsets[:, 1:])
    rank_offsets[:, -2::-1] -= np.maximum.accumulate(is_run_boundary[:, ::-1] * ranks[1:], axis=1)

    scores = np.empty(values.size, np.float32)
    scores[flat_order] = _build_score_table(sample_size).take(rank_offsets.ravel() + ranks[-1])
    return scores.reshape(series.shape)


@np.errstate(all="ignore")
def compute_binned_scores(deviations: Array, widths: Array) -> tuple[Array, Array, Array]:
    """Approximate `compute_normal_scores` by a counting sort, in which the values in one bin are tied.

    Args:
        deviations: From each quantity's median.
        widths: Of each quantity's central 89% interval, of shape (quantity, 1, 1).

    Returns:
        The scores of the deviations, those of their magnitudes, and a mask of the quantities that have no
        bin so full that the scores are inaccurate.
    """
    quantity_count, sample_size, side = len(deviations), deviations[0].size, RANKS.bins_per_side
    positions = (deviations * (RANKS.bins_per_width / widths) + side).astype(np.float32)
    bins = np.fmin(np.fmax(positions, 0), 2 * side - 1).astype(np.intp)  # a NaN goes into the first bin
    bins += 2 * side * np.arange(quantity_count)[:, None, None]
    counts = np.bincount(bins.ravel(), minlength=2 * side * quantity_count).reshape(quantity_count, -1)

    def score_bins(counts: Array) -> Array:
        return _build_score_table(sample_size).take(2 * counts.cumsum(axis=1) - counts - 1, mode="clip")

    folded = score_bins(counts[:, side:] + counts[:, side - 1 :: -1])
    is_resolved = counts.max(axis=1) <= RANKS.max_bin_fraction * sample_size
    return score_bins(counts).take(bins), np.hstack([folded[:, ::-1], folded]).take(bins), is_resolved


@lru_cache(RANKS.score_table_cache_size)
def _build_score_table(sample_size: int) -> Array:
    """Return the normal scores of the ranks 1, 1.5, ..., `sample_size`, with Blom's offset of 3/8.

    The index is the sum of the first and last zero-based ranks of a run of ties.
    """
    levels = (np.arange(sample_size) / 2 + 5 / 8) / (sample_size + 1 / 4)
    lower_half = np.array(list(map(NormalDist().inv_cdf, levels.tolist())), np.float32)
    return np.append(lower_half, -lower_half[-2::-1])
