"""Batched NumPy rules for matrix ops. The last axis is the batch, as in `numpy_rules`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pytensor.graph import Apply
from pytensor.tensor.basic import AllocDiag
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.decomposition.eigen import Eigh, Eigvalsh
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.signal.conv import Convolve1d

from vbrefine.arrays import Array
from vbrefine_pymc.backends.numpy_rules import RULES, Rule, Step, make_pointwise_step, require_fixed
from vbrefine_pymc.graph.interpreter import make_node_function
from vbrefine_pymc.graph.rule_table import RuleTable

# Rows; empirical. NumPy solves a triangular system as a general one, which is too slow for larger matrices.
MAX_MATRIX_ROWS = 48
EIGENVALUE_PROPS = ("lower", "overwrite_a", "overwrite_b", "driver")

# Rules that allow for the leading axes which Blockwise adds. No step overwrites its inputs.
_CORE_RULES: RuleTable[Rule] = RuleTable("batched NumPy form")


@RULES.register(Blockwise, props=("core_op", "signature"))
def _make_blockwise_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    return _CORE_RULES.get_rule(op.core_op)(op.core_op, node, examples, is_varying)


@RULES.register(Dot)
@_CORE_RULES.register(Dot)
def _make_dot_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    multiply_batches = _make_batch_first_step(np.matmul)
    if examples[0].ndim != 3 or not (examples[0].size and examples[1].size):
        return multiply_batches

    def multiply(a: Array, b: Array) -> Array:
        # If one side is the same for all points, the whole batch is a single matrix product.
        if a.shape[-1] == 1:
            return a[..., 0].dot(b.reshape(len(b), -1)).reshape(len(a), b.shape[1], -1)
        return b[..., 0].T @ a if b.shape[-1] == 1 else multiply_batches(a, b)

    return multiply


@RULES.register(Convolve1d)
@_CORE_RULES.register(Convolve1d)
def _make_convolution_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    require_fixed(node, is_varying[2:])
    # A gradient repeats one mode along the batch axes of the operands.
    modes, batch_shape = examples[2], np.broadcast_shapes(examples[0].shape[:-2], examples[1].shape[:-2])
    has_one_mode = len(np.unique(modes)) == 1 and (modes.size == 1 or modes.shape[:-1] == batch_shape)
    if not (has_one_mode and examples[0].shape[-2] and examples[1].shape[-2]):
        raise NotImplementedError(f"{op} has several modes or an empty operand")
    is_full, dtype = modes.flat[0], node.outputs[0].dtype

    def convolve(first: Array, second: Array, _: Array) -> Array:
        kernel, signal = sorted((first, second), key=lambda x: x.shape[-2])
        width = kernel.shape[-2]
        if is_full:
            signal = np.pad(signal, [*[(0, 0)] * (signal.ndim - 2), (width - 1, width - 1), (0, 0)])
        windows = sliding_window_view(signal, width, axis=-2)
        return np.einsum("...opk,...kp->...op", windows, kernel[..., ::-1, :], dtype=dtype)

    return convolve


@RULES.register(Eigh, Eigvalsh, props=EIGENVALUE_PROPS)
@_CORE_RULES.register(Eigh, Eigvalsh, props=EIGENVALUE_PROPS)
def _make_eigenvalue_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    """Calls the op itself, because NumPy's LAPACK driver gives eigenvectors of other signs."""
    if any(matrix.ndim != 2 for matrix in node.inputs):
        raise NotImplementedError(f"{op} has no batched NumPy form for a stack of matrices")
    size = _validate_matrix(op, examples[0], max_row_count=np.inf)
    decompose = make_node_function(op.make_node(*node.inputs))

    def decompose_or_fill_nan(*matrices: Array) -> list[Array]:
        with suppress(ValueError):  # LinAlgError is one
            if all(np.isfinite(matrix).all() for matrix in matrices):
                return decompose(*(matrix.copy() for matrix in matrices))
        return [np.full((size,) * output.ndim, np.nan, output.dtype) for output in node.outputs]

    return make_pointwise_step(decompose_or_fill_nan)


@RULES.register(AllocDiag, props=("offset", "axis1", "axis2"))
@_CORE_RULES.register(AllocDiag, props=("offset", "axis1", "axis2"))
def _make_alloc_diag_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    if (op.offset, op.axis1, op.axis2, op.inner_inputs[0].ndim) != (0, 0, 1, 1):
        raise NotImplementedError(f"{op} has a batched NumPy form only for the main diagonal of a matrix")
    is_diagonal, zero = np.eye(examples[0].shape[-2], dtype=bool)[..., None], np.zeros((), examples[0].dtype)
    return lambda x: np.where(is_diagonal, x[..., None, :], zero)


