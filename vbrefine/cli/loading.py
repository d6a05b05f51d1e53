"""Executes the user's Python file, and selects the model that it defines."""

import inspect
import runpy
import sys
from annotationlib import Format
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vbrefine.cli.arguments import ModelFile
from vbrefine.target.adapters import is_model
from vbrefine.validation import format_unknown_name

# The file's `__name__`. It is not "__main__", so the file's main block is skipped.
MODULE_NAME = "vbrefine_model"


def load_model(file: ModelFile) -> object:
    """Return the model that `file.name` refers to or returns, or by default the file's only model."""
    if not file.path.is_file():
        raise FileNotFoundError(f"There is no model file {file.path}.")
    # As under `python model.py`, the file can import from its directory, and receives no arguments.
    sys.path.insert(0, str(file.path.resolve().parent))
    original_argv, sys.argv = sys.argv, [str(file.path)]
    try:
        namespace = runpy.run_path(str(file.path), run_name=MODULE_NAME)
        if file.name is None:
            return _get_only_model(file.path, namespace)
        return _get_named_model(file.path, file.name, namespace)
    except SystemExit as system_exit:  # its exit status must not be mistaken for a verdict
        raise ValueError(
            f"{file.path} exited with {system_exit.code!r} before a model was loaded."
        ) from system_exit
    finally:
        sys.argv = original_argv


def _get_only_model(path: Path, namespace: Mapping[str, Any]) -> object:
    model_names = _list_model_names(namespace)
    if len({id(namespace[name]) for name in model_names}) == 1:
        return namespace[model_names[0]]
    candidate_names = model_names or _list_function_names(namespace)
    if not candidate_names:
        raise ValueError(f"{path} has no model at its top level, and no function that could return one.")
    contents = f"several models: {', '.join(model_names)}" if model_names else "no model at its top level"
    raise ValueError(
        f"{path} has {contents}. Name a model, or a function that returns one, "
        f"as in {path}:{candidate_names[0]}."
    )


def _get_named_model(path: Path, name: str, namespace: Mapping[str, Any]) -> object:
    if name not in namespace:
        candidate_names = [*_list_model_names(namespace), *_list_function_names(namespace)]
        raise ValueError(format_unknown_name(f"name in {path}:", name, candidate_names))
    value, verb = namespace[name], "is"
    if callable(value) and not is_model(value):
        try:
            inspect.signature(value, annotation_format=Format.STRING).bind()
        except TypeError as error:
            raise TypeError(f"{name} must take no arguments, but it is {error}.") from None
        value, verb = value(), "returned"
    if not is_model(value):
        raise TypeError(f"{name} in {path} {verb} a {type(value).__name__}, not a model.")
    return value


def _list_model_names(namespace: Mapping[str, Any]) -> list[str]:
    return [name for name, value in namespace.items() if is_model(value)]


def _list_function_names(namespace: Mapping[str, Any]) -> list[str]:
    """Return the names of the functions that the file defines, excluding imported ones."""
    return [
        name
        for name, value in namespace.items()
        if inspect.isfunction(value) and value.__module__ == MODULE_NAME
    ]
