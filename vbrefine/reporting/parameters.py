"""The report's first section: a table and interval plots of the posterior's elements."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from vbrefine.arrays import Array
from vbrefine.reporting.drawing import format_axis_label
from vbrefine.reporting.elements import ElementDraws, VariableNames
from vbrefine.reporting.section import FINAL_COLOUR, Panel, Section, SectionUnavailableError, Table
from vbrefine.storage.root_attrs import read_root_attrs


class ParametersSectionConfig(NamedTuple):
    # The ends of ArviZ's default 89% interval, the quartiles and the median.
    levels: tuple[float, ...] = (0.055, 0.25, 0.5, 0.75, 0.945)

    # Chosen by eye for legibility.
    max_element_count: int = 30
    max_panel_rows: int = 12
    max_panel_count: int = 6
    max_linear_range: float = 100.0  # the axis range over the median interquartile range
    tick_count: int = 5  # on a logarithmic axis


PARAMETERS_SECTION = ParametersSectionConfig()


def build_parameters_section(tree: xr.DataTree, var_names: VariableNames = None) -> Section:
    """Summarise the first elements of each variable, so that a large one does not displace the others."""
    config, elements = PARAMETERS_SECTION, ElementDraws(tree.children["posterior"], var_names)
    if not elements.element_count:
        raise SectionUnavailableError("The posterior has no numeric draws.")
    indices = np.sort(elements.select_round_robin(config.max_element_count))
    draws, labels = np.concatenate(elements.get_draws(indices)), [*map(elements.get_label, indices)]
    quantiles = np.quantile(draws, config.levels, axis=0, method="nearest").T
    caption = "Posterior summary"
    if len(indices) < elements.element_count:
        caption += f": {len(indices)} of {elements.element_count:,} elements. Select others with var_names="
    table = Table(
        caption,
        ("element", "mean", "sd", f"{config.levels[0]:.1%}", "median", f"{config.levels[-1]:.1%}"),
        list(zip(labels, draws.mean(axis=0), draws.std(axis=0), *quantiles[:, ::2].T, strict=True)),
    )

    rows_by_variable: dict[str | None, list[int]] = {}
    for row, name in enumerate(map(elements.get_variable_name, indices)):
        is_scalar = elements.variables[name].size == elements.total_draw_count
        rows_by_variable.setdefault(None if is_scalar else name, []).append(row)
    panels = [
        Panel(name or "Scalars", partial(_draw_intervals, [labels[row] for row in rows], quantiles[rows]))
        for name, all_rows in rows_by_variable.items()
        for start in range(0, len(all_rows), config.max_panel_rows)
        for rows in [all_rows[start : start + config.max_panel_rows]]
    ]
    text = "Each point is a median. The thick line is the central 50% interval, and the thin line the 89%."
    if read_root_attrs(tree)["verdict"] != "trusted":
        text = f"These draws are not trusted, so the values may be far from the posterior's. {text}"
    return Section(text, panels[: config.max_panel_count], [table])


def _draw_intervals(labels: Sequence[str], quantiles: Array, axes: Axes) -> None:
    """`quantiles` has shape (element, level). An element with a non-finite one is left blank."""
    rows = np.flatnonzero(np.isfinite(quantiles).all(axis=1))
    lower, first_quartile, median, third_quartile, upper = quantiles[rows].T
    if len(rows):
        _select_scale(quantiles[rows], axes)
    axes.hlines(rows, lower, upper, color=FINAL_COLOUR, lw=1)
    axes.hlines(rows, first_quartile, third_quartile, color=FINAL_COLOUR, lw=3.5)
    axes.plot(median, rows, "o", color=FINAL_COLOUR, mfc="white", ms=4)
    axes.set_yticks(range(len(labels)), map(format_axis_label, labels))
    axes.set_ylim(len(labels) - 0.5, -0.5)


def _select_scale(quantiles: Array, axes: Axes) -> None:
    """Use a logarithmic axis where a long tail, or a large element, would shrink the rest to points."""
    config, widths = PARAMETERS_SECTION, quantiles[:, 3] - quantiles[:, 1]
    if not widths.any():
        return
    typical_width = np.quantile(widths[widths > 0], 0.5, method="lower")
    if quantiles.min() > 0 and quantiles.max() > config.max_linear_range * quantiles.min():
        axes.set_xscale("log")
    elif quantiles.min() <= 0 and np.ptp(quantiles) > config.max_linear_range * typical_width:
        axes.set_xscale("symlog", linthresh=10 ** np.ceil(np.log10(typical_width)))
    else:
        return
    axes.xaxis.get_major_locator().set_params(numticks=config.tick_count)  # type: ignore[call-arg]
    axes.set_xlabel("logarithmic scale")
