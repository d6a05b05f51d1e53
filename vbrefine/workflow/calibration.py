"""`run_calibration`: simulation-based calibration (Talts et al. 2018) on `refine_many`.

The log likelihood is ranked too, as it detects a sampler that ignores the data (Modrák et al. 2023).
"""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple, cast

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats

from vbrefine.arrays import Array, Rng
from vbrefine.batch.driver import start_batch
from vbrefine.batch.jobs import is_interrupted
from vbrefine.errors import UntrustedPosteriorWarning
from vbrefine.families.base import Family
from vbrefine.inference.driver import CallArguments
from vbrefine.inference.environment import configure_environment
from vbrefine.refiners.base import Refiner
from vbrefine.results.datasets import DatasetLabeller
from vbrefine.target.adapters import create_target
from vbrefine.target.capabilities import (
    SupportsLogLikelihood,
    SupportsNewData,
    SupportsSimulation,
    require_capability,
)
from vbrefine.target.layout import format_element_label
from vbrefine.target.simulation import Simulations
from vbrefine.terminal import escape_controls
from vbrefine.validation import format_unknown_name, require_positive
from vbrefine.workflow.arguments import build_fit_arguments
from vbrefine.workflow.flat_draws import read_flat_draws

LOG_LIKELIHOOD_NAME = "joint_log_likelihood"


class CalibrationConfig(NamedTuple):
    # Effective draws for each one that is ranked, so that those are nearly independent. Empirical.
    thinning_factor: int = 2
    significance_level: float = 0.01  # the probability that a correct sampler fails, over all elements
    min_simulation_count: int = 10  # fewer can reject almost nothing


CALIBRATION = CalibrationConfig()


class _RankedFit(NamedTuple):
    ranks: dict[str, Array]
    is_trusted: bool


