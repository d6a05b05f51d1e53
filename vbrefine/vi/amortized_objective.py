"""The ELBO of an amortised q on fixed draws, and its maximisation by L-BFGS.

Local latents belong to one row of the data, and an encoder network gives their Gaussian. All other
coordinates are global, and have independent normals. On a subset of the rows, the gradient in the global
means can be corrected with the control variate of SVRG (Johnson and Zhang 2013).
"""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from vbrefine.arrays import Array, Rng
from vbrefine.errors import DeadlineExceededError
from vbrefine.target.layout import Layout
from vbrefine.target.rows import RowSubsetDensity
from vbrefine.transforms.encoder import Network, multiply_by_row
from vbrefine.vi.base_draws import add_antithetic_rows, sample_orthogonal_normal
from vbrefine.vi.elbo import compute_gaussian_entropy


class AmortizedObjectiveConfig(NamedTuple):
    """Values are empirical unless a reason is given."""

    # Directions in which the global coordinates are drawn. Each costs four draws.
    min_direction_count: int = 3
    max_direction_count: int = 8
    max_iterations: int = 600
    history_length: int = 30
    convergence_window: int = 20  # iterations
    tolerance_per_row: float = 3e-5  # nats of improvement over that window
    weight_decay: float = 0.1  # on the tanh layer, which keeps the network smooth between training rows


AMORTIZED_OBJECTIVE = AmortizedObjectiveConfig()


@dataclass(frozen=True)
class AmortizedParameters:
    """The means and standard deviations of the global coordinates, and the encoder of the local ones."""

    mean: Array
    scale: Array
    network: Network


def split_local_and_global_indices(layout: Layout, latents: Collection[str]) -> tuple[Array, Array]:
    """Return the flat indices of `latents`, of shape (row, latent), and all other indices."""
    blocks = [block for block in layout.blocks if block.name in latents]
    local_indices = np.hstack(
        [layout.get_indices(block.name).reshape(block.shape[0], -1) for block in blocks]
    )
    return local_indices, np.delete(np.arange(layout.size), local_indices.ravel())


