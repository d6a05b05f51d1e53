"""Finds the distributions that a model variable is built from."""

from collections.abc import Iterator
from typing import Any

from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.transforms import ChainedTransform
from pytensor.graph import Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from vbrefine_pymc.compat import has_inlined_logp
from vbrefine_pymc.graph.extraction import as_tensor


def get_distribution_op(variable: Variable) -> Any:
    """Return the distribution's op, from inside the wrapper that `pymc.dims` puts around it."""
    return getattr(variable.owner.op, "core_op", variable.owner.op)


def find_components(model: Any, variable: Variable) -> Iterator[Variable]:
    """Yield `variable` and the unnamed distributions inside it, such as a mixture's, but not its parents."""
    pending, visited = [variable], {variable}
    while pending:
        current = pending.pop()
        if current.owner is None or isinstance(current.type, RandomType):
            continue
        op, inputs = get_distribution_op(current), list(current.owner.inputs)
        if isinstance(op, RandomVariable | SymbolicRandomVariable):
            yield current
        if isinstance(op, CustomSymbolicDistRV) and has_inlined_logp(op):
            inputs += ancestors(op.inner_outputs)
        for source in inputs:
            if source not in visited and source not in model.rvs_to_values:
                visited.add(source)
                pending.append(source)


def is_builtin(op: Any) -> bool:
    """Whether `op` is one of PyMC's own distributions, as opposed to a user's or another library's."""
    is_custom = isinstance(op, CustomDistRV | CustomSymbolicDistRV)
    return not is_custom and type(op).__module__.startswith(("pymc.", "pytensor."))


def lower_to_tensor(variable: Variable) -> Variable:
    """Return a `pymc.dims` graph in terms of tensor ops, and any other graph unchanged."""
    if not hasattr(variable.type, "dims"):
        return variable
    # Not `apply_rewrites`: it sets floatX to float64, under which a float32 random variable fails to lower.
    return rewrite_graph(as_tensor(variable), include=("lower_xtensor",), clone=True)


def list_transforms(transform: Any) -> list[Any]:
    """Flatten a chain of transforms. The first element is the one applied to the constrained value."""
    if isinstance(transform, ChainedTransform):
        return [step for nested in transform.transform_list for step in list_transforms(nested)]
    return [] if transform is None else [transform]
