"""The Gaussian approximation of the latents given the hyperparameters, as a map from a standard normal.

With a precision matrix L L', the variables are their mean plus the solution of L' x = u. That whitens a
centred and a non-centred model alike.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vbrefine.arrays import Array
from vbrefine.latent.assembly import assemble_separately, get_analysis
from vbrefine.latent.cholesky import CholeskyFactor, LowRankRoot, factorize_matrices
from vbrefine.target.latent_structure import LatentStructure


class ConditionalMaps(NamedTuple):
    """The maps at a batch of hyperparameters.

    The methods take and return arrays of shape (point, latent), whose rows are divided evenly among the maps,
    in order. A single map therefore serves any number of points.

    Attributes:
        coefficients: Of the hyperparameters, of shape (map, coefficient).
        root: Of the update by the sums, if there are any.
        log_jacobians: Of `forward`. They are not finite where the factorisation failed.
        is_displaced: Whether a map belongs to other hyperparameters, as the factorisation failed at its own.
    """

    structure: LatentStructure
    coefficients: Array
    factor: CholeskyFactor
    root: LowRankRoot | None
    whitened_means: Array
    log_jacobians: Array
    is_displaced: Array

    @classmethod
    def from_site_entries(
        cls, structure: LatentStructure, coefficients: Array, entries: Array
    ) -> ConditionalMaps:
        """`entries` has a row for each map, in the order of a `SitePattern`."""
        return cls.from_values(structure, coefficients, assemble_separately(structure, coefficients, entries))

    @classmethod
    def from_values(cls, structure: LatentStructure, coefficients: Array, values: Array) -> ConditionalMaps:
        """`values` are those of the precision matrices, as their `Ordering` stores them."""
        factor, extras, extra_block = factorize_matrices(get_analysis(structure).ordering, values)
        means, log_jacobians, root = -extras[..., -1:], -factor.log_determinant, None
        if count := structure.sum_count:
            sums = factor.solve_lower(structure.compute_sum_matrices(coefficients).mT)
            weights = np.tile(np.eye(2 * count, k=count) + np.eye(2 * count, k=-count), (len(values), 1, 1))
            weights[:, :count, :count] = extra_block[:, :-1, :-1]
            root = LowRankRoot.from_update(np.concatenate([sums, extras[..., :-1]], axis=2), weights)
            means = root.multiply(means - sums @ extra_block[:, :-1, -1:], -1)
            log_jacobians -= root.log_determinant
        if structure.latent_map is not None:
            log_jacobians += np.log(np.abs(structure.determinant_factors.compute_data(coefficients))).sum(1)
        return cls(structure, coefficients, factor, root, means, log_jacobians, np.zeros(len(values), bool))

    @staticmethod
    def concatenate(batches: Sequence[ConditionalMaps]) -> ConditionalMaps:
        return batches[0] if len(batches) == 1 else _combine_arrays(np.concatenate, batches)

    @property
    def is_valid(self) -> Array:
        return np.isfinite(self.log_jacobians)

    def select(self, indices: Any) -> ConditionalMaps:
        return _combine_arrays(lambda arrays: arrays[0][indices], [self])

    def assign(self, indices: Array, source: ConditionalMaps, source_indices: Array) -> None:
        """Overwrite the maps at `indices` by those of `source` at `source_indices`."""

        def copy_rows(arrays: Sequence[Array]) -> None:
            for index, source_index in zip(indices, source_indices, strict=True):
                arrays[0][index] = arrays[1][source_index]

        _combine_arrays(copy_rows, [self, source])

    def forward(self, whitened: Array) -> Array:
        return self.convert_variables(self.compute_variables(whitened))

    def pull_back(self, gradients: Array) -> Array:
        """Map gradients with respect to the latents to those with respect to the standard normal."""
        whitened = self.factor.solve_lower(self._to_columns(self.convert_gradients(gradients)))
        return _to_rows(self._multiply_root(whitened, -1))

    def inverse(self, latents: Array) -> Array:
        variables = self.structure.solve_variables(self.coefficients, self._to_columns(latents))
        return _to_rows(self._multiply_root(self.factor.multiply_upper(variables), 1) - self.whitened_means)

    def compute_variables(self, whitened: Array) -> Array:
        shifted = self._to_columns(whitened) + self.whitened_means
        return _to_rows(self.factor.solve_upper(self._multiply_root(shifted, -1)))

    def compute_predictors(self, whitened: Array) -> Array:
        return self._convert_to_predictors(self.compute_variables(whitened))

    def compute_means(self) -> tuple[Array, Array]:
        """Return each map's means of the latents and of the predictors."""
        variables = self.compute_variables(np.zeros((len(self.coefficients), self.structure.latent_count)))
        return self.convert_variables(variables), self._convert_to_predictors(variables)

    def convert_variables(self, variables: Array) -> Array:
        """Return the latents."""
        if (latent_map := self.structure.latent_map) is None:
            return variables
        constants = np.zeros((len(variables), self.structure.sum_count + 1))
        constants[:, -1] = 1
        return _to_rows(
            latent_map.multiply(self.coefficients, self._to_columns(np.hstack([variables, constants])))
        )

    def convert_gradients(self, gradients: Array) -> Array:
        """Map the latents' gradients to those of the variables."""
        if (latent_map := self.structure.latent_map) is None:
            return gradients
        extended = latent_map.multiply(self.coefficients, self._to_columns(gradients), is_transposed=True)
        return _to_rows(extended[:, : gradients.shape[1]])

    def _convert_to_predictors(self, variables: Array) -> Array:
        return _to_rows(self.structure.compute_predictors(self.coefficients, self._to_columns(variables)))

    def _multiply_root(self, vectors: Array, exponent: int) -> Array:
        return vectors if self.root is None else self.root.multiply(vectors, exponent)

    def _to_columns(self, rows: Array) -> Array:
        return rows.reshape(len(self.coefficients), -1, rows.shape[1]).mT


def _to_rows(columns: Array) -> Array:
    return columns.mT.reshape(-1, columns.shape[1])


def _combine_arrays(function: Callable[[Sequence[Array]], Any], items: Sequence[Any]) -> Any:
    """Return the first of `items`, with each array replaced by `function` of that array of every item."""
    if isinstance(first := items[0], np.ndarray):
        return function(items)
    if not isinstance(first, list | tuple):
        return first
    fields = [_combine_arrays(function, members) for members in zip(*items, strict=True)]
    return fields if isinstance(first, list) else type(first)(*fields)
