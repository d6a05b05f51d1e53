"""Parses and validates the arguments of `refine` and `fit`, before the density is evaluated."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from numbers import Integral, Real
from typing import Any

import numpy as np

from vbrefine.distributions.mixture import Approximation
from vbrefine.errors import ModelError
from vbrefine.families.base import Family
from vbrefine.families.supplied import UserApproximation
from vbrefine.inference.registry import FAMILIES, METHODS
from vbrefine.refiners.base import Refiner, require_unit_interval
from vbrefine.refiners.hmc import HMC
from vbrefine.runtime.config import SamplingConfig
from vbrefine.target.base import Target
from vbrefine.validation import format_unknown_name, require_positive


@dataclass(frozen=True)
class SamplingLimits:
    """The range of sample sizes that a call may request."""

    min_chains: int = 8  # chains advance as one batch, so several cost little more than one
    max_chains: int = 10_000  # SMC loops over its populations, so far more would take hours
    min_target_ess: int = 10  # an ESS estimate from fewer draws is meaningless
    max_gigabytes: int = 8  # for one copy of the draws, so that a run fits in a laptop's memory
    # These two give the draw count from which the memory is estimated.
    min_chain_length: int = 100  # draws that MCMC takes in each chain before its first check
    draws_per_effective_draw: int = 2  # empirical, for a well-tuned sampler


LIMITS = SamplingLimits()

_WARM_UP_ADVICE = "The length of warm-up is automatic; target_ess= sets the length of the run."
_OPTIMIZER_ADVICE = (
    "The fit stops when it converges and has no learning rate; family= selects what is fitted."
)
# What to use instead of each argument of `pm.sample` or `pm.fit` that vbrefine does not have.
PYMC_ARGUMENT_ADVICE = {
    "tune": _WARM_UP_ADVICE,
    "discard_tuned_samples": _WARM_UP_ADVICE,
    "target_accept": "Use method=vbrefine.HMC(target_accept=...), or vbrefine.sample.",
    "nuts": "Use method=vbrefine.HMC(...).",
    "step": "Use method=.",
    "nuts_sampler": "Use method= and backend=.",
    "init": "Chains start from the fit; family= selects it, and initvals= or start= sets its initial point.",
    "idata_kwargs": "Use log_likelihood=True or var_names=.",
    "return_inferencedata": "The result is always InferenceData.",
    "trace": "Use store=.",
    "quiet": "Use progressbar=False.",
    "n": _OPTIMIZER_ADVICE,
    "obj_optimizer": _OPTIMIZER_ADVICE,
    "callbacks": _OPTIMIZER_ADVICE,
}
# The family that corresponds to each `method` of `pm.fit`.
FAMILY_BY_PYMC_METHOD = {"advi": "meanfield", "fullrank_advi": "fullrank"}


def explain_pymc_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` reject the arguments of `pm.sample` and `pm.fit` with an error that names ours."""

    @wraps(function)
    def check_and_call(*args: P.args, **kwargs: P.kwargs) -> R:
        if args and isinstance(args[0], Real):
            raise TypeError(
                f"The first argument is the model. For {args[0]} draws, pass target_ess= or draws=."
            )
        for name in kwargs.keys() & PYMC_ARGUMENT_ADVICE.keys():
            raise TypeError(f"{function.__name__}() has no {name}=. {PYMC_ARGUMENT_ADVICE[name]}")
        return function(*args, **kwargs)

    return check_and_call


def read_family(family: object) -> Family | None:
    """Convert the `family` argument to an options object, or to None for "auto"."""
    if isinstance(family, Family):
        return family
    if isinstance(family, Approximation):
        return UserApproximation(family)
    return _create_by_name("family", family, FAMILIES)


def read_method(method: object) -> Refiner | None:
    """Convert the `method` argument to an options object, or to None for "auto"."""
    if isinstance(method, Refiner):
        return method
    if isinstance(method, str) and method in FAMILY_BY_PYMC_METHOD:
        raise ValueError(f"For method={method!r}, use family={FAMILY_BY_PYMC_METHOD[method]!r}.")
    return _create_by_name("method", method, METHODS)


