"""Recovers the flat unconstrained points of a result's posterior, which stores constrained values."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from vbrefine.arrays import Array
from vbrefine.errors import ModelError
from vbrefine.results.datasets import SAMPLE_DIMS, escape_name
from vbrefine.target.base import Target
from vbrefine.target.capabilities import SupportsUnconstraining


class RecoveryConfig(NamedTuple):
    """The values are empirical."""

    log_density_atol: float = 0.01  # nats; allows for rounding, which differs between back ends
    log_density_rtol: float = 1e-6
    max_mismatch_fraction: float = 0.01  # a constrained value near its bound loses digits


RECOVERY = RecoveryConfig()


def read_flat_draws(tree: xr.DataTree, target: Target, indices: Array | slice = slice(None)) -> Array:
    """Return the posterior draws `indices`, counted across chains, as points of shape (draw, layout.size).

    Raises:
        ModelError: The posterior lacks a free variable.
    """
    posterior, values = tree.children["posterior"], {}
    for name in target.layout.slices:
        if escape_name(name) not in posterior.variables:
            raise ModelError(f"The posterior lacks the free variable {name!r}. Pass the result as returned.")
        draws = posterior.variables[escape_name(name)].transpose(*SAMPLE_DIMS, ...).values
        values[name] = np.concatenate(draws)[indices]
    if isinstance(target, SupportsUnconstraining):
        return target.unconstrain(values)
    rows = zip(*values.values(), strict=True)
    return np.array([target.initial_point(dict(zip(values, row, strict=True))) for row in rows])


def matches_sampled_points(tree: xr.DataTree, log_densities: Array) -> bool:
    """Return whether recovered points with these `log_densities` are the points that were sampled.

    They are not if a transform has no inverse, as an angle's has none, or if values were rounded to a bound.
    """
    stats = tree.children.get("sample_stats")
    if not np.isfinite(log_densities).all():
        return False
    if stats is None or "lp" not in stats.variables:
        return True
    stored = stats.variables["lp"].transpose(*SAMPLE_DIMS).values.ravel()
    is_equal = np.isclose(log_densities, stored, RECOVERY.log_density_rtol, RECOVERY.log_density_atol)
    return bool(np.mean(~is_equal) <= RECOVERY.max_mismatch_fraction)
