"""Explains chains that disagree: a symmetry of the posterior, or variables that the data identify weakly.

Chains in different copies of a symmetric mode agree on any function that the symmetry leaves unchanged. This
heuristic compares the disagreement on each variable with that on its absolute and its sorted values. It
selects the advice, and has no part in the verdict.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from vbrefine.arrays import Array
from vbrefine.reporting.elements import ElementDraws


class IdentifiabilityConfig(NamedTuple):
    """The values are empirical. A disagreement is the variance between chains over that within them."""

    min_disagreement: float = 0.4  # of a variable's worst element: an R-hat of about 1.2
    # A function explains a disagreement if at most this fraction of it remains.
    max_remaining_fraction: float = 0.3
    min_draw_count: int = 20  # per chain; shorter chains disagree whatever the posterior
    max_draw_count: int = 200  # per chain, after thinning, which bounds the cost
    max_variable_count: int = 4  # keeps a finding to one short sentence


IDENTIFIABILITY = IdentifiabilityConfig()


def find_unidentified_variables(stage: xr.DataTree) -> dict[str, tuple[str, ...]]:
    """Return the variables on which the chains of `stage` disagree, worst first, grouped by the cause.

    The causes are "sign", "permutation", "signed_permutation" and "weak". The last applies where the chains
    agree on the log density, so that they are in different but equally probable regions.
    """
    elements = ElementDraws(stage.children["posterior"])
    if elements.chain_count < 2 or elements.draw_count < IDENTIFIABILITY.min_draw_count:
        return {}
    thinning = -(-elements.draw_count // IDENTIFIABILITY.max_draw_count)
    draws = {name: variable.values[:, ::thinning] for name, variable in elements.variables.items()}
    disagreements = {name: _compute_max_disagreement(values) for name, values in draws.items()}
    density_disagreement = _compute_max_disagreement(np.asarray(stage["sample_stats"]["lp"]))
    fraction, causes = IDENTIFIABILITY.max_remaining_fraction, dict[str, list[str]]()
    for name in sorted(draws, key=disagreements.__getitem__, reverse=True):
        if disagreements[name] < IDENTIFIABILITY.min_disagreement:
            break
        limit = fraction * _compute_pooled_disagreement(draws[name])
        symmetries = (
            cause
            for cause, invariant in _compute_invariants(draws[name].astype(float))
            if _compute_pooled_disagreement(invariant) < limit
        )
        if cause := next(
            symmetries, "weak" if density_disagreement < fraction * disagreements[name] else None
        ):
            causes.setdefault(cause, []).append(name)
    return {cause: tuple(names[: IDENTIFIABILITY.max_variable_count]) for cause, names in causes.items()}


def _compute_invariants(draws: Array) -> Iterator[tuple[str, Array]]:
    """Yield each symmetry, simplest first, with a function of `draws` that it leaves unchanged."""
    yield "sign", np.abs(draws)
    for cause, values in (("permutation", draws), ("signed_permutation", np.abs(draws))):
        for axis in range(2, draws.ndim):
            yield cause, np.sort(values, axis=axis)


def _compute_variances(draws: Array) -> tuple[Array, Array]:
    """Return each element's variances between and within the chains of `draws`, (chain, draw, ...)."""
    return draws.mean(axis=1).var(axis=0, ddof=1), draws.var(axis=1).mean(axis=0)


def _compute_max_disagreement(draws: Array) -> float:
    return float(np.nan_to_num(np.divide(*_compute_variances(draws))).max())


def _compute_pooled_disagreement(draws: Array) -> float:
    between_variances, within_variances = _compute_variances(draws)
    return float(np.nan_to_num(between_variances.sum() / within_variances.sum()))
