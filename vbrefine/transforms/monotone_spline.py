"""A smooth, increasing map of single coordinates: the integral of a positive quadratic B-spline.

It follows the quantiles of a very skewed marginal. Unlike `QuantileMap`, it is twice differentiable, so HMC
moves through it, and the layers inside it can correlate its coordinates with any others.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from vbrefine.arrays import Array
from vbrefine.protocols import Pullback

NEWTON_STEP_COUNT = 5  # reach rounding error, as the derivative changes little within a segment


@dataclass(frozen=True, eq=False)
class MonotoneSpline:
    """The knots are equally spaced inputs from `-bound` to `bound`. Beyond them the map is linear."""

    indices: Array  # (mapped,) flat indices
    bound: float
    weights: Array  # (mapped, knot): positive, of the B-spline that is centred on each knot
    offsets: Array  # (mapped,): the output at the start of the first segment

    @classmethod
    def from_quantiles(cls, indices: Array, bound: float, quantiles: Array, derivatives: Array) -> Self:
        """Match `derivatives` at every knot, and `quantiles` where an error matters most: at the smallest."""
        padded = np.pad(derivatives, [(0, 0), (1, 1)], "edge")
        smoothed = (padded[:, :-2] + 6 * derivatives + padded[:, 2:]) / 8  # if they were the weights
        spline = cls(np.arange(len(indices)), bound, derivatives**2 / smoothed, np.zeros(len(indices)))
        anchors = derivatives.argmin(axis=1)
        outputs = spline.forward(np.linspace(-bound, bound, derivatives.shape[1])[None, anchors])[0][0]
        return replace(spline, indices=indices, offsets=quantiles[spline.indices, anchors] - outputs)

    def forward(self, inputs: Array) -> tuple[Array, Array, Pullback]:
        positions = (inputs[:, self.indices] - self._origin) / self._spacing
        segments = np.fmin(np.fmax(positions, 0), self._segment_count - 1).astype(int)
        fractions, coefficients = positions - segments, self._get_coefficients(segments)
        outputs = inputs.copy()
        outputs[:, self.indices], slopes = _evaluate_cubic(coefficients, fractions)

        def pullback(gradient: Array) -> Array:
            curvatures, pulled = 2 * coefficients[2] + 6 * coefficients[3] * fractions, gradient.copy()
            pulled[:, self.indices] = (
                gradient[:, self.indices] * slopes + curvatures / slopes
            ) / self._spacing
            return pulled

        return outputs, np.log(slopes / self._spacing).sum(axis=1), pullback

    def inverse(self, outputs: Array) -> tuple[Array, Array]:
        values, starts = outputs[:, self.indices], self._coefficients[0, :, 1:]
        segments = np.transpose(list(map(np.searchsorted, starts, values.T, strict=True)))
        coefficients, fractions = self._get_coefficients(segments), np.full(values.shape, 1 / 2)
        for _ in range(NEWTON_STEP_COUNT):
            images, slopes = _evaluate_cubic(coefficients, fractions)
            fractions = fractions + (values - images) / slopes
        inputs = outputs.copy()
        inputs[:, self.indices] = self._origin + self._spacing * (segments + fractions)
        return inputs, np.log(slopes / self._spacing).sum(axis=1)

    @property
    def _spacing(self) -> float:
        return 2 * self.bound / (self.weights.shape[1] - 1)

    @property
    def _segment_count(self) -> int:
        """One segment is centred on each knot, and a linear one lies beyond each end."""
        return self.weights.shape[1] + 2

    @property
    def _origin(self) -> float:
        return -self._spacing * self._segment_count / 2

    @cached_property
    def _coefficients(self) -> Array:
        """Of shape (power, mapped, segment): each segment as a cubic in the fraction of its width."""
        padded = self._spacing * np.pad(self.weights, [(0, 0), (2, 2)], "edge")
        left, centre, right = padded[:, :-2], padded[:, 1:-1], padded[:, 2:]
        powers = [(left + centre) / 2, (centre - left) / 2, (left - 2 * centre + right) / 6]
        starts = np.cumulative_sum(np.sum(powers, axis=0)[:, :-1], axis=1, include_initial=True)
        return np.array([self.offsets[:, None] + starts, *powers])

    def _get_coefficients(self, segments: Array) -> Array:
        flat_indices = segments + self._segment_count * np.arange(len(self.indices))
        return self._coefficients.reshape(4, -1).take(flat_indices, axis=1)


def _evaluate_cubic(coefficients: Array, values: Array) -> tuple[Array, Array]:
    """Return the polynomial and its derivative, by Horner's method."""
    constant, linear, quadratic, cubic = coefficients
    cubic_term = cubic * values
    return (
        constant + values * (linear + values * (quadratic + cubic_term)),
        linear + values * (2 * quadratic + 3 * cubic_term),
    )
