"""The sequential stopping rule of MCMC: after each planned run, stop, extend it or repeat the warm-up.

The rule is a heuristic, not a published algorithm.
"""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vbrefine.diagnostics.mixing import MixingSummary
from vbrefine.refiners.checks import MAX_RHAT
from vbrefine.runtime.config import MAX_SAMPLE_VALUES, SamplingConfig

logger = logging.getLogger(__name__)


class StoppingConfig(NamedTuple):
    """The values are empirical."""

    # Mixing is slow if the ESS is below both. Nearer to `target_ess`, extending costs less than restarting.
    min_ess_per_draw: float = 0.12
    min_target_ess_fraction: float = 0.3
    max_restart_count: int = 4
    max_restart_budget_fraction: float = 0.5  # a restart discards the draws, so it needs budget to remain
    # Chains that have not crossed between modes after either of these are unlikely to do so.
    mode_crossing_iteration_count: int = 400
    mode_crossing_budget_fraction: float = 0.03
    # A run is extended by the factor that its worst check requires.
    rhat_growth_exponent: float = 0.8  # R-hat - 1 falls as 1 / draws; under 1 because it is noisy
    mode_crossing_growth_factor: float = 2.0
    growth_margin: float = 1.03
    growth_factor_range: tuple[float, float] = (1.12, 3.0)  # avoids frequent checks and large overshoots
    # The cost is projected from the ESS, which is noisy until the chains have mixed.
    min_projection_budget_fraction: float = 0.1
    max_projected_budget_fraction: float = 2.0
    # Limits on the length of a run.
    max_iterations_per_requested_draw: int = 8
    min_requested_draw_count: int = 500  # a smaller request gets the iteration limit of this many draws
    min_allowed_draws_per_ess: int = 8  # this many are allowed even above `MAX_SAMPLE_VALUES`


STOPPING = StoppingConfig()


@dataclass(frozen=True)
class SamplingStatus:
    """The diagnostics of the sampling phase so far, and the decisions that follow from them."""

    config: SamplingConfig
    shape: tuple[int, ...]  # of the draws: (chain, draw, flat)
    mixing: MixingSummary
    failed_checks: frozenset[str]
    used_budget_fraction: float
    warm_up_count: int  # iterations

    @property
    def iteration_count(self) -> int:
        return self.shape[1]

    @property
    def has_divergences_or_low_bfmi(self) -> bool:
        return bool(self.failed_checks & {"divergences", "energy"})

    @property
    def is_stuck_in_mode(self) -> bool:
        return "rival_mode" in self.failed_checks and (
            self.iteration_count >= STOPPING.mode_crossing_iteration_count
            or self.used_budget_fraction > STOPPING.mode_crossing_budget_fraction
        )

    @property
    def exceeds_projected_budget(self) -> bool:
        """Whether the ESS so far shows that the target is far beyond the budget."""
        sampling_share = self.iteration_count / (self.iteration_count + self.warm_up_count)
        projected_fraction = (
            sampling_share * self.used_budget_fraction * self.config.target_ess / self.mixing.ess
        )
        return (
            self.used_budget_fraction > STOPPING.min_projection_budget_fraction
            and projected_fraction > STOPPING.max_projected_budget_fraction
        )

    def should_readapt(self, restart_count: int) -> bool:
        """Return whether to adapt to the draws so far, with a view to restarting the sampling phase."""
        min_ess = min(
            STOPPING.min_ess_per_draw * (self.shape[0] * self.iteration_count),
            STOPPING.min_target_ess_fraction * self.config.target_ess,
        )
        should_readapt = (
            (self.has_divergences_or_low_bfmi or self.mixing.ess < min_ess)
            and not self.is_stuck_in_mode
            and restart_count < STOPPING.max_restart_count
            and self.used_budget_fraction < STOPPING.max_restart_budget_fraction
        )
        logger.debug(
            "readapt=%s: failed checks %s, ESS %.0f (slow below %.0f), restarts %d (limit %d), "
            "budget used %.3f (limit %g)",
            should_readapt,
            sorted(self.failed_checks),
            self.mixing.ess,
            min_ess,
            restart_count,
            STOPPING.max_restart_count,
            self.used_budget_fraction,
            STOPPING.max_restart_budget_fraction,
        )
        return should_readapt

    def plan_iteration_count(self) -> int:
        """Return the total number of iterations after which the checks are expected to pass."""
        if not self.failed_checks:
            return self.config.draws
        required_growth = max(
            self.config.target_ess / self.mixing.ess,
            (max(self.mixing.rhat - 1, 0) / (MAX_RHAT - 1)) ** STOPPING.rhat_growth_exponent,
            STOPPING.mode_crossing_growth_factor if "rival_mode" in self.failed_checks else 0.0,
        )
        growth = np.clip(STOPPING.growth_margin * required_growth, *STOPPING.growth_factor_range)
        return max(int(self.iteration_count * growth), self.config.draws)

    def find_stop_reason(self, planned_iteration_count: int) -> str | None:
        """Return why a run with failed checks must not be extended to `planned_iteration_count`, or None."""
        if not self.failed_checks:
            return None
        if self.is_stuck_in_mode:
            return f"too few chains crossed between modes in {self.iteration_count} iterations"
        if self.has_divergences_or_low_bfmi and not self.failed_checks & {"ess", "rhat"}:
            return "more draws cannot correct divergences or a low E-BFMI"
        config, (chain_count, _, dimension) = self.config, self.shape
        value_count = planned_iteration_count * chain_count * dimension
        max_value_count = max(
            MAX_SAMPLE_VALUES, STOPPING.min_allowed_draws_per_ess * config.target_ess * dimension
        )
        if value_count > max_value_count:
            return f"the draws would have {value_count} values, above {max_value_count:.0f}"
        if self.used_budget_fraction > 1:
            return f"{self.used_budget_fraction:.0%} of the evaluation budget is used"
        if self.exceeds_projected_budget:
            return f"an ESS of {self.mixing.ess:.0f} has taken {self.used_budget_fraction:.0%} of the budget"
        requested_count = max(config.target_ess, config.draws, STOPPING.min_requested_draw_count)
        max_iteration_count = STOPPING.max_iterations_per_requested_draw * requested_count
        if self.iteration_count > max_iteration_count:
            return f"{self.iteration_count} iterations exceed {max_iteration_count:.0f}"
        return None
