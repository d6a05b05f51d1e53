"""The constant by which PyMC's joint density differs from a normalised one, which the evidence leaves out."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.multivariate import CARRV, ICARRV
from pymc.distributions.transforms import Ordered, log
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.transforms import IntervalTransform
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph import Variable
from pytensor.graph.basic import equal_computations
from pytensor.tensor.elemwise import DimShuffle

from vbrefine.arrays import Array
from vbrefine_pymc.analysis.components import (
    find_components,
    get_distribution_op,
    list_transforms,
    lower_to_tensor,
)
from vbrefine_pymc.capabilities.likelihood import build_scale_factor
from vbrefine_pymc.compat import get_default_transform, get_zerosum_axes, is_hurdle_op, is_lkj_cholesky_cov_op
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph.extraction import as_tensor, is_random
from vbrefine_pymc.graph.interpreter import interpret_graph

logger = logging.getLogger(__name__)

MIN_MASS = 1e-9  # a smaller difference of two CDF values has too few correct digits
SCALE_TOLERANCE = 1e-12  # absolute rounding error in a `total_size` factor that is exactly 1


class _UnknownNormalizerError(Exception):
    """The constant has no closed form here, or it varies with another variable."""


def compute_log_normalizer(context: ModelContext) -> float | None:
    """Return the sum over variables of the log integral of their terms, or None if one is unknown."""
    model = context.model
    # Which variables omit a constant depends on the graph alone. Their constants may depend on the data.
    variables = context.graph_cache.get_or_build(
        "unnormalized", lambda: [rv for rv in model.basic_RVs if not _is_always_normalized(model, rv)]
    )
    shapes = {block.name: block.shape for block in context.layout.blocks}
    try:
        with np.errstate(all="ignore"):
            return math.fsum(
                _compute_logp_constant(model, rv)
                + _compute_image_log_mass(model, rv, shapes.get(rv.name, ()))
                for rv in variables
            )
    except _UnknownNormalizerError, NotImplementedError:
        logger.debug("Withholding the evidence: no normaliser for one of %r", [rv.name for rv in variables])
        return None


def _is_always_normalized(model: Any, variable: Variable) -> bool:
    return (
        not isinstance(variable.owner.op, MinibatchRandomVariable)
        and not _find_unnormalized_components(model, variable)
        and _is_default_transform(variable, list_transforms(model.rvs_to_transforms[variable]))
    )


def _find_unnormalized_components(model: Any, variable: Variable) -> list[Variable]:
    is_continuous_latent = "float" in variable.dtype and variable not in model.observed_RVs

    def is_unnormalized(op: Any) -> bool:
        if isinstance(op, CARRV | ICARRV) or is_lkj_cholesky_cov_op(op):
            return True
        # An integral over a continuous coordinate omits a point mass.
        return is_continuous_latent and (isinstance(op, CensoredRV | DiracDeltaRV) or is_hurdle_op(op))

    components = find_components(model, variable)
    return [component for component in components if is_unnormalized(get_distribution_op(component))]


def _compute_logp_constant(model: Any, variable: Variable) -> float:
    """Return the log integral of the distribution's logp over its whole support."""
    distribution, total = variable, 0.0
    if isinstance(variable.owner.op, MinibatchRandomVariable):
        distribution = variable.owner.inputs[0]
        scale_factor = _evaluate_constant(build_scale_factor(model, variable))
        if not np.isclose(scale_factor, 1, rtol=0, atol=SCALE_TOLERANCE):
            raise _UnknownNormalizerError  # a power of a likelihood is not a density of the data
    for component in _find_unnormalized_components(model, variable):
        op, inputs = component.owner.op, component.owner.inputs
        if component is distribution and isinstance(op, CARRV) and component.ndim == 1:
            # The logp omits 2 pi, and the determinant of the diagonal matrix of neighbour counts.
            adjacency = _evaluate_constant(op.dist_params(component.owner)[1])[()]  # unwraps a sparse matrix
            neighbour_counts = adjacency.sum(axis=0)
            total += np.log(2 * np.pi / np.asarray(neighbour_counts)).sum() / 2
        elif not (is_lkj_cholesky_cov_op(op) and np.all(_compute_support(inputs[-1], ())[0] >= 0)):
            raise _UnknownNormalizerError  # LKJCholeskyCov drops the mass of sd_dist below zero
    return total


