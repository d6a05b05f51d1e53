"""The elementwise log prior of a model's free variables, as `pm.compute_log_prior` defines it."""

from typing import Any

from pytensor.graph import Variable

from vbrefine.arrays import Array
from vbrefine.target.base import Labels
from vbrefine_pymc.context import TYPICAL_SAMPLE_SIZE, ModelContext


def compute_log_prior(context: ModelContext, points: Array) -> dict[str, Array]:
    """Return the log prior of each free variable's constrained value at the flat `points`, draws first."""
    model = context.model
    function = context.bind_function("log_prior", lambda: _get_terms(context), TYPICAL_SAMPLE_SIZE)
    return {rv.name: values for rv, values in zip(model.free_RVs, function(points), strict=True)}


def get_log_prior_labels(context: ModelContext) -> Labels:
    """Return the model's labels, except that a `pymc.dims` variable has the dims of its term."""
    terms = zip(context.model.free_RVs, _get_terms(context), strict=True)
    dims = {rv.name: term.type.dims for rv, term in terms if hasattr(term.type, "dims")}
    return Labels({**context.labels.dims, **dims}, context.labels.coords)


def _get_terms(context: ModelContext) -> list[Variable]:
    model: Any = context.model
    return context.model_cache.get_or_build(
        "log_prior_terms", lambda: model.logp(model.free_RVs, jacobian=False, sum=False)
    )
