"""Represents resampled draws without a copy, and converts flat draws to the variables of the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from vbrefine.arrays import Array
from vbrefine.target.base import Target
from vbrefine.target.capabilities import get_unmarginalized_target

# Deterministics are checked for convergence, and stored in every stage, up to this many values per draw
# or this fraction of the dimension (both empirical). More would cost more than the free variables.
MAX_CHECKED_VALUES, MAX_CHECKED_FRACTION = 256, 1 / 8


@dataclass(frozen=True, eq=False)
class ResampledDraws:
    """Stands for an array of shape (chain, draw, ...), whose draws are gathered only when they are read.

    Attributes:
        source: The weighted draws, of shape (chain, draw, ...) with their own numbers of chains and draws.
        indices: Of shape (chain, draw), into the concatenated chains of `source`.
    """

    source: Array
    indices: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.indices.shape + self.source.shape[2:]

    def __getitem__(self, key: tuple[Any, ...]) -> Array:
        """`key` indexes the chains, the draws and then the other axes. A leading `...` is the first two."""
        key = (slice(None), slice(None), *key[1:]) if key[0] is Ellipsis else key
        source = self.source[:, :, *key[2:]]
        # As arrays, even scalar indices give a copy, so no write to the result reaches `source`.
        return source[*map(np.asarray, np.divmod(self.indices[key[:2]], source.shape[1]))]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:, :], dtype)


def split_resampling(target: Target, points: Array | ResampledDraws) -> tuple[Array, Array | None]:
    """Return the points at which to compute the variables, and the indices that then resample them, if any.

    Marginalised variables are drawn separately for the duplicates of one point, so those are gathered first.
    """
    if isinstance(points, ResampledDraws) and get_unmarginalized_target(target) is target:
        return points.source, points.indices
    return np.asarray(points), None


def select_small_deterministics(target: Target, names: tuple[str, ...]) -> list[str]:
    """Return the smallest of the deterministics `names`, in the same order, up to the limit on values."""
    sizes = target.deterministics
    names_by_size = sorted(names, key=sizes.__getitem__)
    limit = max(MAX_CHECKED_VALUES, MAX_CHECKED_FRACTION * target.layout.size)
    total_sizes = dict(zip(names_by_size, np.cumsum([sizes[name] for name in names_by_size]), strict=True))
    return [name for name in names if total_sizes[name] <= limit]


def constrain_draws(
    target: Target,
    relabel: Callable[[Array], Array],
    points: Array | ResampledDraws,
    deterministics: list[str],
) -> dict[str, Array]:
    """Return the free variables and `deterministics`, each of shape (chain, draw, ...).

    Args:
        target: The model.
        relabel: Permutes the component labels of flat points.
        points: Of shape (chain, draw, flat).
        deterministics: The names of those to compute.
    """
    values = target.constrain(relabel(np.asarray(points).reshape(-1, points.shape[-1])), deterministics)
    return {name: value.reshape(points.shape[:2] + value.shape[1:]) for name, value in values.items()}
