"""K-fold cross-validation: assigns rows to folds, refits them all at once, and lets ArviZ combine them."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats import SamplingWrapper, loo_kfold

from vbrefine.arrays import Array, Rng
from vbrefine.results.datasets import SAMPLE_DIMS
from vbrefine.workflow.refits import Refit, Refitter


def assign_folds(folds: Any, groups: Any, shape: tuple[int, ...], rng: Rng) -> Array:
    """Return the fold of each row, from 0. `cross_validate` documents `folds` and `groups`."""
    if folds is not None and np.ndim(folds):
        if groups is not None:
            raise ValueError("Give a label for each row as folds= or as groups=, not both.")
        return _encode_labels("folds", folds, shape)
    units = np.arange(np.prod(shape)) if groups is None else _encode_labels("groups", groups, shape)
    unit_count = units.max() + 1
    if folds is None:
        return units
    if not (isinstance(folds, Integral) and 2 <= int(folds) <= unit_count):
        raise ValueError(
            f"folds must be a whole number from 2 to the number of {'rows' if groups is None else 'groups'}, "
            f"{unit_count}, or a label for each row, not {folds!r}."
        )
    return (rng.permutation(unit_count) % int(folds))[units]


def compute_k_fold(data: xr.DataTree, folds: Array, refitter: Refitter) -> tuple[Any, list[str]]:
    """Return ArviZ's result, and a message for each fold whose refit is not trusted."""
    refits = refitter.run_refits([np.flatnonzero(folds == fold) for fold in range(folds.max() + 1)])
    ((name, log_likelihood),) = data["log_likelihood"].data_vars.items()
    # ArviZ takes a single dimension of rows.
    rows = log_likelihood.values.reshape(*log_likelihood.shape[:2], -1)
    flattened = data.copy()
    flattened["log_likelihood"] = xr.Dataset(
        {name: ((*SAMPLE_DIMS, "row"), rows)}, {"row": np.arange(len(folds))}
    )
    result = loo_kfold(flattened, _FinishedRefits(folds, refits), pointwise=True, folds=folds + 1)
    template = log_likelihood.isel(chain=0, draw=0, drop=True)
    result.elpd_i, result.p_kfold_i = (
        template.copy(data=values.values.reshape(template.shape))
        for values in (result.elpd_i, result.p_kfold_i)
    )
    return result, [
        f"fold {fold}: {refit.failure_reason}" for fold, refit in enumerate(refits) if refit.failure_reason
    ]


class _FinishedRefits(SamplingWrapper):
    """Answers ArviZ's requests, which come one fold at a time, from refits that have already run."""

    def __init__(self, folds: Array, refits: list[Refit]) -> None:
        super().__init__(model=None)
        self._folds, self._refits = folds, refits

    def sel_observations(self, idx: Array) -> tuple[int, Array]:
        return self._folds[idx[0]], idx

    def sample(self, modified_observed_data: int) -> Refit:
        return self._refits[modified_observed_data]

    def get_inference_data(self, fitted_model: Refit) -> Refit:
        return fitted_model

    def log_likelihood__i(self, excluded_obs: Array, idata__i: Refit) -> xr.DataArray:
        return xr.DataArray(idata__i.log_likelihood, dims=(*SAMPLE_DIMS, "row"))


def _encode_labels(argument: str, labels: Any, shape: tuple[int, ...]) -> Array:
    """Return an integer for each row. Labels with fewer axes than `shape` apply to its leading axes."""
    labels = np.asarray(labels)
    if not labels.ndim or labels.shape != shape[: labels.ndim]:
        raise ValueError(f"{argument} has shape {labels.shape}, but the log likelihood has shape {shape}.")
    codes, distinct_labels = pd.factorize(labels.ravel())
    if codes.min() < 0:
        raise ValueError(f"{argument} has a missing value at index {codes.argmin()}.")
    if len(distinct_labels) < 2:
        raise ValueError(f"{argument} must have at least 2 distinct labels.")
    return np.repeat(codes, np.prod(shape) // labels.size)
