"""Discrete latents on which no other term depends, such as the missing values of a count response.

Their priors sum to one, so they are marginalised at no cost, whatever their support, and sampled later.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace
from pytensor.tensor.random.op import RandomVariable

from vbrefine.arrays import Array, Rng
from vbrefine.target.layout import Block
from vbrefine_pymc.capabilities.prior import SAMPLING_ERRORS
from vbrefine_pymc.capabilities.separation import FactorGraph
from vbrefine_pymc.context import TYPICAL_SAMPLE_SIZE, ModelContext


def is_childless(factor_graph: FactorGraph, block: Block) -> bool:
    """Only PyTensor's own univariate distributions qualify: a custom density may not match its sampler."""
    op = factor_graph.context.model[block.name].owner.op
    return (
        block.is_discrete
        and isinstance(op, RandomVariable)
        and type(op).__module__.startswith("pytensor.")
        and not any(op.ndims_params)
        and factor_graph.find_dependent_terms(block.name) == (block.name,)
    )


def build_validity_term(context: ModelContext, name: str) -> Variable:
    """Return the log of the sum of the prior of `name`: zero, or -inf where its parameters are invalid."""
    model, value = context.model, context.get_value_variable(name)
    (point,) = model.replace_rvs_by_values([support_point(model[name])])
    log_mass = graph_replace(context.get_terms()[name], {value: point.astype(value.dtype)}, strict=False)
    return pt.switch(log_mass > -np.inf, np.float64(0), -np.inf)


def sample_childless(context: ModelContext, block: Block, points: Array, generators: Sequence[Rng]) -> None:
    """Overwrite `block` in each of the full `points` with a draw from its prior given the other values."""
    node = context.model[block.name].owner
    compute_parameters = context.bind_function(
        ("parameters", block.name),
        lambda: context.model.replace_rvs_by_values(node.op.dist_params(node)),
        TYPICAL_SAMPLE_SIZE,
    )
    for point, generator, *parameters in zip(points, generators, *compute_parameters(points), strict=True):
        with suppress(*SAMPLING_ERRORS):  # a point with invalid parameters has zero density
            draw = node.op.rng_fn(generator, *parameters, block.shape)
            point[context.layout.slices[block.name]] = np.ravel(draw)
