"""Linear algebra on large batches of small matrices.

Unless stated otherwise, matrices have shape (K, K, J, B) and vectors (K, J, B). The batch axes come last
because K is small and J large, so that NumPy's inner loops are long.
"""

import numpy as np

from vbrefine.arrays import Array

# Matrix order. Above this, one BLAS call for each matrix is faster than whole-array arithmetic (empirical).
MAX_VECTORIZED_ORDER = 6
# Added to the diagonal, so that a zero matrix does not make LAPACK reject the whole batch.
SOLVE_JITTER = 1e-150


def transpose(matrices: Array) -> Array:
    return matrices.swapaxes(0, 1)


def matmul(left: Array, right: Array) -> Array:
    if len(left) <= MAX_VECTORIZED_ORDER:
        return left * right if len(left) == 1 else np.einsum("ik...,kj...->ij...", left, right)
    return _move_batch_axes_last(_move_batch_axes_first(left) @ _move_batch_axes_first(right))


def matvec(matrices: Array, vectors: Array) -> Array:
    return matrices[0] * vectors if len(vectors) == 1 else np.einsum("ik...,k...->i...", matrices, vectors)


def outer(left: Array, right: Array) -> Array:
    return left[:, None] * right


def solve(matrices: Array, vectors: Array) -> Array:
    if len(vectors) == 1:
        return vectors / matrices[0]
    stack = np.moveaxis(matrices, (0, 1), (-2, -1)) + SOLVE_JITTER * np.eye(len(vectors))
    return np.moveaxis(np.linalg.solve(stack, np.moveaxis(vectors, 0, -1)[..., None])[..., 0], -1, 0)


def solve_upper(matrices: Array, vectors: Array) -> Array:
    """Like `solve` for upper-triangular matrices, by back substitution."""
    solution = vectors / np.moveaxis(np.diagonal(matrices), -1, 0)
    for row in reversed(range(len(vectors) - 1)):
        solution[row] -= np.sum(matrices[row, row + 1 :] * solution[row + 1 :], axis=0) / matrices[row, row]
    return solution


def invert_cholesky_in_place(stack: Array) -> Array:
    """Overwrite each matrix M of a contiguous `stack`, of shape (..., K, K), by its inverse Cholesky factor.

    That is the lower-triangular R with `R @ M @ R.T = I`, or NaN if M is not positive definite.
    """
    from scipy.linalg import lapack  # slow to import

    for matrix in stack.reshape(-1, *stack.shape[-2:]):
        upper, status = lapack.dpotrf(matrix.T, overwrite_a=True)
        matrix.T[:] = np.nan if status else lapack.dtrtri(upper, overwrite_c=True)[0]
    return stack


def compute_inverse_cholesky(matrices: Array) -> Array:
    """Return the lower-triangular R with `R @ M @ R.T = I`, for each matrix M."""
    if len(matrices) > MAX_VECTORIZED_ORDER:
        return _move_batch_axes_last(invert_cholesky_in_place(_move_batch_axes_first(matrices)))
    inverse_factor = np.zeros_like(matrices)
    inverse_factor[0, 0] = 1 / np.sqrt(matrices[0, 0])
    for row in range(1, len(matrices)):
        leading_block = inverse_factor[:row, :row]
        cholesky_row = matvec(leading_block, matrices[:row, row])
        inverse_factor[row, row] = 1 / np.sqrt(matrices[row, row] - np.sum(cholesky_row**2, axis=0))
        inverse_factor[row, :row] = -matvec(transpose(leading_block), cholesky_row) * inverse_factor[row, row]
    return inverse_factor


def pull_back_inverse_cholesky(inverse_factor: Array, scaled_gradient: Array) -> Array:
    """Differentiate `f(R) + log det R` with respect to M, by the Cholesky rule of Murray (2016).

    Args:
        inverse_factor: `R = compute_inverse_cholesky(M)`.
        scaled_gradient: The gradient of f with respect to R, times `R.T`.
    """
    if len(inverse_factor) == 1:
        return -0.5 * (scaled_gradient + 1) * inverse_factor**2
    identity = np.eye(len(inverse_factor))[..., None, None]
    lower = (scaled_gradient + identity) * (np.tri(len(inverse_factor))[..., None, None] - identity / 2)
    return matmul(transpose(inverse_factor), matmul(-0.5 * (lower + transpose(lower)), inverse_factor))


def sum_log_determinants(triangular: Array) -> Array:
    """Return the log determinants of triangular matrices, summed over the J axis: shape (B,)."""
    return np.einsum("kjb->b", np.log(np.einsum("kkjb->kjb", triangular)))


def _move_batch_axes_first(matrices: Array) -> Array:
    return np.ascontiguousarray(matrices.transpose(2, 3, 0, 1))


def _move_batch_axes_last(stack: Array) -> Array:
    return stack.transpose(2, 3, 0, 1)
