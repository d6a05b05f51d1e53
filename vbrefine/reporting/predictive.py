"""The report's posterior predictive checks (Gelman, Meng and Stern 1996), under q and the final posterior."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from vbrefine.arrays import Array, Rng
from vbrefine.reporting.drawing import draw_distributions
from vbrefine.reporting.elements import VariableNames, select_variables
from vbrefine.reporting.section import (
    FINAL_COLOUR,
    FIT_COLOUR,
    Panel,
    Section,
    SectionUnavailableError,
    Table,
)
from vbrefine.reporting.stages import is_refined
from vbrefine.results.datasets import escape_name, select_draws
from vbrefine.results.stages import find_latest_fit, get_ordered_stages
from vbrefine.target.base import Target
from vbrefine.target.capabilities import SupportsPredictive


class PredictiveSectionConfig(NamedTuple):
    # Replicated data sets per posterior. This gives a p-value a standard error of at most 0.035.
    max_replicate_count: int = 200
    # Large data get fewer replicates, to bound them to 64 MiB per posterior.
    max_replicated_values: int = 2**23
    # Replicates plotted per panel, chosen by eye. It is also the minimum number of replicates.
    curve_count: int = 20
    # Larger data are subsampled for plotting. The ECDF's standard error is then below 0.01.
    max_plotted_observations: int = 5000
    # The x-axis covers these quantiles of the replicates, because heavy tails would compress the data.
    axis_levels: tuple[float, float] = (0.01, 0.99)
    # As a fraction of the x-axis range; Matplotlib's default.
    axis_margin: float = 0.05


PREDICTIVE_SECTION = PredictiveSectionConfig()
TEST_STATISTICS: dict[str, Callable[..., Array]] = {
    "mean": np.mean,
    "sd": np.std,
    "minimum": np.min,
    "maximum": np.max,
}


class _Posterior(NamedTuple):
    label: str
    draws: xr.Dataset
    colour: str


def build_predictive_section(
    tree: xr.DataTree, target: Target | None, rng: Rng, var_names: VariableNames = None, limit: int = 4
) -> Section:
    """Compare the first `limit` observed variables with their replicates."""
    if target is None:
        raise SectionUnavailableError(
            "Predictive checks require the model: pass model= to report, or --model on the command line."
        )
    if "observed_data" not in tree.children:
        raise SectionUnavailableError("The model has no observed variables to predict.")
    data = tree["observed_data"].to_dataset()
    fit = find_latest_fit(get_ordered_stages(tree))
    posteriors = [_Posterior("q", fit["posterior"].to_dataset(), FIT_COLOUR)]
    if is_refined(tree):
        posteriors.append(_Posterior("the final posterior", tree["posterior"].to_dataset(), FINAL_COLOUR))
    replicate_count = _select_replicate_count(data)
    replicates = _sample_replicates(target, posteriors, replicate_count, rng)
    names = select_variables(
        (name for name in replicates if escape_name(name) in data and replicates[name].size), var_names
    )

    panels, rows = list[Panel](), list[tuple[Any, ...]]()
    for name in names[:limit]:
        observed = data[escape_name(name)].values.ravel().astype(float)
        replicated = np.reshape(replicates[name], (len(posteriors), replicate_count, -1)).astype(float)
        panels += _build_panels(name, observed, replicated, posteriors, rng)
        rows += _compute_p_value_rows(name, observed, replicated)
    text = (
        "The empirical CDF of the data, in black, should lie among those of the replicated data sets. A "
        "misfit under q alone is approximation error. A misfit under a trusted posterior is due to the model."
    )
    if len(names) > limit:
        text += f" These are the first {limit} of {len(names)} observed variables."
    caption = (
        f"The fraction of {replicate_count} replicates whose statistic exceeds that of the data, counting "
        "ties as half. A value near 0 or 1 indicates a misfit."
    )
    columns = ("statistic", "data", *(f"under {posterior.label}" for posterior in posteriors))
    return Section(text, panels, [Table(caption, columns, rows)])


def _select_replicate_count(data: xr.Dataset) -> int:
    config = PREDICTIVE_SECTION
    observation_count = max(sum(variable.size for variable in data.values()), 1)
    affordable_count = config.max_replicated_values // observation_count
    return int(np.clip(affordable_count, config.curve_count, config.max_replicate_count))


def _sample_replicates(
    target: Target, posteriors: Sequence[_Posterior], replicate_count: int, rng: Rng
) -> Mapping[str, Array]:
    """Return each observed variable's replicates, of shape (len(posteriors) * replicate_count, ...)."""
    subsamples = [_subsample_draws(posterior.draws, target, replicate_count, rng) for posterior in posteriors]
    replicates = None
    if isinstance(target, SupportsPredictive):
        try:
            replicates = target.posterior_predictive(xr.concat(subsamples, "chain"), rng)
        except ValueError as error:  # such as a Poisson rate that overflows at an outlying draw
            cause = str(error).partition("\n")[0]
            raise SectionUnavailableError(f"Predictive sampling failed at some draws: {cause}") from error
    if replicates is None:
        raise SectionUnavailableError("The model has no sampler for its observed variables.")
    return replicates


