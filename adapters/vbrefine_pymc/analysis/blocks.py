"""Describes each free variable of a model as a block of the flat vector."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.transforms import CholeskyCovPacked
from pymc.logprob.transforms import SimplexTransform
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from vbrefine.arrays import Array
from vbrefine.target.layout import Block
from vbrefine_pymc.analysis.components import find_components, get_distribution_op, is_builtin
from vbrefine_pymc.analysis.placeholders import is_flat_prior
from vbrefine_pymc.graph.extraction import as_tensor, is_random
from vbrefine_pymc.graph.interpreter import interpret_graph

# Names of the ops whose first parameter is the number of trials, and of all ops with non-negative values.
TRIAL_COUNT_OPS = ("binomial", "beta_binomial", "betabinom", "multinomial")
COUNT_OPS = (*TRIAL_COUNT_OPS, "poisson", "negative_binomial", "nbinom", "geometric")


def build_block(model: Any, variable: Variable, shape: tuple[int, ...]) -> Block:
    """Return the block of a free `variable` whose unconstrained value has `shape`."""
    if "float" not in variable.dtype:
        return Block(variable.name, shape, bounds=_find_support_bounds(variable))
    components = list(find_components(model, variable))
    custom_components = [
        component for component in components if not is_builtin(get_distribution_op(component))
    ]
    is_declared_flat = any(isinstance(op, FlatRV | HalfFlatRV) for op in map(get_distribution_op, components))
    if is_declared_flat or any(is_flat_prior(model, variable, custom) for custom in custom_components):
        return Block(variable.name, shape, prior="flat")
    # A potential or a custom logp can make the prior improper.
    may_be_improper = custom_components or variable in set(ancestors(model.potentials))
    transform = model.rvs_to_transforms[variable]
    return Block(
        variable.name,
        shape,
        prior="unknown" if may_be_improper else "proper",
        drops_last_value=isinstance(transform, SimplexTransform),
        is_cholesky_factor=isinstance(transform, CholeskyCovPacked) and len(shape) == 1,
    )


def _find_support_bounds(variable: Variable) -> tuple[float, float]:
    """Return bounds that hold for every element and any value of the parents. Loose ones are only slower."""
    op, name = variable.owner.op, getattr(get_distribution_op(variable), "name", None)
    parameters = op.dist_params(variable.owner) if hasattr(op, "dist_params") else []
    if name == "bernoulli":
        return 0, 1
    if name == "categorical" and parameters:
        probabilities = as_tensor(parameters[0])
        return 0, (probabilities.type.shape[-1] or int(probabilities.shape[-1].eval(mode="FAST_COMPILE"))) - 1
    if name == "discrete_uniform" and parameters:
        lower, upper = parameters[:2]
        return _reduce_parameter(lower, np.min, -np.inf), _reduce_parameter(upper, np.max, np.inf)
    if name in TRIAL_COUNT_OPS and parameters:
        return 0, _reduce_parameter(parameters[0], np.max, np.inf)
    return 0 if name in COUNT_OPS else -np.inf, np.inf


def _reduce_parameter(parameter: Variable, reduction: Callable[[Array], Any], default: float) -> float:
    """Return `reduction` of the parameter's values, or `default` if it depends on a random variable."""
    if is_random([parameter]):
        return default
    return float(reduction(interpret_graph([as_tensor(parameter)], {})[0]))
