"""Adapter discovery through the entry-point group "vbrefine.adapters".

An entry point is named after the top-level package that defines the models it accepts. It refers to an
object, usually a module, with these functions:

- `takes(model)`: a low-cost test of whether the adapter accepts `model`.
- `adapt(model, backend)`: returns a `Target`, or None if the adapter does not accept `model`.
- `current_model()`, optional: returns the model of the enclosing `with model:` block, or None.

PyMC's adapter also has `replace_sampler(handler)`, the context manager behind `patch_pymc`.
"""

import logging
import sys
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from vbrefine.errors import ModelError
from vbrefine.target.base import Target

logger = logging.getLogger(__name__)


def get_current_model() -> object:
    """Return the model of the enclosing `with model:` block. Raises TypeError outside one."""
    for adapter in _load_adapters():
        if hasattr(adapter, "current_model") and (model := adapter.current_model()) is not None:
            return model
    raise TypeError("No model was given. Pass model=, or call this inside a `with model:` block.")


def is_model(candidate: object) -> bool:
    return isinstance(candidate, Target) or any(adapter.takes(candidate) for adapter in _load_adapters())


def create_target(model: object, backend: str = "auto") -> Target:
    """Convert `model` with the first adapter that accepts it. A `Target` is returned unchanged."""
    if isinstance(model, Target):
        return model
    for adapter in _load_adapters():
        if (target := adapter.adapt(model, backend)) is not None:
            logger.debug(
                "Adapted a %r to %s with backend=%r", type(model).__name__, type(target).__name__, backend
            )
            return target
    libraries = ", ".join(sorted(_find_entry_points().names))
    raise ModelError(
        f"No adapter accepts a model of type {type(model).__name__}. Pass a model from {libraries}, "
        "or wrap a function in vbrefine.LogDensity."
    )


def load_adapter(name: str) -> Any:
    """Import the adapter with the entry point `name`, and so its library."""
    return _find_entry_points()[name].load()


@cache
def _find_entry_points() -> EntryPoints:
    return entry_points(group="vbrefine.adapters")


def _load_adapters() -> list[Any]:
    # A model cannot come from a package that has not been imported, so that adapter's slow import is skipped.
    return [entry_point.load() for entry_point in _find_entry_points() if _is_imported(entry_point.name)]


def _is_imported(package_name: str) -> bool:
    # nutpie, among others, registers lazy modules in `sys.modules` that have not been executed yet.
    return type(sys.modules.get(package_name)).__name__ not in ("NoneType", "_LazyModule")
