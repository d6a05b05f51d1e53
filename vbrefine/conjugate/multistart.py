"""Multistart CAVI: one run from the supplied start and, for a mixture, short trials from seeded starts."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.conjugate.coordinate_ascent import (
    COORDINATE_ASCENT_CONFIG,
    CoordinateAscent,
    CoordinateAscentState,
)
from vbrefine.conjugate.joint import LogJoint
from vbrefine.conjugate.seeding import get_indicator_names, has_identical_components, seed_components
from vbrefine.distributions.exponential_families.base import DegenerateFactorError, PointMass
from vbrefine.distributions.mixture import NEGLIGIBLE_LOG_MASS
from vbrefine.target.layout import Layout

logger = logging.getLogger(__name__)


class MultistartConfig(NamedTuple):
    # There is one seeded start for each component, within these limits (empirical).
    min_start_count: int = 3
    max_start_count: int = 16
    # The lower limit for EM, which is not followed by a mode search.
    min_em_start_count: int = 8
    # With more components than this, an unseeded start rarely finds all of them (empirical).
    max_unseeded_component_count: int = 3
    # Sweeps from each seeded start before the best is selected (empirical).
    trial_sweep_count: int = 6
    # Standard deviation added to coordinates that start at zero, a saddle point for a product of latents.
    zero_perturbation_sd: float = 0.1


MULTISTART_CONFIG = MultistartConfig()


def maximize_elbo(
    joint: LogJoint,
    layout: Layout,
    start: Array,
    rng: Rng,
    deadline: float = np.inf,
    min_elbo: float = -np.inf,
) -> CoordinateAscent:
    """Run CAVI from the flat point `start`, and from seeded starts if a mixture requires them.

    `deadline` and `min_elbo` are as for `CoordinateAscent`.

    Returns:
        The run from `start`, unless it failed or a seeded run has a substantially higher ELBO.

    Raises:
        DegenerateFactorError: Every run failed.
    """
    config, failures = MULTISTART_CONFIG, list[DegenerateFactorError]()
    create_run = partial(CoordinateAscent, joint, layout, deadline, min_elbo=min_elbo)
    initial_state = CoordinateAscentState.from_values(joint, layout.split(_perturb_zeros(start, layout, rng)))
    unseeded_run = None
    if has_identical_components(joint, CoordinateAscentState.from_values(joint, layout.split(start)).moments):
        logger.debug("Skipping the supplied start, at which mixture components are identical")
    else:
        unseeded_run = _try_run(lambda: create_run(initial_state), failures)

    is_em = any(isinstance(factor, PointMass) for factor in joint.factors.values())
    component_count = max((len(joint.latents[name].values) for name in get_indicator_names(joint)), default=0)
    seeded_run = None
    if component_count and (
        is_em or unseeded_run is None or component_count > config.max_unseeded_component_count
    ):
        min_start_count = config.min_em_start_count if is_em else config.min_start_count
        start_count = max(min_start_count, min(component_count, config.max_start_count))
        logger.debug(
            "Trying %d seeded starts for %d components (EM: %s)", start_count, component_count, is_em
        )
        seeded_run = _complete_best_trial(
            lambda: create_run(seed_components(joint, initial_state.moments, rng)), start_count, failures
        )

    if unseeded_run is not None and seeded_run is not None:
        # The mode search relies on each start reaching its own mode, unless that mode's mass is negligible.
        margin = 0 if is_em else NEGLIGIBLE_LOG_MASS
        logger.debug(
            "Seeded ELBO %.8g replaces unseeded ELBO %.8g if higher by over %g",
            seeded_run.state.elbo,
            unseeded_run.state.elbo,
            margin,
        )
        return seeded_run if seeded_run.state.elbo > unseeded_run.state.elbo + margin else unseeded_run
    if (run := unseeded_run or seeded_run) is None:
        raise failures[0]
    return run


def _perturb_zeros(start: Array, layout: Layout, rng: Rng) -> Array:
    is_continuous_zero = (start == 0) & (np.arange(layout.size) < layout.continuous_size)
    scales = MULTISTART_CONFIG.zero_perturbation_sd * is_continuous_zero
    return start + scales * rng.standard_normal(layout.size)


def _complete_best_trial(
    create_run: Callable[[], CoordinateAscent], start_count: int, failures: list[DegenerateFactorError]
) -> CoordinateAscent | None:
    """Make `start_count` short runs, then continue them in decreasing order of ELBO until one succeeds."""
    attempts = (
        _try_run(create_run, failures, MULTISTART_CONFIG.trial_sweep_count) for _ in range(start_count)
    )
    trials = sorted((run for run in attempts if run is not None), key=lambda run: run.state.elbo)
    while trials:
        if (run := _try_run(trials.pop, failures)) is not None:
            return run
    return None


def _try_run(
    get_run: Callable[[], CoordinateAscent],
    failures: list[DegenerateFactorError],
    max_sweep_count: int = COORDINATE_ASCENT_CONFIG.max_sweep_count,
) -> CoordinateAscent | None:
    """Advance `get_run()`. If a factor degenerates, append the error to `failures` and return None."""
    try:
        run = get_run()
        run.run(max_sweep_count)
    except DegenerateFactorError as failure:
        logger.debug("Discarding a CAVI run: %r", failure)
        failures.append(failure)
        return None
    return run
