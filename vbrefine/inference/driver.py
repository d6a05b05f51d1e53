"""Carries out `refine` and `fit`: turns the user's arguments into a request and a session, and runs it."""

import logging
import math
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from threadpoolctl import ThreadpoolController

from vbrefine.arrays import Array, Rng
from vbrefine.deadline import enforce_deadline
from vbrefine.distributions.mixture import Approximation
from vbrefine.errors import PACKAGE_PATH_PREFIX, DeadlineExceededError
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.families.base import Family
from vbrefine.families.gaussian import MeanField
from vbrefine.families.selection import select_family
from vbrefine.inference import options
from vbrefine.inference.environment import configure_environment
from vbrefine.inference.initvals import Initvals, build_initial_points, read_initvals
from vbrefine.inference.request import (
    FIT_ONLY_METHOD,
    Options,
    Request,
    compute_initvals_digest,
    describe_family,
    describe_options,
)
from vbrefine.inference.resumption import is_finished, is_same_request, read_store, resume_from_store
from vbrefine.inference.session import Session
from vbrefine.inference.warm_start import WarmStart, read_start
from vbrefine.refiners.base import Refiner
from vbrefine.runtime.checkpoint import Checkpoint
from vbrefine.runtime.config import SamplingConfig
from vbrefine.runtime.progress import Progress
from vbrefine.storage.files import StrPath, require_writable
from vbrefine.storage.locking import lock_store
from vbrefine.target.adapters import create_target, get_current_model
from vbrefine.target.base import Target
from vbrefine.target.capabilities import SupportsLogLikelihood, SupportsLogPrior, get_data, require_capability
from vbrefine.validation import require_positive

logger = logging.getLogger(__name__)


class FitDrawsConfig(NamedTuple):
    """How many draws `fit` takes to estimate Pareto k when `draws` is None. All three are empirical."""

    max_count: int = 4000  # draws, for a small model
    min_count: int = 200  # draws: with fewer, the tail is too short to fit
    max_values: float = 2e7  # draws times (observations + parameters), which bounds the time and the memory


FIT_DRAWS = FitDrawsConfig()


@dataclass(frozen=True, kw_only=True)
class CallArguments:
    """The arguments of `refine`, as the user gave them. Those that `fit` lacks have defaults."""

    model: object
    family: str | Family | Approximation
    draws: int | None
    chains: int | None
    initvals: Initvals
    var_names: Sequence[str] | None
    log_likelihood: bool
    max_time: float | None
    backend: str
    cores: int | None
    executor: Executor | None
    random_seed: int | Rng | None
    progressbar: bool
    method: str | Refiner = "auto"
    target_ess: float = options.LIMITS.min_target_ess
    start: Any = None
    store: StrPath | None = None
    log_prior: bool = False
    # Only `sample` sets the remaining fields. `SamplingConfig` describes the first two.
    shape: tuple[int, int] | None = None
    target_accept: float | None = None
    include_transformed: bool = False


@dataclass(frozen=True)
class _ParsedCall:
    """A call whose arguments have been validated against its model."""

    target: Target  # with all its discrete variables
    refiner: Refiner | None
    config: SamplingConfig
    initvals: Sequence[Mapping[str, Any]]
    warm_start: WarmStart
    checkpoint: Checkpoint
    request: Request


def run_refinement(arguments: CallArguments, thread_pools: ThreadpoolController | None = None) -> xr.DataTree:
    """Return the result of `refine`, from the store if that holds it.

    A caller that makes many calls passes `thread_pools`, so that the BLAS libraries are searched for once.
    """
    family, refiner = options.read_family(arguments.family), options.read_method(arguments.method)
    deadline, store = _compute_deadline(arguments.max_time), arguments.store
    if store is not None:
        require_writable(store)
    with (
        nullcontext() if store is None else lock_store(store),
        configure_environment(arguments.cores, thread_pools),
        Progress(bool(arguments.progressbar)) as progress,
    ):
        call = _parse_call(arguments, family, refiner, describe_options(refiner))
        if store is not None and (stored := read_store(store, call.target)) is not None:
            if is_finished(stored) and is_same_request(stored, call.request, call.warm_start):
                logger.debug("Returning the store's result: it is finished, and has the same request")
                return stored
            warm_start, checkpoint = resume_from_store(
                stored, call.request, call.target, call.warm_start, call.checkpoint.entropy
            )
            call = replace(call, warm_start=warm_start, checkpoint=checkpoint)
        if dropped_names := call.warm_start.dropped_names:
            warnings.warn(
                f"The result omits {', '.join(map(repr, dropped_names))} of start=, which belong "
                "to its draws or its model. Compute them again from the result.",
                skip_file_prefixes=(PACKAGE_PATH_PREFIX,),
            )
        return _create_session(call, arguments, progress, deadline).refine(refiner)


def run_fit(arguments: CallArguments) -> xr.DataTree:
    """Return the result of `fit`."""
    family, deadline = options.read_family(arguments.family), _compute_deadline(arguments.max_time)
    with configure_environment(arguments.cores, None), Progress(bool(arguments.progressbar)) as progress:
        call = _parse_call(arguments, family, None, FIT_ONLY_METHOD)
        draw_count = call.config.draws * call.config.chains or _select_fit_draw_count(call.target)
        return _create_session(call, arguments, progress, deadline).fit(draw_count)


