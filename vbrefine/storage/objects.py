"""Writes serialised objects to a group of the result tree, and reads them back."""

import json
from collections.abc import Sequence
from typing import Any

import xarray as xr

from vbrefine.arrays import Array
from vbrefine.storage.format_1 import migrate_format_1
from vbrefine.storage.groups import Group
from vbrefine.storage.serialization import ModelReference, deserialize_object, serialize_object
from vbrefine.target.base import Target
from vbrefine.target.capabilities import get_latent_structure, get_sites
from vbrefine.target.latent_structure import LatentStructure


def build_object_group(value: Any) -> Group:
    """Return a group with the JSON of `value` in the attribute "form", and its arrays as a0, a1, ..."""
    arrays: list[Array] = []
    serialized = serialize_object(value, arrays)
    variables = {
        f"a{index}": (tuple(f"a{index}_{axis}" for axis in range(array.ndim)), array)
        for index, array in enumerate(arrays)
    }
    return Group(variables, attrs={"form": json.dumps(serialized)})


def read_object(node: xr.DataTree, references: Sequence[ModelReference]) -> Any:
    """Invert `build_object_group`, for any format. `references` are stored only by name."""
    arrays = [node.variables[f"a{index}"].values for index in range(len(node.data_vars))]
    serialized = migrate_format_1(json.loads(node.attrs["form"]))
    return deserialize_object(serialized, arrays, {reference.name: reference for reference in references})


def read_model_object(node: xr.DataTree, target: Target) -> Any:
    """`read_object`, with the parts of `target` that the object refers to."""
    structure = get_latent_structure(target) if LatentStructure.name in node.attrs["form"] else None
    return read_object(node, [*get_sites(target), *filter(None, [structure])])
