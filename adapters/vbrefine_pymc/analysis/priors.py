"""Approximates a variable's prior by a Gaussian in its unconstrained space, as a function of its parents.

Random walks and autoregressions are expressed in the basis of the discrete cosine transform (DCT), which
diagonalises a second-difference matrix (Strang 1999), and other stationary precisions approximately.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.timeseries import AutoRegressiveRV, RandomWalkRV
from pytensor.graph import Apply, Variable

from vbrefine_pymc.analysis.components import get_distribution_op

MAX_GROUP_SIZE = 32  # latents with a dense precision, which is factorised at every point (empirical)
LEVEL_PRECISION = 1e-8  # added at frequency zero, where a random walk's precision would be singular
SERIES_DCT_TYPE = 2  # its basis vectors are the eigenvectors of a random walk's precision

type MomentFunction = Callable[..., tuple[Any, Any]]

# Each maps an op's parameters to a mean and a precision. Heavy tails use the location's Fisher information.
UNTRANSFORMED_MOMENTS: dict[str, MomentFunction] = {
    "normal": lambda mu, sigma: (mu, sigma**-2),
    "t": lambda nu, mu, sigma: (mu, (nu + 1) / (nu + 3) * sigma**-2),
    "cauchy": lambda mu, scale: (mu, scale**-2 / 2),
    "laplace": lambda mu, scale: (mu, scale**-2),
    "logistic": lambda mu, scale: (mu, scale**-2 / 3),
    "gumbel": lambda mu, scale: (mu, scale**-2),
}
UNTRANSFORMED_MOMENTS["studentt"] = UNTRANSFORMED_MOMENTS["t"]
LOG_MOMENTS: dict[str, MomentFunction] = {
    "lognormal": UNTRANSFORMED_MOMENTS["normal"],
    "gamma": lambda shape, scale: (pt.log(shape * scale), shape),
    "invgamma": lambda shape, scale: (pt.log(scale / shape), shape),
    "exponential": lambda scale: (pt.log(scale), 1.0),
    "halfnormal": lambda _, scale: (pt.log(scale), 2.0),
    "halfcauchy": lambda *parameters: (pt.log(parameters[-1]), 0.5),
}
LOGIT_MOMENTS: dict[str, MomentFunction] = {"beta": lambda a, b: (pt.log(a / b), a * b / (a + b + 1))}
MOMENTS_BY_TRANSFORM = {None: UNTRANSFORMED_MOMENTS, "log": LOG_MOMENTS, "logodds": LOGIT_MOMENTS}


@dataclass(frozen=True)
class GaussianPrior:
    mean: Variable  # broadcasts to the variable
    precision: Variable  # broadcasts to the variable, or is a matrix over its last axis if `is_multivariate`
    is_multivariate: bool = False
    cosine_transform: tuple[int, int] | None = None  # the type and length of the DCT that both refer to


def approximate_prior(variable: Variable, transform: Any, shape: tuple[int, ...]) -> GaussianPrior | None:
    """Return None if no approximation is known. `shape` is that of the unconstrained value."""
    op, node = variable.owner.op, variable.owner
    name, transform_name = (
        getattr(get_distribution_op(variable), "name", None),
        getattr(transform, "name", None),
    )
    if isinstance(op, ZeroSumNormalRV) and transform_name == "zerosum":  # its transform is a rotation
        return GaussianPrior(pt.zeros(()), node.inputs[2].ravel()[0] ** -2.0)
    if isinstance(op, RandomWalkRV | AutoRegressiveRV):
        return _approximate_series(node, shape[-1]) if transform is None else None
    if (compute_moments := MOMENTS_BY_TRANSFORM.get(transform_name, {}).get(str(name))) is not None:
        parameters = [_align_dims(value, variable).astype("float64") for value in _get_parameters(variable)]
        mean, precision = (pt.as_tensor(moment).astype("float64") for moment in compute_moments(*parameters))
        return GaussianPrior(mean, precision)
    if name == "multivariate_normal" and transform is None and hasattr(op, "dist_params"):
        mean, covariance = op.dist_params(node)
        if shape[-1] <= MAX_GROUP_SIZE and all(covariance.type.broadcastable[:-2]):
            precision = pt.linalg.inv(covariance[(0,) * (covariance.ndim - 2)])
            return GaussianPrior(mean, precision, is_multivariate=True)
    return None


def _get_parameters(variable: Variable) -> list[Variable]:
    op, node = variable.owner.op, variable.owner
    if hasattr(op, "dist_params"):
        return list(op.dist_params(node))
    if hasattr(variable.type, "dims"):
        return node.inputs[1 + len(op.extra_dims) :]  # after the generator and the extra dims' lengths
    return node.inputs[2:]  # after the generator and the size


def _align_dims(parameter: Variable, variable: Variable) -> Variable:
    """Return a `pymc.dims` parameter as a tensor that broadcasts against the variable's axes."""
    if not hasattr(parameter.type, "dims"):
        return parameter
    return parameter.values.dimshuffle(
        [parameter.dims.index(dim) if dim in parameter.dims else "x" for dim in variable.dims]
    )


def _approximate_series(node: Apply, length: int) -> GaussianPrior | None:
    """Each frequency's precision is the innovations' times the squared response of the whitening filter."""
    frequencies = np.pi * np.arange(length) / length
    if isinstance(node.op, RandomWalkRV):
        innovation = node.inputs[1]
        compute_moments = UNTRANSFORMED_MOMENTS.get(str(getattr(innovation.owner.op, "name", None)))
        if compute_moments is None:
            return None
        _, precision = compute_moments(*_get_parameters(innovation))
        precision = precision if precision.type.broadcastable[-1] else precision.mean(axis=-1, keepdims=True)
        response = 2 - 2 * np.cos(frequencies)
    else:
        coefficients = node.inputs[0][..., int(node.op.constant_term) :]
        precision = node.inputs[1][..., None] ** -2.0
        angles = np.arange(1, node.op.ar_order + 1)[:, None] * frequencies
        response = (1 - coefficients @ np.cos(angles)) ** 2 + (coefficients @ np.sin(angles)) ** 2
    spectrum = precision * response + LEVEL_PRECISION * (frequencies == 0)
    return GaussianPrior(pt.zeros(()), spectrum, cosine_transform=(SERIES_DCT_TYPE, length))
