"""Converts the result of `pm.fit` to the identical Gaussian over the model's flat coordinates.

That result is a mean-field or full-rank ADVI approximation (Kucukelbir et al. 2017).
"""

from typing import Any

import numpy as np
from pymc.variational.approximations import FullRankGroup, MeanFieldGroup
from pymc.variational.inference import Inference
from pymc.variational.opvi import Approximation

from vbrefine.arrays import Array
from vbrefine.distributions.mixture import MixtureComponent
from vbrefine.errors import ModelError
from vbrefine.target.layout import Layout
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.transport import Transport
from vbrefine.validation import format_unknown_name
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph.interpreter import interpret_graph

MISMATCH_MESSAGE = "The fit given as start= comes from another model."


def convert_pymc_fit(context: ModelContext, fitted: Any) -> MixtureComponent | None:
    """Return None unless `fitted` is a PyMC `Inference` or `Approximation`.

    Raises:
        ModelError: It comes from another model, is not Gaussian, or has diverged.
    """
    if isinstance(fitted, Inference):
        fitted = fitted.approx
    if not isinstance(fitted, Approximation):
        return None
    _validate_names(context.layout, [variable.name for group in fitted.groups for variable in group.group])
    dimension = context.layout.size
    shift, scale, directions, singular_values = np.empty(dimension), np.empty(dimension), [], []
    for group in fitted.groups:  # groups are independent, so the covariance is block diagonal
        indices, gaussian = _find_flat_indices(context, group), _convert_group(group)
        shift[indices], scale[indices] = gaussian.shift, gaussian.scale
        directions.append(np.zeros((len(gaussian.singular_values), dimension)))
        directions[-1][:, indices] = gaussian.directions
        singular_values.append(gaussian.singular_values)
    joint = Gaussian(shift, scale, np.vstack(directions), np.hstack(singular_values))
    return MixtureComponent(dimension, Transport((joint,)))


def _validate_names(layout: Layout, fitted_names: list[str]) -> None:
    expected = [block.name for block in layout.blocks if not block.is_discrete]
    if extra := [name for name in fitted_names if name not in expected]:
        raise ModelError(f"{MISMATCH_MESSAGE} {format_unknown_name('free variable', extra[0], expected)}")
    if missing := [name for name in layout.slices if name not in fitted_names]:
        raise ModelError(f"{MISMATCH_MESSAGE} It has no variable {missing[0]!r}.")


def _find_flat_indices(context: ModelContext, group: Any) -> Array:
    """Return the flat index of each of the group's coordinates, after checking transforms and shapes."""
    shapes = {block.name: block.shape for block in context.layout.blocks}
    for variable, (value_name, _, shape, _) in zip(group.group, group.ordering.values(), strict=True):
        name, expected_name = variable.name, context.get_value_variable(variable.name).name
        if value_name != expected_name:
            raise ModelError(
                f"{MISMATCH_MESSAGE} It transforms {name!r} to {value_name!r}, not to {expected_name!r}."
            )
        if shape != shapes[name]:
            raise ModelError(f"{MISMATCH_MESSAGE} Its {name!r} has shape {shape}, not {shapes[name]}.")
    return np.concatenate([context.layout.get_indices(variable.name) for variable in group.group])


def _convert_group(group: Any) -> Gaussian:
    if not isinstance(group, MeanFieldGroup | FullRankGroup):
        raise ModelError(
            f"A fit with a {type(group).__name__} has no density, so its draws have no importance weights. "
            "Use pm.fit's method 'advi' or 'fullrank_advi', or leave out start=."
        )
    is_full_rank = isinstance(group, FullRankGroup)
    parameters = interpret_graph([group.mean, group.L if is_full_rank else group.std], {})
    mean, scale = (np.array(parameter, float) for parameter in parameters)
    if not (np.isfinite(mean).all() and np.isfinite(scale).all()):
        raise ModelError("The fit given as start= has diverged: its parameters are not finite. Leave it out.")
    return Gaussian.from_factor(mean, scale) if is_full_rank else Gaussian.diagonal(mean, scale)
