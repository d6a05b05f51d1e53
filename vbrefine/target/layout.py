"""The mapping between named free variables and the indices of a flat, unconstrained point."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vbrefine.arrays import Array
from vbrefine.errors import ModelError
from vbrefine.validation import format_unknown_name


@dataclass(frozen=True)
class Block:
    """One free variable, in unconstrained space.

    Attributes:
        name: The variable's name in the model.
        shape: Its unconstrained shape.
        bounds: The inclusive minimum and maximum of a discrete variable, either of which may be infinite.
            None for a continuous variable.
        prior: With "flat" or "unknown", the posterior is tested for impropriety along this variable.
            With "flat", the log evidence is also omitted from the result.
        drops_last_value: Whether the last axis omits one element, equal to minus the sum of the others, as
            the log ratios of a simplex do.
        is_cholesky_factor: Whether the values are the Cholesky factor of a covariance matrix, packed by rows,
            with the log of its diagonal.
    """

    name: str
    shape: tuple[int, ...]
    bounds: tuple[float, float] | None = None
    prior: Literal["proper", "flat", "unknown"] = "proper"
    drops_last_value: bool = False
    is_cholesky_factor: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_discrete(self) -> bool:
        return self.bounds is not None


class Layout:
    """The concatenation of blocks, continuous ones first. Discrete values are stored as integral floats.

    Attributes:
        blocks: The blocks, in storage order.
        slices: The flat indices of each block, by name.
        size: The length of a point, equal to `continuous_size + discrete_size`.
    """

    def __init__(self, blocks: Iterable[Block]) -> None:
        self.blocks = tuple(sorted(blocks, key=lambda block: block.is_discrete))
        stops = np.cumsum([block.size for block in self.blocks]).tolist()
        self.slices = {
            block.name: slice(stop - block.size, stop) for block, stop in zip(self.blocks, stops, strict=True)
        }
        self.size = sum(block.size for block in self.blocks)
        self.continuous_size = sum(block.size for block in self.blocks if not block.is_discrete)
        self.discrete_size = self.size - self.continuous_size
        if not self.size:
            raise ModelError("The model has no free variables, so there is nothing to infer. Add a prior.")

    def get_indices(self, name: str) -> Array:
        """Return the flat indices of the variable `name`. Raises ModelError if there is no such variable."""
        if name not in self.slices:
            raise ModelError(format_unknown_name("free variable", name, self.slices))
        return np.arange(self.slices[name].start, self.slices[name].stop)

    def get_indices_by_size(self) -> list[Array]:
        """Return the indices of every continuous variable, smallest first, as hyperparameters tend to be."""
        return sorted(
            (self.get_indices(block.name) for block in self.blocks if not block.is_discrete), key=len
        )

    def split(self, points: Array) -> dict[str, Array]:
        """Split `points` of shape (..., size) into arrays of shape (..., *block.shape), int64 if discrete."""
        values = {}
        for block in self.blocks:
            value = points[..., self.slices[block.name]].reshape(points.shape[:-1] + block.shape)
            values[block.name] = value.astype(np.int64) if block.is_discrete else value
        return values

    def join(self, values: dict[str, Array]) -> Array:
        """Concatenate the named values of one point into an array of shape (size,)."""
        return np.concatenate([np.ravel(values[block.name]) for block in self.blocks], dtype=float)

    def get_label(self, index: int) -> str:
        """Return the label of the coordinate at flat `index`, such as "beta[1, 2]"."""
        block = next(block for block in self.blocks if index < self.slices[block.name].stop)
        return format_element_label(block.name, block.shape, index - self.slices[block.name].start)

    def get_discrete_bounds(self) -> Array:
        """Return the minima and maxima of the discrete coordinates, of shape (2, discrete_size)."""
        blocks = [block for block in self.blocks if block.is_discrete]
        bounds = np.reshape([block.bounds for block in blocks], (-1, 2)).astype(float)
        return np.repeat(bounds, [block.size for block in blocks], axis=0).T


def format_element_label(name: str, shape: tuple[int, ...], flat_index: int) -> str:
    """Return a label such as "beta[1, 2]" for an element of a variable, or `name` for a scalar."""
    return f"{name}[{', '.join(map(str, np.unravel_index(flat_index, shape)))}]" if shape else name
