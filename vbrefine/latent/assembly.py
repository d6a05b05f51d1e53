"""Assembles the precision matrix A' H A of the extended variables, for predictors A and sites H.

The last column also holds the linear terms, so that it is minus the precision times the mean.
"""

from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from vbrefine.arrays import Array, find_unique_pairs
from vbrefine.latent.ordering import ORDERING, Ordering, colour_graph, order_densely, order_sparsely
from vbrefine.latent.sites import EntryClasses, SitePattern
from vbrefine.target.latent_structure import LatentStructure

# Variables; empirical. Above this a dense factorisation takes over 0.1 s.
MAX_DENSE_SIZE = 2000
# A sparse product costs about ten times the assembly that it saves, and is shared by about 500 of them.
SPARSE_PRODUCT_FRACTION = 0.02
SPARSE_PRODUCT_OVERHEAD_NANOSECONDS = 5e5  # empirical


class SparsityAnalysis:
    """What depends only on a model's patterns. `get_analysis` computes it once.

    Attributes:
        is_dense: Whether BLAS on dense predictors costs less than the sparse assembly.
        has_dense_product: The same for a matrix that is assembled separately, without an `AssemblyMap`.
        cost_nanoseconds: An estimate for assembling and factorising one matrix.

    Raises:
        NotImplementedError: Too many predictors share a term.
    """

    def __init__(self, structure: LatentStructure) -> None:
        self.sites, predictors = SitePattern(structure.curvature_pattern), structure.predictors
        size, (row_count, term_count) = structure.latent_count, predictors.constants.shape
        self._latent_count, self._extra_count = size, predictors.column_count - size
        self._pattern = predictors.get_pattern()[:, :size]
        row_sizes = np.diff(predictors.constants.indptr).astype(float)
        product_count = row_sizes[self.sites.rows] @ row_sizes[self.sites.columns] / 2
        entry_count = min(product_count, term_count**2 / 2) + SPARSE_PRODUCT_FRACTION * product_count
        self._sparse_cost = ORDERING.nanoseconds_per_entry * entry_count
        self._dense_cost = (
            row_count
            * size
            * (size / ORDERING.multiply_adds_per_nanosecond / 2 + ORDERING.nanoseconds_per_entry)
        )
        self.is_dense = size <= MAX_DENSE_SIZE and self._dense_cost < self._sparse_cost
        product_cost = ORDERING.nanoseconds_per_entry * product_count + SPARSE_PRODUCT_OVERHEAD_NANOSECONDS
        self.has_dense_product = self.is_dense or (size <= MAX_DENSE_SIZE and self._dense_cost < product_cost)

    @property
    def assembly_cost_nanoseconds(self) -> float:
        return self._dense_cost if self.is_dense else self._sparse_cost

    @property
    def cost_nanoseconds(self) -> float:
        return self.assembly_cost_nanoseconds + self.ordering.cost_nanoseconds

    @cached_property
    def ordering(self) -> Ordering:
        if self.is_dense:
            return order_densely(self._latent_count, self._extra_count)
        return order_sparsely(self._precision_pattern, self._extra_count)

    @cached_property
    def dense_indices(self) -> tuple[Array, Array]:
        """The indices of the stored entries in the values, and in the flattened dense matrix."""
        is_stored = np.pad(
            self._precision_pattern.toarray() != 0, (0, self._extra_count), constant_values=True
        )
        indices = self.ordering.locate_entries(*np.nonzero(is_stored))
        return indices[indices >= 0], np.flatnonzero(is_stored)[indices >= 0]

    def group_variables(self, max_group_count: int) -> list[Array]:
        """Partition the variables into groups whose members share no term, if that many groups suffice."""
        size = self._latent_count
        colours = (
            np.arange(size) % max_group_count
            if self.is_dense
            else colour_graph(self._precision_pattern, np.ones(size, bool), max_group_count)
        )
        return sorted((np.flatnonzero(colours == colour) for colour in np.unique(colours)), key=len)

    @cached_property
    def _precision_pattern(self) -> sparse.csr_array:
        return sparse.csr_array(
            self._pattern.T @ self.sites.pattern @ self._pattern + sparse.eye_array(self._latent_count)
        )


_ANALYSES: WeakKeyDictionary[LatentStructure, SparsityAnalysis] = WeakKeyDictionary()


