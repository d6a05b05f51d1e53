"""Metropolis-within-Gibbs updates of the coordinates whose marginals q tabulates.

In whitened coordinates such a marginal is a standard normal, so a fresh normal draw can move between its
modes, or onto its plateau, and takes the coordinates that depend on it along.
"""

import math
from dataclasses import replace

import numpy as np

from vbrefine.arrays import Rng
from vbrefine.kernels.acceptance import accept_or_reject
from vbrefine.kernels.whitened_target import ChainState, WhitenedTarget

# The least moves in a sweep: fewer in high dimensions, where each is expensive. All are empirical.
MIN_MOVE_COUNT, HIGH_DIMENSION_MOVE_COUNT, HIGH_DIMENSION = 4, 2, 1000
# The range of the log angle of a Crank-Nicolson move, before it is capped at an independent draw. The short
# moves, a quarter of them, are for where the table is inaccurate.
LOG_ANGLE_RANGE = (-2.5, 7.5)


def sweep_tabulated_coordinates(target: WhitenedTarget, state: ChainState, rng: Rng) -> ChainState:
    """Update each coordinate that any component of q tabulates, with the other whitened coordinates fixed."""
    indices = np.flatnonzero(target.tabulated_masks.any(axis=0))
    if not len(indices):
        return state
    gradient_target, no_columns = target, state.gradient[:, :0]
    target, state = (
        replace(target, use_gradient=False),
        state._replace(gradient=no_columns, residual_gradient=no_columns),
    )
    move_count = HIGH_DIMENSION_MOVE_COUNT if state.whitened.shape[1] > HIGH_DIMENSION else MIN_MOVE_COUNT
    for index in np.tile(indices, math.ceil(move_count / len(indices))):
        angles = np.pi / 2 * np.exp(np.minimum(rng.uniform(*LOG_ANGLE_RANGE, len(state.points)), 0))
        whitened = state.whitened.copy()
        whitened[:, index] = np.cos(angles) * whitened[:, index] + np.sin(angles) * rng.standard_normal(
            len(angles)
        )
        proposed = target.evaluate_whitened(whitened, state)
        log_ratios = proposed.residual_log_density - state.residual_log_density
        state = ChainState(*accept_or_reject(proposed, state, log_ratios, rng.random(len(angles))))
    return gradient_target.evaluate_whitened(state.whitened, state) if gradient_target.use_gradient else state
