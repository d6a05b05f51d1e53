"""Adapts HMC's trajectory length by the SNAPER criterion (Sountsov and Hoffman 2021).

The criterion is the squared change in the squared principal component, for each unit of integration time.
It is maximised by stochastic gradient ascent, and Oja's rule (1982) tracks the principal component.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from vbrefine.arrays import Array


class SnaperConfig(NamedTuple):
    """The values are empirical."""

    learning_rate: float = 0.1  # the typical change in the log length, for a gradient of constant sign
    gradient_decay: float = 0.9  # of the mean squared gradient, which normalises the steps
    min_update_weight: float = 0.05  # of an iteration, in the mean and the principal component


SNAPER = SnaperConfig()


@dataclass(frozen=True, eq=False)
class SnaperState:
    """Running averages over the warm-up. It is stored in checkpoints."""

    mean: Array
    principal_component: Array  # not normalised
    mean_squared_gradient: float = 0.0
    iteration_count: int = 0

    @classmethod
    def create(cls, dimension: int) -> Self:
        return cls(np.zeros(dimension), np.ones(dimension))

    def update(
        self, starts: Array, ends: Array, velocities: Array, durations: Array, probabilities: Array
    ) -> tuple[Self, float]:
        """Return the new state, and the factor by which to change the trajectory length.

        The arguments describe one trajectory of each chain: its whitened ends, its final velocity, its
        integration time and its acceptance probability.
        """
        count, direction = self.iteration_count + 1, self.principal_component
        weight, direction = (
            max(1 / (count + 1), SNAPER.min_update_weight),
            direction / np.linalg.norm(direction),
        )
        mean = (1 - weight) * self.mean + weight * starts.mean(axis=0)
        deviations = starts - mean
        start, end = deviations @ direction, (ends - mean) @ direction
        changes = end**2 - start**2
        # The derivative of changes ** 2 / durations with respect to log durations, times durations.
        gradients = changes * (4 * end * (velocities @ direction) * durations - changes)
        gradient = np.mean(np.nan_to_num(probabilities * gradients, posinf=0, neginf=0))
        decay = SNAPER.gradient_decay
        mean_square = decay * self.mean_squared_gradient + (1 - decay) * gradient**2
        component = (1 - weight) * self.principal_component + weight * start @ deviations / len(start)
        if not np.isfinite(mean_square + component.sum()) or not mean_square:
            return self, 1.0
        factor = np.exp(SNAPER.learning_rate * gradient / np.sqrt(mean_square / (1 - decay**count)))
        return type(self)(mean, component, float(mean_square), count), float(factor)