def get_analysis(structure: LatentStructure) -> SparsityAnalysis:
    if structure not in _ANALYSES:
        _ANALYSES[structure] = SparsityAnalysis(structure)
    return _ANALYSES[structure]


def assemble_separately(structure: LatentStructure, coefficients: Array, entries: Array) -> Array:
    """Return the values, as an `Ordering` stores them, for each row of `coefficients` and of `entries`."""
    return np.array([_assemble_matrix(structure, *rows) for rows in zip(coefficients, entries, strict=True)])


def _assemble_matrix(structure: LatentStructure, coefficients: Array, entries: Array) -> Array:
    analysis, predictors = get_analysis(structure), structure.predictors.evaluate(coefficients)
    precisions, linear_terms = np.split(entries, [len(analysis.sites.rows)])
    if analysis.has_dense_product:
        dense = predictors.toarray()
        weighted = analysis.sites.to_matrix(precisions) @ dense
        weighted[:, -1] -= linear_terms
        products = (dense.T @ weighted).ravel()
        if analysis.is_dense:
            return products
        indices, sources = analysis.dense_indices
        return np.bincount(indices, products[sources], analysis.ordering.value_count)
    ordering, columns = analysis.ordering, np.arange(predictors.shape[1])
    matrix = (predictors.T.tocsr() @ (analysis.sites.to_matrix(precisions) @ predictors)).tocoo()
    indices = ordering.locate_entries(
        np.append(matrix.row, columns), np.append(matrix.col, np.full(len(columns), columns[-1]))
    )
    values = np.append(matrix.data, -(linear_terms @ predictors))
    return np.bincount(indices[indices >= 0], values[indices >= 0], ordering.value_count)


class AssemblyMap(NamedTuple):
    """The values as a constant linear map of features, each two coefficients times the weight of a class.

    Summing over the rows once makes each assembly independent of their number.
    """

    matrix: sparse.csr_array  # (stored entry, feature)
    value_indices: Array  # of each stored entry
    value_count: int
    first_coefficients: Array
    second_coefficients: Array
    classes: Array

    def assemble(self, coefficients: Array, weights: Array) -> Array:
        """Return the values for each row of `coefficients` and of `weights`."""
        coefficients, values = coefficients.T.copy(), np.zeros((len(weights), self.value_count))
        features = coefficients[self.first_coefficients] * coefficients[self.second_coefficients]
        values[:, self.value_indices] = (self.matrix @ (features * weights.T[self.classes])).T
        return values


def build_assembly_map(structure: LatentStructure, classes: EntryClasses) -> AssemblyMap:
    analysis, predictors = get_analysis(structure), structure.predictors
    sites, ordering, row_count = analysis.sites, analysis.ordering, predictors.constants.shape[0]
    # A linear term is an entry between its predictor and one more, which is the constant -1.
    constants = sparse.block_diag([predictors.constants, [[-1.0]]], "csr")
    columns = np.append(predictors.columns, predictors.column_count - 1)
    coefficients = np.append(predictors.coefficient_indices, 0)
    is_used = classes.constants != 0
    left = constants[np.append(sites.rows, np.arange(row_count))[is_used]]
    right = constants[np.append(sites.columns, np.full(row_count, row_count))[is_used]]
    right.data *= classes.constants[is_used].repeat(np.diff(right.indptr))
    left_classes, left_terms, left.indices = find_unique_pairs(
        classes.indices[is_used].repeat(np.diff(left.indptr)), left.indices
    )
    left = sparse.csr_array((left.data, left.indices, left.indptr), (left.shape[0], len(left_terms)))
    gram = (left.T.tocsr() @ right).tocoo()

    indices = ordering.locate_entries(columns[left_terms[gram.row]], columns[gram.col])
    is_stored = indices >= 0
    rows, right_terms = gram.row[is_stored], gram.col[is_stored]
    first, second, pairs = find_unique_pairs(coefficients[left_terms[rows]], coefficients[right_terms])
    feature_pairs, feature_classes, features = find_unique_pairs(pairs, left_classes[rows])
    value_indices, entries = np.unique(indices[is_stored], return_inverse=True)
    matrix = sparse.csr_array(
        (gram.data[is_stored], (entries, features)), (len(value_indices), len(feature_pairs))
    )
    return AssemblyMap(
        matrix,
        value_indices,
        ordering.value_count,
        first[feature_pairs],
        second[feature_pairs],
        feature_classes,
    )
