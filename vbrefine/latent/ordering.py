"""Analyses a precision matrix's sparsity pattern once, so that each factorisation is a few LAPACK calls.

The variables are ordered in three groups. *Leaves* come in levels. Those of one level are not adjacent to one
another once the earlier levels are eliminated, so they are eliminated elementwise. The *band* is
what remains, in reverse Cuthill-McKee order. The *border* holds the few variables that are adjacent to many,
and is dense. The *tail* is the border and then the other extended columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from vbrefine.arrays import Array
from vbrefine.target.shared_pattern import SharedPattern


class OrderingConfig(NamedTuple):
    """The values are empirical."""

    max_leaf_degree: int = 128  # eliminating a leaf costs the square of its degree, without BLAS
    min_border_degree: int = 16
    border_degree_ratio: float = 3.0  # a border ends where the sorted degrees fall by this factor
    max_border_candidates: int = 3
    max_group_size: int = 8
    smoothing_count: int = 24
    max_unimproved_level_count: int = 2  # a bandwidth is noisy, so the search passes this many worse levels
    max_border_size: int = 1000
    multiply_adds_per_nanosecond: float = 8.0
    nanoseconds_per_entry: float = 2.5  # that is gathered, or written to memory
    level_nanoseconds: float = 1e4  # the overhead of a level, for each matrix of a batch
    solves_per_factorization: int = 6


ORDERING = OrderingConfig()


class Level(NamedTuple):
    """Leaves that are eliminated together, and the products of two entries in one's column."""

    leaves: slice  # of the positions
    later: slice  # the positions of the later levels and the band
    entries: slice  # of the values
    pattern: SharedPattern  # (leaf, later position)
    entry_counts: Array  # of each leaf
    updated_indices: Array  # in the values
    first_entries: Array
    products: SharedPattern  # (updated value, second entry), with the first entries as data


