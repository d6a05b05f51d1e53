"""The target density in the coordinates of q's transport, as in Parno and Marzouk (2018).

If q equals the posterior, the whitened density is a standard normal. The kernels therefore work with the
residual: the whitened log density minus that of a standard normal.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from vbrefine.arrays import Array, Rng, compute_squared_norms, log_sum_exp
from vbrefine.distributions.mixture import Mixture
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.protocols import Pullback
from vbrefine.transforms.quantile_map import get_tabulated_indices


class ChainState(NamedTuple):
    """One row for each chain or particle. The gradients have no columns in a gradient-free kernel."""

    whitened: Array  # (chain, continuous)
    points: Array  # (chain, flat): continuous coordinates, then discrete ones
    log_p: Array  # (chain,): the untempered log posterior at `points`
    gradient: Array  # (chain, continuous): of `log_p`
    residual_log_density: Array  # (chain,): -inf outside the support
    residual_gradient: Array  # (chain, continuous): with respect to `whitened`


@dataclass(frozen=True)
class WhitenedTarget:
    """The invariant distribution of a kernel, and the coordinates in which the kernel moves.

    Attributes:
        use_gradient: Whether evaluations include the gradient.
        temperature: t in (0, 1] for the tempered density q^(1 - t) p^t, or None for the posterior p.
        component_indices: The component of q whose transport each chain uses, of shape (chain,). The
            density is then the joint one of point and index. None selects the main component for all.
    """

    evaluator: DensityEvaluator
    q: Mixture
    use_gradient: bool
    temperature: float | None = None
    component_indices: Array | None = None

    @cached_property
    def tabulated_masks(self) -> Array:
        """Of shape (component, continuous): the coordinates whose marginals each component tabulates."""
        masks = np.zeros((len(self.q.components), self.evaluator.layout.continuous_size), bool)
        for mask, component in zip(masks, self.q.components, strict=True):
            mask[get_tabulated_indices(component.transport)] = True
        return masks

    def assign_components(self, points: Array, rng: Rng) -> Self:
        """Draw each chain's component given its point: a Gibbs step, which preserves the points' marginal."""
        if len(self.q.components) == 1:
            return self
        log_densities = self.q.compute_component_log_densities(points)
        indices = np.argmax(log_densities + rng.gumbel(size=log_densities.shape), axis=0)
        return replace(self, component_indices=indices)

    def compute_log_density(self, points: Array, log_p: Array) -> Array:
        """Return the invariant log density, before whitening, given the log posterior `log_p` at `points`."""
        if self.temperature is None and self.component_indices is None:
            return log_p
        component_log_densities = self.q.compute_component_log_densities(points)
        mixture_log_density = log_sum_exp(component_log_densities, axis=0)
        joint_log_q = log_q = self.q.add_defensive_log_density(points, mixture_log_density)
        if self.component_indices is not None:
            assigned_log_density = component_log_densities[self.component_indices, np.arange(len(points))]
            joint_log_q = log_q - mixture_log_density + assigned_log_density
        log_ratios = self.q.restrict_to_canonical_labels(points, log_p) - log_q
        # Mask the sum and not only the ratio: where q underflows, `joint_log_q` can be NaN.
        return np.where(
            np.isfinite(log_ratios), joint_log_q + (self.temperature or 1.0) * log_ratios, -np.inf
        )

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        """Return the log posterior and its gradient, which has no columns unless `use_gradient` is set."""
        if self.use_gradient:
            return self.evaluator.evaluate(points)
        return self.evaluator.density(points), np.zeros((len(points), 0))

    def evaluate_whitened(self, whitened: Array, current: ChainState) -> ChainState:
        """Return the state at the continuous coordinates `whitened` and the discrete values of `current`."""
        points, log_jacobian, pullback = self._apply_transports(whitened)
        if self.evaluator.layout.discrete_size:
            points = np.hstack([points, current.points[:, whitened.shape[1] :]])
        return self.build_state(whitened, points, *self.evaluate(points), log_jacobian, pullback)

    def whiten_points(self, points: Array, log_p: Array, gradient: Array) -> ChainState:
        """Return the state at `points`, whose `log_p` and `gradient` are already known."""
        dimension = self.evaluator.layout.continuous_size
        whitened = np.empty((len(points), dimension))
        for index, rows in self._group_rows_by_component():
            whitened[rows] = self.q.components[index].transport.inverse(points[rows, :dimension])[0]
        return self.build_state(whitened, points, log_p, gradient, *self._apply_transports(whitened)[1:])

    def build_state(
        self,
        whitened: Array,
        points: Array,
        log_p: Array,
        gradient: Array,
        log_jacobian: Array,
        pullback: Pullback,
    ) -> ChainState:
        """Return the state, given the transport's `log_jacobian` and `pullback` at `whitened`."""
        residual = (
            self.compute_log_density(points, log_p) + log_jacobian + compute_squared_norms(whitened) / 2
        )
        residual = np.where(np.isfinite(residual), residual, -np.inf)
        residual_gradient = gradient
        if self.use_gradient:
            # With tempering, this treats the whitened q as a standard normal. Acceptance corrects for it.
            residual_gradient = (self.temperature or 1.0) * (pullback(gradient) + whitened)
        return ChainState(whitened, points, log_p, gradient, residual, residual_gradient)

    def _group_rows_by_component(self) -> list[tuple[int, Array | slice]]:
        if self.component_indices is None:
            return [(0, slice(None))]
        return [(index, self.component_indices == index) for index in np.unique(self.component_indices)]

    def _apply_transports(self, whitened: Array) -> tuple[Array, Array, Pullback]:
        """Return the result of `Transport.forward`, with the transport assigned to each row."""
        if self.component_indices is None:
            return self.q.components[0].transport.forward(whitened)
        outputs, log_jacobian, pullbacks = np.empty_like(whitened), np.empty(len(whitened)), []
        for index, rows in self._group_rows_by_component():
            transport = self.q.components[index].transport
            outputs[rows], log_jacobian[rows], pullback = transport.forward(whitened[rows])
            pullbacks.append((rows, pullback))

        def apply_pullbacks(gradient: Array) -> Array:
            whitened_gradient = np.empty_like(gradient)
            for rows, pullback in pullbacks:
                whitened_gradient[rows] = pullback(gradient[rows])
            return whitened_gradient

        return outputs, log_jacobian, apply_pullbacks
