"""Converts arrays and checks to the groups of a result tree, with ArviZ's dims and coords, and back."""

import re
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from vbrefine.arrays import Array
from vbrefine.diagnostics.checks import Check
from vbrefine.storage.groups import Coordinate, Dims, Group
from vbrefine.target.base import Labels

SAMPLE_DIMS = ("chain", "draw")
# Entries in each cache of coordinates. `refine_many` builds the same few dozen for every data set.
COORDINATE_CACHE_SIZE = 256

type Coordinates = Mapping[Hashable, Coordinate]


def escape_name(name: str) -> str:
    """Replace "/", which a DataTree reads as a path, by "%2F". A "%" is escaped only if it is ambiguous."""
    if "%" in name:
        name = re.sub("%(?=2F|25)", "%25", name)
    return name.replace("/", "%2F")


def unescape_name(name: str) -> str:
    return re.sub("%2F|%25", lambda match: "/" if match[0] == "%2F" else "%", name)


class DatasetLabeller:
    """Gives arrays the dims and coords that `pm.sample` would."""

    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self._coordinates: dict[tuple[str, int], Coordinates] = {}

    def build_group(
        self,
        arrays: Mapping[str, Array],
        leading_dims: Sequence[str] = SAMPLE_DIMS,
        attrs: Mapping[str, str] | None = None,
    ) -> Group:
        """Return the group of `arrays`, whose axes are `leading_dims` followed by the variable's own."""
        variables, coords = {}, dict[Hashable, Coordinate]()
        for name, values in arrays.items():
            values = np.asarray(values) if leading_dims else np.atleast_1d(values)
            model_dims = [*self._labels.dims.get(name, ()), *[None] * values.ndim]
            axes = range(values.ndim - len(leading_dims))
            dims = [*leading_dims, *(model_dims[axis] or f"{name}_dim_{axis}" for axis in axes)]
            variables[escape_name(name)] = tuple(map(escape_name, dims)), values
            for dim, size in zip(dims, values.shape, strict=True):
                coords |= self._get_coordinates(dim, size)
        return Group(variables, coords, attrs or {})

    def _get_coordinates(self, dim: str, size: int) -> Coordinates:
        """Return the model's labels for `dim` if there are `size` of them, and otherwise a range."""
        if (dim, size) not in self._coordinates:
            labels = self._labels.coords.get(dim, ())
            if size and len(labels) == size:
                self._coordinates[dim, size] = _build_label_coordinates(escape_name(dim), list(labels))
            else:
                self._coordinates[dim, size] = build_range_coordinates(escape_name(dim), size)
        return self._coordinates[dim, size]


def build_plain_group(variables: Mapping[str, tuple[Dims, Array]]) -> Group:
    """Return the group of `variables`. As in a Dataset, one named after its only dim is a coordinate."""
    data_variables, coords = {}, dict[Hashable, Coordinate]()
    for name, (dims, values) in variables.items():
        if dims == (name,):
            coords |= _build_value_coordinates(name, tuple(values.tolist()), values.dtype)
        else:
            data_variables[name] = dims, values
    return Group(data_variables, coords)


def build_checks_group(checks: Sequence[Check]) -> Group:
    """Return a table with a row for each check, indexed by its name along the dim "check"."""
    dtypes = {"value": float, "threshold": float, "passed": bool, "variable": str, "name": str}
    columns: dict[str, tuple[Dims, Array]] = {
        name: (("check",), np.array([getattr(check, name) for check in checks], dtype))
        for name, dtype in dtypes.items()
    }
    columns["check"] = columns.pop("name")
    return build_plain_group(columns)


def read_checks(node: xr.DataTree) -> tuple[Check, ...]:
    """Return the checks in a stage's `checks` group."""
    columns = (
        node.variables[name].values.tolist() for name in ("check", "value", "threshold", "passed", "variable")
    )
    return tuple(Check(*row) for row in zip(*columns, strict=True))


def select_draws(draws: xr.Dataset, indices: Array) -> xr.Dataset:
    """Return the draws at `indices`, of shape (chain, draw), into the concatenated chains, relabelled."""
    chain, draw = (xr.Variable(SAMPLE_DIMS, index) for index in np.divmod(indices, draws.sizes["draw"]))
    coords = dict(zip(SAMPLE_DIMS, map(np.arange, indices.shape), strict=True))
    return draws.drop_vars(SAMPLE_DIMS).isel(chain=chain, draw=draw).assign_coords(coords)


@lru_cache(COORDINATE_CACHE_SIZE)
def build_range_coordinates(dim: str, size: int) -> Coordinates:
    return _split_coordinates(xr.Coordinates({dim: np.arange(size)}))


@lru_cache(COORDINATE_CACHE_SIZE)
def _build_value_coordinates(dim: str, values: tuple[Any, ...], dtype: np.dtype) -> Coordinates:
    return _split_coordinates(xr.Coordinates({dim: np.array(values, dtype)}))


def _build_label_coordinates(dim: str, labels: list[Any]) -> Coordinates:
    """Return the coordinate `dim`, and if the labels are tuples, a coordinate for each level too."""
    index = pd.Index(labels)
    if isinstance(index, pd.MultiIndex):
        return _split_coordinates(xr.Coordinates.from_pandas_multiindex(index, dim))
    values = np.array(labels) if index.inferred_type == "string" else index
    return _split_coordinates(xr.Coordinates({dim: (dim, values)}))


def _split_coordinates(coords: xr.Coordinates) -> Coordinates:
    return {name: Coordinate(coords.variables[name], index) for name, index in coords.xindexes.items()}
