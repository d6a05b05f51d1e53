"""The public entry point `refine_many`. `driver.py` carries it out."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import xarray as xr

from vbrefine.arrays import Rng
from vbrefine.batch.driver import start_batch
from vbrefine.batch.jobs import Outcome
from vbrefine.errors import UntrustedPosteriorWarning
from vbrefine.families.base import Family
from vbrefine.inference import options
from vbrefine.inference.driver import CallArguments
from vbrefine.inference.initvals import Initvals
from vbrefine.refiners.base import Refiner
from vbrefine.storage.files import StrPath
from vbrefine.terminal import escape_controls


@options.explain_pymc_arguments
def refine_many[K: Hashable](
    model: object,
    datasets: Mapping[K, Mapping[str, Any]],
    client: Any = None,
    *,
    family: str | Family = "auto",
    method: str | Refiner = "auto",
    target_ess: float = 1000,
    draws: int | None = None,
    chains: int | None = None,
    initvals: Initvals = None,
    start: xr.DataTree | StrPath | None = None,
    store: StrPath | None = None,
    var_names: Sequence[str] | None = None,
    log_likelihood: bool = False,
    log_prior: bool = False,
    max_time: float | None = None,
    backend: str = "auto",
    cores: int | None = None,
    random_seed: int | Rng | None = None,
    progressbar: bool = True,
) -> dict[K, Outcome]:
    """Refine one model on each data set. The arguments not described here are `refine`'s, for each of them.

    Args:
        model: A PyMC model whose data are `pm.Data`, or a `NumPyroModel`. Its data are restored afterwards.
        datasets: By name, what `pm.set_data` would take. A variable that is omitted keeps the model's values.
        client: A `dask.distributed.Client` to distribute the data sets over. By default they run locally.
        cores: Without a client, the maximum number of processes. The results do not depend on it.
        store: A directory with a file for each data set. A second call computes only the missing results.
        random_seed: With the data set's name, it determines the draws, in whichever process they are made.

    Returns:
        By name, the tree, or the exception that the data set raised. After Ctrl-C, only those that had ended.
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
        executor=None,
        random_seed=random_seed,
        progressbar=progressbar,
    )
    completed: dict[K, Outcome] = {}
    with start_batch(arguments, datasets, client) as outcomes, suppress(KeyboardInterrupt):
        completed.update(outcomes)
    results = {name: completed[name] for name in datasets if name in completed}
    _warn_of_failures(results, len(datasets))
    return results


def _warn_of_failures(results: Mapping[Any, Outcome], requested_count: int) -> None:
    """Warn once for each of the missing, the failed and the untrusted data sets."""
    errors = {name: repr(error) for name, error in results.items() if isinstance(error, Exception)}
    untrusted_reasons = {
        name: tree.attrs["reason"]
        for name, tree in results.items()
        if isinstance(tree, xr.DataTree) and tree.attrs["verdict"] != "trusted"
    }
    stacklevel = 4  # the caller of `refine_many`, beyond its decorator
    if len(results) < requested_count:
        message = (
            f"Interrupted: {requested_count - len(results)} of {requested_count} data sets have no result."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
    for reasons, description, category in (
        (errors, "failed", RuntimeWarning),
        (untrusted_reasons, "are not trusted", UntrustedPosteriorWarning),
    ):
        if reasons:
            name, reason = next(iter(reasons.items()))
            summary = f"{len(reasons)} of {requested_count} data sets {description}"
            message = escape_controls(f"{summary}. The first is {name!r}: {reason}")
            warnings.warn(message, category, stacklevel=stacklevel)
