"""Summaries and posterior expectations, from a result tree alone.

With weighted draws, `expectation` is the self-normalised importance sampling estimate, with its delta-method
standard error (Owen 2013, chapter 9). Its Pareto k is the function-specific diagnostic of Vehtari, Simpson,
Gelman, Yao and Gabry (2024), except that the function is first centred and scaled by medians.
"""

from collections.abc import Callable, Hashable

import numpy as np
import pandas as pd
import xarray as xr

from vbrefine.arrays import Array, normalize_log_weights
from vbrefine.diagnostics.mixing import compute_mean_ess
from vbrefine.diagnostics.pareto import estimate_pareto_k
from vbrefine.results.datasets import SAMPLE_DIMS, read_checks
from vbrefine.results.stages import find_source_stage, get_ordered_stages
from vbrefine.terminal import escape_controls

SUMMARY_COLUMNS = (
    "verdict",
    "seconds",
    "gradient_evaluations",
    "density_evaluations",
    "elbo",
    "pareto_k",
    "ess",
    "rhat",
    "log_evidence",
    "parent",
    "decision",
)
# A function counts as bounded, as an indicator is, if this many draws tie at its greatest deviation and that
# is within this multiple of the median deviation. A stuck chain also gives ties, but far out. Both empirical.
MIN_TIES_AT_BOUND = 3
MAX_BOUND_RATIO = 10


def summary(tree: xr.DataTree) -> pd.DataFrame:
    """Return a row for each stage, in order: its cost, its main checks and the policy's decision."""
    rows = {}
    for stage in get_ordered_stages(tree):
        values = stage.attrs | {check.name: check.value for check in read_checks(stage.children["checks"])}
        values["decision"] = escape_controls(values["decision"])  # it names variables, and is for printing
        rows[stage.name] = {name: values.get(name, np.nan) for name in SUMMARY_COLUMNS}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("stage")


def get_log_weights(stage: xr.DataTree) -> Array | None:
    """Return the log weights, of shape (chain * draw,), or None if the draws are equally weighted."""
    stats = stage.children.get("sample_stats")
    return stats.dataset["log_weight"].values.ravel() if stats is not None and "log_weight" in stats else None


def expectation(tree: xr.DataTree, function: Callable[[xr.Dataset], xr.DataArray]) -> xr.Dataset:
    """Estimate the posterior mean of a function, with the importance weights if the draws have them.

    Args:
        tree: A result.
        function: Maps the draws to a DataArray with the dims chain and draw, and any others.

    Returns:
        `estimate`, its Monte Carlo standard error `mcse`, and its own `pareto_k`, over those other dims.
        With k over 0.7 the estimate is unreliable, whatever the tree's verdict.
    """
    stage = find_source_stage(get_ordered_stages(tree))
    draws, log_weights = stage["posterior"].to_dataset(), get_log_weights(stage)
    try:
        values = function(draws)
    except KeyError, AttributeError:  # large deterministics are only in the final posterior
        values, log_weights = function(tree["posterior"].to_dataset()), None
    if not (isinstance(values, xr.DataArray) and set(SAMPLE_DIMS) <= set(values.dims)):
        raise ValueError(
            "The function must return a DataArray with one value, or one array, for each chain and draw."
        )
    values = values.transpose(*SAMPLE_DIMS, ...)
    statistics = _estimate_means(values.values.reshape(*values.shape[:2], -1).astype(float), log_weights)
    coords: dict[Hashable, xr.DataArray] = {
        name: coord for name, coord in values.coords.items() if not set(coord.dims) & set(SAMPLE_DIMS)
    }
    dims, shape = values.dims[2:], values.shape[2:]
    return xr.Dataset({name: (dims, array.reshape(shape)) for name, array in statistics.items()}, coords)


def _estimate_means(chains: Array, log_weights: Array | None) -> dict[str, Array]:
    """Return the variables of `expectation` for each element of `chains`, of shape (chain, draw, element)."""
    draws = chains.reshape(-1, chains.shape[-1])
    weights = (
        np.full(len(draws), 1 / len(draws)) if log_weights is None else normalize_log_weights(log_weights)
    )
    draws = np.where(weights[:, None] > 0, draws, 0)  # a draw from outside the support may hold NaN
    with np.errstate(all="ignore"):
        means = weights @ draws
        squared_deviations = (draws - means) ** 2
        if log_weights is None:
            error_variances = weights @ squared_deviations / compute_mean_ess(chains)
        else:
            error_variances = weights**2 @ squared_deviations
        pareto_k = estimate_pareto_k(weights * _compute_tail_magnitudes(draws.T))
    return {
        "estimate": means,
        "mcse": np.sqrt(error_variances),
        "pareto_k": np.where(np.isfinite(error_variances), pareto_k, np.inf),
    }


def _compute_tail_magnitudes(values: Array) -> Array:
    """Return positive values with the tail of each row of `values`, of shape (element, draw).

    They are deviations from the median, as a heavy tail would dominate a mean. A bounded row gives ones.
    """
    deviations = np.abs(values - np.median(values, axis=1, keepdims=True))
    ordered, zero_counts = np.sort(deviations), np.sum(deviations == 0, axis=1, keepdims=True)
    nonzero_medians = np.take_along_axis(ordered, (zero_counts + values.shape[1] - 1) // 2, axis=1)
    maxima = ordered[:, -1:]
    has_ties = ordered[:, -MIN_TIES_AT_BOUND : 1 - MIN_TIES_AT_BOUND] == maxima
    is_bounded = has_ties & (maxima <= MAX_BOUND_RATIO * nonzero_medians)
    # Adding the median keeps the zeros from tying, and leaves the tail's shape as it is.
    return np.where(is_bounded, 1, deviations + nonzero_medians)
