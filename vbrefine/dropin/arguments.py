"""Sorts the arguments of `pm.sample` into those that are honoured, ignored and rejected."""

from collections.abc import Mapping
from typing import Any

from vbrefine.validation import format_unknown_name

# The arguments of `refine` that `sample` accepts in addition to PyMC's.
REFINE_OPTIONS = (
    *("family", "method", "target_ess", "start", "store"),
    *("log_likelihood", "log_prior", "max_time", "executor"),
)
# What `pm.sample` forwards to NUTS. They affect only how it adapts and integrates.
NUTS_OPTIONS = (
    *("max_treedepth", "early_max_treedepth", "step_scale", "Emax", "gamma", "k", "t0"),
    *("adapt_step_size", "scaling", "is_cov", "potential", "chain_method"),
)
PYMC_ONLY_BACKENDS = ("numba", "c", "cvm")  # they affect only speed, so ours is selected automatically
# For each argument whose effect cannot be given: its default, and the reason with a remedy.
UNSUPPORTED_ARGUMENTS = {
    "step": (None, "PyMC's step methods do not run here. Omit it, or select a sampler with method=."),
    "callback": (None, "Draws are made in batches, and some are discarded. To stop early, use max_time=."),
    "trace": (None, "Trace back ends are not used. To write the run to a file, use store=."),
    "discard_tuned_samples": (True, "Warm-up draws are not kept."),
    "return_inferencedata": (True, "The result is always InferenceData."),
}
IDATA_OPTIONS = ("log_likelihood", "log_prior", "include_transformed", "coords", "dims")


class UnsupportedArgumentError(TypeError):
    """`pm.sample` may accept the argument, but `sample` cannot give its effect."""


def reject_unsupported_arguments(**arguments: Any) -> None:
    """Raise if one of `arguments`, which are keys of `UNSUPPORTED_ARGUMENTS`, differs from its default."""
    for name, value in arguments.items():
        default, explanation = UNSUPPORTED_ARGUMENTS[name]
        if (value is not None) if default is None else not value:
            argument = f"{name}=" if default is None else f"{name}={value!r}"
            raise UnsupportedArgumentError(f"vbrefine.sample does not support {argument}. {explanation}")


def reject_unknown_arguments(kwargs: Mapping[str, Any]) -> None:
    """Raise unless each of `kwargs`, which `pm.sample` would pass to a step method, is known."""
    known_names = (*REFINE_OPTIONS, "target_accept", "nuts", *NUTS_OPTIONS)
    for name in kwargs:
        if name not in known_names:
            raise UnsupportedArgumentError(format_unknown_name("keyword argument", name, known_names))


def read_target_accept(kwargs: Mapping[str, Any], nuts_sampler_kwargs: Mapping[str, Any] | None) -> Any:
    """Return `target_accept`, or None. PyMC takes it directly, in `nuts` or in `nuts_sampler_kwargs`."""
    sources = (kwargs, kwargs.get("nuts") or {}, nuts_sampler_kwargs or {})
    values = [source["target_accept"] for source in sources if source.get("target_accept") is not None]
    if len(set(values)) > 1:
        raise ValueError(f"target_accept is given more than once, with the values {values}.")
    return values[0] if values else None


def read_idata_options(idata_kwargs: Mapping[str, Any] | None, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return each of `IDATA_OPTIONS` from `idata_kwargs`, or else from `kwargs`, or else None."""
    idata_kwargs = idata_kwargs or {}
    for name, value in idata_kwargs.items():
        if name not in IDATA_OPTIONS and not (name == "save_warmup" and not value):
            raise UnsupportedArgumentError(
                f"vbrefine.sample does not support idata_kwargs[{name!r}]. "
                f"The supported keys are {', '.join(IDATA_OPTIONS)}."
            )
    return {name: idata_kwargs.get(name, kwargs.get(name)) for name in IDATA_OPTIONS}


def remove_refine_options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of a call of `sample` in the form that `pm.sample` accepts."""
    pymc_kwargs = {name: value for name, value in kwargs.items() if name not in REFINE_OPTIONS}
    if groups := {name: kwargs[name] for name in IDATA_OPTIONS if kwargs.get(name)}:
        pymc_kwargs["idata_kwargs"] = groups | (kwargs.get("idata_kwargs") or {})
    return pymc_kwargs
