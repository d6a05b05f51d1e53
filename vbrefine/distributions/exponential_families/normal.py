"""A multivariate normal factor with a block-diagonal covariance.

The blocks are the connected components of the graph that joins two elements if the log joint multiplies them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from vbrefine.arrays import LOG_2PI, Array, Rng, label_connected_components
from vbrefine.distributions.exponential_families.base import Coefficients, Factor, Moments
from vbrefine.distributions.exponential_families.latent import Latent
from vbrefine.errors import ModelError
from vbrefine.transforms.gaussian import MAX_DENSE_DIMENSION

# A Cholesky pivot over its diagonal entry. Rounding can leave a singular matrix a pivot below this.
MIN_RELATIVE_PIVOT = 1e-14


@dataclass(frozen=True, eq=False)
class Normal(Factor):
    """The sufficient statistics are `x - origin` (key 1.0) and its blocks' outer products (key "pair").

    Attributes:
        blocks: For each block size, the flat element indices, of shape (blocks, block size).
        mean: Shape (elements,).
        covariance_factors: For each block size, upper-triangular U such that `U @ U.mT` are the covariances.
        origin: Broadcasts against `mean`.
    """

    blocks: tuple[Array, ...]
    mean: Array
    covariance_factors: tuple[Array, ...] = ()
    origin: Array = field(default_factory=lambda: np.zeros(1))

    @classmethod
    def from_element_pairs(cls, latent: Latent, pairs: Sequence[Sequence[Array]]) -> Self:
        """Build an unfitted factor. Each of `pairs` is two index arrays, whose elements a term multiplies."""
        edges = np.hstack([np.zeros((2, 0), int), *([*map(np.ravel, pair)] for pair in pairs)])
        block_labels = label_connected_components(edges, latent.size)
        order = np.argsort(block_labels, kind="stable")
        sizes = np.bincount(block_labels)[block_labels[order]]
        if sizes.max() > MAX_DENSE_DIMENSION:
            raise ModelError(
                f"{sizes.max():,} elements of {latent.name} depend on one another, and a factor's "
                f"covariance is limited to {MAX_DENSE_DIMENSION:,}. Use family='lowrank' or 'structured'."
            )
        blocks = tuple(order[sizes == size].reshape(-1, size) for size in np.unique(sizes))
        origin = np.zeros(1) if latent.origin is None else latent.origin.ravel()
        return cls(latent.name, latent.shape, blocks, np.zeros(latent.size), origin=origin)

    @cached_property
    def pair_indices(self) -> tuple[Array, Array]:
        """`(row, column)`: the product of elements i and j is at `row[i] + column[j]` in statistic "pair"."""
        row, column = np.zeros((2, len(self.mean)), int)
        for block, pair_slice in self._iterate_blocks():
            row[block] = np.arange(pair_slice.start, pair_slice.stop, block.shape[1]).reshape(block.shape)
            column[block] = np.arange(block.shape[1])
        return row, column

    def update(self, coefficients: Coefficients) -> Self:
        mean, covariance_factors = np.empty_like(self.mean), []
        for block, pair_slice in self._iterate_blocks():
            quadratic = coefficients["pair"][pair_slice].reshape(*block.shape, -1)
            upper = compute_inverse_cholesky(self, -(quadratic + quadratic.mT))
            mean[block] = np.matvec(upper, np.vecmat(coefficients[1.0][block], upper))
            covariance_factors.append(upper)
        return replace(self, mean=mean + self.origin, covariance_factors=tuple(covariance_factors))

    def find_maximum(self, coefficients: Coefficients) -> Array:
        return self.update(coefficients).mean

    def compute_moments(self) -> Moments:
        covariances = np.concatenate([(upper @ upper.mT).ravel() for upper in self.covariance_factors])
        statistics = self.compute_statistics(self.mean)
        return {**statistics, "pair": statistics["pair"] + covariances}

    def compute_statistics(self, value: Array) -> Moments:
        value = value - self.origin
        products = [(value[block][:, :, None] * value[block][:, None]).ravel() for block in self.blocks]
        return {1.0: value, "pair": np.concatenate(products)}

    def compute_entropy(self) -> float:
        return self._compute_log_normalizer() + len(self.mean) / 2

    def get_centre(self) -> Array:
        return self.mean

    def sample(self, count: int, rng: Rng) -> Array:
        deviations = np.empty((len(self.mean), count))
        for block, upper in zip(self.blocks, self.covariance_factors, strict=True):
            deviations[block] = upper @ rng.standard_normal((*block.shape, count))
        return deviations.T + self.mean

    def log_density(self, values: Array) -> Array:
        deviations, squared_distances = (values - self.mean).T, np.zeros(len(values))
        for block, upper in zip(self.blocks, self.covariance_factors, strict=True):
            squared_distances += np.square(np.linalg.inv(upper) @ deviations[block]).sum(axis=(0, 1))
        return -squared_distances / 2 - self._compute_log_normalizer()

    def get_parameters(self) -> dict[str, Array]:
        sd = np.empty_like(self.mean)
        for block, upper in zip(self.blocks, self.covariance_factors, strict=True):
            sd[block] = np.linalg.norm(upper, axis=-1)
        return {"mean": self.mean.reshape(self.shape), "sd": sd.reshape(self.shape)}

    def _compute_log_normalizer(self) -> float:
        log_determinant = sum(np.log(np.linalg.diagonal(upper)).sum() for upper in self.covariance_factors)
        return log_determinant + len(self.mean) * LOG_2PI / 2

    def _iterate_blocks(self) -> Iterator[tuple[Array, slice]]:
        """Yield each array in `blocks`, with its slice of the statistic "pair"."""
        start = 0
        for block in self.blocks:
            stop = start + block.size * block.shape[1]
            yield block, slice(start, stop)
            start = stop


def compute_inverse_cholesky(factor: Factor, precisions: Array) -> Array:
    """Return upper-triangular U such that `U @ U.mT` are the inverses of `precisions`.

    Raises:
        DegenerateFactorError: A matrix is not positive definite. The message names `factor`.
    """
    try:
        lower = np.linalg.cholesky(precisions)
    except np.linalg.LinAlgError:
        lower = np.zeros_like(precisions)
    pivots = np.linalg.diagonal(lower) ** 2
    factor.require_valid(pivots > MIN_RELATIVE_PIVOT * np.abs(np.linalg.diagonal(precisions)))
    return np.linalg.inv(lower).mT
