"""The report's section on importance weights: the Pareto tail fit, a histogram and the cumulative weight."""

from functools import partial

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from vbrefine.arrays import Array
from vbrefine.diagnostics.pareto import get_k_threshold, get_tail_length
from vbrefine.reporting.section import (
    FINAL_COLOUR,
    FIT_COLOUR,
    GUIDE_COLOUR,
    Panel,
    Section,
    SectionUnavailableError,
)
from vbrefine.reporting.stages import find_latest_stage, has_statistic
from vbrefine.results.datasets import read_checks
from vbrefine.results.stages import find_source_stage, get_ordered_stages

# log10 of weight / mean weight. Smaller weights are negligible, and are counted in the histogram's first bin.
MIN_LOG10_WEIGHT = -4
HISTOGRAM_EDGE_COUNT = 50  # chosen by eye
HISTOGRAM_PADDING = 0.05  # in log10 units; gives the bins a positive width when all weights are equal


def build_weights_section(tree: xr.DataTree) -> Section:
    """Describe the importance weights of the latest stage that has them."""
    stage = find_latest_stage(
        tree, lambda stage: has_statistic(stage, "log_weight"), "No stage of this run weighted its draws."
    )
    sample_stats = stage["sample_stats"]
    log_ratios = np.ravel(sample_stats["log_p"] - sample_stats["log_q"])
    log_weights = np.ravel(sample_stats["log_weight"])
    draw_count, is_finite = len(log_ratios), np.isfinite(log_ratios + log_weights)
    if not is_finite.any():
        raise SectionUnavailableError(
            "The log density is -inf at every draw from q, so all weights are zero."
        )
    # Smoothing changes only the tail, so the smallest weight gives the normalising constant.
    min_index = np.flatnonzero(is_finite)[log_ratios[is_finite].argmin()]
    raw_log_weights = np.where(
        is_finite, log_ratios + log_weights[min_index] - log_ratios[min_index], -np.inf
    )

    k, efficiency = stage.attrs["pareto_k"], stage.attrs["ess"] / draw_count
    panels = [
        Panel(f"The tail: Pareto k = {k:.2f}", partial(_draw_tail, raw_log_weights, log_weights)),
        Panel("All weights", partial(_draw_histogram, log_weights[is_finite], draw_count)),
        Panel(f"Cumulative weight: ESS / draws = {efficiency:.1%}", partial(_draw_cumulative, log_weights)),
    ]
    return Section(_describe_weights(tree, stage, draw_count), panels)


def _describe_weights(tree: xr.DataTree, stage: xr.DataTree, draw_count: int) -> str:
    k, ess = stage.attrs["pareto_k"], stage.attrs["ess"]
    thresholds = {check.name: check.threshold for check in read_checks(stage.children["checks"])}
    k_threshold = thresholds.get("pareto_k", get_k_threshold(draw_count))
    text = (
        f"The {stage.name} stage weighted {draw_count:,} draws, with an effective sample size of {ess:,.0f}. "
        f"Pareto k is {k:.2f}, and its threshold is {k_threshold:.2f}. The larger k is, the more a few draws "
        "dominate every estimate. It cannot detect a mode that q does not cover."
    )
    if k == -np.inf:
        text += " A k of -inf means that the largest weights are equal or bounded."
    if stage.name != find_source_stage(get_ordered_stages(tree)).name:
        text += " The final posterior does not use these weights."
    return text


def _convert_to_log10_ratio(log_weights: Array, draw_count: int) -> Array:
    """Return log10(weight / mean weight), where the weights of all `draw_count` draws sum to one."""
    return (log_weights + np.log(draw_count)) / np.log(10)


def _draw_tail(raw_log_weights: Array, smoothed_log_weights: Array, axes: Axes) -> None:
    draw_count = len(raw_log_weights)
    raw_tail, smoothed_tail = (
        _convert_to_log10_ratio(np.sort(log_weights)[::-1][: get_tail_length(draw_count)], draw_count)
        for log_weights in (raw_log_weights, smoothed_log_weights)
    )
    ranks = np.arange(1, len(raw_tail) + 1)
    axes.semilogx(ranks, raw_tail, ".", color=FIT_COLOUR, label="raw")
    axes.semilogx(ranks, smoothed_tail, color=FINAL_COLOUR, label="Pareto fit")
    axes.set(xlabel="rank, from the largest", ylabel="log10 of weight / mean")
    axes.legend(loc="upper right")


def _draw_histogram(log_weights: Array, draw_count: int, axes: Axes) -> None:
    log10_ratios = np.maximum(_convert_to_log10_ratio(log_weights, draw_count), MIN_LOG10_WEIGHT)
    lower, upper = log10_ratios.min() - HISTOGRAM_PADDING, log10_ratios.max() + HISTOGRAM_PADDING
    edges = np.linspace(lower, upper, HISTOGRAM_EDGE_COUNT)
    axes.stairs(np.histogram(log10_ratios, edges)[0], edges, fill=True, color=FINAL_COLOUR)
    axes.set(xlabel="log10 of weight / mean", ylabel="draws")


def _draw_cumulative(log_weights: Array, axes: Axes) -> None:
    cumulative_weights = np.cumsum([0, *np.sort(np.exp(log_weights))[::-1]])
    draw_fractions = np.linspace(0, 1, len(cumulative_weights))
    axes.plot([0, 1], [0, 1], "--", color=GUIDE_COLOUR, lw=1, label="equal weights")
    axes.plot(draw_fractions, cumulative_weights / cumulative_weights[-1], color=FINAL_COLOUR)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="fraction of draws, largest weights first", ylabel="fraction of total weight")
    axes.legend(loc="lower right")