def run_calibration(
    model: object,
    simulations: int = 200,
    *,
    var_names: Sequence[str] | None = None,
    client: Any = None,
    family: str | Family = "auto",
    method: str | Refiner = "auto",
    target_ess: float = 200,
    max_time: float | None = None,
    cores: int | None = None,
    random_seed: int | Rng | None = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Simulate data sets from the prior, refine each, and test that the true values' ranks are uniform.

    The arguments not described here are those of `refine_many`.

    Args:
        model: A PyMC model with proper priors and no potentials. Its observed values give only their shape.
        simulations: The number of data sets.
        var_names: The free variables to rank. By default all are.

    Returns:
        A tree for `az.plot_ecdf_pit`. `prior_sbc` has the ranks, scaled to (0, 1), `p_values` has their tests
        of uniformity, and `sample_stats` says which fits are `trusted`. `attrs["verdict"]` is "calibrated",
        "miscalibrated", or "inconclusive" if data sets are missing, and `attrs["reason"]` says why.

    Raises:
        ModelError: Data cannot be simulated from the model's own density.
    """
    require_positive(Integral, simulations=simulations)
    if simulations < CALIBRATION.min_simulation_count:
        raise ValueError(
            f"simulations must be at least {CALIBRATION.min_simulation_count}, not {simulations}."
        )
    target, rng = create_target(model), np.random.default_rng(random_seed)
    names = [var_names] if isinstance(var_names, str) else list(var_names or target.layout.slices)
    for name in names:
        if name not in target.layout.slices:
            raise ValueError(format_unknown_name("free variable", name, target.layout.slices))
    simulated = require_capability(target, SupportsSimulation, "run_calibration").simulate(simulations, rng)
    arguments = build_fit_arguments(
        model=simulated.target,
        family=family,
        method=method,
        target_ess=target_ess,
        max_time=max_time,
        cores=cores,
        random_seed=rng,
        progressbar=progressbar,
    )
    fits, error = _refine_and_rank(simulated, arguments, client, names, rng)
    if not fits:
        raise error or KeyboardInterrupt

    rows = [fit.ranks for fit in fits.values()]
    ranks = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    p_values = {
        name: np.asarray(array_stats.uniformity_test(values, axis=0)[0]) for name, values in ranks.items()
    }
    is_trusted = np.array([fit.is_trusted for fit in fits.values()])
    verdict = _build_verdict(p_values, is_trusted, simulations, error)
    if verdict["verdict"] != "calibrated":
        warnings.warn(escape_controls(verdict["reason"]), UntrustedPosteriorWarning, stacklevel=2)

    labeller = DatasetLabeller(simulated.target.labels)
    true_values = simulated.target.constrain(simulated.points[list(fits)], ())
    groups = {
        name: labeller.build_group({key: values[None] for key, values in arrays.items()})
        .to_dataset()
        .assign_coords(draw=list(fits))
        for name, arrays in {
            "prior_sbc": ranks,
            "prior": true_values,
            "sample_stats": {"trusted": is_trusted},
        }.items()
    }
    groups["p_values"] = (
        groups["prior_sbc"]
        .isel(chain=0, draw=0, drop=True)
        .copy(data=dict(zip(groups["prior_sbc"].data_vars, p_values.values(), strict=True)))
    )
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=verdict), **groups})


def _refine_and_rank(
    simulated: Simulations, arguments: CallArguments, client: Any, names: Sequence[str], rng: Rng
) -> tuple[dict[int, _RankedFit], Exception | None]:
    """Return the fits by increasing index, and an error if any raised one. No result tree is retained."""
    fits, error = {}, None
    tie_rngs = rng.spawn(len(simulated.datasets))  # the fits complete in any order
    with (
        configure_environment(arguments.cores, None),
        start_batch(arguments, dict(enumerate(simulated.datasets)), client) as outcomes,
        suppress(KeyboardInterrupt),
    ):
        ranked_count = int(arguments.target_ess // CALIBRATION.thinning_factor)
        for index, outcome in outcomes:
            if isinstance(outcome, Exception):
                error = error or outcome
            elif not is_interrupted(outcome):
                # An untrusted fit is ranked too: selecting data sets by their results could hide an error.
                ranks = _rank_true_values(simulated, index, outcome, names, ranked_count, tie_rngs[index])
                fits[index] = _RankedFit(ranks, outcome.attrs["verdict"] == "trusted")
    return dict(sorted(fits.items())), error


def _rank_true_values(
    simulated: Simulations, index: int, tree: xr.DataTree, names: Sequence[str], ranked_count: int, rng: Rng
) -> dict[str, Array]:
    """Return the scaled rank of each true value of data set `index` among `ranked_count` posterior draws."""
    sizes = tree["posterior"].sizes
    draw_count = sizes["chain"] * sizes["draw"]
    indices = np.linspace(0, draw_count, min(ranked_count, draw_count), endpoint=False).astype(int)
    with cast(SupportsNewData, simulated.target).with_data(simulated.datasets[index]) as target:
        points = np.vstack([simulated.points[index], read_flat_draws(tree, target, indices)])
        values = target.constrain(points, ())
        terms = cast(SupportsLogLikelihood, target).log_likelihood(points).values()
    quantities = {name: values[name] for name in names if values[name].size}
    quantities[LOG_LIKELIHOOD_NAME] = np.hstack([term.reshape(len(points), -1) for term in terms]).sum(axis=1)
    return {name: _compute_scaled_rank(draws, rng) for name, draws in quantities.items()}


def _compute_scaled_rank(values: Array, rng: Rng) -> Array:
    """Rank `values[0]` among all rows, with ties broken at random. It is uniform for exchangeable rows."""
    below_count, tie_count = np.sum(values < values[0], axis=0), np.sum(values == values[0], axis=0)
    return (below_count + tie_count * rng.random(values.shape[1:])) / len(values)


def _build_verdict(
    p_values: Mapping[str, Array], is_trusted: Array, simulation_count: int, error: Exception | None
) -> dict[str, Any]:
    """Apply Bonferroni's correction to the smallest of `p_values`."""
    name = min(p_values, key=lambda name: p_values[name].min())
    label = format_element_label(name, p_values[name].shape, int(p_values[name].argmin()))
    p_value = min(float(p_values[name].min()) * sum(values.size for values in p_values.values()), 1.0)
    if not p_value >= CALIBRATION.significance_level:
        verdict, reason = "miscalibrated", f"The ranks of {label} are not uniform"
    else:
        verdict, reason = "calibrated", "The ranks are consistent with uniformity"
    reason += f" over {len(is_trusted)} data sets: the adjusted p-value is {p_value:.2g}."
    if missing_count := simulation_count - len(is_trusted):
        verdict = "inconclusive"
        reason += f" {missing_count} data sets have no result, which can bias the ranks."
        if error is not None:
            reason += f" One raised {error!r}."
    if not is_trusted.all():
        reason += f" {np.sum(~is_trusted)} fits are not trusted."
    return {"verdict": verdict, "reason": reason, "p_value": p_value}