@_CORE_RULES.register(Cholesky, props=("lower", "overwrite_a"))
def _make_cholesky_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    _validate_matrix(op, examples[0], max_row_count=np.inf)
    return _make_batch_first_step(_add_nan_fallback(lambda a: np.linalg.cholesky(a, upper=not op.lower)))


@_CORE_RULES.register(MatrixInverse)
def _make_inverse_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    _validate_matrix(op, examples[0])
    return _make_batch_first_step(_add_nan_fallback(np.linalg.inv))


@_CORE_RULES.register(SolveTriangular, props=("unit_diagonal", "lower", "b_ndim", "overwrite_b"))
def _make_triangular_solve_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    size = _validate_matrix(op, examples[0])
    is_read = np.tri(size, k=-op.unit_diagonal, dtype=bool)
    is_read, unread_values = is_read if op.lower else is_read.T, np.eye(size, dtype=node.outputs[0].dtype)
    invert = _invert_lower_triangular if op.lower else np.linalg.inv
    return _make_solve_step(op, lambda a: invert(np.where(is_read, a, unread_values)))


@_CORE_RULES.register(Solve, props=("assume_a", "lower", "b_ndim", "overwrite_a", "overwrite_b"))
def _make_general_solve_step(op: Any, node: Apply, examples: list[Array], is_varying: list[bool]) -> Step:
    """As `scipy.linalg.solve`, which reads only the elements that `assume_a` and `lower` select."""
    rows, columns = np.indices((_validate_matrix(op, examples[0]),) * 2)
    match op.assume_a:
        case "gen" | "banded":  # SciPy finds the bandwidth from the values
            return _make_solve_step(op, np.linalg.inv)
        case "tridiagonal":
            is_read = abs(rows - columns) <= 1
            return _make_solve_step(op, lambda a: np.linalg.inv(np.where(is_read, a, 0)))
        case "sym" | "her":
            is_read = rows >= columns if op.lower else rows <= columns
            return _make_solve_step(op, lambda a: np.linalg.inv(np.where(is_read, a, a.mT)))
        case "pos":
            return _make_solve_step(op, lambda a: _invert_positive_definite(a if op.lower else a.mT))
    raise NotImplementedError(f"{op} has no batched NumPy form for assume_a={op.assume_a!r}")


def _validate_matrix(op: Any, example: Array, max_row_count: float = MAX_MATRIX_ROWS) -> int:
    """Return the row count of a square, real matrix of a supported size. Raise for any other."""
    row_count, column_count = example.shape[-3:-1]
    if row_count != column_count:
        raise ValueError(f"{op} requires a square matrix, not one of shape {(row_count, column_count)}.")
    if row_count > max_row_count:
        raise NotImplementedError(
            f"{op} has a matrix of {row_count} rows, above the NumPy back end's limit of {max_row_count}"
        )
    if example.dtype.kind == "c":
        raise NotImplementedError(f"{op} has no batched NumPy form for complex matrices")
    return row_count


def _invert_lower_triangular(matrices: Array) -> Array:
    """Reversing both axes makes it upper triangular, for which LU does not pivot and so loses no accuracy."""
    return np.ascontiguousarray(np.linalg.inv(matrices[..., ::-1, ::-1])[..., ::-1, ::-1])


def _invert_positive_definite(matrices: Array) -> Array:
    """Reads the lower triangle. Raises LinAlgError if the matrix is not positive definite."""
    inverse_factor = _invert_lower_triangular(np.linalg.cholesky(matrices))
    return inverse_factor.mT @ inverse_factor


def _make_solve_step(op: Any, invert: Callable[[Array], Array]) -> Step:
    """One inverse serves all the right-hand sides that the matrix is broadcast against."""
    invert = _add_nan_fallback(invert)
    if op.b_ndim == 1:
        return _make_batch_first_step(lambda a, b: np.einsum("...ij,...j->...i", invert(a), b))
    return _make_batch_first_step(lambda a, b: invert(a) @ b)


def _make_batch_first_step(function: Callable[..., Array]) -> Step:
    """Wrap a function that expects the batch as the first axis, as those of `np.linalg` do."""

    def run_batch_first(*inputs: Array) -> Array:
        result = function(*(np.ascontiguousarray(x.transpose(-1, *range(x.ndim - 1))) for x in inputs))
        return result.transpose(*range(1, result.ndim), 0)

    return run_batch_first


def _add_nan_fallback(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Wrap `function`, so that a matrix that raises LinAlgError gives NaN, and the others are unaffected."""

    def apply_or_fill_nan(matrices: Array) -> Array:
        try:
            return function(matrices)
        except np.linalg.LinAlgError:
            if matrices.ndim == 2:
                return np.full(matrices.shape, np.nan)
            return np.array([apply_or_fill_nan(matrix) for matrix in matrices])

    return apply_or_fill_nan
