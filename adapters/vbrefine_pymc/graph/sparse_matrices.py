"""Constant folding in sparse arithmetic, for constant matrices that are mostly zero.

PyMC's spatial priors compute an edge list or eigenvalues from a dense adjacency matrix, through several
temporaries of its size. After this pass the graph holds those results, and no longer reads the matrix.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.basic import AllocDiag, Eye, Nonzero
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.linalg.decomposition.eigen import Eigvalsh
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Shape

from vbrefine.arrays import Array
from vbrefine_pymc.graph.elementwise import get_elementwise_function
from vbrefine_pymc.graph.inner_graphs import get_core_op
from vbrefine_pymc.graph.interpreter import interpret_graph
from vbrefine_pymc.graph.rewriting import copy_node, rebuild_graph


class SparsityConfig(NamedTuple):
    """When a dense square matrix is treated as sparse. The values are empirical."""

    min_size: int = 50_000  # elements; the temporaries of a smaller matrix are negligible
    max_density: float = 0.05  # above it, a BLAS product is faster than a gather and a scatter
    # Relative to the row count. A wider band makes LAPACK's banded eigensolver slower than its dense one.
    max_relative_bandwidth: float = 0.05


CONFIG = SparsityConfig()


def fold_sparse_matrices(outputs: Sequence[Variable]) -> list[Variable]:
    """Return equal outputs, which are copies only if the graph has a sparse constant matrix."""
    leaves = [leaf for leaf in graph_inputs(outputs) if isinstance(leaf, Constant)]
    matrices = {leaf: _convert_to_sparse(leaf.data) for leaf in leaves if _is_sparse(leaf.data)}
    if not matrices:
        return list(outputs)
    return rebuild_graph(outputs, transform=_SparseFolder(matrices).fold_node)


def _is_sparse(value: Any) -> bool:
    if not isinstance(value, np.ndarray):
        return hasattr(value, "tocoo")
    is_large_square = value.ndim == 2 and len(value) == value.shape[1] and value.size > CONFIG.min_size
    return is_large_square and int(np.count_nonzero(value)) <= CONFIG.max_density * value.size


def _convert_to_sparse(*arguments: Any, **options: Any) -> Any:
    """Return a COO array in row-major order, without duplicates or explicit zeros."""
    from scipy import sparse

    matrix = sparse.coo_array(*arguments, **options, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def _get_sparse_op_name(op: Any) -> str | None:
    """Ops of `pytensor.sparse` are matched by name, as importing it is slow."""
    return type(op).__name__ if type(op).__module__.startswith("pytensor.sparse") else None


class _SparseFolder:
    """Tracks the values of sparse variables. Each stays in the graph, for any reader that has no rule."""

    def __init__(self, matrices: dict[Variable, Any]) -> None:
        self._matrices = matrices
        self._varying = set[Variable]()  # computed variables that depend on more than constants

    def fold_node(self, node: Apply, inputs: list[Variable]) -> list[Variable]:
        if not all(map(self._is_constant, inputs)):
            outputs = self._build_product(node, inputs) or copy_node(node, inputs)
            self._varying.update(outputs)
            return outputs
        if inputs and inputs[0] in self._matrices and (values := self._compute_dense_outputs(node, inputs)):
            return [pt.constant(np.asarray(x, y.dtype)) for x, y in zip(values, node.outputs, strict=True)]
        outputs = copy_node(node, inputs)
        if (matrix := self._compute_sparse_output(outputs[0].owner)) is not None:
            self._matrices[outputs[0]] = _convert_to_sparse(matrix, dtype=outputs[0].dtype)
        return outputs

    def _is_constant(self, variable: Variable) -> bool:
        return variable not in self._varying if variable.owner else isinstance(variable, Constant)

    def _compute_dense_outputs(self, node: Apply, inputs: list[Variable]) -> Sequence[Any] | None:
        op, matrix = get_core_op(node.op), self._matrices[inputs[0]]
        if type(op) is Shape:
            return [matrix.shape]
        if type(op) is Nonzero:
            return matrix.coords
        if type(op) is Sum or _get_sparse_op_name(op) == "SpSum":
            return [matrix.astype(node.outputs[0].dtype).sum(op.axis if node.outputs[0].ndim else None)]
        if type(op) is Eigvalsh and all(_is_identity(self._matrices.get(x)) for x in inputs[1:]):
            return [_compute_eigenvalues(matrix if op.lower else matrix.T)]
        return None

    def _compute_sparse_output(self, node: Apply) -> Any:
        from scipy import sparse

        op = node.op
        operands: list[Any] = [self._matrices.get(variable) for variable in node.inputs]
        if getattr(node.outputs[0], "ndim", None) != 2:
            return None
        if type(op) is Eye:
            row_count, column_count, offset = map(int, interpret_graph(node.inputs, {}))
            return None if offset else sparse.eye_array(row_count, column_count)
        if type(op) is AllocDiag and node.inputs[0].ndim == 1 and not op.offset:
            return sparse.diags_array(interpret_graph(node.inputs, {})[0], dtype=node.outputs[0].dtype)
        if _get_sparse_op_name(op) == "DenseFromSparse":
            return operands[0]
        if _is_product(op) and all(operand is not None for operand in operands):
            return operands[0].astype(node.outputs[0].dtype) @ operands[1]
        if type(op) is Elemwise and any(operand is not None for operand in operands):
            return self._apply_elementwise(node)
        return None

    def _apply_elementwise(self, node: Apply) -> Any:
        """Return the sparse result, or None unless the zeros of one operand provably stay zeros."""
        source = next(variable for variable in node.inputs if variable in self._matrices)
        others = [variable for variable in node.inputs if variable is not source]
        matrix, function = self._matrices[source], get_elementwise_function(node)
        if function is None or len(node.outputs) > 1 or min(matrix.shape) < 2:
            return None
        if all(all(variable.type.broadcastable) for variable in others):
            values = interpret_graph([node.outputs[0]], {source: np.zeros((1, 1), source.dtype)})
            keeps_zeros = not values[0].any()
        else:  # an integer factor cannot be infinite
            is_finite = all("float" not in variable.dtype for variable in others)
            keeps_zeros = type(node.op.scalar_op) is ps.Mul and is_finite
        if not keeps_zeros:
            return None
        operands = [matrix.data if x is source else self._read_elements(x, matrix) for x in node.inputs]
        return _convert_to_sparse((function(*operands), matrix.coords), shape=matrix.shape)

    def _read_elements(self, variable: Variable, pattern: Any) -> Array:
        """Return the elements of `variable` at the nonzeros of `pattern`, computing no others if possible."""
        node = variable.owner
        if node and len(node.outputs) == 1 and type(node.op) is Elemwise:
            function = get_elementwise_function(node)
            if function is not None:
                return function(*(self._read_elements(x, pattern) for x in node.inputs))
        return np.broadcast_to(interpret_graph([variable], {})[0], pattern.shape)[pattern.coords]

    def _build_product(self, node: Apply, inputs: list[Variable]) -> list[Variable] | None:
        """Return the product of a sparse constant and a dense variable as a gather and a scatter."""
        if not _is_product(node.op) or self._matrices.keys().isdisjoint(inputs):
            return None
        is_left = inputs[0] in self._matrices
        matrix, operand = self._matrices[inputs[not is_left]], inputs[is_left]
        if not all(type(x.type) is pt.TensorType for x in (operand, *node.outputs)):
            return None
        matrix, operand = (matrix, operand) if is_left else (matrix.T, operand.T)
        if operand.type.shape[0] != matrix.shape[1]:  # a mismatch must remain an error
            operand = pt.specify_shape(operand, (matrix.shape[1], *[None] * (operand.ndim - 1)))
        rows, columns = (indices.astype("int64") for indices in matrix.coords)
        terms = pt.shape_padright(matrix.data, operand.ndim - 1) * operand[columns]
        trailing_shape = [operand.type.shape[1] or operand.shape[1]] if operand.ndim > 1 else []
        product = pt.zeros((matrix.shape[0], *trailing_shape), node.outputs[0].dtype)[rows].inc(terms)
        return [product if is_left else product.T]


def _is_product(op: Any) -> bool:
    return type(op) is Dot or _get_sparse_op_name(op) in ("Dot", "StructuredDot")


def _is_identity(matrix: Any) -> bool:
    return matrix is not None and matrix.nnz == matrix.shape[0] and bool(np.all(matrix.diagonal() == 1))


def _compute_eigenvalues(matrix: Any) -> Array:
    """Return the ascending eigenvalues of the symmetric matrix that has the lower triangle of `matrix`."""
    from scipy import linalg, sparse
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    size, symmetric = matrix.shape[0], sparse.csr_array(sparse.tril(matrix) + sparse.tril(matrix, -1).T)
    order = reverse_cuthill_mckee(symmetric, symmetric_mode=True)
    lower = sparse.tril(symmetric[order][:, order])
    offsets = lower.row - lower.col
    bandwidth = offsets.max(initial=0)
    if bandwidth > CONFIG.max_relative_bandwidth * size:
        return linalg.eigvalsh(lower.toarray(order="F"), overwrite_a=True)
    band = np.zeros((bandwidth + 1, size))
    band[offsets, lower.col] = lower.data
    return linalg.eigvals_banded(band, lower=True)
