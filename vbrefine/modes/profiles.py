"""The profile log density of single coordinates: the maximum over all the others, with a Laplace correction.

This is the Laplace approximation of a marginal (Tierney and Kadane 1986), with the determinant replaced by a
diagonal estimate. It is evaluated far outside the fit, where Pareto k and R-hat have no draws.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.protocols import Differentiable
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.vi.base_draws import sample_rademacher


class ProfileConfig(NamedTuple):
    """The values are empirical. Log densities are in nats."""

    max_steps: int = 10  # of preconditioned gradient ascent at one node
    min_gain: float = 0.1  # a predicted gain below this ends the ascent, so weak dependence costs nothing
    gain_optimism: float = 1.3  # the factor on a predicted gain when deciding that a node is negligible
    backtracking_factor: float = 0.2
    max_step_growth: float = 30.0
    probe_count: int = 2  # gradient differences for each node's curvature
    min_log_scale: float = 0.2  # smaller changes of scale are noise, and would add up over many coordinates
    max_log_scale: float = 12.0


PROFILE = ProfileConfig()


@dataclass(frozen=True)
class Nodes:
    """Points on the profiles of some coordinates. Every array has one row for each node."""

    indices: Array  # the coordinate whose profile the node is on
    offsets: Array  # of that coordinate from the fit's mean, in marginal sd
    points: Array  # (node, flat)
    values: Array  # the log density, less that at the fit's mean
    gradients: Array  # (node, flat)
    log_scales: Array  # (node, flat): each other coordinate's conditional sd, relative to that at the mean

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @property
    def log_marginals(self) -> Array:
        return self.values + self.log_scales.sum(axis=1)


class Profiler:
    """Evaluates profiles of `density`, using the covariance of `gaussian`, its fit, as the preconditioner."""

    def __init__(self, density: Differentiable, gaussian: Gaussian, rng: Rng) -> None:
        self.density, self.mean, self.sd = density, gaussian.shift, gaussian.compute_marginal_sd()
        self._centred = replace(gaussian, shift=np.zeros_like(gaussian.shift))
        self._probes = self._centred.forward(
            sample_rademacher(2 * PROFILE.probe_count, len(self.mean), rng)[::2]
        )[0]
        self.step_counts = np.zeros(len(self.mean), int)  # of ascent, on each coordinate's profile
        (self._mean_value,), (self._mean_gradient,) = density.evaluate(self.mean[None])

    @property
    def is_mean_in_support(self) -> bool:
        return bool(np.isfinite(self._mean_value))

    def evaluate(self, indices: Array, offsets: Array, starts: Array | None = None) -> Nodes:
        """Return nodes whose other coordinates are those of `starts`, by default the mean's."""
        points = np.tile(self.mean, (len(indices), 1)) if starts is None else starts.copy()
        points[np.arange(len(indices)), indices] = self.mean[indices] + offsets * self.sd[indices]
        values, gradients = self._evaluate_relative(points)
        return Nodes(indices, offsets, points, values, gradients, np.zeros_like(points))

    def compute_slopes(self, nodes: Nodes) -> Array:
        """Return the derivative of each node's value with respect to its offset."""
        return nodes.gradients[np.arange(len(nodes.indices)), nodes.indices] * self.sd[nodes.indices]

    def compute_distances(self, nodes: Nodes) -> Array:
        """Return how far each node's mass is from the fit, in sd.

        That is its offset, unless a ridge has curved away or another coordinate has widened by more.
        """
        whitened = self._centred.inverse(nodes.points - self.mean)[0]
        others = np.maximum(np.abs(whitened), np.exp(nodes.log_scales)).max(axis=1)
        return np.maximum(np.abs(nodes.offsets), others)

    def compute_regressions(self, indices: Array) -> Array:
        """Return how far the fit's conditional mean moves for a unit step in each coordinate of `indices`."""
        units = np.zeros((len(indices), len(self.mean)))
        units[np.arange(len(indices)), indices] = self.sd[indices] ** -2.0
        return self._multiply_covariance(units)

    def maximize(self, nodes: Nodes, min_values: Array | float) -> Nodes:
        """Maximise over the other coordinates, at the nodes whose value could reach `min_values`."""
        points, values, gradients = nodes.points.copy(), nodes.values.copy(), nodes.gradients.copy()
        regressions, min_values = (
            self.compute_regressions(nodes.indices),
            np.broadcast_to(min_values, values.shape),
        )
        rows, lengths = np.flatnonzero(np.isfinite(values)), np.ones(len(values))
        for _ in range(PROFILE.max_steps):
            # The fit's mean is not a maximum. With its gradient subtracted, the profile passes through it.
            residuals = gradients[rows] - self._mean_gradient
            steps = self._condition(
                self._multiply_covariance(residuals), nodes.indices[rows], regressions[rows]
            )
            gains = np.vecdot(steps, residuals) / 2
            optimistic = values[rows] + PROFILE.gain_optimism * gains * np.maximum(lengths[rows], 1)
            is_active = (gains * np.maximum(lengths[rows], 1) > PROFILE.min_gain) & (
                optimistic > min_values[rows]
            )
            is_active &= np.isfinite(gains)
            rows, steps, gains = (
                rows[is_active],
                steps[is_active] * lengths[rows[is_active], None],
                gains[is_active],
            )
            if not len(rows):
                break
            np.add.at(self.step_counts, nodes.indices[rows], 1)
            trial_values, trial_gradients = self._evaluate_relative(points[rows] + steps)
            is_better = trial_values - steps @ self._mean_gradient > values[rows]
            # The secant estimate of the step length (Barzilai and Borwein 1988).
            curvatures = np.vecdot(steps, gradients[rows] - trial_gradients) / (2 * gains * lengths[rows])
            growth = 1 / np.maximum(curvatures, 1 / PROFILE.max_step_growth)
            lengths[rows] *= np.where(is_better, growth, PROFILE.backtracking_factor)
            moved = rows[is_better]
            points[moved] += steps[is_better]
            values[moved], gradients[moved] = trial_values[is_better], trial_gradients[is_better]
        return replace(nodes, points=points, values=values, gradients=gradients)

    def add_log_scales(self, nodes: Nodes, mask: Array) -> Nodes:
        """Estimate the change in each other coordinate's curvature, at the nodes in `mask`."""
        if len(self.mean) == 1 or not mask.any():
            return nodes
        selected = nodes[mask]
        indices, inverse = np.unique(selected.indices, return_inverse=True)
        regressions = self.compute_regressions(indices)
        points = np.vstack([selected.points, np.tile(self.mean, (len(indices), 1))])
        gradients = np.vstack([selected.gradients, np.tile(self._mean_gradient, (len(indices), 1))])
        squares, is_valid = np.zeros_like(points), np.ones(len(points), bool)
        for probe in self._probes:
            steps = self._condition(np.tile(probe, (len(indices), 1)), indices, regressions)
            values, probed = self.density.evaluate(points + np.vstack([steps[inverse], steps]))
            squares += (probed - gradients) ** 2
            is_valid &= np.isfinite(values)
        count = len(inverse)
        estimates = np.nan_to_num(np.log(squares[count:][inverse] / squares[:count]) / 4)
        estimates = np.clip(estimates, -PROFILE.max_log_scale, PROFILE.max_log_scale)
        estimates *= (np.abs(estimates) > PROFILE.min_log_scale) & (
            is_valid[:count] & is_valid[count:][inverse]
        )[:, None]
        estimates[np.arange(count), selected.indices] = 0
        log_scales = nodes.log_scales.copy()
        log_scales[mask] = estimates
        return replace(nodes, log_scales=log_scales)

    def average_over_others(self, nodes: Nodes) -> Nodes:
        """Return the nodes with the values and gradients of a conditional ELBO, on antithetic draws.

        A maximum overstates the mass in a funnel's neck, and misplaces a scale whose latents are at their
        means. An average over the other coordinates does neither, but understates wherever they are
        fitted poorly.
        """
        if len(self.mean) == 1 or not len(nodes.indices):
            return nodes
        indices, inverse = np.unique(nodes.indices, return_inverse=True)
        regressions, count = self.compute_regressions(indices), len(inverse)
        points = np.vstack([nodes.points, np.tile(self.mean, (len(indices), 1))])
        values, gradients = np.zeros(len(points)), np.zeros_like(points)
        for probe in (probes := [*self._probes, *-self._probes]):
            steps = self._condition(np.tile(probe, (len(indices), 1)), indices, regressions)
            probed = self.density.evaluate(
                points + np.vstack([steps[inverse] * np.exp(nodes.log_scales), steps])
            )
            values += probed[0] / len(probes)
            gradients += probed[1] / len(probes)
        averages = values[:count] - values[count:][inverse]
        is_valid = np.isfinite(averages + nodes.values)  # a draw may have left the support
        return replace(
            nodes,
            values=np.where(is_valid, averages, nodes.values),
            gradients=np.where(is_valid[:, None], gradients[:count], nodes.gradients),
        )

    def _evaluate_relative(self, points: Array) -> tuple[Array, Array]:
        values, gradients = self.density.evaluate(points)
        return np.where(np.isfinite(values), values - self._mean_value, -np.inf), gradients

    def _multiply_covariance(self, rows: Array) -> Array:
        return self._centred.forward(self._centred.forward(rows[:1])[2](rows))[0]

    @staticmethod
    def _condition(steps: Array, indices: Array, regressions: Array) -> Array:
        """Remove from each step its regression on one coordinate, which then does not move."""
        rows = np.arange(len(indices))
        conditioned = steps - steps[rows, indices, None] * regressions
        conditioned[rows, indices] = 0
        return conditioned
