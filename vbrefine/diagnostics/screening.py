"""Ranks quantities by how badly they appear to mix, from moments alone, at a tenth of the cost of their ESS.

The ranking only decides which are checked first. No quantity passes on it.
"""

from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array


class MixingScreenConfig(NamedTuple):
    batches_per_half_chain: int = 8  # empirical; fewer make the variance of the batch means too noisy
    suspects_per_score: int = 32  # empirical


MIXING_SCREEN = MixingScreenConfig()


def compute_mixing_scores(draws: Array) -> Array:
    """Return four scores for each quantity of `draws`, (chain, draw, quantity). Larger is worse.

    They are the variances of the means of batches, as in the ESS, and of half chains, as in R-hat. Each is
    computed for the standardised values and for their magnitudes.
    """
    chain_count, draw_count, quantity_count = draws.shape
    batch_count = min(MIXING_SCREEN.batches_per_half_chain, draw_count // 2)
    draws = draws[:, : draw_count - draw_count % (2 * batch_count)]
    centred = np.subtract(draws, draws.mean(axis=(0, 1)), out=np.empty(draws.shape, np.float32))
    scores = []
    for values in (centred, np.abs(centred)):
        batch_means = values.reshape(2 * chain_count, batch_count, -1, quantity_count).mean(axis=2)
        mean_squares = np.einsum("cdq,cdq->q", values, values) / values[..., 0].size
        variances = mean_squares - batch_means.mean(axis=(0, 1)) ** 2
        scores += [batch_means.var(axis=(0, 1)) / variances, batch_means.mean(axis=1).var(axis=0) / variances]
    return np.nan_to_num(scores)


def select_suspects(scores: Array) -> Array:
    """Return the sorted indices of the quantities that are among the worst by any row of `scores`."""
    return np.unique(np.argsort(-scores, kind="stable")[:, : MIXING_SCREEN.suspects_per_score])
