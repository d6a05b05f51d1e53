"""Replaces a sum of squared residuals by a sum over the rows of their triangular factors.

A residual is a linear combination of data columns. Each column's coefficient is either global, as a slope is,
or constant within a cell of rows, as a group's effect is. With the columns of the second kind first, each
cell's factor has one row for each of them. Its other rows involve only global coefficients, and those of all
cells are merged into one factor.
"""

import logging
from collections import defaultdict
from functools import reduce
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from vbrefine.arrays import Array
from vbrefine_pymc.graph.reduction.distinct import CONFIG, Cells, find_cells
from vbrefine_pymc.graph.reduction.expansion import Expander, Monomial
from vbrefine_pymc.graph.reduction.rows import RowTracer, has_rows
from vbrefine_pymc.graph.reduction.triangular import compute_triangular_factors, enumerate_members

logger = logging.getLogger(__name__)


class _Columns(NamedTuple):
    """The data of some terms of a residual, and their coefficients, of shape (rows or 1, columns)."""

    weights: Array | None
    matrix: Array | None
    coefficients: Variable

    @property
    def width(self) -> int:
        return 1 if self.matrix is None else self.matrix.shape[1]


def reduce_square(tracer: RowTracer, monomial: Monomial) -> Variable | None:
    """Return the value of a monomial with a `square`, or None if the factors would not be much smaller."""
    if monomial.square is None:
        return None
    (residual, factor), row_count = monomial.square, tracer.row_count
    terms, weights = Expander(tracer).expand(residual), monomial.compute_weights(row_count)
    sign = -1 if weights.max() <= 0 else 1
    if (
        not terms
        or any(x.guards or x.is_check or x.mask is not None for x in terms)
        or weights.min() < 0 < sign
    ):
        return None
    columns = sorted(_collect_columns(terms), key=lambda column: not has_rows(column.coefficients))
    cell_columns = [column for column in columns if has_rows(column.coefficients)]
    variables = [*(column.coefficients for column in cell_columns), *([] if factor is None else [factor])]
    cells = find_cells(tracer, tracer.find_leaves(variables))
    cell_width, width = (sum(column.width for column in group) for group in (cell_columns, columns))
    # A factor that differs between cells keeps their rows from being merged.
    cell_row_count = cell_width if factor is None else width
    if cells is None or cells.size * cell_row_count + width > CONFIG.max_distinct_fraction * row_count:
        return None
    is_weighted = monomial.weights is not None or monomial.mask is not None
    cell_factors, merged_factor = _factorize(
        columns, np.sqrt(sign * weights) if is_weighted else None, cells, cell_row_count
    )
    if not (np.isfinite(cell_factors).all() and np.isfinite(merged_factor).all()):
        return None
    logger.debug("A sum of squares over %d rows has %d columns and %d cells", row_count, width, cells.size)

    # A cell whose rows are all masked is dropped, because its coefficients need not be finite.
    is_used = cell_factors.any(axis=(0, 2))
    rows, cell_factors = cells.representatives[is_used], cell_factors[:, is_used]
    add_data = tracer.graph.add_data
    variables = tracer.select_rows(variables, rows, lambda values, axis: add_data(values.take(rows, axis)))
    cell_coefficients = [
        x[:, j] for x, column in zip(variables, cell_columns, strict=False) for j in range(column.width)
    ]
    summands = [add_data(cell_factors[..., j].copy()) * x for j, x in enumerate(cell_coefficients)]
    total = np.float64(0)
    if cell_width < width:
        shared = pt.concatenate([column.coefficients[0] for column in columns[len(cell_columns) :]])
        if cell_row_count:
            shared_factors = add_data(cell_factors[..., cell_width:].reshape(-1, width - cell_width).copy())
            summands.append(shared_factors.dot(shared).reshape(cell_factors.shape[:2]))
        if len(merged_factor):
            total = pt.sqr(add_data(merged_factor).dot(shared)).sum()
    if summands:
        squares = pt.sqr(reduce(pt.add, summands))
        total = total + (squares if factor is None else squares * variables[-1]).sum()
    return monomial.scale(sign).apply_scalars(total)


def _collect_columns(terms: list[Monomial]) -> list[_Columns]:
    """Add the coefficients of the terms that have the same data."""
    groups = defaultdict[tuple[int, int], list[Monomial]](list)
    for term in terms:
        groups[id(term.weights), id(term.matrix)].append(term)

    def build_coefficients(term: Monomial) -> Variable:
        if term.atom is None:
            return term.apply_scalars(np.ones((1, 1)))
        if term.matrix is not None:
            return term.apply_scalars(term.atom)
        return term.apply_scalars(term.atom.sum(axis=tuple(range(1, term.atom.ndim)))[:, None])

    return [
        _Columns(group[0].weights, group[0].matrix, reduce(pt.add, map(build_coefficients, group)))
        for group in groups.values()
    ]


def _factorize(
    columns: list[_Columns], scales: Array | None, cells: Cells, cell_row_count: int
) -> tuple[Array, Array]:
    """Factorise the columns in each cell, after multiplying their rows by `scales`.

    Returns:
        The first `cell_row_count` rows of each factor, of shape (cell_row_count, cells, columns); and one
        factor of all their other rows, without its first `cell_row_count` columns, which are zero.
    """
    order = np.argsort(cells.indices, kind="stable") if cells.size > 1 else None
    ends = np.cumsum([column.width for column in columns])
    width = int(ends[-1])

    def read_rows(indices: Array) -> Array:
        rows, values = indices if order is None else order[indices], np.empty((len(indices), width))
        for (weights, matrix, _), start, end in zip(columns, [0, *ends[:-1]], ends, strict=True):
            values[:, start:end] = 1 if matrix is None else matrix[rows]
            if weights is not None:
                values[:, start:end] *= weights[rows, None]
        # Rows outside the mask may have any values.
        return values if scales is None else np.where(scales[rows, None] == 0, 0, values * scales[rows, None])

    row_counts = np.array([len(cells.indices)]) if order is None else np.bincount(cells.indices)
    factors, factor_counts = compute_triangular_factors(read_rows, row_counts, width)
    groups, positions = enumerate_members(factor_counts)
    is_kept, cell_factors = positions < cell_row_count, np.zeros((cell_row_count, cells.size, width))
    cell_factors[positions[is_kept], groups[is_kept]] = factors[is_kept]
    merged = factors[~is_kept, cell_row_count:]
    if len(merged):
        merged, _ = compute_triangular_factors(merged.__getitem__, np.array([len(merged)]), merged.shape[1])
    return cell_factors, merged
