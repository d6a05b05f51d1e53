"""Simulates data sets from a model's prior predictive distribution, and a model that can take them."""

from typing import Any

import numpy as np
import pymc as pm

from vbrefine.arrays import Array, Rng
from vbrefine.errors import ModelError
from vbrefine_pymc.capabilities.unconstraining import unconstrain_values
from vbrefine_pymc.compat import copy_model_registry
from vbrefine_pymc.context import ModelContext


def simulate_datasets(
    context: ModelContext, count: int, rng: Rng
) -> tuple[Any, Array, list[dict[str, Array]]]:
    """Return a model whose observations are `pm.Data`, `count` flat prior draws, and a data set for each.

    Raises:
        ModelError: Forward sampling does not follow the model's density.
    """
    free, observed = context.model.free_RVs, context.model.observed_RVs
    _validate_generative_model(context)
    try:
        # Interpreting the graph takes less time than compiling it.
        draws = pm.draw([*free, *observed], count, random_seed=rng, mode="FAST_COMPILE")
    except (NotImplementedError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ModelError(f"Cannot simulate from the prior, which may be too vague: {reason}") from error
    values = {rv.name: value for rv, value in zip([*free, *observed], draws, strict=True)}
    with np.errstate(all="ignore"):
        points = unconstrain_values(context, values)
    if (is_outside := ~np.isfinite(points).all(axis=0)).any():
        raise ModelError(
            f"A prior draw of {context.layout.get_label(int(is_outside.argmax()))} is outside the range "
            "of its transform. Forward sampling ignores a constraint such as `ordered`, and a very vague "
            "prior underflows. Write the constraint into the prior, or narrow the prior."
        )
    model, containers = copy_model_registry(context.model), {}
    for rv in observed:
        # A new container, as the original may also be a predictor, which must keep its values.
        with model:
            container = pm.Data(f"{rv.name}_simulated__", values[rv.name][0])
        containers[container.name] = values[rv.name]
        model.rvs_to_values[rv] = _label_like(container, rv)
    return model, points, [{name: data[index] for name, data in containers.items()} for index in range(count)]


def _validate_generative_model(context: ModelContext) -> None:
    model = context.model
    if not model.observed_RVs:
        raise ModelError("The model has no observed variable, so there are no data to simulate.")
    if model.potentials:
        raise ModelError(
            f"Simulation would ignore the potential {model.potentials[0].name!r}. Use a distribution."
        )
    if flat_names := [block.name for block in context.layout.blocks if block.prior == "flat"]:
        raise ModelError(f"Cannot simulate {flat_names[0]!r}, whose prior is flat. Give it a proper prior.")


def _label_like(container: Any, variable: Any) -> Any:
    """Give `container` the type of `variable`: its static shape, and its dims if it uses `pymc.dims`."""
    return variable.type.filter_variable(container.astype(variable.dtype))
