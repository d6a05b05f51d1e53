"""Builds a resampled posterior from the weighted one, so that a result holds one copy of its large variables.

Such a variable is gathered when it is read, and then cached, exactly as xarray treats a variable in a file.
"""

import math
from dataclasses import replace
from typing import Any

from xarray.backends import BackendArray
from xarray.core import indexing

from vbrefine.arrays import Array
from vbrefine.results.datasets import SAMPLE_DIMS, build_range_coordinates
from vbrefine.runtime.draws import ResampledDraws
from vbrefine.storage.groups import Group

MAX_COPIED_BYTES = 2**26  # for one variable; a copy of less adds little to a run's peak memory


def build_resampled_group(weighted: Group, indices: Array) -> Group:
    """Return the draws of `weighted` at `indices`, of shape (chain, draw), into its concatenated chains."""
    variables = {
        name: (dims, _gather_or_defer(ResampledDraws(values, indices)))
        for name, (dims, values) in weighted.variables.items()
    }
    coords = dict(weighted.coords)
    for dim, size in zip(SAMPLE_DIMS, indices.shape, strict=True):
        coords |= build_range_coordinates(dim, size)
    return replace(weighted, variables=variables, coords=coords)


def _gather_or_defer(draws: ResampledDraws) -> Any:
    if math.prod(draws.shape) * draws.source.itemsize <= MAX_COPIED_BYTES:
        return draws[:, :]
    lazy: Any = indexing.LazilyIndexedArray(_LazyDraws(draws))
    return indexing.MemoryCachedArray(indexing.CopyOnWriteArray(lazy))


class _LazyDraws(BackendArray):
    def __init__(self, draws: ResampledDraws) -> None:
        self._draws, self.shape, self.dtype = draws, draws.shape, draws.source.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Array:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, self._draws.__getitem__
        )