def _compute_image_log_mass(model: Any, variable: Variable, shape: tuple[int, ...]) -> float:
    """Return the log prior probability of the values that the variable's transform can produce."""
    transforms = list_transforms(model.rvs_to_transforms[variable])
    log_order_probability = 0.0
    if transforms and type(transforms[-1]) is Ordered:
        if shape[-1] > 1 and not _is_iid_along_last_axis(variable):
            raise _UnknownNormalizerError
        log_order_probability = -math.prod(shape[:-1]) * math.lgamma(shape[-1] + 1)
        transforms = transforms[:-1] + [log] * transforms[-1].positive
    if _is_default_transform(variable, transforms):
        return log_order_probability

    lower, upper = _compute_image(variable, transforms, shape)
    if log_order_probability and not all(map(_is_constant_along_last_axis, (lower, upper))):
        raise _UnknownNormalizerError
    distribution, axes = _get_distribution(variable)
    lower, upper = lower.transpose(axes), upper.transpose(axes)
    if np.isinf([lower, upper]).all():
        return log_order_probability
    if getattr(distribution.owner.op, "ndim_supp", None) != 0:
        raise _UnknownNormalizerError
    support_lower, support_upper = _compute_support(distribution, lower.shape)
    if np.all(lower <= support_lower) and np.all(upper >= support_upper):
        return log_order_probability
    mass = _compute_cdf(distribution, upper) - _compute_cdf(distribution, lower)
    if not np.all(mass > MIN_MASS):
        raise _UnknownNormalizerError
    return log_order_probability + float(np.log(mass).sum())


def _get_distribution(variable: Variable) -> tuple[Variable, Array]:
    """Return the tensor distribution behind a `pymc.dims` variable, and the permutation to its axes."""
    distribution = lower_to_tensor(variable)
    if isinstance(op := distribution.owner.op, DimShuffle) and op.is_transpose:
        return distribution.owner.inputs[0], np.argsort(op.shuffle)
    return distribution, np.arange(variable.ndim)


def _is_default_transform(variable: Variable, transforms: Sequence[Any]) -> bool:
    """Whether `transforms` is empty or is PyMC's default, whose image is the distribution's support."""
    if len(transforms) != 1:
        return not transforms
    transform, distribution = transforms[0], _get_distribution(variable)[0]
    default = get_default_transform(distribution)
    if (
        default is None
        or not type(transform).__module__.startswith("pymc.")
        or transform.name != default.name
    ):
        return False
    if isinstance(default, IntervalTransform):
        return isinstance(transform, IntervalTransform) and equal_computations(
            *(list(interval.get_a_and_b(variable.owner.inputs)[:2]) for interval in (transform, default))
        )
    return get_zerosum_axes(transform) in (None, get_zerosum_axes(default))


def _is_iid_along_last_axis(variable: Variable) -> bool:
    """Whether, given the parents, every order of the elements is equally probable."""
    op = variable.owner.op
    is_elementwise = isinstance(op, TruncatedRV) or not any(getattr(op, "ndims_params", None) or [1])
    if not is_elementwise or op.ndim_supp:
        return False
    parameters = variable.owner.inputs if isinstance(op, TruncatedRV) else op.dist_params(variable.owner)
    return all(
        not getattr(parameter, "ndim", 0)
        or parameter.type.broadcastable[-1]
        or _is_constant_along_last_axis(_evaluate_constant(parameter))
        for parameter in parameters
    )


def _is_constant_along_last_axis(values: Array) -> bool:
    return bool(np.all(values == values[..., :1]))


def _compute_support(distribution: Variable, shape: tuple[int, ...]) -> tuple[Array, Array]:
    default = get_default_transform(distribution)
    return _compute_image(distribution, list_transforms(default), shape)


def _compute_image(
    variable: Variable, transforms: Sequence[Any], shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Return the bounds of each element under elementwise transforms, which are monotonic if invertible."""
    if [transform.name for transform in transforms] == ["circular"]:
        return np.full(shape, -np.pi), np.full(shape, np.pi)
    if not all(map(_is_elementwise, transforms)):
        raise _UnknownNormalizerError
    limits = []
    for infinity in (-np.inf, np.inf):
        value = pt.constant(np.full(shape, infinity, variable.dtype))
        if hasattr(variable.type, "dims"):
            value = variable.type.filter_variable(value)
        for transform in reversed(transforms):
            value = transform.backward(value, *variable.owner.inputs)
        limits.append(_evaluate_constant(value))
    if np.isnan(limits).any() or np.any(limits[0] == limits[1]):
        raise _UnknownNormalizerError
    return np.minimum(*limits), np.maximum(*limits)


def _is_elementwise(transform: Any) -> bool:
    if type(transform).__module__.startswith("pymc.dims."):  # these do not declare ndim_supp
        return transform.name in ("log", "logodds", "interval")
    return getattr(transform, "ndim_supp", None) == 0


def _compute_cdf(distribution: Variable, values: Array) -> Array:
    is_finite = np.isfinite(values)
    log_cdf = pm.logcdf(distribution, np.where(is_finite, values, 0.0), warn_rvs=False)
    return np.where(is_finite, np.exp(_evaluate_constant(log_cdf)), values > 0)


def _evaluate_constant(graph: Variable) -> Array:
    """Return the value of `graph` for the current data. It must not depend on a random variable."""
    if is_random([graph]):
        raise _UnknownNormalizerError
    try:
        return np.asarray(interpret_graph([as_tensor(lower_to_tensor(graph))], {})[0])
    except ValueError as error:  # a parameter is out of range
        raise _UnknownNormalizerError from error
