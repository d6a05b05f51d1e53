"""Distinguishes a placeholder logp from a prior that is deliberately flat or uniform.

Both are constant in the value. A placeholder's variable has a meaning that the logp leaves out: a sampler, or
parameters that the logp never reads.
"""

from typing import Any

import numpy as np
from pymc.logprob.transforms import IntervalTransform
from pytensor.graph import Variable
from pytensor.graph.basic import Constant
from pytensor.scalar import Mul, Second
from pytensor.tensor.basic import get_underlying_scalar_constant_value
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i

from vbrefine.errors import ModelError
from vbrefine_pymc.analysis.components import (
    find_components,
    get_distribution_op,
    is_builtin,
    list_transforms,
    lower_to_tensor,
)
from vbrefine_pymc.compat import build_dispatched_logp, has_inlined_logp
from vbrefine_pymc.graph.extraction import is_random

# A constant density on the bounded image of one of these is a uniform prior.
BOUNDED_TRANSFORMS = ("logodds", "simplex", "circular", "cholesky_corr")


def reject_placeholders(model: Any) -> None:
    """Raise ModelError if any variable's logp is a placeholder. Only custom distributions are inspected."""
    for variable in model.basic_RVs:
        for component in find_components(model, variable):
            if not is_builtin(get_distribution_op(component)) and _is_placeholder(model, variable, component):
                raise ModelError(
                    f"The logp of {variable.name} is a placeholder: it does not depend on the value, so it "
                    "does not describe the distribution that the variable is drawn from. Use pm.sample if "
                    "the distribution has its own step method, as BART does. Otherwise give it a logp, or "
                    "use pm.Flat for a flat prior."
                )


def is_flat_prior(model: Any, variable: Variable, component: Variable) -> bool:
    """Whether `component`, a custom distribution in `variable`, has a constant logp on an unbounded set."""
    return _find_inputs_of_constant_logp(component) is not None and not _is_bounded(model, variable)


def _is_placeholder(model: Any, variable: Variable, component: Variable) -> bool:
    component = lower_to_tensor(component)
    logp_inputs = _find_inputs_of_constant_logp(component)
    if logp_inputs is None or _is_bounded(model, variable):
        return False
    op = component.owner.op
    parameters = op.dist_params(component.owner) if isinstance(op, RandomVariable) else component.owner.inputs
    if variable in model.observed_RVs and (is_random(logp_inputs) or not logp_inputs.isdisjoint(parameters)):
        return False  # a likelihood that closes over its data, and has a dummy observed value
    return not logp_inputs.issuperset(parameters) or _has_sampler(op, len(parameters))


def _find_inputs_of_constant_logp(component: Variable) -> set[Variable] | None:
    """Return the variables whose values the logp reads, or None if it reads the distribution's value."""
    component = lower_to_tensor(component)
    value = component.type()
    if has_inlined_logp(component.owner.op):
        return None
    try:
        logp = build_dispatched_logp(component, value)
    except Exception:  # user code; if the model's logp fails too, that reports it
        return None
    pending, visited = list(logp) if isinstance(logp, list | tuple) else [logp], set[Variable]()
    while pending:
        current = pending.pop()
        if isinstance(current, Variable) and current not in visited:
            visited.add(current)
            pending += _get_value_inputs(current)
    return None if value in visited else visited


def _get_value_inputs(variable: Variable) -> list[Variable]:
    """Return the inputs whose values, and not just shapes, determine `variable`."""
    node = variable.owner
    if node is None or isinstance(node.op, Shape | Shape_i):
        return []
    scalar_op = getattr(node.op, "scalar_op", None)
    if isinstance(scalar_op, Second):  # zeros_like and fill
        return node.inputs[1:]
    if isinstance(scalar_op, Mul) and any(map(_is_zero, node.inputs)):
        return []
    return node.inputs


def _is_zero(variable: Variable) -> bool:
    value = get_underlying_scalar_constant_value(variable, raise_not_constant=False)
    return not isinstance(value, Variable) and value == 0


def _has_sampler(op: Any, parameter_count: int) -> bool:
    if not isinstance(op, RandomVariable):
        return True
    if type(op).rng_fn is RandomVariable.rng_fn:
        return hasattr(np.random.Generator, op.name)
    try:
        op.rng_fn(np.random.default_rng(0), *[np.ones(())] * parameter_count, None)
    except Exception as error:  # any other error means that a sampler rejected the dummy parameters
        return not isinstance(error, NotImplementedError)
    return True


def _is_bounded(model: Any, variable: Variable) -> bool:
    transforms = list_transforms(model.rvs_to_transforms[variable])
    if transforms and isinstance(transforms[0], IntervalTransform):
        *bounds, has_lower, has_upper = transforms[0].get_a_and_b(variable.owner.inputs)
        is_infinite = any(isinstance(bound, Constant) and np.isinf(bound.data).any() for bound in bounds)
        return has_lower and has_upper and not is_infinite
    return bool(transforms) and getattr(transforms[0], "name", None) in BOUNDED_TRANSFORMS
