"""The report's comparison of the approximation q with the final posterior: marginals and correlations."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from vbrefine.arrays import Array
from vbrefine.reporting.axis_limits import compute_robust_limits, limit_axis
from vbrefine.reporting.drawing import format_axis_label
from vbrefine.reporting.elements import (
    ElementDraws,
    VariableNames,
    argsort_descending,
    find_draws,
    select_variables,
    standardize_columns,
)
from vbrefine.reporting.section import (
    FINAL_COLOUR,
    FIT_COLOUR,
    GUIDE_COLOUR,
    MAX_TABLE_ROWS,
    Panel,
    Section,
    SectionUnavailableError,
    Table,
)
from vbrefine.reporting.stages import is_refined
from vbrefine.results.stages import find_latest_fit, get_ordered_stages
from vbrefine.storage.root_attrs import read_root_attrs


class ChangesSectionConfig(NamedTuple):
    # Correlations cost quadratic time. They cover this many of the most changed elements, and as many others.
    max_correlated_elements: int = 100
    # Relative to the mean. An element that varies less than this is constant up to rounding.
    constant_tolerance: float = 1e-12

    # Chosen by eye for legibility.
    histogram_bin_count: int = 35
    max_integer_bin_count: int = 60  # an integer variable with a smaller range gets one bin per value
    scatter_point_count: int = 600  # draws are thinned to about this many
    max_large_markers: int = 200  # with more pairs, their correlations get small markers
    min_ratio_axis_limit: float = 1.5
    max_linear_ratio: float = 20.0  # beyond this, the axis of sd ratios is logarithmic
    max_axis_label_width: int = 32  # characters


CHANGES_SECTION = ChangesSectionConfig()


def build_changes_section(tree: xr.DataTree, var_names: VariableNames = None, limit: int = 6) -> Section:
    """Compare the latest fit with the final posterior, and plot the `limit` most changed elements."""
    if not is_refined(tree):
        raise SectionUnavailableError("The draws come from the fit, so refinement has changed nothing.")
    fit_group, final_group = (
        find_latest_fit(get_ordered_stages(tree)).children["posterior"],
        tree.children["posterior"],
    )
    final_draws = find_draws(final_group)
    common_names = (name for name in find_draws(fit_group) if name in final_draws)
    q = ElementDraws(fit_group, select_variables(common_names, var_names))
    final = ElementDraws(final_group, list(q.variables))

    order, panels, marginal_table = _compare_marginals(q, final, limit)
    tables = [marginal_table]
    if final.element_count > 1:
        max_count = CHANGES_SECTION.max_correlated_elements
        indices = np.union1d(order[:max_count], final.select_round_robin(max_count))
        correlation_panels, correlation_table = _compare_correlations(q, final, indices)
        panels += correlation_panels
        tables.append(correlation_table)
    is_trusted = read_root_attrs(tree)["verdict"] == "trusted"
    return Section(_describe_comparison(q, final, is_trusted), panels, tables)


def _describe_comparison(q: ElementDraws, final: ElementDraws, is_trusted: bool) -> str:
    # A log sd has variance 1 / (2 * draws), and the largest of n normal errors is about sqrt(2 log(2 n)) sds.
    max_sampling_error = np.sqrt(
        np.log(2 * final.element_count) * (1 / q.total_draw_count + 1 / final.total_draw_count)
    )
    text = (
        "The approximation q is orange and the final posterior is blue, with the largest changes first. An "
        f"sd ratio below 1 means that q underestimates the uncertainty. With {q.total_draw_count:,} draws "
        f"from q, Monte Carlo error alone changes the most extreme ratio by about {max_sampling_error:.0%}, "
        "and a correlation by a similar amount."
    )
    if not is_trusted:
        text += " The final posterior is not trusted either, so both may be inaccurate."
    return text


def _compare_marginals(q: ElementDraws, final: ElementDraws, limit: int) -> tuple[Array, list[Panel], Table]:
    """Return the element indices by decreasing change in mean and sd, with their panels and their table."""
    q_mean, q_sd = q.compute_statistic(_compute_mean_and_sd)
    final_mean, final_sd = final.compute_statistic(_compute_mean_and_sd)
    sd_ratios, mean_errors = q_sd / final_sd, (q_mean - final_mean) / final_sd
    variation = np.maximum(q_sd, final_sd) + np.abs(q_mean - final_mean)
    is_constant = variation <= CHANGES_SECTION.constant_tolerance * np.abs(final_mean)
    sd_ratios[is_constant], mean_errors[is_constant] = 1, 0
    # The Fisher information metric of a normal distribution weights the two errors in this way.
    order = argsort_descending(np.hypot(mean_errors, np.sqrt(2) * np.log(sd_ratios)))

    table_indices = order[:MAX_TABLE_ROWS]
    labels = [final.get_label(index) for index in table_indices]
    columns = {
        "sd ratio": sd_ratios.round(3)[table_indices],
        "error in sds": mean_errors.round(2)[table_indices],
        "q's mean": q_mean[table_indices],
        "final mean": final_mean[table_indices],
        "q's sd": q_sd[table_indices],
        "final sd": final_sd[table_indices],
    }
    table = Table(
        f"Means and sds: the {len(labels)} most changed of {final.element_count:,}",
        ("element", *columns),
        list(zip(labels, *columns.values(), strict=True)),
    )
    panels = [
        Panel(
            final.get_label(index),
            partial(_draw_marginal, q.get_draws([index]).ravel(), final.get_draws([index]).ravel()),
        )
        for index in order[:limit]
    ]
    panels.append(Panel("sd under q / final sd", partial(_draw_sd_ratios, labels, columns["sd ratio"])))
    return order, panels, table


def _compute_mean_and_sd(draws: Array) -> Array:
    return np.stack([draws.mean(axis=(0, 1)), draws.std(axis=(0, 1))])


def _compare_correlations(q: ElementDraws, final: ElementDraws, indices: Array) -> tuple[list[Panel], Table]:
    """Compare the correlations of all pairs among the elements `indices`."""
    q_draws, final_draws = np.concatenate(q.get_draws(indices)), np.concatenate(final.get_draws(indices))
    pairs = np.column_stack(np.triu_indices(len(indices), 1))
    q_correlations = _compute_correlations(q_draws, pairs)
    final_correlations = _compute_correlations(final_draws, pairs)
    order = argsort_descending(np.abs(final_correlations - q_correlations))[:MAX_TABLE_ROWS]
    pair_labels = [[final.get_label(index) for index in indices[pair]] for pair in pairs[order]]

    worst_pair, worst_labels = pairs[order[0]], pair_labels[0]
    panels = [
        Panel("Pairwise correlations", partial(_draw_correlations, q_correlations, final_correlations)),
        Panel(
            f"Worst pair: {' and '.join(worst_labels)}",
            partial(_draw_pair, worst_labels, q_draws[:, worst_pair], final_draws[:, worst_pair]),
        ),
    ]
    caption = "Largest errors in the correlations under q"
    if len(indices) < final.element_count:
        caption += f", among {len(indices)} elements that include the most changed"
    rows = [
        (" and ".join(labels), q_correlations[pair_index].round(2), final_correlations[pair_index].round(2))
        for labels, pair_index in zip(pair_labels, order, strict=True)
    ]
    return panels, Table(caption, ("pair", "under q", "final"), rows)


def _compute_correlations(draws: Array, pairs: Array) -> Array:
    """Return the correlation of each of `pairs`, of shape (pair, 2), of the columns of `draws`."""
    standardized = standardize_columns(draws)
    return (standardized.T @ standardized / len(draws))[pairs[:, 0], pairs[:, 1]]


def _select_bin_edges(samples: Sequence[Array]) -> Array:
    """Return histogram edges that all `samples` share."""
    lower, upper = compute_robust_limits(samples)
    is_integer = not np.any(np.hstack(samples) % 1)
    if lower == upper or (is_integer and upper - lower < CHANGES_SECTION.max_integer_bin_count):
        return np.arange(lower - 0.5, upper + 1)
    return np.linspace(lower, upper, CHANGES_SECTION.histogram_bin_count + 1)


def _draw_marginal(q_draws: Array, final_draws: Array, axes: Axes) -> None:
    samples = [draws[np.isfinite(draws)] for draws in (q_draws, final_draws)]
    edges = _select_bin_edges(samples)
    q_frequencies, final_frequencies = (np.histogram(sample, edges)[0] / len(sample) for sample in samples)
    axes.stairs(final_frequencies, edges, fill=True, color=FINAL_COLOUR, alpha=0.55, label="final")
    axes.stairs(q_frequencies, edges, color=FIT_COLOUR, lw=1.8, label="q")
    limit_axis(axes, "x", samples)
    axes.set_yticks([])
    axes.legend(loc="upper right")


def _draw_sd_ratios(labels: Sequence[str], sd_ratios: Array, axes: Axes) -> None:
    rows = np.arange(len(labels))
    axes.hlines(rows, 1, np.where(np.isfinite(sd_ratios), sd_ratios, 1), color=FIT_COLOUR)
    axes.plot(sd_ratios, rows, "o", color=FIT_COLOUR, ms=4)
    axes.axvline(1, color=FINAL_COLOUR, lw=1)
    axes.set_yticks(rows, map(format_axis_label, labels))
    x_limit = max(axes.get_xlim()[1], CHANGES_SECTION.min_ratio_axis_limit)
    axes.set(xlabel="sd ratio", xlim=(0, x_limit), ylim=(len(labels) - 0.5, -0.5))
    if x_limit > CHANGES_SECTION.max_linear_ratio:
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.get_major_locator().set_params(numticks=6)  # type: ignore[call-arg]


def _draw_correlations(q_correlations: Array, final_correlations: Array, axes: Axes) -> None:
    marker_size = 4 if len(final_correlations) < CHANGES_SECTION.max_large_markers else 1.5
    axes.plot([-1, 1], [-1, 1], "--", color=GUIDE_COLOUR, lw=1)
    axes.plot(final_correlations, q_correlations, "o", color=FIT_COLOUR, ms=marker_size)
    axes.set(xlabel="final", ylabel="under q")


def _draw_pair(labels: Sequence[str], q_draws: Array, final_draws: Array, axes: Axes) -> None:
    for draws, colour in ((final_draws, FINAL_COLOUR), (q_draws, FIT_COLOUR)):
        thinning = max(len(draws) // CHANGES_SECTION.scatter_point_count, 1)
        axes.plot(*draws[::thinning].T, ".", color=colour, ms=3, alpha=0.5, mew=0)
    for column, axis_name in enumerate("xy"):
        limit_axis(axes, axis_name, [q_draws[:, column], final_draws[:, column]])
    x_label, y_label = (format_axis_label(label, CHANGES_SECTION.max_axis_label_width) for label in labels)
    axes.set(xlabel=x_label, ylabel=y_label)
