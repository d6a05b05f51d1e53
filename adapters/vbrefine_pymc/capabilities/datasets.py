"""Substitutes another data set into a model temporarily, for `refine_many`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable

from vbrefine.errors import ModelError
from vbrefine.validation import format_unknown_name
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph.interpreter import disable_compilers


@contextmanager
def substitute_data(context: ModelContext, data: Mapping[str, Any]) -> Iterator[None]:
    """Set `data` on the user's model, and restore the original values on exit.

    The model is modified, not copied, because its graphs are cached by model. Nothing else may use it
    inside the block.

    Args:
        data: Values by `pm.Data` name, and optionally "coords" in the form that `pm.set_data` takes.
    """
    model, new_values = context.source, dict(data)
    containers = {
        name: variable for name, variable in model.named_vars.items() if isinstance(variable, SharedVariable)
    }
    if not containers:
        raise ModelError("The model has no data that can be replaced. Wrap the arrays that vary in pm.Data.")
    coords = {} if "coords" in containers else new_values.pop("coords", {})
    lengths = [length for length in model.dim_lengths.values() if isinstance(length, SharedVariable)]
    original_values = {shared: shared.get_value(borrow=True) for shared in (*containers.values(), *lengths)}
    original_coords = dict(model.coords)
    try:
        for name, value in new_values.items():
            if name not in containers:
                raise ModelError(format_unknown_name("pm.Data", name, containers))
            _set_data(model, name, value, coords)
        _validate_dim_lengths(model, containers)
        yield
    finally:
        for shared, value in original_values.items():
            shared.set_value(value, borrow=True)
        model.coords.update(original_coords)


def _set_data(model: Any, name: str, value: Any, coords: Mapping[str, Any]) -> None:
    try:
        array, dtype = np.asarray(value), model[name].dtype
        if np.ma.is_masked(value) or (array.dtype.kind == "f" and np.isnan(array).any()):
            raise ValueError("it has missing values, which pm.Data cannot impute. Drop those rows.")
        if array.dtype.kind == "f" and "int" in dtype:
            if (array % 1).any():
                raise ValueError(f"it has fractions, but the pm.Data has dtype {dtype}. Give that floats.")
            array = array.astype(int)
        with disable_compilers():  # set_data would compile a function to evaluate a dim's length
            model.set_data(name, array, coords)
    except (TypeError, ValueError) as error:
        raise ModelError(f"Cannot set {name}: {error}") from error


def _validate_dim_lengths(model: Any, containers: Mapping[str, SharedVariable]) -> None:
    """Raise ModelError if two `pm.Data` differ in length along a dim that they share."""
    first_uses: dict[str, tuple[str, int]] = {}
    for name, container in containers.items():
        dims = model.named_vars_to_dims.get(name, ())
        for dim, length in zip(dims, container.get_value(borrow=True).shape, strict=False):
            first_name, expected = first_uses.setdefault(dim, (name, length))
            if dim is not None and length != expected:
                raise ModelError(f"Along {dim}, {first_name} has length {expected} and {name} has {length}.")
