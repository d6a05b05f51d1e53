"""Validates `initvals`, in every form that `pm.sample` takes, and converts it to flat points."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vbrefine.arrays import Array
from vbrefine.errors import ModelError
from vbrefine.target.base import Target
from vbrefine.target.capabilities import get_unconstrained_names, sample_prior
from vbrefine.validation import format_unknown_name

type Initvals = Mapping[Any, Any] | Sequence[Mapping[Any, Any] | None] | None

STRATEGIES = ("prior", "support_point")  # the strings that PyMC accepts instead of a value


def read_initvals(target: Target, initvals: Initvals) -> list[dict[str, Any]]:
    """Return one dict for each start, keyed by free variables' constrained or unconstrained names."""
    starts: Sequence[Any] = initvals if isinstance(initvals, list | tuple) else [initvals]
    if not all(start is None or isinstance(start, Mapping) for start in starts):
        raise TypeError("initvals must be a dict of values by variable, or a list of such dicts.")
    return [_read_start_values(target, start) for start in starts if start]


def build_initial_points(target: Target, starts: Sequence[Mapping[str, Any]], seed: int) -> list[Array]:
    """Return a flat point for each of `starts`. `seed` decides the values that are drawn from the prior."""
    return [
        _build_point(target, start, np.random.default_rng([seed, index]))
        for index, start in enumerate(starts)
    ]


def _read_start_values(target: Target, start: Mapping[Any, Any]) -> dict[str, Any]:
    """Validate one dict of initial values. Its keys and values may be symbolic variables."""
    free_names = [*target.layout.slices, *get_unconstrained_names(target)]
    values = {getattr(key, "name", key): value for key, value in start.items() if value is not None}
    if any(name in free_names for name in values):  # the points of pm.find_MAP hold deterministics too
        values = {name: value for name, value in values.items() if name not in target.deterministics}
    for name, value in values.items():
        if name not in free_names:
            raise ModelError(format_unknown_name("free variable in initvals:", name, target.layout.slices))
        if isinstance(value, str) and value not in STRATEGIES:
            raise ModelError(format_unknown_name(f"strategy for {name} in initvals:", value, STRATEGIES))
    return {name: value.eval() if hasattr(value, "owner") else value for name, value in values.items()}


def _build_point(target: Target, start: Mapping[str, Any], rng: np.random.Generator) -> Array:
    """Return the flat point for `start`. The variables that it omits take the model's initial values."""
    layout, unconstrained_names = target.layout, get_unconstrained_names(target)
    defaults = target.constrain(target.initial_point({})[None], ())
    constrained_values = {
        name: _broadcast_value(name, value, defaults[name].shape[1:])
        for name, value in start.items()
        if name in layout.slices and not isinstance(value, str)
    }
    point = np.array(target.initial_point(constrained_values), float)
    shapes = {block.name: block.shape for block in layout.blocks}
    prior_point = None
    for key, value in start.items():
        name = unconstrained_names.get(key, key)
        indices = layout.slices[name]
        if not isinstance(value, str):
            if name not in constrained_values:
                point[indices] = _broadcast_value(key, value, shapes[name]).ravel()
        elif value == "prior":
            if prior_point is None:
                prior_point = sample_prior(target, 1, rng)[0]
            if np.isfinite(prior_point[indices]).all():  # an improper prior has no draws
                point[indices] = prior_point[indices]
        if not np.isfinite(point[indices]).all():
            raise ModelError(f"The value of {key} in initvals is outside its support.")
    return point


def _broadcast_value(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    try:
        return np.array(np.broadcast_to(value, shape))
    except ValueError:
        raise ModelError(f"initvals gives {name} the shape {np.shape(value)}, not {shape}.") from None
