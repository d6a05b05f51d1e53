"""Builds a version of a model in which any of one variable's observations can be held out."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from vbrefine_pymc.compat import copy_model_registry
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph.extraction import as_tensor


def build_masked_model(context: ModelContext, name: str, shape: tuple[int, ...]) -> tuple[Any, str]:
    """Return a model with the same free variables, and the name of a `pm.Data` of the given `shape`.

    An element of the log likelihood of the variable `name` counts only where that data is not 0. Masking,
    unlike removing rows, needs no knowledge of which other arrays have rows, and keeps every shape.
    """
    model, variable = copy_model_registry(context.model), context.model[name]
    (term,) = context.model.logp([variable], sum=False)
    model.observed_RVs.remove(variable)
    with model:
        mask = pm.Data(f"{name}_is_included__", np.ones(shape))
        pm.Potential(f"{name}_included__", pt.switch(pt.neq(mask, 0), as_tensor(term), 0))
    return model, mask.name
