"""Propagates affine forms from the latents to the predictors, and keeps them sparse.

Two ops would make them dense. A sum over many variables becomes a variable of its own. The outputs of a
cumulative sum become variables, and each replaces one that only the corresponding input reads.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.extra_ops import CumOp
from scipy import sparse

from vbrefine.arrays import Array
from vbrefine.target.latent_structure import ScaledMatrix
from vbrefine_pymc.analysis.latent.forms import ONE, Form, FormAlgebra
from vbrefine_pymc.analysis.latent.operators import (
    build_matrix,
    build_summand_matrices,
    enumerate_elements,
    get_scalar_op,
    get_summand_indices,
    index_matrix_product,
    is_matrix_product,
    require_sparse,
)
from vbrefine_pymc.analysis.latent.partition import Degree, Partition
from vbrefine_pymc.compat import replace_op_properties
from vbrefine_pymc.graph.inner_graphs import get_core_op
from vbrefine_pymc.graph.interpreter import get_known_value, interpret_graph


class SparsityConfig(NamedTuple):
    """The values are empirical."""

    max_dense_length: int = 32  # a longer sum or cumulative sum is replaced by variables
    max_sum_count: int = 16  # each adds two columns to a low-rank update of the factor
    # Zeros of a matrix that depends on hyperparameters are structural, unless it also has entries this
    # small, as a kernel does where it underflows.
    underflow_magnitude: float = 1e-12


SPARSITY = SparsityConfig()


class AffineMatrices(NamedTuple):
    """`LatentStructure` documents these."""

    predictors: ScaledMatrix
    sums: ScaledMatrix
    latent_map: ScaledMatrix | None
    determinant_factors: ScaledMatrix


class AffineTracer:
    """`values` has every variable of the graph at a point whose hyperparameters have no special values."""

    def __init__(self, partition: Partition, values: Mapping[Variable, Any]) -> None:
        self.algebra, self._partition, self._values = FormAlgebra(), partition, dict(values)
        self._forms: dict[Variable, Form] = {}
        for latent in partition.latents:
            self._forms[latent] = self.algebra.create_variables(values[latent].size)[1]
        self._variables = np.arange(1, self.algebra.variable_count)  # the one that stands for each latent
        self._substitutions: list[tuple[Array, Form]] = []
        self._determinant_factors: list[Form] = []
        self._sum_variables, self._sums = np.zeros(0, int), list[Form]()

    def build_matrices(self) -> AffineMatrices:
        partition, algebra = self._partition, self.algebra
        for node in partition.nodes:
            for index, output in enumerate(node.outputs):
                if partition.is_traced(output):
                    self._forms[output] = form = self._separate_sums(self._trace_output(node, index))
                    require_sparse(form.nnz, node)
        order = np.concatenate([self._variables, self._sum_variables, [ONE]])
        columns = np.zeros(algebra.variable_count, int)
        columns[order] = np.arange(len(order))

        def build(forms: Sequence[Form]) -> ScaledMatrix:
            return algebra.to_matrix(self._apply_substitutions(algebra.stack(*forms)), columns, len(order))

        return AffineMatrices(
            build([self._forms[predictor] for predictor in partition.predictors]),
            build(self._sums),
            build([self._forms[latent] for latent in partition.latents]) if self._substitutions else None,
            build(self._determinant_factors),
        )

    def _get_value(self, variable: Variable) -> Any:
        return get_known_value(variable, self._values)

    def _get_coefficients(self, tensor: Variable) -> Array:
        return self.algebra.get_tensor_coefficients(tensor, self._get_value(tensor).shape)

    def _get_form(self, variable: Variable) -> Form:
        if variable in self._forms:
            return self._forms[variable]
        value = np.asarray(self._get_value(variable))
        if self._partition.get_degree(variable) == Degree.CONSTANT:
            return self.algebra.create_constants(value)
        ones = self.algebra.create_constants(np.ones(value.size))
        return self.algebra.scale_rows(ones, self._get_coefficients(variable).ravel())

    def _trace_output(self, node: Apply, output_index: int) -> Form:
        shape = np.shape(self._values[node.outputs[output_index]])
        inputs = list(map(self._get_value, node.inputs))
        if isinstance(node.op, CumOp):
            return self._trace_cumulative_sum(node, shape)
        if get_summand_indices(node):
            matrices = build_summand_matrices(node, inputs, output_index, shape)
            return self.algebra.add(
                *(matrix @ self._get_form(node.inputs[index]) for index, matrix in matrices.items())
            )
        (index,) = (index for index, operand in enumerate(node.inputs) if operand in self._forms)
        if get_scalar_op(node) is not None:
            return self._trace_scaling(node, index, shape)
        if is_matrix_product(node):
            return self._trace_product(node.inputs[1 - index], node.inputs[index], index == 1, shape)
        solve = get_core_op(node.op)
        identity = pt.as_tensor(np.eye(inputs[0].shape[-1]))
        inverse = Blockwise(replace_op_properties(solve, b_ndim=2))(node.inputs[0], identity)
        interpret_graph([inverse], self._values)
        self._partition.degrees[inverse] = self._partition.get_degree(node.inputs[0])
        return self._trace_product(inverse, node.inputs[1], True, shape, is_vector=solve.b_ndim == 1)

    def _trace_scaling(self, node: Apply, operand_index: int, shape: tuple[int, ...]) -> Form:
        function = np.divide if isinstance(get_scalar_op(node), ps.TrueDiv) else np.multiply
        operand, constant, tensors = node.inputs[operand_index], np.ones(()), []
        for factor in node.inputs:
            if self._partition.get_degree(factor) == Degree.CONSTANT:
                constant = function(constant, self._get_value(factor))
            elif factor is not operand:
                tensors.append(factor)
        outputs, elements = enumerate_elements(shape), enumerate_elements(np.shape(self._values[operand]))
        form = build_matrix(outputs, elements, (outputs.size, elements.size), constant) @ self._forms[operand]
        for tensor in tensors:
            form = self.algebra.scale_rows(
                form, np.broadcast_to(self._get_coefficients(tensor), shape).ravel(), function
            )
        return form

    def _trace_product(
        self,
        matrix: Variable,
        operand: Variable,
        is_left: bool,
        shape: tuple[int, ...],
        is_vector: bool = False,
    ) -> Form:
        value, form, size = self._get_value(matrix), self._forms[operand], int(np.prod(shape))
        operand_shape = np.shape(self._values[operand])
        if is_vector or len(operand_shape) == 1:
            operand_shape = (*operand_shape, 1) if is_left else (1, *operand_shape)
        if self._partition.get_degree(matrix) == Degree.CONSTANT:
            outputs, entries, elements = index_matrix_product(value, operand_shape, is_left)
            constants = np.reshape(value[np.unravel_index(entries[:, 0], value.shape)], (-1, 1))
            return build_matrix(outputs, elements, (size, form.shape[0]), constants) @ form
        if sparse.issparse(value):
            raise NotImplementedError("a sparse matrix depends on the hyperparameters")
        has_underflow = np.any((value != 0) & (np.abs(value) < SPARSITY.underflow_magnitude))
        indices = index_matrix_product((value != 0) | has_underflow, operand_shape, is_left)
        outputs, entries, elements = (array.ravel() for array in np.broadcast_arrays(*indices))
        products = self.algebra.scale_rows(form[elements], self._get_coefficients(matrix).ravel()[entries])
        return build_matrix(outputs, np.arange(len(outputs)), (size, len(outputs))) @ products

    def _separate_sums(self, form: Form) -> Form:
        """Replace the rows of a short form by variables, if they read many. Their constants remain."""
        algebra, row_count = self.algebra, form.shape[0]
        is_affordable = len(self._sum_variables) + row_count <= SPARSITY.max_sum_count
        if not (is_affordable and form.nnz > SPARSITY.max_dense_length * row_count):
            return form
        is_constant = algebra.term_variables[: form.shape[1]] == ONE
        variables, variable_form = algebra.create_variables(row_count)
        self._sum_variables = np.append(self._sum_variables, variables)
        self._sums.append(form @ sparse.diags_array(~is_constant, dtype=float))
        return algebra.add(variable_form, form @ sparse.diags_array(is_constant, dtype=float))

    def _apply_substitutions(self, form: Form) -> Form:
        for variables, definitions in self._substitutions:
            form = self.algebra.substitute(form, variables, definitions)
        return form

    def _trace_cumulative_sum(self, node: Apply, shape: tuple[int, ...]) -> Form:
        algebra, elements = self.algebra, np.moveaxis(enumerate_elements(shape), node.op.axis, -1)
        increments, size = self._apply_substitutions(self._forms[node.inputs[0]]), elements.size
        shift = build_matrix(elements[..., 1:], elements[..., :-1], (size, size))  # to the previous element
        rows, terms, constants = self._select_pivots(
            increments if elements.shape[-1] > SPARSITY.max_dense_length else increments[:0]
        )
        new_variables, new_form = algebra.create_variables(len(rows))
        selection = build_matrix(rows, np.arange(len(rows)), (size, len(rows)))
        # An output without a variable of its own is the previous output plus its increment.
        is_derived = sparse.diags_array(~np.isin(np.arange(size), rows), dtype=float)
        outputs = carried = algebra.add(selection @ new_form, is_derived @ increments)
        for _ in range(SPARSITY.max_dense_length):
            outputs += (carried := is_derived @ (shift @ carried))
        if carried.nnz:
            raise NotImplementedError(f"{node.op} has no variable for each element of its input")
        if len(rows):
            self._replace_variables(
                (outputs - shift @ outputs)[rows], increments[rows], terms, constants, new_variables
            )
        return outputs

    def _select_pivots(self, increments: Form) -> tuple[Array, Array, Array]:
        """Return the rows with a variable that no other entry reads, and its term and constant in each."""
        entries = increments.tocoo()
        variables = self.algebra.term_variables[entries.col]
        if np.isin(variables, self._sum_variables).any():
            raise NotImplementedError("a cumulative sum reads a sum")
        is_private = (np.bincount(variables)[variables] == 1) & (variables != ONE)
        # A constant coefficient is preferred, because the definition divides by it.
        candidates = np.flatnonzero(is_private)
        candidates = candidates[
            np.argsort(self.algebra.term_coefficients[entries.col[candidates]], stable=True)
        ]
        rows, first = np.unique(entries.row[candidates], return_index=True)
        return rows, entries.col[candidates[first]], entries.data[candidates[first]]

    def _replace_variables(
        self, differences: Form, increments: Form, terms: Array, constants: Array, new_variables: Array
    ) -> None:
        """Solve `differences = increments` for the variable of one term in each row."""
        algebra, rows = self.algebra, np.arange(len(terms))
        coefficients, variables = algebra.term_coefficients[terms], algebra.term_variables[terms]
        remainder = increments - build_matrix(rows, terms, increments.shape, constants)
        definitions = sparse.diags_array(1 / constants) @ algebra.add(differences, -remainder)
        self._substitutions.append((variables, algebra.scale_rows(definitions, coefficients, np.divide)))
        self._determinant_factors.append(
            algebra.scale_rows(algebra.create_constants(1 / constants), coefficients, np.divide)
        )
        replacements = np.arange(algebra.variable_count)
        replacements[variables] = new_variables
        self._variables = replacements[self._variables]
