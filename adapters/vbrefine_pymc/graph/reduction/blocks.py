"""Groups monomials by the rows on which they must be computed, and builds the sum of each such block."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from vbrefine.arrays import Array
from vbrefine_pymc.graph.reduction.distinct import Cells, find_cells, partition_rows
from vbrefine_pymc.graph.reduction.expansion import Monomial
from vbrefine_pymc.graph.reduction.rows import RowTracer, RowVariable
from vbrefine_pymc.graph.reduction.tiles import build_tiled_sum, gather_tiles

logger = logging.getLogger(__name__)


class BlockConfig(NamedTuple):
    """The values are empirical."""

    # A term that reads a subset of a block's data joins it, and so shares its subexpressions, unless its own
    # distinct rows are fewer by this factor.
    min_separation_gain: float = 4
    # A block is split by its masks only if that divides its cost by this factor and saves this much per
    # point, and into at most so many cases, because each case has a copy of the graph.
    min_split_gain: float = 1.25
    min_split_saving_ns: float = 1e4
    max_case_count: int = 4
    # With 8 to 32 points, the intermediate arrays of a tile with so many rows fit the L2 cache.
    max_tile_row_count: int = 1024
    # So must the tile's data, which limits its elements, down to the rows that amortise a step's overhead.
    max_tile_size: int = 2**14
    min_tile_row_count: int = 256
    # Each tile adds a gradient for every shared element, so it needs this many rows for each of them.
    min_rows_per_shared_element: int = 4
    min_tile_count: int = 8


CONFIG = BlockConfig()


class _Term(NamedTuple):
    """A monomial, with its weights and mask on the rows of a block. None is all ones, or all rows."""

    monomial: Monomial
    weights: Array | None
    mask: Array | None


class _Block(NamedTuple):
    rows: Array  # indices into the rows of the data
    terms: list[_Term]

    def select(self, is_selected: Array) -> _Block:
        """Return the block of some rows, without the terms that are masked in all of them."""
        terms = []
        for monomial, weights, mask in self.terms:
            mask = None if mask is None or mask[is_selected].all() else mask[is_selected]
            if mask is None or mask.any():
                terms.append(_Term(monomial, None if weights is None else weights[is_selected], mask))
        return _Block(self.rows[is_selected], terms)

    def get_atoms(self) -> list[Variable]:
        return [term.monomial.atom for term in self.terms]


def build_block_sums(tracer: RowTracer, monomials: Sequence[Monomial]) -> Iterator[Variable]:
    """Yield scalars whose total is that of `monomials`, each of which has an atom."""
    for cells, members in _group_monomials(tracer, monomials):
        rows = np.arange(tracer.row_count) if cells is None else cells.representatives
        block = _Block(rows, [_aggregate_weights(monomial, cells) for monomial in members])
        for case in _split_block(tracer, block):
            yield _build_sum(tracer, case)


def _group_monomials(
    tracer: RowTracer, monomials: Sequence[Monomial]
) -> list[tuple[Cells | None, list[Monomial]]]:
    """Return groups of monomials with the cells in which they are constant, or None for all rows."""
    by_leaves: dict[frozenset[RowVariable], tuple[Cells | None, list[Monomial]]] = {}
    for monomial in monomials:
        leaves = tracer.find_leaves([monomial.atom])
        if frozenset(leaves) not in by_leaves:
            by_leaves[frozenset(leaves)] = find_cells(tracer, leaves), []
        by_leaves[frozenset(leaves)][1].append(monomial)

    def count_rows(cells: Cells | None) -> int:
        return tracer.row_count if cells is None else cells.size

    groups: dict[frozenset[RowVariable], tuple[Cells | None, list[Monomial]]] = {}
    for key in sorted(by_leaves, key=lambda key: (-count_rows(by_leaves[key][0]), -len(key))):
        cells, members = by_leaves[key]
        for other_key, (other_cells, other_members) in groups.items():
            is_close = CONFIG.min_separation_gain * count_rows(cells) > count_rows(other_cells)
            if cells is None or (key and key <= other_key and is_close):
                other_members += members
                break
        else:
            groups[key] = cells, members
    return list(groups.values())


def _aggregate_weights(monomial: Monomial, cells: Cells | None) -> _Term:
    """Return the term whose weights include the monomial's matrix, and are summed within each cell."""
    weights, mask, matrix = monomial.weights, monomial.mask, monomial.matrix
    if cells is None:
        if matrix is not None:
            weights = matrix if weights is None else weights[:, None] * matrix
        if weights is not None and mask is not None:
            weights = np.where(mask, weights.T, 0.0).T  # outside the mask, they need not be finite
        return _Term(monomial, weights, mask)
    row_count, rows = len(cells.indices), slice(None) if mask is None else mask
    indices, weights = cells.indices[rows], monomial.compute_weights(row_count)[rows]
    if matrix is None:
        weights = np.bincount(indices, weights, cells.size)
    else:
        weights = np.column_stack([np.bincount(indices, weights * x[rows], cells.size) for x in matrix.T])
    is_occupied = np.bincount(indices, minlength=cells.size) > 0
    return _Term(monomial, weights, None if is_occupied.all() else is_occupied)


