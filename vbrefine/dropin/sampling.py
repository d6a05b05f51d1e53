"""`sample`, which has the signature of `pm.sample`."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import xarray as xr

from vbrefine.api import warn_if_untrusted
from vbrefine.dropin import arguments
from vbrefine.dropin.output import OutputOptions
from vbrefine.inference.driver import CallArguments, run_refinement
from vbrefine.inference.initvals import Initvals
from vbrefine.inference.options import LIMITS
from vbrefine.target.adapters import create_target, get_current_model
from vbrefine.validation import require_positive


class SampleConfig(NamedTuple):
    default_chain_count: int = 4  # PyMC's default on four or more cores; ours does not depend on the machine
    min_chain_count_from_cores: int = 2  # as in PyMC
    min_target_ess: int = 1000  # `refine`'s default. A smaller request is thinned to nearly independent draws
    min_ess_per_chain: int = 250  # leaves a margin above ArviZ's 100, for what thinning loses
    draws_per_effective_draw: int = 4  # so that more draws give more precision; typical of NUTS


SAMPLE = SampleConfig()


def sample(
    draws: int = 1000,
    *,
    tune: int | None = None,
    chains: int | None = None,
    cores: int | None = None,
    random_seed: Any = None,
    progressbar: bool | str = True,
    progressbar_theme: Any = None,
    quiet: bool = False,
    step: Any = None,
    var_names: Sequence[str] | None = None,
    nuts_sampler: str | None = None,
    initvals: Initvals = None,
    init: str = "auto",
    jitter_max_retries: int = 10,
    n_init: int = 200_000,
    trace: Any = None,
    discard_tuned_samples: bool = True,
    compute_convergence_checks: bool = True,
    keep_warning_stat: bool = False,
    return_inferencedata: bool = True,
    idata_kwargs: Mapping[str, Any] | None = None,
    nuts_sampler_kwargs: Mapping[str, Any] | None = None,
    callback: Any = None,
    mp_ctx: Any = None,
    blas_cores: int | str | None = "auto",
    model: object = None,
    backend: str | None = None,
    compile_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> xr.DataTree:
    """Run `refine` with the arguments of `pm.sample`, and return exactly `chains` by `draws` draws.

    Arguments that only tune NUTS, its processes or its compilation are accepted, and have no effect.

    Args:
        draws: The number of draws in each chain.
        chains: The number of chains. The default is 4, or `max(2, cores)` if `cores` is given.
        var_names: The variables to keep in the posterior.
        idata_kwargs: `log_likelihood`, `log_prior`, `include_transformed`, `coords` and `dims`.
        **kwargs: `target_accept`, which applies if HMC runs; NUTS's options; and `refine`'s `family`,
            `method`, `target_ess`, `start`, `store`, `log_likelihood`, `log_prior`, `max_time`, `executor`.

    Returns:
        The result tree. It is trusted only if the run passed its checks, and the returned draws have an
        R-hat of at most 1.01 and an ESS of at least 100 for each chain.

    Raises:
        TypeError: An argument is unknown or its effect cannot be given: `step`, `callback`, `trace`,
            `discard_tuned_samples=False` or `return_inferencedata=False`.
        ModelError: The model cannot be used.
    """
    arguments.reject_unsupported_arguments(
        step=step,
        callback=callback,
        trace=trace,
        discard_tuned_samples=discard_tuned_samples,
        return_inferencedata=return_inferencedata,
    )
    arguments.reject_unknown_arguments(kwargs)
    idata_options = arguments.read_idata_options(idata_kwargs, kwargs)
    if not isinstance(draws, Integral) or draws < 1:
        raise ValueError(f"draws must be a positive whole number, not {draws!r}. Pass a model as model=.")
    require_positive(Integral, chains=chains, cores=cores)
    if chains is None:
        chains = max(SAMPLE.min_chain_count_from_cores, cores or SAMPLE.default_chain_count)
    if backend is None or backend in arguments.PYMC_ONLY_BACKENDS:
        backend = "auto"
    target = create_target(get_current_model() if model is None else model, backend)
    output_options = OutputOptions.read(target, var_names, idata_options)

    total_count, batch_size = int(chains) * int(draws), max(chains, LIMITS.min_chains)
    default_ess = max(
        SAMPLE.min_target_ess,
        SAMPLE.min_ess_per_chain * chains,
        total_count / SAMPLE.draws_per_effective_draw,
    )
    tree = run_refinement(
        CallArguments(
            model=target,
            family=kwargs.get("family", "auto"),
            method=kwargs.get("method", "auto"),
            target_ess=kwargs.get("target_ess", default_ess),
            draws=math.ceil(total_count / batch_size),
            chains=batch_size,
            shape=(int(chains), int(draws)),
            target_accept=arguments.read_target_accept(kwargs, nuts_sampler_kwargs),
            initvals=initvals,
            start=kwargs.get("start"),
            store=kwargs.get("store"),
            var_names=var_names,
            log_likelihood=bool(idata_options["log_likelihood"]),
            log_prior=bool(idata_options["log_prior"]),
            include_transformed=bool(idata_options["include_transformed"]),
            max_time=kwargs.get("max_time"),
            backend=backend,
            cores=cores,
            executor=kwargs.get("executor"),
            random_seed=random_seed,
            progressbar=bool(progressbar) and not quiet,
        )
    )
    warn_if_untrusted(tree)
    output_options.apply_to(tree)
    return tree
