"""Finds the distinct rows of the data that a term reads."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from vbrefine.arrays import Array
from vbrefine_pymc.graph.reduction.rows import RowTracer, RowVariable


class DistinctConfig(NamedTuple):
    # Of the row count. With more distinct rows, the saving does not pay for a copy of the data.
    max_distinct_fraction: float = 0.5
    # Data are first tested on a sample in which that fraction implies at least this many equal pairs, on
    # average. If there are none, as in continuous data, the other rows are not read.
    expected_pair_count: int = 20


CONFIG = DistinctConfig()
MAX_CODE = 2**62


class Cells(NamedTuple):
    """A partition of the rows into cells, within which some data are constant."""

    indices: Array  # each row's cell
    representatives: Array  # a row of each cell

    @property
    def size(self) -> int:
        return len(self.representatives)


def find_cells(tracer: RowTracer, leaves: Iterable[RowVariable]) -> Cells | None:
    """Return the cells in which all `leaves` are constant, or None if they would be too many."""
    graph, row_count, arrays = tracer.graph, tracer.row_count, []
    for variable, axis in leaves:
        if graph.is_varying(variable):
            return None
        arrays.append(np.moveaxis(graph.get_value(variable), axis, 0))
    sample_size = math.isqrt(2 * CONFIG.expected_pair_count * row_count)
    if arrays and sample_size < row_count:
        sample = np.random.default_rng(0).choice(row_count, sample_size, replace=False)
        if partition_rows([array[sample] for array in arrays], sample_size).size == sample_size:
            return None
    cells = partition_rows(arrays, row_count)
    return cells if cells.size <= max(1, CONFIG.max_distinct_fraction * row_count) else None


def partition_rows(arrays: Sequence[Array], row_count: int) -> Cells:
    """Return the cells of rows that are bitwise equal in all `arrays`, in order of first appearance."""
    if not arrays:
        return Cells(np.broadcast_to(0, row_count), np.zeros(1, int))
    codes, code_count = np.zeros(row_count, np.int64), 1
    for array in arrays:
        for column in array.reshape(row_count, -1).T:
            column_codes, values = pd.factorize(np.ascontiguousarray(column).view(f"u{column.itemsize}"))
            if code_count * len(values) > MAX_CODE:
                codes, distinct_codes = pd.factorize(codes)
                code_count = len(distinct_codes)
            codes, code_count = codes * len(values) + column_codes, code_count * len(values)
    indices, distinct_codes = pd.factorize(codes)
    representatives = np.empty(len(distinct_codes), int)
    representatives[indices] = np.arange(row_count)
    return Cells(indices, representatives)