def _split_block(tracer: RowTracer, block: _Block) -> list[_Block]:
    """Split the rows by their masks, if computing only each case's own terms is much cheaper."""
    masks = [term.mask for term in block.terms if term.mask is not None]
    cases = partition_rows(masks, len(block.rows))
    if not 1 < cases.size <= CONFIG.max_case_count:
        return [block]
    case_blocks = [
        case for index in range(cases.size) if (case := block.select(cases.indices == index)).terms
    ]
    unsplit_cost, *case_costs = (
        len(x.rows) * tracer.estimate_cost_ns(x.get_atoms()) for x in (block, *case_blocks)
    )
    max_cost = min(unsplit_cost / CONFIG.min_split_gain, unsplit_cost - CONFIG.min_split_saving_ns)
    return case_blocks if sum(case_costs) <= max_cost else [block]


def _build_sum(tracer: RowTracer, block: _Block) -> Variable:
    graph, row_count = tracer.graph, len(block.rows)
    tile_count = _count_tiles(tracer, block)
    logger.debug(
        "%d terms are computed on %d of %d rows, in %d tiles",
        len(block.terms),
        row_count,
        tracer.row_count,
        tile_count,
    )
    if tile_count > 1:
        return _build_sum_of_tiles(tracer, block, tile_count)
    rows = None if row_count == tracer.row_count else block.rows
    atoms = tracer.select_rows(
        block.get_atoms(), rows, lambda x, axis: graph.add_data(x if rows is None else x.take(rows, axis))
    )
    return _sum_terms(block.terms, atoms, graph.add_data)


def _count_tiles(tracer: RowTracer, block: _Block) -> int:
    graph, atoms = tracer.graph, block.get_atoms()
    leaves = [variable for variable, _ in tracer.find_leaves(atoms)]
    min_row_count = CONFIG.min_tile_count * CONFIG.max_tile_row_count
    if len(block.rows) < min_row_count or any(map(graph.is_varying, leaves)):
        return 1
    row_size = sum(graph.get_value(x).size for x in leaves) // tracer.row_count
    shared_size = sum(math.prod(graph.get_shape(x)) for x in tracer.find_shared_operands(atoms))
    tile_row_count = max(
        min(
            CONFIG.max_tile_row_count,
            max(CONFIG.min_tile_row_count, CONFIG.max_tile_size // max(row_size, 1)),
        ),
        CONFIG.min_rows_per_shared_element * shared_size,
    )
    tile_count = -(-len(block.rows) // tile_row_count)
    return tile_count if tile_count >= CONFIG.min_tile_count else 1


def _build_sum_of_tiles(tracer: RowTracer, block: _Block, tile_count: int) -> Variable:
    """The last tile is padded with copies of the first row, whose weights are zero."""
    graph, row_count = tracer.graph, len(block.rows)
    indices = np.arange(-(-row_count // tile_count) * tile_count).reshape(tile_count, -1)
    is_real = indices < row_count
    indices[~is_real] = 0
    tiles, rows = {}, block.rows[indices]

    def add_tiles(values: Array) -> Variable:
        tile = pt.tensor(dtype=values.dtype.name, shape=values.shape[1:])
        tiles[tile] = graph.add_data(values)
        return tile

    def gather_weights(weights: Array) -> Array:
        gathered = gather_tiles(weights, indices, axis=0)
        gathered[~is_real] = 0
        return gathered

    ones = gather_weights(np.ones(row_count))
    terms = [
        _Term(
            monomial,
            ones if weights is None else gather_weights(weights),
            None if mask is None else gather_tiles(mask, indices, axis=0),
        )
        for monomial, weights, mask in block.terms
    ]
    atoms = tracer.select_rows(
        block.get_atoms(), None, lambda x, axis: add_tiles(gather_tiles(x, rows, axis))
    )
    return build_tiled_sum(_sum_terms(terms, atoms, add_tiles), tiles, graph.is_varying)


def _sum_terms(
    terms: Sequence[_Term], atoms: Sequence[Variable], add_data: Callable[[Array], Variable]
) -> Variable:
    inputs: dict[int, Variable] = {}

    def get_input(values: Array, ndim: int) -> Variable:
        if id(values) not in inputs:
            inputs[id(values)] = add_data(values)
        return pt.shape_padright(inputs[id(values)], ndim - inputs[id(values)].ndim)

    sums = []
    for (monomial, weights, mask), atom in zip(terms, atoms, strict=True):
        values = atom.astype("float64")
        if mask is not None:
            values = pt.switch(get_input(mask, atom.ndim), values, 0.0)
        if weights is not None and atom.ndim == 1:
            values = pt.dot(get_input(weights, 1), values)  # faster than a sum, in NumPy and XLA
        elif weights is not None:
            values = get_input(weights, atom.ndim) * values
        sums.append(monomial.apply_scalars(values.sum()))
    return reduce(pt.add, sums)
