"""Recomputes the gradients that are NaN at a finite log density, as 0 * inf in the chain rule makes them."""

from collections.abc import Callable
from functools import cache

import numpy as np

from vbrefine.arrays import Array
from vbrefine_pymc.backends.specification import BatchFunction

# Of a batch; empirical. Fewer are taken to be far in the tails, and too rare to repay a compilation.
MIN_RECURRING_FRACTION = 0.25
MIN_RECURRING_COUNT = 2  # a line search evaluates single points, however far in the tails


def add_gradient_repair(run: BatchFunction, bind_guarded: Callable[[bool], BatchFunction]) -> BatchFunction:
    """Wrap `run`, whose outputs are log densities and gradients.

    `bind_guarded` returns the slower, guarded version of `run`, given whether it will be needed for most
    points. Only the affected points use that version, so no result depends on earlier calls.
    """
    get_guarded = cache(bind_guarded)

    def run_with_repair(points: Array) -> list[Array]:
        outputs = run(points)
        if np.isnan(outputs[1]).any():
            is_affected = np.isfinite(outputs[0]) & np.isnan(outputs[1]).any(axis=1)
            if is_affected.any():
                min_count = max(MIN_RECURRING_FRACTION * len(points), MIN_RECURRING_COUNT)
                run_guarded = get_guarded(bool(is_affected.sum() >= min_count))
                outputs[1] = outputs[1].copy()
                outputs[1][is_affected] = run_guarded(points[is_affected])[1]
        return outputs

    return run_with_repair
