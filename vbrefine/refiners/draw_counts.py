"""The sizes of an importance sample: how many draws to plan, to add after a failed check, and to resample."""

import logging
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from vbrefine.diagnostics.mixing import MAX_RHAT, MIN_DRAWS_PER_CHAIN, MIN_ESS_PER_CHAIN
from vbrefine.diagnostics.pareto import get_k_threshold
from vbrefine.runtime.config import MAX_SAMPLE_VALUES, SamplingConfig
from vbrefine.runtime.run import Run
from vbrefine.runtime.stage import Stage, round_up_to_multiple

logger = logging.getLogger(__name__)


class DrawCountConfig(NamedTuple):
    """The values are empirical."""

    checkpoint_interval: int = 4096  # draws
    max_batch_values: int = 2**22  # in one such interval: 32 MB, which bounds its temporary arrays
    min_draw_count: int = 1000  # for a usable estimate of Pareto k
    draws_per_chain_multiple: int = 5
    # Draws per unit of `target_ess`, beyond 1 / efficiency, that offset the noise of resampling.
    resampling_margin: float = 0.45
    low_cost_resampling_margin: float = 0.85
    # The margins suit up to this many coordinates. The error of the smallest of d estimates of the ESS grows
    # as sqrt(log d), and each check of so many costs as much as the draws do.
    margin_dimension: int = 100
    # Above that dimension the largest R-hat decides. The plan allows it to fail with this probability,
    rhat_failure_probability: float = 0.3
    rhat_resampling_margin: float = 0.15  # and takes this margin, as its estimation error is accounted for
    max_resampling_margin: float = 2.0  # in the limit on the number of draws
    # The final efficiency may be lower than `least_efficiency` by this factor, as the pilot is noisy.
    efficiency_tolerance: float = 1.5
    # Extending a sample whose ESS is too low.
    growth_margin: float = 1.05
    rhat_growth_margin: float = 1.2  # R-hat - 1 falls as 1 / draws, but its maximum is noisy
    growth_factor_range: tuple[float, float] = (1.1, 3.0)
    # Extending a sample whose Pareto k is within its estimation error of the threshold.
    inconclusive_growth_factor: float = 1.5
    max_inconclusive_draws_per_ess: int = 2
    # Below this efficiency, resampling returns more draws than it was given, which reduces its noise.
    oversampling_threshold: float = 0.85
    oversampling_factor: float = 1.5
    max_resampled_draws_per_ess: int = 4


DRAW_COUNT = DrawCountConfig()


def plan_draw_count(run: Run, efficiency: float, least_efficiency: float, is_low_cost: bool) -> int:
    margin = DRAW_COUNT.low_cost_resampling_margin if is_low_cost else DRAW_COUNT.resampling_margin
    dimension_factor = math.sqrt(max(math.log(run.evaluator.layout.size, DRAW_COUNT.margin_dimension), 1))
    required_count = run.config.target_ess * (1 / efficiency + margin) * dimension_factor
    size, chain_count = run.evaluator.layout.size, run.config.chains
    if size > DRAW_COUNT.margin_dimension and run.config.target_ess >= MIN_ESS_PER_CHAIN * chain_count:
        draws_per_ess = 1 / efficiency + DRAW_COUNT.rhat_resampling_margin
        required_count = max(required_count, _estimate_ess_for_rhat(size, chain_count) * draws_per_ess)
    if run.config.shape is not None:  # a caller who counts draws expects few duplicates among them
        required_count = max(required_count, math.prod(run.config.shape))
    required_count = min(required_count, get_max_draw_count(run, least_efficiency))
    draw_count = round_up_to_multiple(
        max(required_count, DRAW_COUNT.min_draw_count),
        DRAW_COUNT.draws_per_chain_multiple * run.config.chains,
    )
    logger.debug("importance: planning %d draws at an expected efficiency of %.3f", draw_count, efficiency)
    return draw_count


def _estimate_ess_for_rhat(dimension: int, chain_count: int) -> float:
    """Return the ESS at which `dimension` independent quantities probably all pass `MAX_RHAT`.

    R-hat - 1 is about `chain_count * (ratio / ESS - 1 / draws)`, where the ratio is a chi-squared variable
    over its degrees of freedom. Its quantile is that of Wilson and Hilferty (1931).
    """
    variance = 2 / (9 * (2 * chain_count - 1))
    # Each quantity has two statistics: those of its ranks and of its folded ranks.
    normal_quantile = -NormalDist().inv_cdf(DRAW_COUNT.rhat_failure_probability / (2 * dimension))
    ratio = (1 - variance + normal_quantile * math.sqrt(variance)) ** 3
    return chain_count * (ratio - 1 / DRAW_COUNT.oversampling_factor) / (MAX_RHAT - 1)


def get_batch_size(run: Run) -> int:
    """Return the number of draws to add in one round."""
    size = min(DRAW_COUNT.checkpoint_interval, DRAW_COUNT.max_batch_values / run.evaluator.layout.size)
    return round_up_to_multiple(size, run.config.chains)


def get_max_draw_count(run: Run, least_efficiency: float) -> float:
    draws_per_ess = DRAW_COUNT.efficiency_tolerance / least_efficiency + DRAW_COUNT.max_resampling_margin
    memory_limit = MAX_SAMPLE_VALUES / run.evaluator.layout.size
    return max(min(_get_limiting_ess(run.config) * draws_per_ess, memory_limit), DRAW_COUNT.min_draw_count)


def _get_limiting_ess(config: SamplingConfig) -> float:
    """Return the ESS that limits the draws. A low `target_ess` makes neither Pareto k nor HMC cheaper."""
    return max(config.target_ess, DRAW_COUNT.min_draw_count)


def select_growth_factor(config: SamplingConfig, stage: Stage) -> float | None:
    """Return the factor by which to extend the sample, or None if more draws would not change the checks."""
    if not stage.failed_checks:
        return None
    check, draw_count = stage.failed_checks[0], stage.stats["log_p"].size
    if check.name == "ess":
        required_growth = DRAW_COUNT.growth_margin * check.threshold / check.value
        return np.clip(required_growth, *DRAW_COUNT.growth_factor_range)
    if check.name == "rhat":
        required_growth = DRAW_COUNT.rhat_growth_margin * (check.value - 1) / (check.threshold - 1)
        return np.clip(required_growth, *DRAW_COUNT.growth_factor_range)
    max_count = DRAW_COUNT.max_inconclusive_draws_per_ess * _get_limiting_ess(config)
    is_inconclusive = (
        check.name == "pareto_k" and check.value < get_k_threshold(draw_count) and draw_count < max_count
    )
    return DRAW_COUNT.inconclusive_growth_factor if is_inconclusive else None


def get_resample_size(config: SamplingConfig, draw_count: int, ess: float) -> int:
    """Return the number of equally weighted draws to take from `draw_count` weighted ones."""
    factor = 1 if ess > DRAW_COUNT.oversampling_threshold * draw_count else DRAW_COUNT.oversampling_factor
    size = min(draw_count * factor, DRAW_COUNT.max_resampled_draws_per_ess * config.target_ess)
    min_size = max(config.draws, MIN_DRAWS_PER_CHAIN) * config.chains
    return round_up_to_multiple(max(size, min_size), config.chains)
