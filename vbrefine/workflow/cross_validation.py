"""`cross_validate`, which validates its arguments and then runs leave-one-out or K-fold cross-validation."""

import warnings
from numbers import Real
from typing import Any, cast

import numpy as np
import xarray as xr

from vbrefine.arrays import Rng
from vbrefine.batch.cluster import require_client
from vbrefine.errors import ModelError, UntrustedPosteriorWarning
from vbrefine.families.base import Family
from vbrefine.inference import options
from vbrefine.inference.environment import configure_environment
from vbrefine.inference.matching_target import create_matching_target
from vbrefine.refiners.base import Refiner
from vbrefine.results.datasets import DatasetLabeller
from vbrefine.runtime.stage import reshape_to_chains
from vbrefine.storage.root_attrs import read_root_attrs
from vbrefine.target.base import Target
from vbrefine.target.capabilities import (
    SupportsLogLikelihood,
    get_data,
    get_log_likelihood_labels,
    require_capability,
)
from vbrefine.terminal import escape_controls
from vbrefine.validation import format_unknown_name, require_positive
from vbrefine.workflow.arguments import build_fit_arguments
from vbrefine.workflow.flat_draws import read_flat_draws
from vbrefine.workflow.k_fold import assign_folds, compute_k_fold
from vbrefine.workflow.lazy_jax import cache_array_type_checks
from vbrefine.workflow.leave_one_out import compute_loo
from vbrefine.workflow.refits import Refitter


def cross_validate(
    model: object,
    tree: xr.DataTree,
    *,
    folds: Any = None,
    groups: Any = None,
    var_name: str | None = None,
    moment_match: bool = True,
    client: Any = None,
    family: str | Family = "auto",
    method: str | Refiner = "auto",
    target_ess: float = 1000,
    cores: int | None = None,
    random_seed: int | Rng | None = None,
    progressbar: bool = True,
) -> Any:
    """Estimate the expected log predictive density (ELPD) of new rows. By default this is leave-one-out.

    `client`, `family`, `method`, `target_ess` and `cores` are those of `refine_many`, for the refits.

    Args:
        model: The model that `tree` was computed from. It is not modified.
        tree: A result of `refine`. It needs no log likelihood.
        folds: For K-fold cross-validation: the number of random folds, or a label for each row.
        groups: A label for each row. A group is held out whole: alone, or with others if `folds` is given.
        var_name: The observed variable to predict. It is required if there are several.
        moment_match: Whether leave-one-out tries moment matching on a row of high Pareto k before a refit.
        random_seed: The seed of the folds and the refits.
        progressbar: Whether to show progress on work that takes over a second.

    Returns:
        ArviZ's pointwise `ELPDData`, for `az.compare`. Its `warning` is True if an estimate is unreliable.

    Raises:
        ModelError: `tree` is another model's, or the model has no such observed variable.
    """
    require_positive(Real, target_ess=target_ess)
    if client is not None:
        require_client(client)
    rng = np.random.default_rng(random_seed)
    arguments = build_fit_arguments(
        family=options.read_family(family) or "auto",
        method=options.read_method(method) or "auto",
        target_ess=target_ess,
        cores=cores,
        random_seed=rng,
        progressbar=progressbar,
    )
    cache_array_type_checks()
    with configure_environment(cores, None):
        target = create_matching_target(tree, model)
        name, points = _select_variable(target, var_name), read_flat_draws(tree, target)
        values = cast(SupportsLogLikelihood, target).log_likelihood(points)[name]
        if values[0].size < 2:
            raise ModelError(f"Cross-validation requires at least 2 rows, but {name!r} has {values[0].size}.")
        labels = get_log_likelihood_labels(target)
        group = DatasetLabeller(labels).build_group(
            {name: reshape_to_chains(values, tree["posterior"].sizes["chain"])}
        )
        copied_names = {"posterior", "sample_stats", "observed_data"} & tree.children.keys()
        data = xr.DataTree.from_dict({each: tree.children[each].to_dataset() for each in copied_names})
        data["log_likelihood"] = group.to_dataset().assign_coords(
            chain=tree["posterior"]["chain"].values, draw=tree["posterior"]["draw"].values
        )
        refitter = Refitter(target, name, values.shape[1:], tree, arguments, client)
        if folds is None and groups is None:
            result, failures = compute_loo(data, points, refitter, moment_match, bool(progressbar))
        else:
            result, failures = compute_k_fold(
                data, assign_folds(folds, groups, refitter.shape, rng), refitter
            )

    if (attrs := read_root_attrs(tree))["verdict"] != "trusted":
        failures.insert(0, f"the posterior: {attrs['reason']}")
    result.warning = bool(failures)
    if failures:
        message = (
            f"{len(failures)} estimates of the cross-validation are not trusted. The first is {failures[0]}"
        )
        warnings.warn(escape_controls(message), UntrustedPosteriorWarning, stacklevel=2)
    return result


def _select_variable(target: Target, var_name: str | None) -> str:
    require_capability(target, SupportsLogLikelihood, "cross_validate")
    names = list(get_data(target).get("observed_data", {}))
    if not names:
        raise ModelError("The model has no observed variable, so there is nothing to cross-validate.")
    if var_name is None and len(names) > 1:
        raise ModelError(f"The model observes {', '.join(map(repr, names))}. Select one with var_name=.")
    if var_name is not None and var_name not in names:
        raise ModelError(format_unknown_name("observed variable", var_name, names))
    return var_name or names[0]