def _compute_deadline(max_time: float | None) -> float:
    """Return the value of `time.monotonic` at which the call must stop."""
    require_positive(Real, max_time=max_time)
    return time.monotonic() + (max_time or math.inf)


def _parse_call(
    arguments: CallArguments, family: Family | None, refiner: Refiner | None, method: Options | None
) -> _ParsedCall:
    """Build the target, and validate the arguments that depend on it. `method` is the request's entry."""
    target = create_target(
        get_current_model() if arguments.model is None else arguments.model, arguments.backend
    )
    initvals = read_initvals(target, arguments.initvals)
    initvals_digest = compute_initvals_digest(initvals)
    warm_start = read_start(arguments.start, target, WarmStart(family, initvals_digest))
    config = options.read_sampling_config(
        target,
        arguments.target_ess,
        arguments.draws,
        arguments.chains,
        arguments.var_names,
        is_family_fixed=warm_start.family is not None or method is FIT_ONLY_METHOD,
    )
    target_accept = options.read_target_accept(arguments.target_accept, refiner)
    config = config._replace(shape=arguments.shape, target_accept=target_accept)
    checkpoint = Checkpoint(options.read_entropy(arguments.random_seed), len(warm_start.earlier_stages))
    request = Request(
        family=describe_family(warm_start.family, target),
        method=method,
        target_ess=config.target_ess,
        draws=config.draws,
        chains=config.chains,
        deterministics=list(config.deterministics),
        log_likelihood=bool(arguments.log_likelihood),
        seed=None if arguments.random_seed is None else checkpoint.entropy,
        initvals=initvals_digest,
        start=warm_start.compute_start_digest(target),
        log_prior=bool(arguments.log_prior),
        shape=None if config.shape is None else list(config.shape),
        target_accept=target_accept,
        include_transformed=arguments.include_transformed,
    )
    logger.debug("Request: %r", request)
    return _ParsedCall(target, refiner, config, initvals, warm_start, checkpoint, request)


def _create_session(
    call: _ParsedCall, arguments: CallArguments, progress: Progress, deadline: float
) -> Session:
    user_points = build_initial_points(call.target, call.initvals, call.checkpoint.entropy)
    if call.request.log_likelihood:
        options.validate_variable_names(call.target, get_data(call.target).get("observed_data", {}))
    target, family = _select_target_and_family(call, deadline)
    return Session(
        evaluator=DensityEvaluator(target, arguments.executor, deadline),
        config=call.config,
        progress=progress,
        checkpoint=call.checkpoint,
        warm_start=call.warm_start,
        family=family,
        starts=_collect_starts(user_points, call, target),
        request=call.request,
        store=arguments.store,
    )


def _select_target_and_family(call: _ParsedCall, deadline: float) -> tuple[Target, Family]:
    """Return the target to sample, which may be marginalised, and its family. Validate both options."""
    warm_start = call.warm_start
    # Earlier stages can be read only with the target that they were made for, so it is built at any cost.
    has_stages = bool(warm_start.earlier_stages or call.checkpoint.stages)
    try:
        with enforce_deadline(math.inf if has_stages else deadline):
            target = warm_start.select_target(call.target)
            family = warm_start.family or select_family(target)
            if call.refiner is not None:
                call.refiner.validate_target(target)
            family.validate_target(target)
            if call.request.log_likelihood:  # evaluated once, so that it cannot fail only after sampling
                capability = require_capability(target, SupportsLogLikelihood, "log_likelihood=True")
                capability.log_likelihood(target.initial_point({})[None])
            if call.request.log_prior:
                prior = require_capability(target, SupportsLogPrior, "log_prior=True")
                prior.compute_log_prior(target.initial_point({})[None])
    except DeadlineExceededError:
        logger.debug("max_time ran out in the model's analysis: the fit will return its initial point")
        return call.target, warm_start.family or MeanField()
    return target, family


def _collect_starts(user_points: Sequence[Array], call: _ParsedCall, target: Target) -> Array:
    """Return the initial points of the fit and the mode search by priority, of shape (start, flat)."""
    default_point, warm_point = target.initial_point({}), call.warm_start.initial_point
    points = [*user_points] if warm_point is None else [*user_points, warm_point]
    starts = [_project_point(point, call.target, target) for point in points]
    if user_points or warm_point is None:  # a warm start replaces the default, whereas initvals add to it
        starts.append(default_point)
    return np.array(starts)


def _project_point(point: Array, unmarginalized_target: Target, target: Target) -> Array:
    """Express a point in the layout of `target`. Either may have its discrete variables marginalised."""
    if len(point) == target.layout.size:
        return point
    if len(point) == unmarginalized_target.layout.size:
        return target.layout.join(unmarginalized_target.layout.split(point))
    continuous_size = target.layout.continuous_size
    return np.append(point[:continuous_size], target.initial_point({})[continuous_size:])


def _select_fit_draw_count(target: Target) -> int:
    """Return fewer draws where each is a pass over large data, or is itself large."""
    observation_count = sum(np.size(values) for values in get_data(target).get("observed_data", {}).values())
    values_per_draw = observation_count + target.layout.size
    draw_count = int(
        np.clip(FIT_DRAWS.max_values / values_per_draw, FIT_DRAWS.min_count, FIT_DRAWS.max_count)
    )
    logger.debug("Taking %d draws from the fit, of %d values each", draw_count, values_per_draw)
    return draw_count
