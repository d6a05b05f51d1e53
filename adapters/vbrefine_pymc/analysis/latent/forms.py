"""An algebra of affine forms: sparse matrices whose columns are terms, each a variable times a coefficient.

A coefficient is an element of a tensor that depends only on the hyperparameters, or a product or a quotient
of two earlier ones. The algebra records these as a program, so that new values cost no sparse operation.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pytensor.graph import Variable
from scipy import sparse

from vbrefine.arrays import Array, find_unique_pairs
from vbrefine.target.latent_structure import ScaledMatrix
from vbrefine_pymc.analysis.latent.operators import build_matrix

type Form = sparse.csr_array  # (element, term)

ONE = 0  # the index of the constant 1, as a variable, a coefficient and a term


class CoefficientStep(NamedTuple):
    """Computes the coefficients `outputs` by applying `function` to those at `left` and `right`."""

    outputs: slice
    function: np.ufunc
    left: Array
    right: Array


@dataclass(frozen=True)
class CoefficientProgram:
    count: int
    tensor_slices: list[slice]
    steps: list[CoefficientStep]

    def run(self, tensors: list[Array], point_count: int) -> Array:
        """Return an array of shape (point, coefficient). Each tensor has the points on its first axis."""
        values = np.ones((point_count, self.count))
        for outputs, tensor in zip(self.tensor_slices, tensors, strict=True):
            values[:, outputs] = tensor.reshape(len(tensor), -1)
        for outputs, function, left, right in self.steps:
            function(values[:, left], values[:, right], out=values[:, outputs])
        return values


class FormAlgebra:
    """Creates variables, coefficients and terms. A form has columns only for the terms that preceded it."""

    def __init__(self) -> None:
        self.term_variables, self.term_coefficients = np.array([ONE]), np.array([ONE])
        self.variable_count = self._coefficient_count = 1
        self.tensor_slices: dict[Variable, slice] = {}
        self._steps: list[CoefficientStep] = []

    def get_program(self) -> CoefficientProgram:
        return CoefficientProgram(self._coefficient_count, list(self.tensor_slices.values()), self._steps)

    def create_variables(self, count: int) -> tuple[Array, Form]:
        """Return the indices of `count` new variables, and the form of each."""
        variables = self.variable_count + np.arange(count)
        self.variable_count += count
        terms = self._create_terms(variables, np.full(count, ONE))
        return variables, build_matrix(np.arange(count), terms, (count, len(self.term_variables)))

    def create_constants(self, values: Array) -> Form:
        return build_matrix(np.arange(values.size), ONE, (values.size, 1), values.ravel())

    def get_tensor_coefficients(self, tensor: Variable, shape: tuple[int, ...]) -> Array:
        """Return the coefficient of each element of a tensor that depends only on the hyperparameters."""
        if tensor not in self.tensor_slices:
            self.tensor_slices[tensor] = self._allocate_coefficients(int(np.prod(shape)))
        return np.r_[self.tensor_slices[tensor]].reshape(shape)

    def widen(self, form: Form) -> Form:
        """Return `form` with a column for every term."""
        return sparse.csr_array(
            (form.data, form.indices, form.indptr), (form.shape[0], len(self.term_variables))
        )

    def add(self, *forms: Form) -> Form:
        first, *others = map(self.widen, forms)
        return sum(others, first)

    def stack(self, *forms: Form) -> Form:
        return sparse.vstack([self.widen(form) for form in (sparse.csr_array((0, 1)), *forms)], "csr")

    def scale_rows(self, form: Form, coefficients: Array, function: np.ufunc = np.multiply) -> Form:
        """Multiply or divide each row of `form` by one coefficient."""
        terms, factors, term_indices = find_unique_pairs(
            form.indices, coefficients.repeat(np.diff(form.indptr))
        )
        left, right, product_indices = find_unique_pairs(self.term_coefficients[terms], factors)
        if function is np.multiply and not left.any():  # all are products with 1
            products = right
        else:
            self._steps.append(CoefficientStep(self._allocate_coefficients(len(left)), function, left, right))
            products = np.r_[self._steps[-1].outputs]
        new_terms = self._create_terms(self.term_variables[terms], products[product_indices])
        return sparse.csr_array(
            (form.data.copy(), new_terms[term_indices], form.indptr.copy()),
            (form.shape[0], len(self.term_variables)),
        )

    def substitute(self, form: Form, variables: Array, definitions: Form) -> Form:
        """Replace each of `variables` by the corresponding row of `definitions`."""
        rows = np.full(self.variable_count, -1)
        rows[variables] = np.arange(len(variables))
        terms = np.unique(form.indices)
        replaced = terms[rows[self.term_variables[terms]] >= 0]
        if not len(replaced):
            return form
        expansions = self.scale_rows(
            definitions[rows[self.term_variables[replaced]]], self.term_coefficients[replaced]
        )
        kept = np.setdiff1d(terms, replaced)
        return self.add(form[:, replaced] @ expansions, form @ build_matrix(kept, kept, (form.shape[1],) * 2))

    def to_matrix(self, form: Form, columns: Array, column_count: int) -> ScaledMatrix:
        """Drop the unused terms, and merge equal ones. `columns` has the column of each variable."""
        terms = np.unique(form.indices)
        variables, coefficients, merged = find_unique_pairs(
            self.term_variables[terms], self.term_coefficients[terms]
        )
        constants = form @ build_matrix(terms, merged, (form.shape[1], len(variables)))
        return ScaledMatrix(constants, columns[variables], coefficients, column_count)

    def _allocate_coefficients(self, count: int) -> slice:
        self._coefficient_count += count
        return slice(self._coefficient_count - count, self._coefficient_count)

    def _create_terms(self, variables: Array, coefficients: Array) -> Array:
        self.term_variables = np.append(self.term_variables, variables)
        self.term_coefficients = np.append(self.term_coefficients, coefficients)
        return np.arange(len(self.term_variables) - len(variables), len(self.term_variables))
