"""Updates the q of an earlier result to new data, which takes fewer evaluations than a fit from a point."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.distributions.mixture import MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.families.base import Family
from vbrefine.families.transport import TransportFamily
from vbrefine.optimize.trace import OptimizationTrace
from vbrefine.target.capabilities import SupportsMinibatches
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.transport import Transport
from vbrefine.vi.base_draws import sample_rademacher
from vbrefine.vi.elbo import fit_diagonal_gaussian

logger = logging.getLogger(__name__)


class UpdateConfig(NamedTuple):
    """Values are empirical unless a reason is given."""

    draw_count: int = 8  # few, as the earlier q's coordinates are nearly independent
    max_evaluations: int = 20  # of the ELBO
    # Beyond these, the parts of q that are held fixed no longer describe the posterior.
    max_mean_squared_shift: float = 1.0  # in variances of the earlier q; doubling the rows gives about 0.5
    max_scale_ratio: float = 1.5


UPDATE = UpdateConfig()


class PreviousFit(NamedTuple):
    """What a fit to other data supplies.

    Attributes:
        component: The main component, or None if another family fitted it.
        other_centres: A flat point in each of the other components.
    """

    component: MixtureComponent | None = None
    other_centres: tuple[Array, ...] = ()


def update_component(
    previous: MixtureComponent,
    family: Family,
    evaluator: DensityEvaluator,
    rng: Rng,
    trace: OptimizationTrace,
) -> MixtureComponent | None:
    """Refit the means and scales of `previous` in its own coordinates, and keep the rest of its shape.

    Returns None if `family` is not fitted in that way, or if the posterior has changed too much.
    """
    if not _is_updatable(previous, family, evaluator):
        return None
    gaussian, *outer_layers = previous.transport.layers
    assert isinstance(gaussian, Gaussian)
    standard = Gaussian.diagonal(np.zeros(previous.size), 1.0)
    draws = sample_rademacher(UPDATE.draw_count, previous.size, rng)
    correction, converged = fit_diagonal_gaussian(
        evaluator, previous.transport, standard, draws, UPDATE.max_evaluations, trace
    )
    mean_squared_shift = np.mean(correction.shift**2)
    scale_ratio = np.exp(np.abs(np.log(correction.scale)).max())
    logger.debug(
        "update of q: converged=%s, mean squared shift %.3g (limit %g), scale ratio %.3g (limit %g)",
        converged,
        mean_squared_shift,
        UPDATE.max_mean_squared_shift,
        scale_ratio,
        UPDATE.max_scale_ratio,
    )
    is_near = mean_squared_shift <= UPDATE.max_mean_squared_shift and scale_ratio <= UPDATE.max_scale_ratio
    if not (converged and is_near):
        return None
    # Each input of the Gaussian layer is most correlated with the output of the same index.
    shift = gaussian.forward(correction.shift[None])[0][0]
    updated = replace(gaussian, shift=shift, scale=gaussian.scale * correction.scale)
    return MixtureComponent(previous.size, Transport((updated, *outer_layers)))


def _is_updatable(previous: MixtureComponent, family: Family, evaluator: DensityEvaluator) -> bool:
    """A fit on minibatches costs less than an update on all rows."""
    target, layers = evaluator.target, previous.transport.layers
    return (
        isinstance(family, TransportFamily)
        and not family.point
        and family.batch_size is None
        and not (isinstance(target, SupportsMinibatches) and target.minibatches(None) is not None)
        and previous.base_distribution is None
        and previous.discrete_factors is None
        and previous.size == evaluator.layout.size
        and bool(layers)
        and isinstance(layers[0], Gaussian)
    )
