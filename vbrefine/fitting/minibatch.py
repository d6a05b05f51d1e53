"""Minibatch variational inference with the control variate of SVRG (Johnson and Zhang 2013).

Each round draws a minibatch and adds a linear term to its log density, so that the mean gradient around the
current fit equals that of the full data. The remaining error is in the curvature, and does not grow with the
number of rows. Unlike SVRG, a round optimises one minibatch to convergence: the objective is deterministic,
so the usual optimisers apply and there is no learning rate.
"""

import logging
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from vbrefine.arrays import Array, Rng, compute_squared_norms
from vbrefine.distributions.mixture import MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.families.structured import Structured
from vbrefine.families.transport import TransportFamily
from vbrefine.modes.screening import Minibatch
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace
from vbrefine.protocols import Differentiable
from vbrefine.target.rows import Batches
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.transport import Transport
from vbrefine.vi.base_draws import sample_rademacher
from vbrefine.vi.elbo import compute_gaussian_entropy
from vbrefine.vi.initialization import INITIAL_SCALE, fit_initial_gaussian

logger = logging.getLogger(__name__)


class MinibatchConfig(NamedTuple):
    """Values are empirical unless a reason is given."""

    snapshot_point_count: int = 4  # full-data evaluations in a round; two antithetic pairs give a variance
    tolerance: float = 0.1  # nats of ELBO, for each of the mean and the covariance
    tolerance_doubling_dimension: int = (
        100  # the tolerance grows linearly, as both losses sum over coordinates
    )
    min_loss_reduction: float = 4.0  # factor by which a round must cut the mean's loss, or the batch grows
    batch_growth: int = 2  # factor; the covariance's loss is about inversely proportional to the batch size
    fast_batch_growth: int = 4  # factor, where `batch_growth` would not reach the tolerance
    max_batch_fraction: float = 0.5  # of the rows; a larger batch saves too little over the full data
    max_screening_fraction: float = 0.2  # the same for the mode search, which repeats some runs on all rows


MINIBATCH = MinibatchConfig()


@dataclass(frozen=True)
class SVRGSnapshot:
    """Points of shape (point, dimension), with the full-data log densities and gradients at them."""

    points: Array
    log_densities: Array
    gradients: Array


@dataclass(frozen=True)
class ControlVariateDensity:
    """A minibatch log density plus a linear term, whose expectation over minibatches is zero."""

    minibatch: Differentiable
    centre: Array
    offset: float
    slope: Array

    @classmethod
    def from_snapshot(cls, minibatch: Differentiable, snapshot: SVRGSnapshot) -> Self:
        """Match the full data's log density and gradient, each averaged over the snapshot's points."""
        log_densities, gradients = minibatch.evaluate(snapshot.points)
        offset = np.mean(snapshot.log_densities - log_densities)
        slope = np.mean(snapshot.gradients - gradients, axis=0)
        return cls(minibatch, snapshot.points.mean(axis=0), offset, slope)

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        log_densities, gradients = self.minibatch.evaluate(points)
        return log_densities + self.offset + (points - self.centre) @ self.slope, gradients + self.slope


@dataclass(frozen=True)
class PilotFit:
    """A fit to one minibatch, assessed on the full data.

    Attributes:
        gaussian: A diagonal Gaussian at the fit's centre, from which the next fit starts.
        mean_loss: Nats of ELBO lost to the minibatch's error in the mean.
        covariance_loss: Nats of ELBO lost to its error in the covariance.
    """

    gaussian: Gaussian
    snapshot: SVRGSnapshot
    elbo: float
    mean_loss: float
    covariance_loss: float


