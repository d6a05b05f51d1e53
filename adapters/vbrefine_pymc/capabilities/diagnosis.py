"""Names the variable, and the cause, when a model's log density is not finite."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort

from vbrefine.arrays import Array
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph.extraction import inline_graphs
from vbrefine_pymc.graph.inner_graphs import unwrap_op

# Above this condition number, a Cholesky factorisation in float64 succeeds or fails by rounding alone.
MAX_CONDITION_NUMBER = 1e14


def explain_nonfinite_density(context: ModelContext, points: Array) -> str:
    """Return a sentence for each term that makes the log density non-finite at the flat `points`."""
    terms = context.get_terms()
    values = context.bind_function("terms", lambda: list(terms.values()), len(points))(points)
    totals = (value.sum(axis=tuple(range(1, value.ndim))) for value in values)
    return _describe_nonfinite_terms(context.model, dict(zip(terms, totals, strict=True)))


def explain_singularity(context: ModelContext, points: Array) -> str:
    """Describe the first covariance matrix that is singular at most of `points`, or return ""."""
    factorised = context.model_cache.get_or_build(
        "factorised", lambda: _find_factorised_matrices(context.get_terms())
    )
    if not factorised:
        return ""
    matrices = context.bind_function("factorised", lambda: [matrix for _, matrix in factorised], 1)(points)
    names = [name for name, _ in factorised]
    return next(filter(None, map(_describe_singular_matrices, names, matrices, strict=True)), "")


def _describe_nonfinite_terms(model: Any, totals: Mapping[str, Array]) -> str:
    """Describe the terms that are never finite, or else those that are not finite at the first point.

    Args:
        model: The PyMC model.
        totals: Each variable's and potential's log density, of shape (point,), by name.
    """
    never_finite = [name for name, total in totals.items() if not np.isfinite(total).any()]
    causes = []
    for name in never_finite or [name for name, total in totals.items() if not np.isfinite(total[0])]:
        is_nan = np.isnan(totals[name][0])
        if model[name] in model.free_RVs:
            causes.append(
                f"{name} has {'a NaN log density' if is_nan else 'zero density'} at those points: check its "
                "parameters (a lower bound must be below the upper one, and a scale positive), "
                "or give initvals=."
            )
        elif is_nan:
            causes.append(
                f"{name} has a NaN log density: look for NaN or infinity in its predictors or data."
            )
        elif model[name] in model.observed_RVs:
            causes.append(
                f"The data of {name} lie outside its support, or a parameter is NaN or out of range."
            )
        else:
            causes.append(f"The potential {name} is -inf at those points: give initvals= that satisfy it.")
    return " ".join(causes)


def _find_factorised_matrices(terms: Mapping[str, Variable]) -> list[tuple[str, Variable]]:
    """Return each input of a Cholesky factorisation, with the name of the first term that depends on it."""
    names: dict[Variable, str] = {}
    for name, term in zip(terms, inline_graphs(list(terms.values())), strict=True):
        for node in toposort([term]):
            if type(unwrap_op(node.op)).__name__ == "Cholesky":
                names.setdefault(node.inputs[0], name)
    return [(name, matrix) for matrix, name in names.items()]


def _describe_singular_matrices(name: str, matrices: Array) -> str:
    """Return a sentence if most `matrices`, of shape (point, ..., n, n), are singular in float64, else ""."""
    scales = np.sqrt(np.diagonal(matrices, axis1=-2, axis2=-1))
    correlations = matrices / scales[..., None] / scales[..., None, :]  # Cholesky is invariant to scaling
    correlations = correlations[np.isfinite(correlations).all(axis=tuple(range(1, matrices.ndim)))]
    eigenvalues = np.linalg.eigvalsh(correlations)
    # A clearly negative eigenvalue is a constraint of the model, not rounding.
    is_singular = eigenvalues[..., -1] > MAX_CONDITION_NUMBER * np.abs(eigenvalues[..., 0])
    if 2 * is_singular.any(axis=tuple(range(1, is_singular.ndim))).sum() <= len(matrices):
        return ""
    return (
        f"The covariance matrix in the log density of {name} is singular (its condition number is above "
        f"{MAX_CONDITION_NUMBER:.0e}). Add jitter to its diagonal, as pm.gp.util.stabilize does, "
        "and remove duplicate inputs."
    )
