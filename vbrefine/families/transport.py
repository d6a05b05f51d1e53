"""The base of the families that transform a standard normal: their options, and how a fit is initialised."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import ClassVar

from vbrefine.arrays import Array, Rng
from vbrefine.distributions.mixture import MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.families.point_option import PointEstimateFamily
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace
from vbrefine.protocols import Differentiable
from vbrefine.target.base import Target
from vbrefine.target.capabilities import get_sites
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.transport import Transport
from vbrefine.validation import require_positive
from vbrefine.vi.discrete import fit_with_discrete_latents
from vbrefine.vi.initialization import INITIAL_SCALE, estimate_mode_scale, fit_initial_gaussian
from vbrefine.vi.laplace import fit_laplace, is_newton_suitable


@dataclass(frozen=True, kw_only=True)
class TransportFamily(PointEstimateFamily):
    """Continuous variables are a transformed standard normal, and discrete ones have independent factors.

    `fitting.dispatch.fit_component` applies both options. `fit` itself ignores them.

    Args:
        point: Variables to replace by point estimates, which makes the fit variational EM.
        batch_size: Rows in each minibatch, to fit on minibatches.
    """

    # Whether, in few dimensions, the family has every covariance, and so can start from a Laplace fit.
    has_dense_covariance: ClassVar[bool] = True
    point: Sequence[str] = ()
    batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(Integral, batch_size=self.batch_size)

    @abstractmethod
    def fit_transport(
        self, density: Differentiable, target: Target, initial: Gaussian, rng: Rng, trace: OptimizationTrace
    ) -> OptimizationResult[Transport]:
        """Maximise the ELBO over the continuous coordinates.

        Args:
            density: What to evaluate. It may be conditional on discrete values, or a minibatch estimate.
            target: Supplies only the model's structure.
            initial: An approximate fit, which is diagonal unless `has_dense_covariance`.
        """

    def fit(
        self,
        evaluator: DensityEvaluator,
        start: Array,
        rng: Rng,
        trace: OptimizationTrace,
        is_at_mode: bool = False,
    ) -> OptimizationResult[MixtureComponent]:
        def fit_continuous(density: Differentiable, initial: Gaussian) -> OptimizationResult[Transport]:
            return self.fit_transport(density, evaluator.target, initial, rng, trace)

        dimension = evaluator.layout.continuous_size
        if evaluator.layout.discrete_size:
            initial = Gaussian.diagonal(start[:dimension], INITIAL_SCALE)
            return fit_with_discrete_latents(
                evaluator, initial, start[dimension:], fit_continuous, rng, trace
            )
        initial = self._initialize_gaussian(evaluator, start, rng, trace, is_at_mode)
        transport, converged = fit_continuous(evaluator, initial)
        return OptimizationResult(MixtureComponent(dimension, transport), converged)

    def _initialize_gaussian(
        self, evaluator: DensityEvaluator, start: Array, rng: Rng, trace: OptimizationTrace, is_at_mode: bool
    ) -> Gaussian:
        """Return the Laplace approximation where it applies, and otherwise a low-cost mean-field fit."""
        # A hierarchical model's mode is in the neck of its funnel, far from its mass.
        if self.has_dense_covariance and is_newton_suitable(evaluator) and not get_sites(evaluator.target):
            laplace = fit_laplace(evaluator, start, rng, trace)
            if laplace is not None:
                return laplace
        # A wide q smooths the objective, which helps from a distant start but would leave a narrow mode.
        scale = INITIAL_SCALE
        if is_at_mode and not get_sites(evaluator.target):
            scale = estimate_mode_scale(evaluator, start, INITIAL_SCALE, rng)
        return fit_initial_gaussian(evaluator, Gaussian.diagonal(start, scale), rng, trace)