def _subsample_draws(posterior: xr.Dataset, target: Target, draw_count: int, rng: Rng) -> xr.Dataset:
    """Return `draw_count` random draws of the free variables, as one chain."""
    flat_indices = np.resize(rng.permutation(posterior.sizes["chain"] * posterior.sizes["draw"]), draw_count)
    free_variables = posterior[[escape_name(name) for name in target.layout.slices]]
    return select_draws(free_variables, flat_indices[None])


def _compute_p_value_rows(name: str, observed: Array, replicated: Array) -> list[tuple[Any, ...]]:
    """Return one table row per test statistic: its observed value, and its mid-p-value under each posterior.

    `observed` has shape (observation,), and `replicated` has shape (posterior, replicate, observation).
    """
    rows = []
    for label, statistic in TEST_STATISTICS.items():
        observed_value, replicated_values = statistic(observed), statistic(replicated, axis=-1)
        exceedances = (replicated_values > observed_value) + (replicated_values == observed_value) / 2
        rows.append((f"{label} of {name}", observed_value, *exceedances.mean(axis=-1)))
    return rows


def _build_panels(
    name: str, observed: Array, replicated: Array, posteriors: Sequence[_Posterior], rng: Rng
) -> list[Panel]:
    """Return one ECDF panel per posterior. The shapes are as in `_compute_p_value_rows`."""
    indices = rng.permutation(len(observed))[: PREDICTIVE_SECTION.max_plotted_observations]
    observed, replicated = observed[indices], replicated[:, : PREDICTIVE_SECTION.curve_count, indices]
    x_limits = _compute_axis_limits(observed, replicated)
    return [
        Panel(
            f"{name} under {posterior.label}",
            partial(_draw_ecdfs, observed, curves, x_limits, posterior.colour),
        )
        for posterior, curves in zip(posteriors, replicated, strict=True)
    ]


def _compute_axis_limits(observed: Array, replicated: Array) -> Array:
    finite_values = replicated[np.isfinite(replicated)]
    levels = PREDICTIVE_SECTION.axis_levels
    covered_values = np.hstack([observed, np.quantile(finite_values, levels) if len(finite_values) else []])
    margin = PREDICTIVE_SECTION.axis_margin * (np.ptp(covered_values) or 1)
    return np.array([covered_values.min() - margin, covered_values.max() + margin])


def _draw_ecdfs(observed: Array, replicated: Array, x_limits: Array, colour: str, axes: Axes) -> None:
    replicate_style = {"color": colour, "width": 0.8, "alpha": 0.4}
    draw_distributions(np.clip(replicated, *x_limits), "ecdf", replicate_style, axes)
    draw_distributions(observed[None], "ecdf", {"color": "black"}, axes)
    axes.set(xlim=x_limits, ylim=(-0.03, 1.03), ylabel="empirical CDF")
