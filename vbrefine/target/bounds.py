"""The bijection between bounded values and the unconstrained coordinates that a model gives them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vbrefine.arrays import Array

MIN_RELATIVE_DISTANCE = 1e-8  # from a bound, to which a value beyond it is moved


@dataclass(frozen=True, eq=False)
class BoundsMap:
    """Maps points with bounded values at `indices` to unconstrained ones, with the forward log Jacobian.

    It is a logit where there are two bounds, and a logarithm where there is one. A point beyond a bound gets
    a finite image and a log Jacobian of -inf.

    Attributes:
        origins: The limit of each value as its unconstrained coordinate tends to -inf. It is finite.
        limits: The limit as it tends to +inf.
    """

    indices: Array
    origins: Array
    limits: Array

    def forward(self, inputs: Array) -> tuple[Array, Array]:
        fractions = (inputs[:, self.indices] - self.origins) / self._widths
        ends = np.where(self._has_two_bounds, 1, np.inf)
        is_inside = (fractions > 0) & (fractions < ends)
        lower = np.where(
            is_inside, fractions, np.clip(fractions, MIN_RELATIVE_DISTANCE, ends - MIN_RELATIVE_DISTANCE)
        )
        upper = 1 - self._has_two_bounds * lower
        outputs = inputs.copy()
        outputs[:, self.indices] = np.log(lower / upper)

        log_jacobians = -np.log(lower * upper * np.abs(self._widths)).sum(axis=1)
        return outputs, np.where(is_inside.all(axis=1), log_jacobians, -np.inf)

    def inverse(self, outputs: Array) -> tuple[Array, Array]:
        unconstrained = outputs[:, self.indices]
        log_upper = -np.logaddexp(0, unconstrained) * self._has_two_bounds
        log_lower, inputs = unconstrained + log_upper, outputs.copy()
        inputs[:, self.indices] = self.origins + self._widths * np.exp(log_lower)
        return inputs, -np.sum(log_lower + log_upper + np.log(np.abs(self._widths)), axis=1)

    @cached_property
    def _has_two_bounds(self) -> Array:
        return np.isfinite(self.limits)

    @cached_property
    def _widths(self) -> Array:
        return np.where(self._has_two_bounds, self.limits - self.origins, np.sign(self.limits))
