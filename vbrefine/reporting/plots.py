"""The report's plots, as Matplotlib figures. Each raises ValueError if its data are missing."""

from numbers import Integral

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from vbrefine.arrays import Rng
from vbrefine.inference.matching_target import create_matching_target
from vbrefine.reporting.chains import build_chains_section
from vbrefine.reporting.changes import build_changes_section
from vbrefine.reporting.drawing import render_figure
from vbrefine.reporting.elements import VariableNames
from vbrefine.reporting.fit_traces import build_fit_section
from vbrefine.reporting.predictive import build_predictive_section
from vbrefine.reporting.weights import build_weights_section
from vbrefine.validation import require_positive


@np.errstate(all="ignore")
def plot_paths(tree: xr.DataTree, var_names: VariableNames = None, limit: int = 5) -> Figure:
    """Plot optimisation traces: the ELBO, and the `limit` parameters that differ most between starts."""
    require_positive(Integral, limit=limit)
    return render_figure(build_fit_section(tree, var_names, limit).panels)


@np.errstate(all="ignore")
def plot_weights(tree: xr.DataTree) -> Figure:
    """Plot the importance weights: their tail with its Pareto fit, histogram and cumulative sum."""
    return render_figure(build_weights_section(tree).panels)


@np.errstate(all="ignore")
def plot_changes(tree: xr.DataTree, var_names: VariableNames = None, limit: int = 6) -> Figure:
    """Compare q with the final posterior: the `limit` most changed marginals, sd ratios and correlations."""
    require_positive(Integral, limit=limit)
    return render_figure(build_changes_section(tree, var_names, limit).panels)


@np.errstate(all="ignore")
def plot_chains(tree: xr.DataTree, var_names: VariableNames = None, limit: int = 3) -> Figure:
    """Plot traces and ranks of the `limit` worst-mixing elements, and HMC's energy or SMC's tempering."""
    require_positive(Integral, limit=limit)
    return render_figure(build_chains_section(tree, var_names, limit).panels)


@np.errstate(all="ignore")
def plot_predictive(
    tree: xr.DataTree,
    model: object,
    var_names: VariableNames = None,
    limit: int = 4,
    random_seed: int | Rng | None = 0,
) -> Figure:
    """Plot up to `limit` observed variables with their replicates under q and under the final posterior."""
    require_positive(Integral, limit=limit)
    target, rng = create_matching_target(tree, model), np.random.default_rng(random_seed)
    return render_figure(build_predictive_section(tree, target, rng, var_names, limit).panels)
