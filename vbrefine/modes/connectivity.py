"""Tests whether two points lie on one ridge or funnel, by building a path of high density between them.

A segment that dips is split at its lowest point, which is moved uphill perpendicular to the segment. A
positive answer is therefore shown by a path. A negative one means only that none was found.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array
from vbrefine.optimize.coroutines import run_batched
from vbrefine.optimize.trace import OptimizationTrace
from vbrefine.protocols import Differentiable
from vbrefine.vi.elbo import optimize_mean


class PathConfig(NamedTuple):
    """The values are empirical."""

    max_barrier: float = 1.0  # nats below the lower end of the path
    segment_point_count: int = 7
    max_split_count: int = 24
    max_evaluations: int = 60  # to raise one point


PATH = PathConfig()


def are_connected(density: Differentiable, first: Array, second: Array) -> bool:
    """Return whether a path without a barrier was found. `density` should be approximately whitened."""
    end_values = density.evaluate(np.array([first, second]))[0]
    min_value, segments, split_count = end_values.min() - PATH.max_barrier, [(first, second)], 0
    fractions = np.linspace(0, 1, PATH.segment_point_count + 2)[1:-1, None]
    while segments and np.isfinite(min_value):
        start, end = segments.pop()
        points = start + fractions * (end - start)
        values = density.evaluate(points)[0]
        if values.min() > min_value:
            continue
        if (split_count := split_count + 1) > PATH.max_split_count:
            return False
        plane = _Hyperplane(density, points[values.argmin()], (end - start) / np.linalg.norm(end - start))
        if (middle := plane.find_point_above(min_value + PATH.max_barrier / 2)) is None:
            return False
        segments += [(start, middle), (middle, end)]
    return bool(np.isfinite(min_value))


@dataclass(frozen=True)
class _Hyperplane:
    """The density as a function of offsets from `origin` perpendicular to the unit vector `normal`."""

    density: Differentiable
    origin: Array
    normal: Array

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        values, gradients = self.density.evaluate(self.origin + self._project(points))
        return values, self._project(gradients)

    def find_point_above(self, min_value: float) -> Array | None:
        """Ascend from `origin` until the log density exceeds `min_value`, or return None."""
        trace, zero = OptimizationTrace(), np.zeros((1, len(self.origin)))
        offset = self.evaluate(zero)[0][0]  # converts the trace's ELBO to a log density

        def is_high_enough(_: Array) -> bool:
            return trace.elbo[-1] - trace.elbo[0] + offset > min_value

        ((end, _),) = run_batched(
            self, [optimize_mean(zero[0], zero, PATH.max_evaluations, trace, is_high_enough)]
        )
        return (
            self.origin + self._project(end[None])[0] if self.evaluate(end[None])[0][0] > min_value else None
        )

    def _project(self, rows: Array) -> Array:
        return rows - np.outer(rows @ self.normal, self.normal)
