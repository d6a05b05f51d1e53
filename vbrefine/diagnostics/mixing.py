"""MCMC convergence diagnostics, vectorised over thousands of quantities.

Rank-normalised split R-hat, bulk ESS and tail ESS follow Vehtari, Gelman, Simpson, Carpenter and Bürkner
(2021). The tests compare them with arviz-stats, which computes one quantity at a time.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, compute_sorted_quantiles, split_into_slices
from vbrefine.diagnostics.autocorrelation import MIN_VARIANCE, estimate_ess
from vbrefine.diagnostics.ranks import compute_binned_scores, compute_normal_scores
from vbrefine.diagnostics.screening import compute_mixing_scores, select_suspects
from vbrefine.target.layout import format_element_label
from vbrefine.threads import map_on_cores

MIN_DRAWS_PER_CHAIN = 4  # each half of a split chain needs two draws for a variance
MAX_RHAT = 1.01  # recommended by Vehtari et al. (2021)
MIN_ESS_PER_CHAIN = 100  # from the same paper, and the default of `az.diagnose`


class MixingConfig(NamedTuple):
    # The quantiles whose smaller ESS is the tail ESS, as in ArviZ: the ends of its 89% interval.
    tail_levels: tuple[float, float] = (0.055, 0.945)
    # Values per thread-pool task: 512 KiB of float64, so that the temporaries fit the cache. Empirical.
    max_chunk_values: int = 2**16
    # Quantities. With fewer, checking the suspects first would save little. Empirical.
    min_screened_count: int = 600
    # Avoids division by zero when a constant quantity is standardised.
    min_standard_deviation: float = 1e-300


MIXING = MixingConfig()


@dataclass(frozen=True)
class MixingSummary:
    """The minimum bulk or tail ESS and the maximum R-hat, with the label of the element for each."""

    ess: float
    ess_variable: str
    rhat: float
    rhat_variable: str


def summarize_mixing(
    draws: Mapping[str, Array],
    with_rhat: bool = True,
    min_ess: float | None = None,
    draw_indices: Array | None = None,
) -> MixingSummary:
    """Summarise variables of shape (chain, draw, ...).

    Args:
        with_rhat: If False, R-hat is reported as 1.
        min_ess: If given, the likeliest elements to fail are checked first. If one has a smaller ESS or an
            R-hat above `MAX_RHAT`, the summary covers only those. A passing summary covers every element.
        draw_indices: If given, of shape (chain, draw). The summary is of the draws at these indices into the
            concatenated chains, which are gathered a few elements at a time.
    """
    chunks = _split_into_chunks(draws.values())
    starts = np.cumsum([0, *(chunk.shape[-1] for chunk in chunks)])

    def map_chunks(function: Callable[[Array], Array], chunks: list[Array]) -> Array:
        def call_on_draws(chunk: Array) -> Array:
            return function(
                chunk if draw_indices is None else chunk.reshape(-1, chunk.shape[-1])[draw_indices]
            )

        return np.hstack(map_on_cores(call_on_draws, chunks))

    def summarize_elements(indices: Array) -> MixingSummary:
        by_chunk = zip(chunks, starts, np.split(indices, indices.searchsorted(starts[1:-1])), strict=False)
        selected = [
            chunk if len(columns) == chunk.shape[-1] else chunk[..., columns - start]
            for chunk, start, columns in by_chunk
            if len(columns)
        ]
        if len(indices) < MIXING.min_screened_count:
            selected = _split_into_chunks([np.concatenate(selected, axis=-1)])
        bulk_ess, tail_ess, rhat = map_chunks(partial(compute_ess_and_rhat, with_rhat=with_rhat), selected)
        ess = np.minimum(bulk_ess, tail_ess)
        return MixingSummary(
            ess=float(ess.min()),
            ess_variable=_get_element_label(draws, int(indices[ess.argmin()])),
            rhat=float(rhat.max()),
            rhat_variable=_get_element_label(draws, int(indices[rhat.argmax()])),
        )

    if starts[-1] < MIXING.min_screened_count:
        return summarize_elements(np.arange(starts[-1]))
    if min_ess is not None:
        summary = summarize_elements(select_suspects(map_chunks(compute_mixing_scores, chunks)))
        if summary.ess < min_ess or summary.rhat > MAX_RHAT:
            return summary
    # Binned ranks give nearly the same values without sorting indices. The worst are then computed exactly.
    estimates = map_chunks(partial(compute_ess_and_rhat, with_rhat=with_rhat, is_binned=True), chunks)
    suspects = select_suspects(estimates * [[-1], [-1], [1]])
    return summarize_elements(np.union1d(suspects, np.flatnonzero(np.isnan(estimates[0]))))


def compute_ess_and_rhat(draws: Array, with_rhat: bool = True, is_binned: bool = False) -> Array:
    """Compute the diagnostics of `draws`, of shape (chain, draw, quantity).

    With `is_binned`, the values in one narrow bin share a rank. The diagnostics are then NaN for a quantity
    that the bins do not resolve.

    Returns:
        An array of shape (3, quantity): bulk ESS, tail ESS, and R-hat, which is 1 if `with_rhat` is False.
    """
    quantity_count = draws.shape[-1]
    series = np.ascontiguousarray(np.moveaxis(draws, -1, 0), dtype=float)
    split_series = _split_chains(series)
    median, lower, upper = (
        quantile[:, None, None]
        for quantile in compute_sorted_quantiles(
            np.sort(series.reshape(quantity_count, -1)), 0.5, *MIXING.tail_levels
        )
    )
    is_resolved = np.ones(quantity_count, bool)
    if is_binned:
        scores, folded_scores, is_resolved = compute_binned_scores(split_series - median, upper - lower)
    else:
        scores = compute_normal_scores(split_series)
        folded_scores = compute_normal_scores(np.abs(split_series - median)) if with_rhat else scores
    stacked_series = np.concatenate([scores, split_series <= lower, split_series <= upper])
    bulk_ess, lower_ess, upper_ess = estimate_ess(stacked_series).reshape(3, -1)
    rhat = np.ones(quantity_count)
    if with_rhat:
        rhat = np.maximum(_compute_rhat(scores), _compute_rhat(folded_scores))
    return np.where(is_resolved, [bulk_ess, np.minimum(lower_ess, upper_ess), rhat], np.nan)


def compute_mean_ess(draws: Array) -> Array:
    """Return the ESS of the mean of each quantity, for `draws` of shape (chain, draw, quantity)."""
    series = np.moveaxis(draws, -1, 0).astype(float)
    series -= series.mean(axis=(1, 2), keepdims=True)
    scales = np.maximum(series.std(axis=(1, 2), keepdims=True), MIXING.min_standard_deviation)
    return estimate_ess(_split_chains(series / scales))


def compute_bfmi(energy: Array) -> float:
    """Return the energy Bayesian fraction of missing information, E-BFMI (Betancourt 2016).

    `energy` has shape (chain, draw). The result is the minimum of the chains' values, as ArviZ defines them.
    """
    return float(np.min(np.mean(np.diff(energy) ** 2, axis=1) / energy.var(axis=1, ddof=1)))


def _split_into_chunks(draws: Iterable[Array]) -> list[Array]:
    """Return the elements of all variables, in order, as arrays of shape (chain, draw, quantity)."""
    variables = [values.reshape(*values.shape[:2], -1) for values in draws if values.size]
    chunk_width = max(MIXING.max_chunk_values // math.prod(variables[0].shape[:2]), 1)
    if sum(values.shape[-1] for values in variables) <= chunk_width:
        return [np.concatenate(variables, axis=-1)]
    return [
        values[..., columns]
        for values in variables
        for columns in split_into_slices(values.shape[-1], chunk_width)
    ]


def _get_element_label(draws: Mapping[str, Array], index: int) -> str:
    """Return the label of element `index` of the concatenated variables."""
    for name, values in draws.items():
        if index < values[0, 0].size:
            return format_element_label(name, values.shape[2:], index)
        index -= values[0, 0].size
    raise IndexError(index)


def _split_chains(series: Array) -> Array:
    """Split every chain of `series`, of shape (quantity, chain, draw), into two of half the length."""
    half_length = series.shape[-1] // 2
    if not series.shape[-1] % 2:  # no diagnostic depends on the order of the chains, so a view serves
        return series.reshape(len(series), -1, half_length)
    return np.concatenate([series[..., :half_length], series[..., -half_length:]], axis=1)


def _compute_rhat(series: Array) -> Array:
    """Return the potential scale reduction factors of `series`, of shape (quantity, chain, draw)."""
    draw_count = series.shape[-1]
    within_variance = series.var(-1, ddof=1).mean(-1)
    between_variance = series.mean(-1).var(-1, ddof=1)
    return np.sqrt(
        (draw_count - 1) / draw_count + between_variance / np.maximum(within_variance, MIN_VARIANCE)
    )
