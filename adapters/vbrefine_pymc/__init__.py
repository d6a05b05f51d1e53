"""vbrefine's adapter for PyMC models. The names in `__all__` are its entry point's interface.

A module imports only from the layers listed below its own, and import-linter checks that.

- `target`: the `Target` classes, which delegate to the layers below. `patching`: replacing `pm.sample`.
- `capabilities`: one module for each optional protocol. `graph_target`: the density and its gradient.
- `context`: one model on its current data, with its layout, back end and caches.
- `cache`: graphs that are reused between calls.
- `analysis`: what can be inferred from a model's graph.
- `backends`: evaluation of a graph on batches of points, in NumPy, JAX or PyTensor.
- `graph`: extraction, rewriting and interpretation of PyTensor graphs.
- `compat`: every use of another library's internals.
"""

import pymc as pm
from pymc.model import BaseModel

from vbrefine_pymc.patching import replace_sampler
from vbrefine_pymc.target import PyMCTarget

__all__ = ["adapt", "current_model", "replace_sampler", "takes"]


def takes(model: object) -> bool:
    return isinstance(model, BaseModel)


def adapt(model: object, backend: str) -> PyMCTarget | None:
    return PyMCTarget(model, backend) if takes(model) else None


def current_model() -> object:
    """Return the model of the enclosing `with` block, or None."""
    return pm.Model.get_context(error_if_none=False)