class AmortizedObjective:
    """The ELBO of `row_count` rows, estimated from a subset, less a weight-decay penalty.

    Args:
        density: The log density of the subset, scaled up to `row_count` rows.
        latents: The names of the local variables.
        features: The network's inputs for the subset, of shape (row, feature).
        deadline: By `time.monotonic`.
    """

    def __init__(
        self,
        density: RowSubsetDensity,
        latents: Collection[str],
        features: Array,
        row_count: int,
        deadline: float,
        rng: Rng,
    ) -> None:
        self._density, self._features, self._deadline = density, features, deadline
        self._local_indices, self._global_indices = split_local_and_global_indices(density.layout, latents)
        self._row_count, self._row_weight = row_count, row_count / len(features)
        self._local_draws, self._global_draws = self._sample_base_draws(rng)
        self._control_slope, self._control_centre = np.zeros((2, len(self._global_indices)))
        self.has_control_variate = False

    def _sample_base_draws(self, rng: Rng) -> tuple[Array, Array]:
        """Return local draws of shape (draw, row, latent), and global draws of shape (draw, coordinate)."""
        config, global_dimension = AMORTIZED_OBJECTIVE, len(self._global_indices)
        subset_size, local_dimension = self._local_indices.shape
        direction_count = int(
            np.clip(global_dimension, config.min_direction_count, config.max_direction_count)
        )
        pair_count = 2 * max(direction_count, (local_dimension + 1) // 2)
        # Each row's draws have exactly unit covariance, so the network has no sampling noise to overfit.
        normals = rng.standard_normal((subset_size, pair_count, local_dimension))
        left, _, right = np.linalg.svd(normals, full_matrices=False)
        local_draws = add_antithetic_rows(np.sqrt(pair_count) * (left @ right).swapaxes(0, 1))
        # An antithetic pair of local draws has one global draw, so their products cancel.
        global_draws = sample_orthogonal_normal(pair_count, global_dimension, rng).repeat(2, axis=0)
        return local_draws.reshape(2 * pair_count, subset_size, local_dimension), global_draws

    def update_control_variate(self, parameters: AmortizedParameters, exact_gradient: Array) -> None:
        """Add a linear term, so that the gradient in the global means at `parameters` is `exact_gradient`."""
        self._control_slope = self._control_slope + exact_gradient - self._compute_elbo(parameters)[1][0]
        self._control_centre, self.has_control_variate = parameters.mean, True

    def maximize_elbo(self, start: AmortizedParameters) -> tuple[AmortizedParameters, float, bool]:
        """Return the final parameters, their ELBO, and whether the run converged."""
        config, network = AMORTIZED_OBJECTIVE, start.network
        arrays = [start.mean, np.log(start.scale), network.hidden_weights, network.output_weights]
        sizes = [array.size for array in arrays]
        # The optimiser works in units in which every parameter has a curvature near 1.
        weight_unit = self._row_count**-0.5
        units = np.repeat([1, 1, weight_unit, weight_unit], sizes)
        units[: len(start.mean)] = start.scale
        origin, split_indices = np.concatenate(arrays, axis=None), np.cumsum(sizes)[:-1]
        losses = [-self._compute_elbo(start)[0]]

        def unpack_parameters(position: Array) -> AmortizedParameters:
            chunks = np.split(origin + units * position, split_indices)
            mean, log_scale, hidden_weights, output_weights = (
                chunk.reshape(array.shape) for chunk, array in zip(chunks, arrays, strict=True)
            )
            new_network = replace(network, hidden_weights=hidden_weights, output_weights=output_weights)
            return AmortizedParameters(mean, np.exp(log_scale), new_network)

        def compute_loss(position: Array) -> tuple[float, Array]:
            elbo, gradients = self._compute_elbo(unpack_parameters(position))
            gradient = units * np.concatenate(gradients, axis=None)
            if not np.isfinite(elbo + gradient @ gradient):
                # SciPy's line search backtracks only from a finite loss.
                return losses[-1] + self._row_count, np.zeros_like(gradient)
            return -elbo, -gradient

        def stop_if_converged(intermediate_result: OptimizeResult) -> None:
            if time.monotonic() > self._deadline:
                raise DeadlineExceededError
            losses.append(intermediate_result.fun)
            window, tolerance = config.convergence_window, config.tolerance_per_row * self._row_count
            if len(losses) > window and losses[-window - 1] - losses[-1] < tolerance:
                raise StopIteration

        result = minimize(
            compute_loss,
            np.zeros(len(origin)),
            jac=True,
            method="L-BFGS-B",
            callback=stop_if_converged,
            options={"maxiter": config.max_iterations, "maxcor": config.history_length, "ftol": 0},
        )
        converged = bool(len(losses) <= config.max_iterations and np.isfinite(losses[-1]))
        return unpack_parameters(result.x), -losses[-1], converged

    def _compute_elbo(self, parameters: AmortizedParameters) -> tuple[float, list[Array]]:
        """Return the ELBO and its gradients in the global means and log scales, and both weight matrices."""
        network = parameters.network
        local_means, local_factors, backpropagate = network(self._features)
        global_offsets = parameters.scale * self._global_draws
        points = np.empty((len(global_offsets), self._density.layout.size))
        points[:, self._local_indices] = local_means + multiply_by_row(local_factors, self._local_draws)
        points[:, self._global_indices] = parameters.mean + global_offsets
        log_densities, gradients = self._density.evaluate(points)
        local_gradients, global_gradients = (
            gradients[:, self._local_indices],
            gradients[:, self._global_indices],
        )

        axes = np.arange(local_means.shape[1])
        factor_diagonals = local_factors[:, axes, axes]
        entropy = np.log(parameters.scale).sum() + self._row_weight * np.log(factor_diagonals).sum()
        entropy += compute_gaussian_entropy(0, len(parameters.mean) + self._row_count * len(axes))
        factor_gradients = local_gradients.transpose(1, 2, 0) @ self._local_draws.swapaxes(0, 1) / len(points)
        factor_gradients[:, axes, axes] += self._row_weight / factor_diagonals
        hidden_gradient, output_gradient = backpropagate(local_gradients.mean(axis=0), factor_gradients)

        # The later rows of the output weights are the linear skip connection, which is not penalised.
        decay, width = AMORTIZED_OBJECTIVE.weight_decay * self._row_weight, network.hidden_weights.shape[1]
        tanh_weights = network.output_weights[:width]
        hidden_gradient -= decay * network.hidden_weights
        output_gradient[:width] -= decay * tanh_weights
        penalty = decay * (np.sum(network.hidden_weights**2) + np.sum(tanh_weights**2)) / 2

        control_variate = self._control_slope @ (parameters.mean - self._control_centre)
        elbo = log_densities.mean() + entropy + control_variate - penalty
        mean_gradient = global_gradients.mean(axis=0) + self._control_slope
        log_scale_gradient = np.mean(global_gradients * global_offsets, axis=0) + 1
        return elbo, [mean_gradient, log_scale_gradient, hidden_gradient, output_gradient]
