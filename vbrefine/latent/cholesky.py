"""The Cholesky factors of a batch of matrices, in the three groups of an `Ordering`, and low-rank updates.

Every array's first axis is that of the batch, and vectors have shape (matrix, variable, column). Those that
are not whitened are in the variables' original order. A log determinant of NaN marks a matrix that is not
positive definite, or is too ill-conditioned.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from vbrefine.arrays import Array
from vbrefine.latent.ordering import Level, Ordering


class CholeskyConfig(NamedTuple):
    # Of a squared pivot to its diagonal entry. Below this, cancellation has left under five digits.
    min_pivot_ratio: float = 1e-11
    # Added to the border's diagonal, relatively, where only a sum may identify it, as a flat intercept.
    border_jitter: float = 1e-9


CHOLESKY = CholeskyConfig()


class CholeskyFactor(NamedTuple):
    """L, for the matrices L L'.

    Attributes:
        leaf_ratios: For each level, the entries of its leaves over their pivots.
        band: Its transpose is in LAPACK's lower format.
        border_columns: The rows of L' that precede the border, in the border's columns.
        corner: The rest of L'.
        log_determinant: Of L.
    """

    ordering: Ordering
    leaf_ratios: list[Array]
    leaf_diagonal: Array
    band: Array
    border_columns: Array
    corner: Array
    log_determinant: Array

    def solve_lower(self, vectors: Array) -> Array:
        """Return the solution of L X = `vectors`."""
        vectors, start = vectors.take(self.ordering.order, axis=1), self.ordering.border_start
        vectors[:, start:] -= self.border_columns.mT @ self.solve_sparse_rows(vectors[:, :start])
        self.solve_corner(vectors[:, start:], is_transposed=False)
        return vectors

    def solve_upper(self, whitened: Array) -> Array:
        """Return the solution of L' X = `whitened`."""
        ordering, vectors = self.ordering, whitened.copy()
        border = self.solve_corner(vectors[:, ordering.border_start :], is_transposed=True)
        vectors[:, : ordering.border_start] -= self.border_columns @ border
        self._solve_band(vectors[:, ordering.leaf_count : ordering.border_start], "T")
        vectors[:, : ordering.leaf_count] /= self.leaf_diagonal
        for level, ratios in zip(ordering.levels[::-1], self.leaf_ratios[::-1], strict=True):
            vectors[:, level.leaves] -= level.pattern.multiply(ratios, vectors[:, level.later])
        return vectors.take(ordering.positions[: len(ordering.order)], axis=1)

    def multiply_upper(self, vectors: Array) -> Array:
        """Return L' `vectors`."""
        ordering, start = self.ordering, self.ordering.border_start
        vectors = vectors.take(ordering.order, axis=1)
        for level, ratios in zip(ordering.levels, self.leaf_ratios, strict=True):
            vectors[:, level.leaves] += level.pattern.multiply(ratios, vectors[:, level.later])
        vectors[:, : ordering.leaf_count] *= self.leaf_diagonal
        if ordering.band_size:
            for band, rows in zip(self.band, vectors[:, ordering.leaf_count : start], strict=True):
                for column in rows.T:
                    column[:] = blas.dtbmv(ordering.bandwidth, band.T, column, lower=1, trans=1)
        vectors[:, :start] += self.border_columns @ vectors[:, start:]
        vectors[:, start:] = self.corner @ vectors[:, start:]
        return vectors

    def solve_sparse_rows(self, vectors: Array) -> Array:
        """Like `solve_lower` on the ordered rows of the leaves and the band. It overwrites `vectors`."""
        for level, ratios in zip(self.ordering.levels, self.leaf_ratios, strict=True):
            vectors[:, level.later] -= level.pattern.multiply(ratios, vectors[:, level.leaves], True)
        vectors[:, : self.ordering.leaf_count] /= self.leaf_diagonal
        self._solve_band(vectors[:, self.ordering.leaf_count :], "N")
        return vectors

    def solve_corner(self, vectors: Array, is_transposed: bool) -> Array:
        """Solve by the border's block of L, or by its transpose. It overwrites `vectors`."""
        if vectors.size:
            for corner, rows in zip(self.corner, vectors, strict=True):
                rows[:] = blas.dtrsm(1.0, corner.T, rows, lower=1, trans_a=is_transposed)
        return vectors

    def _solve_band(self, vectors: Array, transposition: str) -> None:
        if vectors.size:
            for band, rows in zip(self.band, vectors, strict=True):
                rows[:] = lapack.dtbtrs(band.T, rows, uplo="L", trans=transposition)[0]


