"""Newton's method on a few coordinates without a gradient, by central differences.

The differences span most of a standard deviation, so they average over noise and over small features.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array

type BatchObjective = Callable[[Array], Array]  # from (point, dimension) to (point,), with -inf where invalid


class DifferenceConfig(NamedTuple):
    """The values are empirical."""

    initial_width: float = 0.1
    relative_width: float = 0.7  # in conditional sd
    max_width_change: float = 4.0  # a factor, for each step
    min_curvature: float = 0.005  # over the widths, which bounds a step along a flat direction
    max_relative_step: float = (
        3.0  # in the larger of one unit and one sd, so that no step lands far on a plateau
    )
    step_fractions: tuple[float, ...] = (3, 1, 0.5, 0.2, 0.04)
    tolerance: float = 0.03  # of the objective
    max_value_range: float = 1e4  # by which a difference may fall, in place of -inf


DIFFERENCE = DifferenceConfig()


class NewtonState(NamedTuple):
    point: Array
    value: float
    widths: Array  # of the differences
    factor: Array  # of the inverse of the negative Hessian
    converged: bool = False


def create_newton_state(
    objective: BatchObjective, point: Array, widths: Array | float = DIFFERENCE.initial_width
) -> NewtonState:
    widths = np.broadcast_to(widths, point.shape)
    return NewtonState(point, objective(point[None])[0], widths, np.diag(widths))


def apply_newton_step(objective: BatchObjective, state: NewtonState) -> NewtonState:
    """Estimate the gradient and the Hessian at the state's point, and search along the Newton direction."""
    config, (point, value, widths, *_), size = DIFFERENCE, state, len(state.point)
    axes, (first, second) = np.diag(widths), np.triu_indices(size, 1)
    offsets = np.vstack([axes, axes[first] + axes[second]])
    changes = np.maximum(objective(point + np.vstack([offsets, -offsets])) - value, -config.max_value_range)
    upper, lower = np.split(np.nan_to_num(changes), 2)
    gradient, curvatures = (upper - lower)[:size] / 2, -(upper + lower)
    precision = np.diag(curvatures[:size])
    precision[first, second] = precision[second, first] = (
        curvatures[size:] - curvatures[first] - curvatures[second]
    ) / 2
    eigenvalues, vectors = np.linalg.eigh(precision)
    relative_factor = vectors / np.sqrt(np.maximum(np.abs(eigenvalues), config.min_curvature))
    factor, whitened_gradient = widths[:, None] * relative_factor, gradient @ relative_factor
    width_changes = config.relative_width / np.sqrt(
        np.maximum(np.abs(curvatures[:size]), config.min_curvature)
    )
    width_changes = np.clip(width_changes, config.max_width_change**-2, config.max_width_change)
    has_valid_widths = bool(np.all(np.abs(np.log(width_changes)) < np.log(config.max_width_change) / 2))
    # A flat direction's width stops at one unit, or its differences would reach another region.
    state = state._replace(
        widths=np.where(
            curvatures[:size] > config.min_curvature,
            widths * width_changes,
            np.minimum(widths * width_changes, np.maximum(widths, 1)),
        ),
        factor=factor,
    )
    has_valid_widths |= bool(np.allclose(state.widths, widths, rtol=1))
    if whitened_gradient @ whitened_gradient / 2 < config.tolerance:
        return state._replace(converged=has_valid_widths)
    step = factor @ whitened_gradient
    step /= max(
        1, np.max(np.abs(step) / np.maximum(1, np.linalg.norm(factor, axis=1))) / config.max_relative_step
    )
    values = objective(candidates := point + np.outer(config.step_fractions, step))
    converged = has_valid_widths and not values.max() > value + config.tolerance
    if values.max() > value:
        state = state._replace(point=candidates[values.argmax()], value=values.max())
    return state._replace(converged=converged)
