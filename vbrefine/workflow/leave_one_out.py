"""ArviZ's PSIS-LOO, with each row of high Pareto k repaired by moment matching or else by a refit."""

import logging
import warnings
from typing import Any

import numpy as np
import xarray as xr
from arviz_stats import loo, loo_moment_match

from vbrefine.arrays import Array, log_sum_exp
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.results.datasets import SAMPLE_DIMS
from vbrefine.runtime.progress import Progress
from vbrefine.workflow.bridge import solve_bridge
from vbrefine.workflow.flat_draws import matches_sampled_points
from vbrefine.workflow.refits import Refitter

logger = logging.getLogger(__name__)

# Effective draws that a refit and the full posterior must share. The error is then about 0.5 nats at most.
MIN_REFIT_OVERLAP = 5.0


def compute_loo(
    data: xr.DataTree, points: Array, refitter: Refitter, moment_match: bool, progressbar: bool
) -> tuple[Any, list[str]]:
    """Return ArviZ's result, and a message for each row whose estimate is still unreliable.

    Args:
        data: The posterior, its sample statistics, the observed data and the log likelihood of one variable.
        points: The posterior's flat points.
    """
    with Progress(progressbar) as progress, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about the rows that are repaired here
        progress.start_stage("cross-validation: Pareto smoothing")
        result = loo(data, pointwise=True)
        original_k = result.pareto_k.copy()
        if moment_match and len(rows := _find_unreliable_rows(result)):
            progress.start_stage(f"cross-validation: moment matching {len(rows)} rows")
            result = _match_moments(data, result, points, refitter)
    result.influence_pareto_k, rows = original_k, _find_unreliable_rows(result)
    logger.debug("Refitting %d rows, of %d with a high k", len(rows), (original_k > result.good_k).sum())

    (log_likelihood,) = data["log_likelihood"].data_vars.values()
    full = log_likelihood.values.reshape(*log_likelihood.shape[:2], -1)
    failures = []
    for row, refit in zip(rows, refitter.run_refits(list(rows[:, None])), strict=True):
        # The predictive density is the ratio of the two posteriors' normalising constants. Unlike the mean
        # likelihood under the refit, a bridge stays accurate for an outlier.
        estimate = solve_bridge(full[..., row], refit.log_likelihood[..., 0])
        index = np.unravel_index(row, refitter.shape)
        result.elpd_i[index] = estimate.log_ratio
        if refit.failure_reason:
            failures.append(f"row {row}: {refit.failure_reason}")
        elif not estimate.overlap >= MIN_REFIT_OVERLAP:
            failures.append(
                f"row {row}: its refit shares {estimate.overlap:.1f} effective draws with the posterior, "
                f"below {MIN_REFIT_OVERLAP:g}. Increase target_ess."
            )
        else:
            result.pareto_k[index] = 0  # as ArviZ marks a refitted row

    log_predictive = log_sum_exp(np.concatenate(full), axis=0) - np.log(len(points))
    result.p_loo_i = log_predictive.reshape(refitter.shape) - result.elpd_i
    result.elpd, result.p = float(result.elpd_i.values.sum()), float(result.p_loo_i.values.sum())
    result.se = float(np.sqrt(result.n_data_points * result.elpd_i.values.var(ddof=1)))
    return result, failures


def _find_unreliable_rows(result: Any) -> Array:
    """A k of NaN counts as high."""
    return np.flatnonzero(~(result.pareto_k.values <= result.good_k) | ~np.isfinite(result.elpd_i.values))


def _match_moments(data: xr.DataTree, result: Any, points: Array, refitter: Refitter) -> Any:
    """Apply ArviZ's moment matching (Paananen et al. 2021), unless the points cannot be moved affinely."""
    evaluator = DensityEvaluator(refitter.target)
    if evaluator.layout.discrete_size or not matches_sampled_points(data, evaluator.density(points)):
        logger.debug("Skipping moment matching: the points are discrete, or cannot be recovered")
        return result
    coords = {dim: np.asarray(data["posterior"][dim]) for dim in SAMPLE_DIMS}
    sample_shape = tuple(map(len, coords.values()))

    def read_points(draws: xr.DataArray) -> Array:
        return np.concatenate(draws.transpose(*SAMPLE_DIMS, ...).values)

    def label_values(values: Array) -> xr.DataArray:
        return xr.DataArray(values.reshape(sample_shape), coords, SAMPLE_DIMS)

    return loo_moment_match(
        data,
        result,
        log_prob_upars_fn=lambda draws: label_values(evaluator.density(read_points(draws))),
        log_lik_i_upars_fn=lambda draws, row: label_values(
            refitter.compute_log_likelihood(read_points(draws))[:, row]
        ),
        upars=xr.DataArray(points.reshape(*sample_shape, -1), coords, (*SAMPLE_DIMS, "flat")),
        pointwise=True,
    )
