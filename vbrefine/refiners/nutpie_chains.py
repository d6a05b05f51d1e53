"""Runs nutpie, one sampler for each chain: it cannot tell which chain asks for an initial point."""

from collections.abc import Callable
from contextlib import suppress
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.deadline import check_deadline
from vbrefine.protocols import Differentiable
from vbrefine.refiners.mcmc_state import DrawBlock
from vbrefine.threads import CORES

# {ArviZ's name of a sample statistic: nutpie's name}
NUTPIE_STATISTIC_NAMES = {
    "points": "unconstrained_draw",
    "lp": "logp",
    "diverging": "diverging",
    "energy": "energy",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "tree_depth": "depth",
    "reached_max_treedepth": "maxdepth_reached",
    "acceptance_rate": "mean_tree_accept",
}
POLL_INTERVAL_SECONDS = 0.05  # bounds the delay in reacting to the deadline, or to an error in the density

type ModelFactory = Callable[[Array], Any]  # from an initial point to a model that nutpie can sample


class NutpieSettings(NamedTuple):
    """Arguments of `nutpie.sample`."""

    tune: int
    target_accept: float
    maxdepth: int


def run_compiled_chains(
    create_model: ModelFactory, starts: Array, draw_count: int, settings: NutpieSettings, rng: Rng
) -> DrawBlock:
    """Run a chain from each row of `starts`, on all cores. The arrays have shape (chain, draw, ...)."""
    return _run_chains(create_model, starts, draw_count, settings, rng, CORES.get(), [])


def run_python_chains(
    density: Differentiable, starts: Array, draw_count: int, settings: NutpieSettings, rng: Rng
) -> DrawBlock:
    """The same for a density in Python, on one core. Any exception of `density` propagates."""
    from nutpie.compiled_pyfunc import from_pyfunc

    errors = list[Exception]()

    def evaluate_point(point: Array) -> tuple[float, Array]:
        try:
            with np.errstate(all="ignore"):
                log_densities, gradients = density.evaluate(point[None])
        except Exception as error:
            # An exception can make a nutpie thread panic. Return a standard normal until it is cancelled.
            errors.append(error)
            return -float(point @ point) / 2, -point
        return float(log_densities[0]), np.ascontiguousarray(gradients[0])

    def create_model(start: Array) -> Any:
        return from_pyfunc(
            len(start),
            lambda: evaluate_point,
            lambda *seeds: lambda point: {"first": point[:1].copy()},  # nutpie requires a variable
            [np.dtype(float)],
            [(1,)],
            ["first"],
            make_initial_point_fn=lambda seed: start.copy(),
        )

    return _run_chains(create_model, starts, draw_count, settings, rng, 1, errors)


def _run_chains(
    create_model: ModelFactory,
    starts: Array,
    draw_count: int,
    settings: NutpieSettings,
    rng: Rng,
    core_count: int,
    errors: list[Exception],
) -> DrawBlock:
    import nutpie

    options = {"draws": draw_count, "chains": 1, "cores": 1, "progress_bar": False, "save_warmup": False}
    options |= settings._asdict() | {"store_unconstrained": True, "blocking": False}
    chains = list[DrawBlock]()
    for batch in batched(starts, core_count, strict=False):
        samplers = [
            nutpie.sample(create_model(start), seed=int(rng.integers(2**32)), **options) for start in batch
        ]
        try:
            for sampler in samplers:
                stats = _wait_for_trace(sampler, errors)["sample_stats"]
                chains.append({name: stats[source].values for name, source in NUTPIE_STATISTIC_NAMES.items()})
        except BaseException:
            for sampler in samplers:
                with suppress(RuntimeError, ValueError):  # it has already finished
                    sampler.cancel()
            raise
    return {name: np.concatenate([chain[name] for chain in chains]) for name in NUTPIE_STATISTIC_NAMES}


def _wait_for_trace(sampler: Any, errors: list[Exception]) -> Any:
    """Return the trace, or raise the first of `errors`, which the sampler's thread appends to."""
    trace = None
    while trace is None and not errors:
        check_deadline()
        with suppress(TimeoutError):
            trace = sampler.wait(timeout=POLL_INTERVAL_SECONDS)
    if errors:
        raise errors[0]
    return trace
