"""The structure of a latent Gaussian model (Rue, Martino and Chopin 2009), as an adapter reports it.

Given a few hyperparameters, the log density is a function of predictors that are affine in the latents, and
its Hessian with respect to those predictors is sparse. Priors and likelihoods are not distinguished: the
residual of a prior is a predictor, as is a row's linear predictor.

The predictors are expressed in variables, one for each latent. They are the latents themselves, except that
the outputs of a cumulative sum replace its inputs. A matrix on the *extended* variables has further columns:
one for each sum over many variables, which would otherwise make it dense, and a last one for the constant 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from vbrefine.arrays import Array
from vbrefine.target.base import Target
from vbrefine.target.bounds import BoundsMap
from vbrefine.target.shared_pattern import SharedPattern, replace_data

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True, eq=False)
class ScaledMatrix:
    """A sparse matrix whose entries are constants times coefficients, which depend on the hyperparameters.

    A term is one column of the matrix times one coefficient.

    Attributes:
        constants: Of shape (row, term).
        columns: The column of each term.
        coefficient_indices: The coefficient of each term.
    """

    constants: csr_array
    columns: Array
    coefficient_indices: Array
    column_count: int

    def evaluate(self, coefficients: Array) -> csr_array:
        """Return the matrix for one vector of `coefficients`.

        It may have duplicate entries, which add up. It shares its indices, so they must not be modified.
        """
        return self.to_block_diagonal(coefficients[None])

    def to_block_diagonal(self, coefficients: Array) -> csr_array:
        """Like `evaluate`, with a block for each row of `coefficients`."""
        return self._template.to_matrix(self.compute_data(coefficients))

    def multiply(self, coefficients: Array, vectors: Array, is_transposed: bool = False) -> Array:
        """Multiply the matrix of each row of `coefficients` by `vectors`, of shape (matrix, row, column)."""
        return self._template.multiply(self.compute_data(coefficients), vectors, is_transposed)

    def compute_data(self, coefficients: Array) -> Array:
        """Return the entries for each row of `coefficients`."""
        return self.constants.data * coefficients.take(self._entry_coefficient_indices, axis=1)

    def get_pattern(self) -> csr_array:
        """Return a matrix that is positive wherever this one can be nonzero."""
        pattern = replace_data(self._template.pattern, np.ones(self.constants.nnz)).copy()
        pattern.sum_duplicates()
        return pattern

    @cached_property
    def _template(self) -> SharedPattern:
        constants, terms = self.constants, self.constants.indices
        arrays = constants.data, self.columns[terms].astype(terms.dtype), constants.indptr
        return SharedPattern(type(constants)(arrays, (constants.shape[0], self.column_count)))

    @cached_property
    def _entry_coefficient_indices(self) -> Array:
        return self.coefficient_indices[self.constants.indices]


class Relaxation(NamedTuple):
    """A model that is linear in the constrained values of bounded latents, continued beyond their bounds.

    Attributes:
        target: Its density, over points that hold those constrained values.
        bounds: Maps such points to the model's unconstrained ones.
    """

    target: Target
    bounds: BoundsMap


@dataclass(frozen=True, eq=False)
class LatentStructure:
    """Every continuous coordinate is a hyperparameter or a latent.

    Attributes:
        hyper_indices: The flat indices of the hyperparameters.
        latent_indices: The flat indices of the latents.
        predictors: Maps the extended variables to the predictors.
        sums: Maps the extended variables to the sums. Each may read earlier sums, but not the constant.
        latent_map: Maps the extended variables to the latents, or None if they are the same. It reads no sum.
        determinant_factors: One row for each replaced latent. The product of the rows' only entries is the
            determinant of `latent_map`, up to its sign.
        curvature_pattern: The symmetric sparsity pattern of the Hessian with respect to the predictors.
        compute_coefficients: Maps hyperparameters of shape (point, hyperparameter) to (point, coefficient).
        compute_scores: Maps hyperparameters, and predictors of shape (point, predictor), to the gradient of
            the log density with respect to the predictors.
        relaxation: If set, the latents and points are those of this model.
    """

    name: ClassVar[str] = "/latent_structure"  # identifies it in a stored result; no variable has this name
    hyper_indices: Array
    latent_indices: Array
    predictors: ScaledMatrix
    sums: ScaledMatrix
    latent_map: ScaledMatrix | None
    determinant_factors: ScaledMatrix
    curvature_pattern: csr_array
    compute_coefficients: Callable[[Array], Array]
    compute_scores: Callable[[Array, Array], Array]
    relaxation: Relaxation | None = None

    @property
    def latent_count(self) -> int:
        return len(self.latent_indices)

    @property
    def sum_count(self) -> int:
        return self.sums.constants.shape[0]

    def compute_sum_matrices(self, coefficients: Array) -> Array:
        """Return the dense map from the variables to the sums, for each row of `coefficients`."""
        size, identities = self.latent_count, np.tile(np.eye(self.sum_count), (len(coefficients), 1, 1))
        sums = self.sums.multiply(coefficients, identities, is_transposed=True).mT
        return np.linalg.inv(identities - sums[..., size:-1]) @ sums[..., :size]

    def compute_predictors(self, coefficients: Array, variables: Array) -> Array:
        """Map `variables`, of shape (row of `coefficients`, variable, point), to the predictors."""
        sums = [self.compute_sum_matrices(coefficients) @ variables] if self.sum_count else []
        extended = np.concatenate([variables, *sums, np.ones_like(variables[:, :1])], axis=1)
        return self.predictors.multiply(coefficients, extended)

    def solve_variables(self, coefficients: Array, latents: Array) -> Array:
        """Invert `latent_map` on `latents`, of shape (row of `coefficients`, latent, point)."""
        if self.latent_map is None:
            return latents
        from scipy.sparse.linalg import spsolve  # slow to import

        matrix = self.latent_map.to_block_diagonal(coefficients).tocsc()
        columns = np.tile(np.arange(self.latent_map.column_count), len(coefficients))
        constants = matrix @ (columns == columns[-1])
        right_sides = latents.reshape(len(constants), -1) - constants[:, None]
        return spsolve(matrix[:, columns < self.latent_count], right_sides).reshape(latents.shape)

    def join_points(self, hyperparameters: Array, latents: Array) -> Array:
        """Return flat points. `hyperparameters` broadcasts against the rows of `latents`."""
        points = np.empty((len(latents), self.latent_count + len(self.hyper_indices)))
        points[:, self.hyper_indices], points[:, self.latent_indices] = hyperparameters, latents
        return points
