"""Encodes the coordinates and attributes that netCDF would reject or alter, and decodes them again.

Their exact values are kept as tagged JSON in two attributes, so other netCDF readers can still open the file.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from vbrefine.storage.tagged_json import decode_index, decode_value, encode_index, encode_value

ENCODED_ATTRS_KEY, ENCODED_INDEXES_KEY = "vbrefine_attrs", "vbrefine_indexes"
# HDF5 reserves these names, or xarray reads them as instructions for decoding. So are all with a leading "_".
RESERVED_ATTRS = {
    *(
        ENCODED_ATTRS_KEY,
        ENCODED_INDEXES_KEY,
        "CLASS",
        "NAME",
        "DIMENSION_LIST",
        "DIMENSION_LABELS",
        "REFERENCE_LIST",
    ),
    *("add_offset", "bounds", "calendar", "coordinates", "dtype", "missing_value", "scale_factor"),
}
# xarray decodes numbers with such `units` as times.
TIME_UNITS = re.compile(r"since|^(day|hour|minute|(milli|micro|nano)?second)s?$")


def encode_dataset(dataset: xr.Dataset) -> xr.Dataset:
    """Return a copy that netCDF can hold. An index of an unsupported type becomes text, or stays a time."""
    original = dataset
    indexes = {}
    for dim in [dim for dim in dataset.dims if dim in dataset.indexes]:
        index = dataset.indexes[dim]
        if not (isinstance(dataset[dim].dtype, np.dtype) and dataset[dim].dtype.kind in "biufU"):
            indexes[dim] = encode_index(index) | {"object": dataset[dim].dtype == object}
            levels = list(index.names) if isinstance(index, pd.MultiIndex) else []
            is_time = isinstance(index.dtype, np.dtype) and index.dtype.kind in "mM"
            if not is_time:
                dataset = dataset.drop_vars([dim, *levels]).assign_coords(
                    {dim: [str(value) for value in index]}
                )
    dataset = dataset.copy().drop_encoding()
    dataset.attrs = _encode_attrs(original.attrs) | (
        {ENCODED_INDEXES_KEY: json.dumps(indexes)} if indexes else {}
    )
    for name, variable in dataset.variables.items():
        variable.attrs = _encode_attrs(original.variables[name].attrs, is_time=variable.dtype.kind in "mM")
    return dataset


def decode_dataset(dataset: xr.Dataset) -> xr.Dataset:
    """Invert `encode_dataset`."""
    attrs = dict(dataset.attrs)
    variable_attrs = {name: _decode_attrs(variable.attrs) for name, variable in dataset.variables.items()}
    for dim, encoded_index in json.loads(attrs.pop(ENCODED_INDEXES_KEY, "{}")).items():
        index = decode_index(encoded_index)
        if isinstance(index, pd.MultiIndex):
            dataset = dataset.drop_vars(dim).assign_coords(xr.Coordinates.from_pandas_multiindex(index, dim))
        else:
            dataset = dataset.assign_coords(
                {dim: (dim, index.to_numpy(object) if encoded_index["object"] else index)}
            )
    dataset = dataset.copy().drop_encoding()
    dataset.attrs = _decode_attrs(attrs)
    for name, decoded in variable_attrs.items():
        dataset.variables[name].attrs = decoded
    return dataset


def _encode_attrs(attrs: Mapping[Any, Any], is_time: bool = False) -> dict[str, Any]:
    """Keep the attributes that netCDF supports, and encode the rest. xarray sets the `units` of a time."""
    native_attrs = {
        name: value
        for name, value in attrs.items()
        if _is_supported_name(name) and _is_supported_value(value)
    }
    if "units" in native_attrs and (is_time or TIME_UNITS.search(str(native_attrs["units"]))):
        del native_attrs["units"]
    pairs = [
        [encode_value(name), encode_value(value)] for name, value in attrs.items() if name not in native_attrs
    ]
    return native_attrs | ({ENCODED_ATTRS_KEY: json.dumps(pairs)} if pairs else {})


def _decode_attrs(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    native_attrs = {
        name: value.item() if isinstance(value, np.generic) else value for name, value in attrs.items()
    }
    stored = json.loads(native_attrs.pop(ENCODED_ATTRS_KEY, "[]"))
    pairs = stored.items() if isinstance(stored, dict) else stored  # format 1 has only text keys
    return native_attrs | {decode_value(name): decode_value(value) for name, value in pairs}


def _is_supported_name(name: Any) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z]\w*", name)) and name not in RESERVED_ATTRS


def _is_supported_value(value: Any) -> bool:
    """Return whether `value` is a number of at most 64 bits, text with no NUL or surrogate, or dims."""
    if type(value) is list:  # netCDF would read one string back without its list
        return len(value) > 1 and all(type(name) is str and _is_supported_name(name) for name in value)
    if isinstance(value, str):
        return type(value) is str and not re.search(r"[\0\ud800-\udfff]", value)
    return isinstance(value, float | np.float32 | np.int32 | np.int64) or (
        type(value) is int and abs(value) < 2**63
    )
