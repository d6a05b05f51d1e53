"""Serialises vbrefine's dataclasses as JSON and arrays, so that loading a file never needs pickle."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import Any

import numpy as np

from vbrefine.arrays import Array
from vbrefine.runtime.draws import ResampledDraws
from vbrefine.storage.tags import CLASS_PATH_BY_TAG, TAG_BY_CLASS_PATH
from vbrefine.target.hierarchy import Site
from vbrefine.target.latent_structure import LatentStructure

type ModelReference = Site | LatentStructure


def serialize_object(value: Any, arrays: list[Array]) -> Any:
    """Return `value` as JSON types, and append its arrays to `arrays`. Unknown objects become None."""
    match value:
        case np.ndarray() | ResampledDraws():
            arrays.append(np.asarray(value))
            return {"array": len(arrays) - 1}
        case np.generic():
            return value.item()
        case bool() | int() | float() | str():
            return value
        case list() | tuple():
            return [serialize_object(item, arrays) for item in value]
        case dict():
            return {"dict": {key: serialize_object(item, arrays) for key, item in value.items()}}
        case Site() | LatentStructure():  # a part of the model, which the reader supplies
            return {"model_reference": value.name}
        case _ if is_dataclass(value) and type(value).__module__.startswith("vbrefine."):
            field_values = {
                field.name: serialize_object(getattr(value, field.name), arrays) for field in fields(value)
            }
            return {"tag": get_tag(type(value)), "fields": field_values}
    return None


def deserialize_object(serialized: Any, arrays: list[Array], references: Mapping[str, ModelReference]) -> Any:
    """Invert `serialize_object`. Lists are restored as tuples.

    Raises:
        KeyError: `references` lacks a part of the model that `serialized` refers to.
        ValueError: `serialized` is malformed, or has an unknown tag or field.
    """
    match serialized:
        case list():
            return tuple(deserialize_object(item, arrays, references) for item in serialized)
        case {"array": int(index)} if 0 <= index < len(arrays):
            return arrays[index]
        case {"dict": dict(items)}:
            return {key: deserialize_object(item, arrays, references) for key, item in items.items()}
        case {"model_reference": str(name)}:
            return references[name]
        case {"tag": str(tag), "fields": dict(field_values)}:
            return _construct_object(tag, deserialize_object({"dict": field_values}, arrays, references))
        case dict():
            raise ValueError(f"The stored result is damaged: cannot read the entry {serialized!r:.200}.")
    return serialized


def get_tag(cls: type) -> str:
    class_path = f"{cls.__module__}:{cls.__qualname__}"
    if class_path not in TAG_BY_CLASS_PATH:
        raise TypeError(
            f"The stored class {class_path!r} has no tag. Register it in vbrefine/storage/tags.py."
        )
    return TAG_BY_CLASS_PATH[class_path]


def import_tagged_class(tag: str) -> type:
    """Return the class for `tag`. Only modules in the registry are imported, never one that a file names."""
    if tag not in CLASS_PATH_BY_TAG:
        raise ValueError(
            f"The stored result has the unknown tag {tag!r}. If a newer release wrote it, upgrade vbrefine."
        )
    module_name, class_name = CLASS_PATH_BY_TAG[tag].split(":")
    return getattr(import_module(module_name), class_name)


def _construct_object(tag: str, field_values: dict[str, Any]) -> Any:
    cls = import_tagged_class(tag)
    try:
        return cls(**field_values)
    except TypeError as error:
        raise ValueError(
            f"The stored {tag!r} does not match this release's fields: {error}. "
            "If a newer release wrote it, upgrade vbrefine."
        ) from error
