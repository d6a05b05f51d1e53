"""The Gaussian families: mean-field and full-rank as in ADVI (Kucukelbir et al. 2017), and low-rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.errors import ModelError
from vbrefine.families.transport import TransportFamily
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace
from vbrefine.protocols import Differentiable
from vbrefine.target.base import Target
from vbrefine.transforms.gaussian import MAX_DENSE_DIMENSION, MAX_LOW_COST_DENSE_DIMENSION, Gaussian
from vbrefine.transforms.transport import Transport
from vbrefine.vi.krylov import fit_low_rank_gaussian
from vbrefine.vi.mean_field import fit_block_diagonal_gaussian
from vbrefine.vi.natural_gradient import fit_dense_gaussian

# Up to this dimension a mean-field fit uses the dense Hessian, for Newton steps in the mean. Empirical.
MAX_MASKED_FIT_DIMENSION = 2 * MAX_LOW_COST_DENSE_DIMENSION


@dataclass(frozen=True)
class FullRank(TransportFamily):
    """A Gaussian with any covariance."""

    name: ClassVar[str] = "fullrank"

    def validate_target(self, target: Target) -> None:
        super().validate_target(target)
        _validate_dense_dimension(target.layout.continuous_size)

    def fit_transport(
        self, density: Differentiable, target: Target, initial: Gaussian, rng: Rng, trace: OptimizationTrace
    ) -> OptimizationResult[Transport]:
        gaussian, converged = fit_dense_gaussian(density, Transport(), initial, rng, trace)
        return OptimizationResult(Transport((gaussian,)), converged)


@dataclass(frozen=True)
class LowRank(TransportFamily):
    """A diagonal Gaussian, rescaled along at most `rank` directions."""

    name: ClassVar[str] = "lowrank"
    has_dense_covariance: ClassVar[bool] = False
    rank: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank < 1:
            raise ValueError(f"rank must be at least 1, not {self.rank}. For rank 0, use family='meanfield'.")

    def validate_target(self, target: Target) -> None:
        super().validate_target(target)
        dimension = target.layout.continuous_size
        if min(self.rank, dimension) * dimension > MAX_DENSE_DIMENSION**2:
            raise ModelError(
                f"rank={self.rank} in {dimension:,} dimensions would not fit in memory (the limit is "
                f"{MAX_DENSE_DIMENSION**2:,} matrix entries). Reduce rank."
            )

    def fit_transport(
        self, density: Differentiable, target: Target, initial: Gaussian, rng: Rng, trace: OptimizationTrace
    ) -> OptimizationResult[Transport]:
        gaussian, converged = fit_low_rank_gaussian(density, Transport(), initial, self.rank, rng, trace)
        return OptimizationResult(Transport((gaussian,)), converged)


@dataclass(frozen=True)
class MeanField(TransportFamily):
    """Independent normals, except that each of `groups`, a list of variable names, has a full covariance."""

    name: ClassVar[str] = "meanfield"
    has_dense_covariance: ClassVar[bool] = False
    groups: Sequence[Sequence[str]] = ()

    def validate_target(self, target: Target) -> None:
        super().validate_target(target)
        layout, indices = target.layout, np.hstack([[], *self._get_group_indices(target)])
        unique_indices, counts = np.unique(indices, return_counts=True)
        if np.any(counts > 1):
            label = layout.get_label(int(unique_indices[counts.argmax()]))
            raise ModelError(
                f"{label} is repeated in groups=. A variable may be in only one of the mean-field groups."
            )
        if np.any(indices >= layout.continuous_size):
            raise ModelError(
                f"{layout.get_label(int(indices.max()))} is discrete, so it cannot be in a group."
            )
        _validate_dense_dimension(int(np.sqrt(len(indices) * layout.continuous_size)))

    def fit_transport(
        self, density: Differentiable, target: Target, initial: Gaussian, rng: Rng, trace: OptimizationTrace
    ) -> OptimizationResult[Transport]:
        dimension, blocks = len(initial.shift), self._get_group_indices(target)
        if dimension > MAX_MASKED_FIT_DIMENSION:
            gaussian, converged = fit_block_diagonal_gaussian(density, initial, blocks, rng, trace)
        else:
            mask = np.eye(dimension, dtype=bool)
            for indices in blocks:
                mask[np.ix_(indices, indices)] = True
            gaussian, converged = fit_dense_gaussian(density, Transport(), initial, rng, trace, mask)
        return OptimizationResult(Transport((gaussian,)), converged)

    def _get_group_indices(self, target: Target) -> list[Array]:
        """Return the flat indices of each non-empty group."""
        groups = [[group] if isinstance(group, str) else group for group in self.groups]
        return [np.hstack([target.layout.get_indices(name) for name in group]) for group in groups if group]


def select_gaussian_family(dimension: int, batch_size: int | None = None) -> TransportFamily:
    """Return the full-rank family where that costs little, and otherwise the low-rank one."""
    return (FullRank if dimension <= MAX_LOW_COST_DENSE_DIMENSION else LowRank)(batch_size=batch_size)


def _validate_dense_dimension(dimension: int) -> None:
    if dimension > MAX_DENSE_DIMENSION:
        raise ModelError(
            f"A full covariance in {dimension:,} dimensions would not fit in memory "
            f"(the limit is {MAX_DENSE_DIMENSION:,}). Use family='lowrank' or family='structured'."
        )