@dataclass(frozen=True, eq=False)
class Ordering:
    """Where each entry of the lower triangle is stored, in one vector of `value_count` values.

    That vector holds the leaves' diagonal, their entries in later rows, the band in LAPACK's lower
    format, and the tail's columns in full.

    Attributes:
        order: The variable at each position.
        leaf_pattern: Of shape (leaf, leaf or band), with the fill and with sorted indices.
        level_offsets: The position of each level's first leaf, and then that of the band.
        extra_count: The extended columns beyond the variables.
        max_group_size: Of the connected components without the border.
    """

    order: Array
    leaf_pattern: sparse.csr_array
    level_offsets: tuple[int, ...]
    bandwidth: int
    extra_count: int
    max_group_size: int

    @property
    def leaf_count(self) -> int:
        return self.leaf_pattern.shape[0]

    @property
    def band_size(self) -> int:
        return self.border_start - self.leaf_count

    @property
    def border_start(self) -> int:
        return self.leaf_pattern.shape[1]

    @cached_property
    def tail_shape(self) -> tuple[int, int]:
        size = len(self.order) + self.extra_count
        return size, size - self.border_start

    @cached_property
    def offsets(self) -> Array:
        """The end of each of the four parts of the values."""
        band_count = self.band_size * (self.bandwidth + 1)
        return np.cumsum([self.leaf_count, self.leaf_pattern.nnz, band_count, np.prod(self.tail_shape)])

    @property
    def value_count(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def positions(self) -> Array:
        """The position of each extended column."""
        return np.append(np.argsort(self.order), len(self.order) + np.arange(self.extra_count))

    @cached_property
    def cost_nanoseconds(self) -> float:
        """An estimate for one factorisation."""
        (size, tail_size), degrees = self.tail_shape, np.diff(self.leaf_pattern.indptr).astype(float)
        multiply_adds = float(self.band_size) * self.bandwidth * (self.bandwidth + 4 * tail_size)
        multiply_adds += (size - 5 * tail_size / 6) * tail_size**2
        entry_count = self.value_count + degrees @ degrees / 2
        return (
            multiply_adds / ORDERING.multiply_adds_per_nanosecond
            + entry_count * ORDERING.nanoseconds_per_entry
            + max(len(self.level_offsets) - 2, 0) * ORDERING.level_nanoseconds
        )

    @property
    def sampling_cost_nanoseconds(self) -> float:
        """An estimate for one factorisation and its solves, which take a nanosecond for each value."""
        solve_cost = self.value_count + (len(self.level_offsets) - 1) * ORDERING.level_nanoseconds
        return self.cost_nanoseconds + ORDERING.solves_per_factorization * solve_cost

    @property
    def is_block_diagonal(self) -> bool:
        """Whether all but a few variables form small groups that are not adjacent to one another."""
        return (
            len(self.order) - self.border_start <= ORDERING.min_border_degree
            and self.max_group_size <= ORDERING.max_group_size
        )

    @cached_property
    def levels(self) -> list[Level]:
        return [self._build_level(start, stop) for start, stop in pairwise(self.level_offsets)]

    def locate_entries(self, rows: Array, columns: Array) -> Array:
        """Return the index in the values of each entry, or -1 if its transpose is stored instead."""
        return self._locate_positions(self.positions[rows], self.positions[columns])

    def _locate_positions(self, rows: Array, columns: Array) -> Array:
        leaves, rows = self.leaf_pattern.tocoo(), rows.astype(np.int64)
        keys = leaves.row.astype(np.int64) * self.border_start + leaves.col
        return np.select(
            [rows > columns, columns >= self.border_start, rows >= self.leaf_count, rows == columns],
            [
                -1,
                self.offsets[2] + rows * self.tail_shape[1] + columns - self.border_start,
                self.offsets[1] + (rows - self.leaf_count) * (self.bandwidth + 1) + columns - rows,
                rows,
            ],
            self.offsets[0] + keys.searchsorted(rows * self.border_start + columns),
        )

    def _build_level(self, start: int, stop: int) -> Level:
        pattern = self.leaf_pattern[start:stop, stop:]
        entries, entry_counts = np.arange(pattern.nnz), np.diff(pattern.indptr)
        starts = pattern.indptr[:-1].repeat(entry_counts)
        counts = entries - starts + 1  # each entry is paired with those up to itself in its leaf
        second = entries.repeat(counts)
        first = (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
        targets = self._locate_positions(stop + pattern.indices[first], stop + pattern.indices[second])
        order = np.argsort(targets, stable=True)
        updated_indices, offsets = np.unique(targets[order], return_index=True)
        indices = second[order].astype(np.int32), np.append(offsets, len(order)).astype(np.int32)
        products = sparse.csr_array((np.ones(len(order)), *indices), (len(updated_indices), pattern.nnz))
        return Level(
            slice(start, stop),
            slice(stop, self.border_start),
            slice(*(self.leaf_count + self.leaf_pattern.indptr[[start, stop]]).tolist()),
            SharedPattern(pattern),
            entry_counts,
            updated_indices,
            first[order],
            SharedPattern(products),
        )


def order_densely(size: int, extra_count: int) -> Ordering:
    return Ordering(np.arange(size), sparse.csr_array((0, 0)), (0,), 0, extra_count, 0)


def order_sparsely(pattern: sparse.csr_array, extra_count: int) -> Ordering:
    """Return the cheapest of a few borders and depths. `pattern` is symmetric, with a diagonal."""
    degrees = np.diff(pattern.indptr)
    by_degree = np.argsort(-degrees, stable=True)
    top = degrees[by_degree[: ORDERING.max_border_size + 1]]
    ratios = top[:-1] / top[1:] * (top[:-1] >= ORDERING.min_border_degree)
    candidate_count = min(ORDERING.max_border_candidates, np.sum(ratios > ORDERING.border_degree_ratio))
    sizes = 1 + np.argsort(-ratios)[:candidate_count]
    if not len(sizes) or top[0] < len(degrees) / 4:  # otherwise no band is narrow without a border
        sizes = np.append(sizes, 0)
    orderings = (
        _select_depth(_generate_orderings(pattern, np.sort(by_degree[size:]), by_degree[:size], extra_count))
        for size in sizes
    )
    return min(orderings, key=lambda ordering: ordering.sampling_cost_nanoseconds)


def _select_depth(orderings: Iterator[Ordering]) -> Ordering:
    best = next(orderings)
    for ordering in orderings:
        if ordering.sampling_cost_nanoseconds < best.sampling_cost_nanoseconds:
            best = ordering
        elif len(ordering.level_offsets) > len(best.level_offsets) + ORDERING.max_unimproved_level_count:
            break
    return best


def _generate_orderings(
    pattern: sparse.csr_array, others: Array, border: Array, extra_count: int
) -> Iterator[Ordering]:
    """Yield the ordering with one level, and then with each further level that there is."""
    pattern = pattern[others][:, others]
    max_group_size = int(np.bincount(connected_components(pattern, directed=False)[1]).max())
    remaining, levels, rows = np.arange(len(others)), list[Array](), list[sparse.csr_array]()
    while len(remaining):
        is_leaf = select_independent_set(pattern, np.diff(pattern.indptr) <= ORDERING.max_leaf_degree)
        if levels and not is_leaf.any():
            return
        links = pattern[is_leaf][:, ~is_leaf]
        pattern = sparse.csr_array(pattern[~is_leaf][:, ~is_leaf] + links.T @ links, dtype=bool)
        levels.append(remaining[is_leaf])
        remaining = remaining[~is_leaf]
        arrays = np.ones(links.nnz), remaining[links.indices].astype(links.indptr.dtype), links.indptr
        rows.append(sparse.csr_array(arrays, (links.shape[0], len(others))))
        band_order, bandwidth = _reduce_bandwidth(pattern) if len(remaining) else (remaining, 0)
        order = np.concatenate([*levels, remaining[band_order]])
        yield Ordering(
            np.append(others[order], border),
            sparse.vstack(rows, "csr")[:, order].sorted_indices(),
            (0, *np.cumsum([len(level) for level in levels]).tolist()),
            bandwidth,
            extra_count,
            max_group_size,
        )


def _reduce_bandwidth(pattern: sparse.csr_array) -> tuple[Array, int]:
    """Return an order and its bandwidth. Reverse Cuthill-McKee is refined by neighbours' midranges."""
    order, starts, results = reverse_cuthill_mckee(pattern, symmetric_mode=True), pattern.indptr[:-1], []
    for _ in range(ORDERING.smoothing_count):
        positions = np.argsort(order)
        lowest, highest = (
            extreme.reduceat(positions[pattern.indices], starts) for extreme in (np.minimum, np.maximum)
        )
        results.append((order, int(np.max(highest - positions))))
        order = np.lexsort((positions, lowest + highest))
    return min(results, key=lambda result: result[1])


def select_independent_set(pattern: sparse.csr_array, is_candidate: Array) -> Array:
    """Return a mask of a maximal set of candidates of which no two are adjacent.

    Low degrees are preferred. `pattern` is symmetric, with a diagonal.
    """
    priorities = np.diff(pattern.indptr) + np.random.default_rng(0).random(len(is_candidate))
    is_selected, starts = np.zeros_like(is_candidate), pattern.indptr[:-1]
    while is_candidate.any():
        remaining = np.where(is_candidate, priorities, np.inf)
        is_selected |= is_candidate & (remaining == np.minimum.reduceat(remaining[pattern.indices], starts))
        is_candidate = is_candidate & ~np.logical_or.reduceat(is_selected[pattern.indices], starts)
    return is_selected


def colour_graph(pattern: sparse.csr_array, is_uncoloured: Array, max_colour_count: int) -> Array:
    """Return colours from 0. Adjacent vertices share none, unless it is the last of `max_colour_count`."""
    colours = np.zeros(len(is_uncoloured), int)
    for _ in range(max_colour_count - 1):
        if not (is_uncoloured := is_uncoloured & ~select_independent_set(pattern, is_uncoloured)).any():
            break
        colours += is_uncoloured
    return colours