def factorize_matrices(ordering: Ordering, values: Array) -> tuple[CholeskyFactor, Array, Array]:
    """Factorise the matrices whose entries are the rows of `values`, which it overwrites.

    Returns:
        The factor; the solution of L X = B, for the extended columns B; and the entries among the extended
        columns themselves.
    """
    count, (leaf_end, entry_end, band_end, _) = len(values), ordering.offsets
    start, border_size = ordering.border_start, len(ordering.order) - ordering.border_start
    tail = values[:, band_end:].reshape(count, *ordering.tail_shape)  # only its upper triangle is stored
    border, extras = tail[:, start : start + border_size], tail[:, start + border_size :, border_size:]
    diagonals = values[:, :leaf_end], values[:, entry_end : band_end : ordering.bandwidth + 1]
    diagonal = np.hstack([*diagonals, border.diagonal(axis1=1, axis2=2)])
    if ordering.extra_count > 1:
        border[:, range(border_size), range(border_size)] *= 1 + CHOLESKY.border_jitter

    ratios = [_eliminate_level(level, values) for level in ordering.levels]
    band = values[:, entry_end:band_end].reshape(count, ordering.band_size, ordering.bandwidth + 1).copy()
    statuses = [lapack.dpbtrf(matrix.T, lower=1, overwrite_ab=1)[1] if matrix.size else 0 for matrix in band]
    factor = CholeskyFactor(ordering, ratios, np.sqrt(values[:, :leaf_end, None]), band, *np.empty((3, 0)))
    solved = factor.solve_sparse_rows(tail[:, :start])
    border_columns = solved[..., :border_size].copy()
    border -= border_columns.mT @ solved
    corner = border[..., :border_size].copy()
    corner_statuses = [lapack.dpotrf(matrix.T, lower=1, overwrite_a=1)[1] for matrix in corner]
    factor = factor._replace(border_columns=border_columns, corner=corner)
    factor.solve_corner(border[..., border_size:], is_transposed=False)

    whitened_extras = tail[:, : start + border_size, border_size:]
    pivots = np.hstack([factor.leaf_diagonal[..., 0], band[..., 0], corner.diagonal(axis1=1, axis2=2)])
    is_valid = np.all(pivots**2 > CHOLESKY.min_pivot_ratio * diagonal, axis=1)
    is_valid &= np.isfinite(whitened_extras.sum(axis=(1, 2))) & ~np.logical_or(statuses, corner_statuses)
    factor = factor._replace(log_determinant=np.where(is_valid, np.log(pivots).sum(axis=1), np.nan))
    return factor, whitened_extras, np.triu(extras) + np.triu(extras, 1).mT


def _eliminate_level(level: Level, values: Array) -> Array:
    """Update `values`, and return the entries of the level's leaves over their pivots."""
    entries = values[:, level.entries]
    ratios = entries / values[:, level.leaves].repeat(level.entry_counts, axis=1)
    updates = level.products.multiply(ratios.take(level.first_entries, 1, mode="clip"), entries[..., None])
    for row, update in zip(values, updates[..., 0], strict=True):  # faster than indexing the second axis
        row[level.updated_indices] -= update
    return ratios


class LowRankRoot(NamedTuple):
    """Symmetric matrices that scale by `roots` along the orthonormal columns of `basis`."""

    basis: Array
    roots: Array

    @classmethod
    def from_update(cls, vectors: Array, weights: Array) -> LowRankRoot:
        """Return the root of I + V W V', for `vectors` V with few columns and symmetric `weights` W."""
        basis, triangle = np.linalg.qr(vectors)
        update = triangle @ weights @ triangle.mT
        is_finite = np.isfinite(update).all(axis=(1, 2))[:, None, None]
        eigenvalues, rotation = np.linalg.eigh(np.where(is_finite, update, 0))
        squares = 1 + eigenvalues[..., None]
        is_valid = is_finite & (squares > CHOLESKY.min_pivot_ratio)
        return cls(basis @ rotation, np.sqrt(np.where(is_valid, squares, np.nan)))

    @property
    def log_determinant(self) -> Array:
        return np.log(self.roots).sum(axis=(1, 2))

    def multiply(self, vectors: Array, exponent: int) -> Array:
        """Multiply `vectors` by the root to the power `exponent`."""
        return vectors + self.basis @ ((self.roots**exponent - 1) * (self.basis.mT @ vectors))
