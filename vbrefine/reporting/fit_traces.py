"""The report's section on the fit: optimisation traces of the ELBO and the parameters, for every start.

The traces are read from the fit stage's "paths" group.
"""

from functools import partial

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from vbrefine.arrays import Array
from vbrefine.reporting.elements import VariableNames, argsort_descending, select_variables
from vbrefine.reporting.section import FIT_COLOUR, GUIDE_COLOUR, Panel, Section, SectionUnavailableError
from vbrefine.results.stages import find_latest_fit, get_ordered_stages


def build_fit_section(tree: xr.DataTree, var_names: VariableNames = None, limit: int = 5) -> Section:
    """Plot the ELBO, and the `limit` parameters whose final values differ most between starts."""
    fit = find_latest_fit(get_ordered_stages(tree))
    traces = fit.children.get("paths")
    if traces is None or not np.isfinite(np.asarray(traces["elbo"])).any():
        raise SectionUnavailableError("The fit took no steps, so it has no optimisation traces.")
    steps, elbo, means = (np.asarray(traces[name]) for name in ("step", "elbo", "mean"))
    labels = np.asarray(traces["parameter"]).tolist()
    variable_names = [label.rpartition("[")[0] if label.endswith("]") else label for label in labels]
    selected_names = select_variables(dict.fromkeys(variable_names), var_names)
    order = argsort_descending(_compute_between_start_sds(elbo, means))
    plotted_indices = [index for index in order if variable_names[index] in selected_names][:limit]

    text = (
        f"Starts: {len(elbo)}. Modes retained: {fit.attrs['modes']}. The first start, in orange, is the main "
        "fit. The others are less accurate fits from dispersed points, which search for secondary modes, so "
        "their final ELBOs may be lower. Early ELBO estimates use few draws, and can be too high. Parameters "
        "are unconstrained, and are ordered by how much their final values differ between starts."
    )
    parameter_panels = [
        Panel(labels[index], partial(_draw_traces, steps, means[..., index], "centre of q"))
        for index in plotted_indices
    ]
    return Section(text, [Panel("ELBO", partial(_draw_elbo, steps, elbo)), *parameter_panels])


def _compute_between_start_sds(elbo: Array, means: Array) -> Array:
    """Return the standard deviation, over starts, of each parameter's final value.

    `elbo` has shape (start, step) and `means` (start, step, parameter). Short traces are padded with NaN.
    """
    last_steps = np.maximum((~np.isnan(elbo)).sum(axis=1) - 1, 0)
    final_means = np.ma.masked_invalid(means[np.arange(len(means)), last_steps])
    return final_means.std(axis=0).filled(np.nan)


def _draw_elbo(steps: Array, elbo: Array, axes: Axes) -> None:
    # An initial ELBO can be millions of nats too low, yet differences of one nat must remain visible.
    axes.set_yscale("symlog", linthresh=1)
    final_elbo = next(trace[np.isfinite(trace)][-1] for trace in elbo if np.isfinite(trace).any())
    _draw_traces(steps, elbo - final_elbo, "ELBO minus the fit's final ELBO", axes)
    axes.yaxis.get_major_locator().set_params(numticks=6)  # type: ignore[call-arg]


def _draw_traces(steps: Array, traces: Array, y_label: str, axes: Axes) -> None:
    """Draw one line per start, with a marker at its last finite value. The first start is highlighted."""
    for start_index, trace in enumerate(traces):
        colour, width = (GUIDE_COLOUR, 0.7) if start_index else (FIT_COLOUR, 2)
        last_step = np.flatnonzero(np.isfinite(trace))[-1:].tolist()
        axes.plot(
            steps, trace, color=colour, lw=width, marker="o", ms=3, markevery=last_step, zorder=2 + width
        )
    axes.xaxis.set_major_locator(MaxNLocator(nbins=5, integer=True))
    axes.set(xlabel="step", ylabel=y_label)
