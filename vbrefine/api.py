"""The public entry points `refine` and `fit`. `inference/driver.py` carries them out."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import xarray as xr

from vbrefine.arrays import Rng
from vbrefine.distributions.mixture import Approximation
from vbrefine.errors import PACKAGE_PATH_PREFIX, UntrustedPosteriorWarning
from vbrefine.families.base import Family
from vbrefine.inference.driver import CallArguments, run_fit, run_refinement
from vbrefine.inference.initvals import Initvals
from vbrefine.inference.options import explain_pymc_arguments
from vbrefine.refiners.base import Refiner
from vbrefine.reporting.findings import format_warning
from vbrefine.storage.files import StrPath
from vbrefine.terminal import escape_controls


@explain_pymc_arguments
def refine(
    model: object = None,
    family: str | Family | Approximation = "auto",
    method: str | Refiner = "auto",
    *,
    target_ess: float = 1000,
    draws: int | None = None,
    chains: int | None = None,
    initvals: Initvals = None,
    start: Any = None,
    store: StrPath | None = None,
    var_names: Sequence[str] | None = None,
    log_likelihood: bool = False,
    log_prior: bool = False,
    max_time: float | None = None,
    backend: str = "auto",
    cores: int | None = None,
    executor: Executor | None = None,
    random_seed: int | Rng | None = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Fit a model, check the fit, and refine it only as far as needed.

    Args:
        model: A PyMC model (by default that of the `with` block), a `LogDensity`, or what an adapter takes.
        family: The variational family: a name, an options object, or your own `Approximation`.
        method: The refiner: a name or an options object. "auto" tries refiners in turn until the checks pass.
        target_ess: The minimum bulk and tail effective sample size (ESS) of the returned draws.
        draws: The minimum number of draws in each chain.
        chains: The minimum number of chains. There are never fewer than 8.
        initvals: Initial values of free variables for the fit, or a list with a dict for each start.
        start: A tree, a saved file or `pm.fit`'s result to warm-start from.
        store: A file to which each stage is saved. Repeating the call resumes from it.
        var_names: The deterministics to include. Free variables are always included.
        log_likelihood: Whether to add the pointwise log likelihood, which `az.loo` needs.
        log_prior: Whether to add the log prior of each free variable, which `az.psense_summary` needs.
        max_time: Seconds after which to stop and return the partial result, untrusted.
        backend: How a PyMC model is evaluated: "auto", "numpy", "jax" or "pytensor".
        cores: The maximum number of threads. The result does not depend on it.
        executor: A `concurrent.futures` executor that evaluates an expensive density in parallel.
        random_seed: The same seed gives the same draws.
        progressbar: Whether to show progress on work that takes over a second.

    Returns:
        ArviZ InferenceData. `attrs["verdict"]` is "trusted" or "untrusted", and `attrs["reason"]` says why.

    Raises:
        ModelError: The model cannot be used, or `store` holds another model's result.
        BlockingIOError: Another process or thread is using `store`.
    """
    arguments = CallArguments(
        model=model,
        family=family,
        method=method,
        target_ess=target_ess,
        draws=draws,
        chains=chains,
        initvals=initvals,
        start=start,
        store=store,
        var_names=var_names,
        log_likelihood=log_likelihood,
        log_prior=log_prior,
        max_time=max_time,
        backend=backend,
        cores=cores,
        executor=executor,
        random_seed=random_seed,
        progressbar=progressbar,
    )
    tree = run_refinement(arguments)
    warn_if_untrusted(tree)
    return tree


@explain_pymc_arguments
def fit(
    model: object = None,
    family: str | Family | Approximation = "auto",
    *,
    draws: int | None = None,
    chains: int | None = None,
    initvals: Initvals = None,
    var_names: Sequence[str] | None = None,
    log_likelihood: bool = False,
    log_prior: bool = False,
    max_time: float | None = None,
    backend: str = "auto",
    cores: int | None = None,
    executor: Executor | None = None,
    random_seed: int | Rng | None = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Fit the approximation alone, and estimate its Pareto k. The arguments are those of `refine`.

    The draws are the approximation's, so the verdict is "untrusted". As that is expected, there is no
    warning.
    """
    arguments = CallArguments(
        model=model,
        family=family,
        draws=draws,
        chains=chains,
        initvals=initvals,
        var_names=var_names,
        log_likelihood=log_likelihood,
        log_prior=log_prior,
        max_time=max_time,
        backend=backend,
        cores=cores,
        executor=executor,
        random_seed=random_seed,
        progressbar=progressbar,
    )
    return run_fit(arguments)


def warn_if_untrusted(tree: xr.DataTree) -> None:
    """Emit the reason and the advice of an untrusted result, attributed to the caller outside vbrefine."""
    if tree.attrs["verdict"] != "trusted":
        warnings.warn(
            escape_controls(format_warning(tree)),
            UntrustedPosteriorWarning,
            skip_file_prefixes=(PACKAGE_PATH_PREFIX,),
        )
