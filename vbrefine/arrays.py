"""Array type aliases, and numerical helpers whose NumPy or SciPy versions are slow to import or to call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Rng = np.random.Generator

LOG_2PI = float(np.log(2 * np.pi))

# Below either count, one `np.logaddexp.reduce` call is faster than subtracting the maximum. Empirical.
MIN_SHIFTED_ARRAY_SIZE = 100
MIN_SHIFTED_AXIS_LENGTH = 3
# An infinite maximum is clipped to this magnitude, so that subtracting it cannot give NaN.
MAX_SHIFT = 1e300
# Inputs and outputs in one call of `apply_in_chunks`: 32 MB of float64.
MAX_CHUNK_VALUES = 2**22
FIRST_CHUNK_ROW_COUNT = 64  # before the size of the outputs is known


def log_sum_exp(values: Array, axis: int | None = None) -> Any:
    """Return `log(sum(exp(values), axis))` without overflow, as `scipy.special.logsumexp` does."""
    if values.size < MIN_SHIFTED_ARRAY_SIZE or (
        axis is not None and values.shape[axis] < MIN_SHIFTED_AXIS_LENGTH
    ):
        return np.logaddexp.reduce(values, axis=axis)
    shift = np.minimum(np.maximum(values.max(axis, keepdims=True), -MAX_SHIFT), MAX_SHIFT)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(values - shift).sum(axis)) + shift.squeeze(axis)


def compute_sorted_quantiles(sorted_values: Array, *levels: float) -> list[Any]:
    """Return the linearly interpolated quantile at each of `levels`, along the sorted last axis.

    Equivalent to `np.quantile`, whose overhead exceeds the cost of a small model's log density.
    """
    quantiles = []
    for level in levels:
        rank = level * (sorted_values.shape[-1] - 1)
        lower, upper, fraction = sorted_values[..., int(rank)], sorted_values[..., math.ceil(rank)], rank % 1
        quantiles.append(lower + fraction * (upper - lower) if fraction else lower)
    return quantiles


def normalize_log_weights(log_weights: Array, axis: int = -1) -> Array:
    """Return the softmax of `log_weights`: weights, not their logs, that sum to one along `axis`."""
    weights = np.exp(log_weights - log_weights.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def compute_log_ratios(log_p: Array, log_q: Array) -> Array:
    """Return the log importance ratios `log_p - log_q`, with -inf wherever either is not finite."""
    log_ratios = log_p - log_q
    return np.where(np.isfinite(log_ratios), log_ratios, -np.inf)


def compute_squared_norms(vectors: Array) -> Array:
    """Return the squared Euclidean norm along the last axis."""
    return np.einsum("...i,...i->...", vectors, vectors)


def split_into_slices(item_count: int, chunk_size: int) -> list[slice]:
    """Return consecutive slices that cover `range(item_count)`. A `chunk_size` below 1 is treated as 1."""
    chunk_size = max(chunk_size, 1)
    return [slice(start, start + chunk_size) for start in range(0, item_count, chunk_size)]


def apply_in_chunks(function: Callable[[Array], Sequence[Array]], rows: Array) -> list[Array]:
    """Return `function(rows)`, which must act on each row alone, with memory for little but the results."""
    first_results = function(rows[:FIRST_CHUNK_ROW_COUNT])
    if len(rows) <= FIRST_CHUNK_ROW_COUNT:
        return list(first_results)
    outputs = [np.empty((len(rows), *result.shape[1:]), result.dtype) for result in first_results]
    for output, result in zip(outputs, first_results, strict=True):
        output[:FIRST_CHUNK_ROW_COUNT] = result
    chunk_size = MAX_CHUNK_VALUES // sum(array[0].size for array in (rows, *outputs))
    for chunk in split_into_slices(len(rows) - FIRST_CHUNK_ROW_COUNT, chunk_size):
        for output, result in zip(outputs, function(rows[FIRST_CHUNK_ROW_COUNT:][chunk]), strict=True):
            output[FIRST_CHUNK_ROW_COUNT:][chunk] = result
    return outputs


def append_rows(array: Array, rows: Array, capacity: int) -> Array:
    """Return `array` followed by `rows`, as a view of a buffer with space for at least `capacity` rows.

    If `array` is the latest such view, its rows are not copied. Unused space takes no physical memory.
    """
    buffer, row_count = array.base, len(array) + len(rows)
    is_prefix = (
        isinstance(buffer, np.ndarray)
        and buffer[: len(array)].__array_interface__ == array.__array_interface__
    )
    if not (buffer is not None and is_prefix and len(buffer) >= row_count):
        buffer = np.empty((max(capacity, row_count), *rows.shape[1:]), rows.dtype)
        buffer[: len(array)] = array
    buffer[len(array) : row_count] = rows
    return buffer[:row_count]


def find_unique_pairs(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """Return the distinct pairs of two arrays of non-negative integers, and each pair's index among them.

    Equivalent to `np.unique` with an axis, which is ten times slower.
    """
    base = int(second.max(initial=0)) + 1
    keys, inverse = np.unique(first.astype(np.int64) * base + second, return_inverse=True)
    return keys // base, keys % base, inverse


def label_connected_components(edges: Array, node_count: int) -> Array:
    """Label the nodes of a graph with `edges` of shape (2, edge), by hooking and pointer jumping."""
    roots = np.arange(node_count)
    while (ends := roots[edges]).size and np.any(ends[0] != ends[1]):
        np.minimum.at(roots, ends.max(axis=0), ends.min(axis=0))
        while not np.array_equal(parents := roots[roots], roots):
            roots = parents
    return np.unique(roots, return_inverse=True)[1]