def fit_on_minibatches(
    family: TransportFamily,
    batches: Batches,
    evaluator: DensityEvaluator,
    start: Array,
    rng: Rng,
    trace: OptimizationTrace,
    is_at_mode: bool,
) -> OptimizationResult[MixtureComponent]:
    """Fit `family` to the first minibatch that is accurate enough, or to the full data if none is."""
    batch_size, dimension = batches.batch_size, len(start)
    tolerance = _compute_tolerance(dimension)
    best: PilotFit | None = None
    while batch_size <= MINIBATCH.max_batch_fraction * batches.row_count:
        density = batches.draw(batch_size, rng)
        if best is None:
            pilot = _fit_pilot(density, evaluator, Gaussian.diagonal(start, INITIAL_SCALE), rng)
        else:
            density = ControlVariateDensity.from_snapshot(density, best.snapshot)
            pilot = _fit_pilot(density, evaluator, best.gaussian, rng)
        logger.debug(
            "minibatch of %d rows: mean loss %.3g, covariance loss %.3g, tolerance %.3g nats",
            batch_size,
            pilot.mean_loss,
            pilot.covariance_loss,
            tolerance,
        )
        if max(pilot.mean_loss, pilot.covariance_loss) < tolerance:
            density = ControlVariateDensity.from_snapshot(density, pilot.snapshot)
            transport, converged = family.fit_transport(density, evaluator.target, pilot.gaussian, rng, trace)
            return OptimizationResult(MixtureComponent(dimension, transport), converged)

        batch_size *= _select_batch_growth(pilot, best, tolerance)
        # A fit that is wrong by over a nat in each dimension would make a worse snapshot than the last.
        if pilot.covariance_loss < dimension and (best is None or pilot.elbo > best.elbo - dimension):
            best = pilot
            trace.append_step(best.elbo, best.gaussian.shift)
    logger.debug("fitting all %d rows, as the batch size has reached %d", batches.row_count, batch_size)
    return family.fit(evaluator, start if best is None else best.gaussian.shift, rng, trace, is_at_mode)


def draw_matching_minibatch(
    batches: Batches, evaluator: DensityEvaluator, rng: Rng, component: MixtureComponent
) -> Minibatch | None:
    """Return a minibatch with the gradient and the curvature of the full data around `component`.

    Returns None if that takes too many rows, as it does for a predictor that few rows have.
    """
    batch_size = batches.batch_size
    while batch_size <= MINIBATCH.max_screening_fraction * batches.row_count:
        density = batches.draw(batch_size, rng)
        assessment = _assess_fit(density, evaluator, component.transport, np.ones(component.size), rng)
        logger.debug("minibatch of %d rows: covariance loss %.3g", batch_size, assessment.covariance_loss)
        if assessment.covariance_loss < _compute_tolerance(component.size):
            density = ControlVariateDensity.from_snapshot(density, assessment.snapshot)
            return Minibatch(density, batches.row_count / batch_size)
        batch_size *= MINIBATCH.batch_growth
    return None


def _compute_tolerance(dimension: int) -> float:
    return MINIBATCH.tolerance * (1 + dimension / MINIBATCH.tolerance_doubling_dimension)


def _select_batch_growth(pilot: PilotFit, best: PilotFit | None, tolerance: float) -> int:
    """Return the factor for the next batch size. The size needed depends on the model, not the row count."""
    is_mean_converging = best is None or pilot.mean_loss < max(
        best.mean_loss / MINIBATCH.min_loss_reduction, tolerance
    )
    if is_mean_converging and pilot.covariance_loss < tolerance:
        return 1
    if pilot.covariance_loss < MINIBATCH.batch_growth * tolerance:
        return MINIBATCH.batch_growth
    return MINIBATCH.fast_batch_growth


def _fit_pilot(density: Differentiable, evaluator: DensityEvaluator, start: Gaussian, rng: Rng) -> PilotFit:
    """Fit `Structured` whatever the family, as gradient errors give losses only in whitened coordinates."""
    initial = fit_initial_gaussian(density, start, rng, OptimizationTrace())
    transport = Structured().fit_transport(density, evaluator.target, initial, rng, OptimizationTrace()).value
    return _assess_fit(density, evaluator, transport, initial.scale, rng)


def _assess_fit(
    density: Differentiable, evaluator: DensityEvaluator, transport: Transport, scale: Array, rng: Rng
) -> PilotFit:
    """Compare `density` with the full data at draws of `transport`. `scale` is that of the next start."""
    dimension = len(scale)
    base_draws = sample_rademacher(MINIBATCH.snapshot_point_count, dimension, rng)
    points, log_jacobian, pullback = transport.forward(base_draws)
    snapshot = SVRGSnapshot(points, *evaluator.evaluate(points))
    log_densities, gradients = density.evaluate(points)
    errors = pullback(snapshot.gradients) - pullback(gradients)
    gaussian = Gaussian.diagonal(points.mean(axis=0), scale)
    if not np.isfinite(np.sum(snapshot.log_densities + log_densities + compute_squared_norms(errors))):
        return PilotFit(gaussian, snapshot, -np.inf, np.inf, np.inf)
    elbo = np.mean(snapshot.log_densities + log_jacobian) + compute_gaussian_entropy(0, dimension)
    # The two terms of the KL divergence between nearby Gaussians, to second order.
    mean_loss, covariance_loss = np.sum(errors.mean(axis=0) ** 2) / 2, errors.var(axis=0).sum() / 4
    return PilotFit(gaussian, snapshot, elbo, mean_loss, covariance_loss)
