"""A fit with the importance ratios of a few of its draws, by which fits are compared."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from vbrefine.arrays import (
    Array,
    Rng,
    compute_log_ratios,
    compute_sorted_quantiles,
    compute_squared_norms,
    log_sum_exp,
)
from vbrefine.distributions.mixture import MixtureComponent
from vbrefine.evaluation.evaluator import DensityEvaluator


class ScoringConfig(NamedTuple):
    """The values are empirical. A gap is the log mass minus the median log ratio, in nats."""

    draw_count: int = 96
    exact_elbo_draw_count: int = 32  # such a fit's draws only have to find symmetries
    # A squared whitened radius above the offset plus twice the dimension can only be a rounding error.
    max_radius_offset: float = 60.0
    accurate_gap: float = 0.7  # below this, the fit may stand for another
    max_covered_log_weight: float = 1.5  # of another fit's upper quartile, relative to the mean weight
    max_log_ratio_sd_offset: float = 6.0  # nats, plus twice the root of the dimension
    overflow_axis_count: int = 4  # the coordinates in which a fit is farthest from another
    overflow_steps: tuple[float, ...] = tuple(2.0 ** np.arange(-12, 3))  # times that distance


SCORING = ScoringConfig()


@dataclass(frozen=True, eq=False)
class ScoredFit:
    component: MixtureComponent
    draws: Array  # (draw, flat)
    log_p: Array  # (draw,)

    @classmethod
    def from_component(
        cls, component: MixtureComponent, evaluator: DensityEvaluator, has_exact_elbo: bool, rng: Rng
    ) -> Self:
        draws = component.sample(SCORING.exact_elbo_draw_count if has_exact_elbo else SCORING.draw_count, rng)
        log_p = evaluator.density(draws)
        if component.base_distribution is None:
            # A fit narrower than float64 resolves misplaces its own draws, whose weights would then be huge.
            squared_radii = compute_squared_norms(component.transport.inverse(draws[:, : component.size])[0])
            log_p = np.where(squared_radii < SCORING.max_radius_offset + 2 * component.size, log_p, -np.inf)
        return cls(component, draws, log_p)

    @cached_property
    def log_ratios(self) -> Array:
        return self._compute_log_ratios(self.component)

    @cached_property
    def log_mass(self) -> float:
        """The importance sampling estimate of the log of the posterior's unnormalised mass in this mode."""
        return float(log_sum_exp(self.log_ratios) - np.log(len(self.log_ratios)))

    @cached_property
    def median_log_ratio(self) -> float:
        """An estimate of the ELBO that is robust to draws outside the support and to outliers."""
        finite = self.log_ratios[np.isfinite(self.log_ratios)]
        return float(*compute_sorted_quantiles(np.sort(finite), 0.5)) if len(finite) else -np.inf

    @cached_property
    def max_log_mass(self) -> float:
        """An optimistic `log_mass`: log-normal weights put it half their log variance above their median."""
        median, upper = compute_sorted_quantiles(np.sort(np.maximum(self.log_ratios, -1e300)), 0.5, 0.84)
        sd = min(upper - median, SCORING.max_log_ratio_sd_offset + 2 * self.component.size**0.5)
        return max(self.log_mass, median + sd**2 / 2)

    def covers(self, other: ScoredFit) -> bool:
        """Return whether this fit is accurate, and has ordinary weights at the draws of `other`."""
        upper_quartile = np.quantile(other._compute_log_ratios(self.component), 0.75, method="lower")
        is_accurate = self.log_mass < self.median_log_ratio + SCORING.accurate_gap
        return bool(is_accurate and upper_quartile < self.log_mass + SCORING.max_covered_log_weight)

    def find_overflow_index(self, evaluator: DensityEvaluator, origin: ScoredFit) -> int | None:
        """Return a coordinate along which the log density rises from the highest draw to +inf, if any.

        Such a fit is not at a maximum, so its `log_mass` is meaningless. The scans lead away from `origin`.
        NaN does not count, as it may be a boundary of the support.
        """
        highest, size = self.draws[self.log_p.argmax()], self.component.size
        offsets = (highest - origin.component.get_centre())[:size]
        distances = np.abs(offsets) / np.maximum(origin.draws[:, :size].std(axis=0), 1e-300)
        for index in np.argsort(-distances)[: SCORING.overflow_axis_count].tolist():
            points = np.tile(highest, (len(SCORING.overflow_steps) + 1, 1))
            points[1:, index] += offsets[index] * np.array(SCORING.overflow_steps)
            log_p = evaluator.density(points)
            finite_count = int(np.isfinite(log_p).argmin())  # zero if all are finite
            is_rising = finite_count > 0 and np.all(np.diff(log_p[:finite_count]) > 0)
            # The evaluator reports every non-finite value as -inf.
            if is_rising and np.isposinf(evaluator.target.density(points[[finite_count]])[0]):
                return index
        return None

    def _compute_log_ratios(self, component: MixtureComponent) -> Array:
        return compute_log_ratios(self.log_p, component.log_density(self.draws))
