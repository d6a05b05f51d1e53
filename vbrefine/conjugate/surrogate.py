"""Evaluates the log density through sufficient statistics, which on large data is faster than the model's."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from vbrefine.arrays import Array, split_into_slices
from vbrefine.conjugate.algebra.expressions import FINITE_INFINITY
from vbrefine.conjugate.coordinate_ascent import CoordinateAscentState
from vbrefine.conjugate.joint import LARGE_ENTRY_COUNT, LogJoint
from vbrefine.conjugate.marginalization import MixtureLikelihood
from vbrefine.conjugate.terms import MomentsByLatent
from vbrefine.target.layout import Layout
from vbrefine.threads import map_on_cores

BATCH_SIZE = 256  # points whose statistics are in memory at once
MAX_SERIAL_POINT_COUNT = 4  # up to this, a thread pool costs more than it saves (empirical)


class SurrogateDensity:
    """The log joint as a function of flat unconstrained points, with mixture indicators marginalised."""

    def __init__(self, joint: LogJoint, layout: Layout) -> None:
        self._joint, self._layout = joint, layout

    def density(self, points: Array) -> Array:
        """Return the log density of each row, including the transforms' log Jacobians."""
        batches = split_into_slices(len(points), BATCH_SIZE)
        log_densities = np.concatenate([self._evaluate_batch(points[rows]) for rows in batches])
        return np.where(log_densities < -FINITE_INFINITY / 2, -np.inf, log_densities)

    @cached_property
    def _batched_mixtures(self) -> dict[str, MixtureLikelihood]:
        """The mixtures that can be marginalised for a whole batch at once, by the name of their indicator."""
        names = () if self._joint.is_coreset else self._joint.marginalized_names
        mixtures = {name: MixtureLikelihood.from_joint(self._joint, name) for name in names}
        return {name: mixture for name, mixture in mixtures.items() if mixture is not None}

    def _evaluate_batch(self, points: Array) -> Array:
        joint, variables, mixtures = self._joint, self._layout.split(points), self._batched_mixtures

        def evaluate_point(row: int, indicator_names: Iterable[str]) -> tuple[float, MomentsByLatent]:
            """Return the log joint without the other indicators' terms, and the statistics if needed."""
            point = {name: values[row] for name, values in variables.items()}
            statistics = CoordinateAscentState.from_values(joint, point).moments
            total = joint.sum_available_terms(statistics)
            total += sum(joint.marginalize_indicator(name, statistics) for name in indicator_names)
            return total, statistics if mixtures else {}

        is_expensive = joint.entry_count > LARGE_ENTRY_COUNT and not (joint.is_coreset or mixtures)
        map_rows = map_on_cores if is_expensive and len(points) > MAX_SERIAL_POINT_COUNT else map
        unbatched_names = [name for name in joint.marginalized_names if name not in mixtures]
        results = map_rows(lambda row: evaluate_point(row, unbatched_names), range(len(points)))
        partial_totals, statistics_by_point = zip(*results, strict=True)
        totals = np.array(partial_totals)
        totals = totals + sum(
            mixture.compute_log_likelihoods(statistics_by_point) for mixture in mixtures.values()
        )
        if mixtures:
            # The batched sum can overflow where the direct log-sum-exp does not.
            for row in np.flatnonzero(~np.isfinite(totals)).tolist():
                totals[row], _ = evaluate_point(row, joint.marginalized_names)
        return totals + sum(
            joint.factors[name].log_jacobian(values.reshape(len(points), -1))
            for name, values in variables.items()
        )
