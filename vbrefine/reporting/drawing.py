"""Rendering of panels with Matplotlib and arviz-plots: as a grid in one figure, or as separate PNG images."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib import pyplot, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine

from vbrefine.arrays import Array
from vbrefine.reporting.section import Panel
from vbrefine.results.datasets import SAMPLE_DIMS
from vbrefine.terminal import escape_controls


class RenderingConfig(NamedTuple):
    """Sizes, chosen by eye for legibility."""

    image_inches: tuple[float, float] = (3.6, 2.5)  # an image in the report; fits a phone screen
    image_dpi: int = 170  # about two pixels per CSS pixel
    image_padding: float = 0.4  # in font sizes
    subplot_inches: tuple[float, float] = (4.32, 3.25)  # larger than an image, for a title and default fonts
    max_column_count: int = 3
    max_title_width: int = 44  # characters per line
    max_title_lines: int = 2
    max_tick_label_width: int = 20  # characters
    label_suffix_width: int = 7  # characters kept at the end of a truncated label, where its index is


RENDERING = RenderingConfig()
REPORT_STYLE = {
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def render_figure(panels: Sequence[Panel]) -> Figure:
    """Draw `panels` on a grid in a new pyplot figure."""
    column_count = min(len(panels), RENDERING.max_column_count)
    row_count = math.ceil(len(panels) / RENDERING.max_column_count)
    width, height = RENDERING.subplot_inches
    figure = pyplot.figure(figsize=(width * column_count, height * row_count), layout="constrained")
    for index, panel in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        panel.draw(axes)
        title = textwrap.fill(panel.title, RENDERING.max_title_width, max_lines=RENDERING.max_title_lines)
        axes.set_title(_escape_mathtext(title), fontsize="medium")
    return figure


def render_data_url(panel: Panel) -> str:
    """Return `panel`, without its title, as a PNG data URL. Unlike SVG, its size is bounded."""
    with style.context(["default", REPORT_STYLE]), warnings.catch_warnings():
        # The report's tables repeat every name, in the browser's fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure(figsize=RENDERING.image_inches)
        panel.draw(figure.add_subplot())
        # After `figure.tight_layout`, `savefig` would draw the figure twice.
        TightLayoutEngine(pad=RENDERING.image_padding).execute(figure)
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=RENDERING.image_dpi)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def format_axis_label(text: str, max_width: int = RENDERING.max_tick_label_width) -> str:
    """Escape `text` for Matplotlib, and replace its middle by an ellipsis if it exceeds `max_width`."""
    if len(text) > max_width:
        suffix_width = RENDERING.label_suffix_width
        text = f"{text[: max_width - suffix_width - 1]}…{text[-suffix_width:]}"
    return _escape_mathtext(text)


def draw_traces(draws: Array, thinning: int, axes: Axes) -> None:
    """Draw a trace plot of every `thinning`-th of `draws`, of shape (chain, draw)."""
    visuals = {"trace": {"width": 0.6, "alpha": 0.8}, "title": False, "xlabel": False}
    dataset = _build_dataset(draws).isel(draw=slice(None, None, thinning))
    _draw_with_arviz("plot_trace", dataset, ("color", "overlay"), axes, visuals=visuals)


def draw_distributions(samples: Array, kind: str, line_style: Mapping[str, Any], axes: Axes) -> None:
    """Draw one curve of the given `kind`, "kde" or "ecdf", for each row of `samples`."""
    hidden_visuals = ("title", "credible_interval", "point_estimate", "point_estimate_text", "remove_axis")
    visuals = {"dist": dict(line_style), **dict.fromkeys(hidden_visuals, False)}
    options = {"kind": kind, "sample_dims": ["draw"], "visuals": visuals}
    _draw_with_arviz("plot_dist", _build_dataset(samples), ("overlay",), axes, **options)


def _escape_mathtext(text: str) -> str:
    """Escape control characters, and the dollar signs that Matplotlib would parse as mathtext."""
    return escape_controls(text).replace("$", r"\$")


def _build_dataset(draws: Array) -> xr.Dataset:
    coords = dict(zip(SAMPLE_DIMS, map(np.arange, draws.shape), strict=True))
    return xr.Dataset({"x": (SAMPLE_DIMS, draws)}, coords)


def _draw_with_arviz(
    function_name: str, dataset: xr.Dataset, chain_aesthetics: Sequence[str], axes: Axes, **options: Any
) -> None:
    """Call the arviz-plots function on existing `axes`, varying `chain_aesthetics` by chain."""
    import arviz_plots  # takes a second, and only the chains and the predictive checks need it

    canvas = xr.Dataset({"figure": np.array(axes.figure, object), "plot": np.array(axes, object)})
    aes = {name: ["chain"] for name in chain_aesthetics}
    collection = arviz_plots.PlotCollection(dataset, xr.DataTree(canvas), aes=aes, backend="matplotlib")
    plot = getattr(arviz_plots, function_name)
    plot(xr.DataTree.from_dict({"posterior": dataset}), plot_collection=collection, **options)
