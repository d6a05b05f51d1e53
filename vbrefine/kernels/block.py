"""Updates for a latent Gaussian model, in which the whitened latents and the hyperparameters take turns.

The hyperparameters move with the whitened latents fixed, so the latents follow (Knorr-Held and Rue 2002).
HMC moves the whitened latents with the hyperparameters fixed. Neither differentiates a factorisation.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vbrefine.arrays import Array, Rng, compute_squared_norms
from vbrefine.distributions.mixture import Mixture, MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.kernels.acceptance import compute_acceptance_probabilities, select_rows
from vbrefine.kernels.whitened_target import ChainState, WhitenedTarget
from vbrefine.latent.conditional import ConditionalGaussians
from vbrefine.latent.conditional_map import ConditionalMaps
from vbrefine.latent.distribution import LatentGaussianDistribution
from vbrefine.protocols import Pullback
from vbrefine.target.bounds import BoundsMap
from vbrefine.target.latent_structure import LatentStructure
from vbrefine.transforms.transport import Transport

# The range of the log scale of a difference of two draws of q, as a random-walk step (empirical).
LOG_STEP_RANGE = (-2.0, 0.0)
WALK_PROBABILITY = 0.1  # a random walk leaves a point at which q is far too thin (empirical)


@dataclass(frozen=True)
class ChainMaps:
    """A `Layer` from each chain's whitened latents to its flat point."""

    structure: LatentStructure
    hyperparameters: Array  # (chain, hyperparameter)
    maps: ConditionalMaps

    @classmethod
    def build(cls, conditionals: ConditionalGaussians, hyperparameters: Array) -> Self:
        return cls(conditionals.structure, hyperparameters, conditionals.build_maps(hyperparameters))

    def forward(self, inputs: Array) -> tuple[Array, Array, Pullback]:
        return self._finish_forward(
            self.structure.join_points(self.hyperparameters, self.maps.forward(inputs))
        )

    def _finish_forward(self, bounded_points: Array) -> tuple[Array, Array, Pullback]:
        points, log_jacobians = self._bounds.forward(bounded_points)[:2]

        def pull_back(gradient: Array) -> Array:
            if (relaxation := self.structure.relaxation) is not None:
                # This force continues smoothly beyond the bounds, where only a trajectory's end is rejected.
                gradient = np.nan_to_num(relaxation.target.evaluate(bounded_points)[1], posinf=0, neginf=0)
            return self.maps.pull_back(gradient[:, self.structure.latent_indices])

        return points, log_jacobians + self._get_log_jacobians(), pull_back

    def inverse(self, outputs: Array) -> tuple[Array, Array]:
        points, log_jacobians = self._bounds.inverse(outputs)
        whitened = self.maps.inverse(points[:, self.structure.latent_indices])
        return whitened, log_jacobians + self._get_log_jacobians()

    def create_target(self, evaluator: DensityEvaluator) -> WhitenedTarget:
        component = MixtureComponent(self.structure.latent_count, Transport((self,)))
        return WhitenedTarget(evaluator, Mixture.from_component(component), use_gradient=True)

    def create_state(self, evaluator: DensityEvaluator, whitened: Array, points: Array) -> ChainState:
        """`points` must be the images of `whitened`."""
        _, log_jacobians, pull_back = self._finish_forward(self._bounds.inverse(points)[0])
        target = self.create_target(evaluator)
        return target.build_state(whitened, points, *evaluator.evaluate(points), log_jacobians, pull_back)

    @property
    def _bounds(self) -> Transport | BoundsMap:
        relaxation = self.structure.relaxation
        return Transport() if relaxation is None else relaxation.bounds

    def _get_log_jacobians(self) -> Array:
        return self.maps.log_jacobians


def update_hyperparameters(
    evaluator: DensityEvaluator,
    q: LatentGaussianDistribution,
    maps: ChainMaps,
    state: ChainState,
    move_count: int,
    rng: Rng,
) -> tuple[ChainMaps, ChainState, Array]:
    """Make `move_count` Metropolis-Hastings moves. Most propose a draw of q, and some a random-walk step.

    Returns:
        The new maps, which overwrite `maps`; the new state; and each chain's mean acceptance probability.
    """
    chain_count, structure, hyperparameters = len(state.points), maps.structure, maps.hyperparameters
    draws = q.hyperparameters.sample(2 * move_count * chain_count, rng)
    points, log_p, chain_maps = state.points, state.log_p, maps.maps
    log_jacobians = state.residual_log_density - log_p - compute_squared_norms(state.whitened) / 2
    acceptance_sums = np.zeros(chain_count)
    for first, second in draws.reshape(move_count, 2, chain_count, -1):
        is_walk = rng.random(chain_count) < WALK_PROBABILITY
        steps = np.exp(rng.uniform(*LOG_STEP_RANGE, (chain_count, 1))) * (first - second)
        proposed = ChainMaps.build(q.conditionals, np.where(is_walk[:, None], hyperparameters + steps, first))
        proposed_points, proposed_log_jacobians, _ = proposed.forward(state.whitened)
        proposed_log_p = evaluator.density(proposed_points)
        log_q, proposed_log_q = np.split(
            q.hyperparameters.log_density(np.vstack([hyperparameters, first])), 2
        )
        log_ratios = (
            proposed_log_p
            + proposed_log_jacobians
            - log_p
            - log_jacobians
            + np.where(is_walk, 0, log_q - proposed_log_q)
        )
        is_accepted = np.log(rng.random(chain_count)) < log_ratios
        hyperparameters, points, log_p, log_jacobians = select_rows(
            is_accepted,
            (proposed.hyperparameters, proposed_points, proposed_log_p, proposed_log_jacobians),
            (hyperparameters, points, log_p, log_jacobians),
        )
        chain_maps.assign(accepted := np.flatnonzero(is_accepted), proposed.maps, accepted)
        acceptance_sums += np.nan_to_num(compute_acceptance_probabilities(log_ratios))
    maps = ChainMaps(structure, hyperparameters, chain_maps)
    return maps, maps.create_state(evaluator, state.whitened, points), acceptance_sums / move_count
