"""A flat index over the scalar elements of a posterior, for ranking thousands of them by a statistic."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import xarray as xr

from vbrefine.arrays import Array, split_into_slices
from vbrefine.results.datasets import SAMPLE_DIMS, unescape_name
from vbrefine.target.layout import format_element_label
from vbrefine.validation import format_unknown_name

type VariableNames = str | Sequence[str] | None

MAX_CHUNK_VALUES = 2**19  # bounds the float64 copy that a statistic receives to 4 MiB


def select_variables(available_names: Iterable[str], var_names: VariableNames) -> list[str]:
    """Return `var_names` as a list, or all `available_names` by default. An unknown name is a ValueError."""
    available_names = list(available_names)
    names = [var_names] if isinstance(var_names, str) else list(var_names or available_names)
    for name in names:
        if name not in available_names:
            raise ValueError(format_unknown_name("variable", name, available_names))
    return names


def find_draws(group: xr.DataTree) -> dict[str, xr.DataArray]:
    """Return the variables of `group` that contain numeric draws. A user may have added others."""
    return {
        unescape_name(str(name)): values
        for name, values in group.data_vars.items()
        if set(SAMPLE_DIMS) <= set(values.dims) and values.dtype.kind in "biuf"
    }


class ElementDraws:
    """The draws of the non-empty variables `var_names` in `group`, with their elements indexed consecutively.

    Attributes:
        variables: The draws of each variable, of shape (chain, draw, ...).
        chain_count: The number of chains.
        draw_count: The number of draws per chain.
        element_count: The total number of scalar elements.
    """

    def __init__(self, group: xr.DataTree, var_names: VariableNames = None) -> None:
        draws = find_draws(group)
        self.variables = {
            name: draws[name].transpose(*SAMPLE_DIMS, ...)
            for name in select_variables(draws, var_names)
            if draws[name].size
        }
        self.chain_count, self.draw_count = (group.sizes[dim] for dim in SAMPLE_DIMS)
        self._blocks = [
            variable.values.reshape(self.chain_count, self.draw_count, -1)
            for variable in self.variables.values()
        ]
        self._block_starts = np.cumsum([0, *(block.shape[-1] for block in self._blocks)])
        self.element_count = int(self._block_starts[-1])

    @property
    def total_draw_count(self) -> int:
        return self.chain_count * self.draw_count

    def compute_statistic(self, statistic: Callable[[Array], Array]) -> Array:
        """Apply `statistic`, which maps shape (chain, draw, element) to (..., element), to all elements."""
        chunk_width = MAX_CHUNK_VALUES // self.total_draw_count
        chunks = (
            block[..., columns]
            for block in self._blocks
            for columns in split_into_slices(block.shape[-1], chunk_width)
        )
        return np.concatenate([statistic(chunk.astype(float)) for chunk in chunks], axis=-1)

    def get_draws(self, indices: Iterable[int]) -> Array:
        """Return the draws of the elements `indices`, of shape (chain, draw, element)."""
        columns = [self._blocks[block][..., offset] for block, offset in map(self._locate_element, indices)]
        return np.stack(columns, axis=-1, dtype=float)

    def select_round_robin(self, max_count: int) -> Array:
        """Return up to `max_count` indices, from each variable in turn, so that small ones are included."""
        offsets = np.concatenate([np.arange(block.shape[-1]) for block in self._blocks])
        return np.argsort(offsets, kind="stable")[:max_count]

    def get_variable_name(self, index: int) -> str:
        return list(self.variables)[self._locate_element(index)[0]]

    def get_label(self, index: int) -> str:
        """Return the label that checks use, followed by any string coordinates, as in "beta[1] (slope)"."""
        variable = self.variables[self.get_variable_name(index)]
        multi_index = np.unravel_index(self._locate_element(index)[1], variable.shape[2:])
        coordinates = [
            variable[dim].values[dim_index]
            for dim, dim_index in zip(variable.dims[2:], multi_index, strict=True)
        ]
        suffix = ", ".join(coordinate for coordinate in coordinates if isinstance(coordinate, str))
        return self._check_labels[index] + (f" ({suffix})" if suffix else "")

    def find_indices(self, check_labels: Iterable[str]) -> list[int]:
        """Return the indices of the elements with these `Check.variable` labels, skipping unknown labels."""
        return [self._check_labels.index(label) for label in check_labels if label in self._check_labels]

    @cached_property
    def _check_labels(self) -> list[str]:
        return [
            format_element_label(name, variable.shape[2:], offset)
            for (name, variable), block in zip(self.variables.items(), self._blocks, strict=True)
            for offset in range(block.shape[-1])
        ]

    def _locate_element(self, index: int) -> tuple[int, int]:
        """Return the index of the element's variable, and its flat offset within that variable."""
        block = int(np.searchsorted(self._block_starts, index, side="right")) - 1
        return block, int(index - self._block_starts[block])


def argsort_descending(scores: Array) -> Array:
    """Return the indices of a stable descending sort, with NaN last."""
    return np.argsort(-scores, kind="stable")


def standardize_columns(columns: Array) -> Array:
    """Scale each column to mean 0 and standard deviation 1. A constant or non-finite column becomes zeros."""
    return np.nan_to_num((columns - columns.mean(axis=0)) / columns.std(axis=0), posinf=0, neginf=0)
