"""Products with a batch of sparse matrices that share one pattern, as one block-diagonal product."""

from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from vbrefine.arrays import Array

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def replace_data(matrix: Any, data: Array) -> Any:
    """Return a sparse matrix that shares the indices of `matrix`. A constructor would validate them."""
    matrix = copy(matrix)
    matrix.data = data
    return matrix


class SharedPattern:
    """The methods take `data` of shape (matrix, entry), with the entries in the order of `pattern`."""

    def __init__(self, pattern: csr_array) -> None:
        self.pattern, self._templates = pattern, dict[int, tuple[Any, Any]]()

    def multiply(self, data: Array, vectors: Array, is_transposed: bool = False) -> Array:
        """Multiply each matrix, or its transpose, by its own `vectors`, of shape (matrix, row, column)."""
        matrix, (count, size, column_count) = self.to_matrix(data, is_transposed), vectors.shape
        products = matrix @ vectors.reshape(count * size, column_count)
        return products.reshape(count, len(products) // count, column_count)

    def to_matrix(self, data: Array, is_transposed: bool = False) -> csr_array:
        """Return the block-diagonal matrix. It shares its indices, so they must not be modified."""
        if (count := len(data)) not in self._templates:
            pattern, offsets = self.pattern, np.arange(count, dtype=self.pattern.indices.dtype)[:, None]
            indices = (pattern.indices + offsets * pattern.shape[1]).ravel()
            starts = np.insert(pattern.indptr[1:] + offsets * pattern.nnz, 0, 0)
            matrix = type(pattern)((data.ravel(), indices, starts), np.multiply(count, pattern.shape))
            self._templates[count] = matrix, matrix.T
        return replace_data(self._templates[count][is_transposed], data.ravel())
