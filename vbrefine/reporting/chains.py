"""The report's section on mixing: trace plots, rank plots, ESS and R-hat for MCMC chains and SMC populations.

The rank plot is the ECDF difference plot of Säilynoja, Bürkner and Vehtari (2022), without confidence bands.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from vbrefine.arrays import Array
from vbrefine.diagnostics.checks import Check
from vbrefine.diagnostics.mixing import compute_bfmi, compute_ess_and_rhat
from vbrefine.reporting.axis_limits import compute_robust_limits, limit_axis
from vbrefine.reporting.drawing import draw_distributions, draw_traces
from vbrefine.reporting.elements import ElementDraws, VariableNames, argsort_descending
from vbrefine.reporting.section import (
    FINAL_COLOUR,
    GUIDE_COLOUR,
    MAX_TABLE_ROWS,
    Panel,
    Section,
    SectionUnavailableError,
    Table,
)
from vbrefine.reporting.stages import find_latest_stage, has_statistic
from vbrefine.results.datasets import read_checks


class ChainsSectionConfig(NamedTuple):
    # ESS and R-hat sort each element's draws, so only this many are computed, after a linear-time screen.
    max_screened_elements: int = 200
    # Per chain. With fewer, each half of a split chain is too short for an autocorrelation.
    min_draw_count: int = 8
    # The default chain count. More curves in one panel are illegible.
    max_plotted_chains: int = 8
    # Longer chains are thinned to about this many points, which exceeds a panel's width in pixels.
    trace_point_count: int = 1000
    # Height of the divergence ticks, as a fraction of the axes.
    divergence_tick_height: float = 0.03
    # Fractional ranks at which the ECDFs are compared: every percentile.
    rank_level_count: int = 101
    # The minimum half-range of a rank plot's y-axis, so that sampling noise looks small. Empirical.
    min_ecdf_difference_limit: float = 0.15


CHAINS_SECTION = ChainsSectionConfig()

DEFAULT_SAMPLE_DESCRIPTION = "{chain_count} chains of {draw_count:,} draws."
SAMPLE_DESCRIPTIONS = {
    "emcee": "{chain_count} chains of {draw_count:,} draws, each from one or more walkers. Walkers are not "
    "independent, so convergence is checked by the autocorrelation time.",
    "smc": "{chain_count} independent populations of {draw_count:,} particles, which are treated as chains.",
}


def build_chains_section(tree: xr.DataTree, var_names: VariableNames = None, limit: int = 3) -> Section:
    """Describe the latest MCMC or SMC stage, and plot the `limit` elements that mixed worst."""
    stage = find_latest_stage(
        tree,
        lambda stage: stage.attrs["kind"] not in ("fit", "importance", "resample"),
        "No chains were run.",
    )
    kind, elements = stage.attrs["kind"], ElementDraws(stage.children["posterior"], var_names)
    if elements.draw_count < CHAINS_SECTION.min_draw_count:
        raise SectionUnavailableError(
            f"The chains stopped after {elements.draw_count} draws, and the diagnostics require at least "
            f"{CHAINS_SECTION.min_draw_count}."
        )
    indices, statistics = _rank_elements(elements, read_checks(stage.children["checks"]))
    diverging = np.asarray(stage["sample_stats/diverging"]) if has_statistic(stage, "diverging") else None
    draws_by_label = [
        (elements.get_label(index), elements.get_draws([index])[..., 0]) for index in indices[:limit]
    ]
    return Section(
        _describe_stage(stage, elements, diverging),
        _build_panels(stage, draws_by_label, diverging),
        [_build_mixing_table(elements, indices, statistics, with_rhat=kind != "emcee")],
    )


def _rank_elements(elements: ElementDraws, checks: Sequence[Check]) -> tuple[Array, Array]:
    """Order the screened elements: those that failed a check first, then by increasing ESS.

    Returns:
        The elements' indices, and their bulk ESS, tail ESS and R-hat, of shape (3, len(indices)).
    """
    checked_indices = elements.find_indices(check.variable for check in checks)
    failed_indices = elements.find_indices(check.variable for check in checks if not check.passed)
    scores = elements.compute_statistic(_estimate_autocorrelation_score)
    screened_indices = argsort_descending(scores)[: CHAINS_SECTION.max_screened_elements]
    indices = np.union1d(screened_indices, checked_indices).astype(int)
    statistics = compute_ess_and_rhat(elements.get_draws(indices))
    bulk_ess, tail_ess, _ = statistics
    order = np.lexsort([np.minimum(bulk_ess, tail_ess), ~np.isin(indices, failed_indices)])
    return indices[order], statistics[:, order]


def _estimate_autocorrelation_score(draws: Array) -> Array:
    """Return variance / mean squared jump, which autocorrelation and between-chain variance both increase."""
    return draws.var(axis=(0, 1)) / np.mean(np.diff(draws, axis=1) ** 2, axis=(0, 1))


def _describe_stage(stage: xr.DataTree, elements: ElementDraws, diverging: Array | None) -> str:
    kind = stage.attrs["kind"]
    sample_description = SAMPLE_DESCRIPTIONS.get(kind, DEFAULT_SAMPLE_DESCRIPTION).format(
        chain_count=elements.chain_count, draw_count=elements.draw_count
    )
    sentences = [f"The {stage.name} stage ran {sample_description}"]
    if diverging is not None:
        sentences.append(f"Divergences: {diverging.sum():,}.")
        if diverging.any():
            sentences.append("They are marked by ticks under the traces.")
    if kind != "emcee":
        sentences.append("The rank curves stay near zero if the chains have the same distribution.")
    if elements.chain_count > CHAINS_SECTION.max_plotted_chains:
        sentences.append(f"The first {CHAINS_SECTION.max_plotted_chains} are plotted.")
    return " ".join(sentences)


def _build_panels(
    stage: xr.DataTree, draws_by_label: Sequence[tuple[str, Array]], diverging: Array | None
) -> list[Panel]:
    panels = []
    if stage.attrs["kind"] != "smc":  # particles have no sequential order
        for label, draws in draws_by_label:
            panels.append(Panel(f"Trace of {label}", partial(_draw_trace, draws, diverging)))
    if stage.attrs["kind"] != "emcee":  # walkers are not independent
        for label, draws in draws_by_label:
            panels.append(Panel(f"Ranks of {label}", partial(_draw_ranks, draws)))
    if has_statistic(stage, "energy"):
        energy = np.asarray(stage["sample_stats/energy"])
        panels.append(Panel(f"Energy: E-BFMI = {compute_bfmi(energy):.2f}", partial(_draw_energy, energy)))
    if "tempering" in stage.children:
        temperatures = np.asarray(stage["tempering/temperature"])
        panels.append(Panel("Tempering", partial(_draw_tempering, temperatures)))
    return panels


def _build_mixing_table(elements: ElementDraws, indices: Array, statistics: Array, with_rhat: bool) -> Table:
    headings = ("bulk ESS", "tail ESS", "R-hat") if with_rhat else ("bulk ESS", "tail ESS")
    rows = [
        (elements.get_label(index), *statistics[: len(headings), rank])
        for rank, index in enumerate(indices[:MAX_TABLE_ROWS])
    ]
    caption = f"Mixing: the {len(rows)} worst of {elements.element_count:,}"
    if len(indices) < elements.element_count:
        caption += ", screened by lag-1 autocorrelation"
    return Table(caption, ("element", *headings), rows)


def _draw_trace(draws: Array, diverging: Array | None, axes: Axes) -> None:
    thinning = max(draws.shape[1] // CHAINS_SECTION.trace_point_count, 1)
    draw_traces(draws[: CHAINS_SECTION.max_plotted_chains], thinning, axes)
    if diverging is not None:  # not delegated to ArviZ, where thinning would omit some
        draw_indices = np.flatnonzero(diverging.any(axis=0))
        tick_heights = np.full(len(draw_indices), CHAINS_SECTION.divergence_tick_height)
        axes.plot(draw_indices, tick_heights, "k|", transform=axes.get_xaxis_transform())
    limit_axis(axes, "y", draws[: CHAINS_SECTION.max_plotted_chains])
    axes.set_xlabel("draw")


def _draw_ranks(draws: Array, axes: Axes) -> None:
    # Not delegated to ArviZ, whose plot adds a p-value that can contradict the verdict.
    levels = np.linspace(0, 1, CHAINS_SECTION.rank_level_count)
    pooled_quantiles = np.quantile(draws, levels)
    counts = np.array([np.searchsorted(chain, pooled_quantiles, "right") for chain in np.sort(draws)])
    ecdfs = counts / draws.shape[1]
    axes.plot(levels, (ecdfs - ecdfs.mean(axis=0))[: CHAINS_SECTION.max_plotted_chains].T, lw=1)
    y_limit = max(CHAINS_SECTION.min_ecdf_difference_limit, *np.abs(axes.get_ylim()))
    axes.set(xlabel="fractional rank", ylabel="ECDF minus pooled ECDF", ylim=(-y_limit, y_limit))


def _draw_energy(energy: Array, axes: Axes) -> None:
    curves = (
        ("marginal", energy - np.median(energy), FINAL_COLOUR),
        ("transition", np.diff(energy), GUIDE_COLOUR),
    )
    for label, values, colour in curves:
        lower, upper = compute_robust_limits([values])
        bulk = values[(lower <= values) & (values <= upper)]
        draw_distributions(bulk[None], "kde", {"color": colour, "label": label}, axes)
    axes.set_yticks([])
    axes.legend(loc="upper right")


def _draw_tempering(temperatures: Array, axes: Axes) -> None:
    axes.plot(temperatures, "o-", color=FINAL_COLOUR, ms=3)
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="step", ylabel="0 is q, 1 is the posterior", ylim=(-0.05, 1.05))