def read_target_accept(target_accept: Any, refiner: Refiner | None) -> float | None:
    """Validate the `target_accept` of `sample`, which must not contradict that of `method`."""
    if target_accept is None:
        return None
    if not isinstance(target_accept, Real):
        raise TypeError(f"target_accept must be a number between 0 and 1, not {target_accept!r}.")
    require_unit_interval(target_accept=float(target_accept))
    if isinstance(refiner, HMC) and refiner.target_accept not in (target_accept, HMC.target_accept):
        raise ValueError(f"target_accept={target_accept} contradicts method={refiner!r}. Give only one.")
    return float(target_accept)


def read_sampling_config(
    target: Target,
    target_ess: float,
    draws: int | None,
    chains: int | None,
    var_names: Sequence[str] | None,
    is_family_fixed: bool,
) -> SamplingConfig:
    """Validate the arguments of `refine` with these names, and apply their defaults.

    Raises:
        ModelError: `var_names` has an unknown name, or the draws would exceed the memory limit.
        ValueError: A count is out of range.
    """
    if not (isinstance(target_ess, Real) and LIMITS.min_target_ess <= target_ess < math.inf):
        raise ValueError(
            f"target_ess must be a positive number, at least {LIMITS.min_target_ess}, not {target_ess!r}."
        )
    require_positive(Integral, draws=draws, chains=chains)
    config = SamplingConfig(
        float(target_ess),
        int(draws or 0),
        max(int(chains or 0), LIMITS.min_chains),
        _select_deterministics(target, var_names),
        is_family_fixed,
    )
    gigabytes = _estimate_gigabytes(config, target.layout.size)
    if gigabytes > LIMITS.max_gigabytes:
        raise ModelError(
            f"target_ess={target_ess}, draws={draws} and chains={chains} require about {gigabytes:,.0f} GB "
            f"for {target.layout.size:,} parameters, above the {LIMITS.max_gigabytes} GB limit. "
            "Reduce target_ess, draws or chains."
        )
    if config.chains > LIMITS.max_chains:
        raise ValueError(
            f"chains must be at most {LIMITS.max_chains:,}, not {chains:,}. For more draws, use draws=."
        )
    validate_variable_names(target, [*target.layout.slices, *config.deterministics])
    return config


def validate_variable_names(target: Target, names: Collection[str]) -> None:
    """Raise ModelError if one of `names` is also the name of a dimension in the result."""
    dimensions = {"chain", "draw", *(dim for name in names for dim in target.labels.dims.get(name, ()))}
    for name in names:
        variable, separator, axis = name.rpartition("_dim_")
        if name in dimensions or (separator and axis.isdigit() and variable in names):
            raise ModelError(
                f"The variable {name!r} has the name of a dimension of the result. Rename the variable."
            )


def read_entropy(random_seed: object) -> int:
    """Return the integer from which all the generators of a run are derived. It fits a signed 64-bit type."""
    return int(np.random.default_rng(random_seed).integers(2**63))  # type: ignore[arg-type]


def _select_deterministics(target: Target, var_names: Sequence[str] | None) -> tuple[str, ...]:
    if var_names is None:
        return tuple(target.deterministics)
    names = [var_names] if isinstance(var_names, str) else var_names
    known_names = [*target.deterministics, *target.layout.slices]
    for name in names or ():
        if name not in known_names:
            raise ModelError(format_unknown_name("variable in var_names:", name, known_names))
    return tuple(name for name in target.deterministics if name in names)


def _estimate_gigabytes(config: SamplingConfig, dimension: int) -> float:
    draw_count = max(
        LIMITS.draws_per_effective_draw * config.target_ess,
        max(config.draws, LIMITS.min_chain_length) * config.chains,
    )
    return np.dtype(float).itemsize * draw_count * dimension / 2**30


def _create_by_name(argument: str, name: object, class_names: Mapping[str, str]) -> Any:
    """Return the registered class for `name` at its defaults. Only that class is imported."""
    if name == "auto":
        return None
    if not isinstance(name, str) or name not in class_names:
        raise ValueError(format_unknown_name(argument, name, ["auto", *class_names]))
    return getattr(import_module("vbrefine"), class_names[name])()
