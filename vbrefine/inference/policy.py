"""The refinement policy: which refiner runs after the fit, and which follows each failure.

No other module chooses a refiner. With `method="auto"` they are tried in order of cost until a stage passes
its checks: importance sampling, incremental mixture importance sampling (IMIS), Hamiltonian Monte Carlo (HMC)
and sequential Monte Carlo (SMC), Metropolis, and the No-U-Turn sampler (NUTS). Each is skipped where it does
not apply.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from vbrefine.adaptation.jumps import find_slowest_coordinate
from vbrefine.diagnostics.checks import Check
from vbrefine.distributions.mixture import MAX_GLOBAL_PROPOSAL_DIMENSION, Mixture, MixtureComponent
from vbrefine.refiners.base import Refiner
from vbrefine.refiners.hmc import HMC
from vbrefine.refiners.importance import Importance, IncrementalMixtureImportance
from vbrefine.refiners.limited_hmc import BriefHMC, ProvisionalHMC
from vbrefine.refiners.metropolis import Metropolis
from vbrefine.refiners.nuts import NUTS
from vbrefine.refiners.regions import check_retained_mass
from vbrefine.refiners.smc import SMC
from vbrefine.refiners.thinning import build_thinned_stage
from vbrefine.runtime.run import Run
from vbrefine.runtime.runner import StageRunner
from vbrefine.runtime.stage import Stage, build_resampled_stage
from vbrefine.target.base import SHORT_RUN_EVALUATIONS
from vbrefine.transforms.quantile_map import QuantileMap, get_tabulated_indices

logger = logging.getLogger(__name__)

# If the fit fails one of these, there is no posterior to refine towards.
NO_POSTERIOR_CHECKS = ("improper", "conditional")


class PolicyConfig(NamedTuple):
    """The policy's thresholds, all empirical. An efficiency is the importance ESS over the draw count."""

    # Importance sampling is abandoned below this efficiency if HMC on a single mode, which is fast, follows.
    min_efficiency_before_hmc: float = 0.4
    # The same for any other successor. Those are expensive, so many more weighted draws are worth taking.
    min_efficiency: float = 0.05
    # IMIS adds local components, and the number needed to cover a posterior grows quickly with dimension.
    max_imis_dimension: int = 4
    # Of HMC, for an independent draw within a mode. SMC takes as many for each particle and temperature.
    max_step_count: int = 50
    # In fewer dimensions a table describes the other coordinates well, and its Metropolis steps cost little.
    max_tabulated_tail_dimension: int = 100


POLICY = PolicyConfig()


def run_refiners(
    runner: StageRunner, q: Mixture, failed_fit_checks: Sequence[Check], method: Refiner | None
) -> None:
    """Run refiners until a stage passes its checks, then resample if the last stage has weighted draws.

    Args:
        runner: Runs each stage and records it.
        q: The fitted approximation.
        failed_fit_checks: The checks that the fit failed. No refiner can make the result trusted then.
        method: The refiner that the user named, or None for the automatic sequence.
    """
    failed_names = [check.name for check in failed_fit_checks]
    if any(name in NO_POSTERIOR_CHECKS for name in failed_names):
        logger.debug("No refiner runs: the fit failed %s", failed_names)
        return
    untabulated = _remove_optional_table(q)
    # The fit stage reports the family's own draws. Refiners start from their tabulated extension.
    components = (
        replace(component, base_distribution=None)
        if len(get_tabulated_indices(component.transport))
        else component
        for component in q.components
    )
    q = replace(q, components=tuple(components))
    fit = q

    def compute_stage(refiner: Refiner, q: Mixture, run: Run) -> Stage:
        return check_retained_mass(run, fit, refiner.refine(run, q))

    for refiner in _select_refiners(runner, q, method, failed_names):
        if isinstance(refiner, HMC) and runner.config.target_accept is not None:
            refiner = replace(refiner, target_accept=runner.config.target_accept)
        stage = runner.run_stage(
            refiner.name, partial(compute_stage, refiner, q), refiner.expected_evaluation_count
        )
        if not stage.failed_checks:
            logger.debug("Stopping: %s passed every check", stage.kind)
            break
        logger.debug("%s failed %s", stage.kind, stage.failed_checks)
        if q.has_blocks and stage.kind == "importance":
            continue  # its proposal favours the tails, which would lower the acceptance rate of MCMC
        # A sampler that failed may have left the weights of several modes wrong.
        component_count = len(stage.approximation.components)
        has_kept_mode = component_count == 1 and not stage.has_failed("rival_mode")
        if has_kept_mode or component_count > len(q.components) or stage.kind == "importance":
            logger.debug("Keeping the approximation that %s adapted", stage.kind)
            q = stage.approximation
        if untabulated is not None and stage.kind == "importance":
            logger.debug("Dropping the tabulated tails, which would slow HMC")
            q = untabulated
    else:
        logger.debug("Stopping: no refiner is left after %s", stage.kind)
    if stage.kind == "importance" and runner.config.shape is None:  # `thin_last_stage` resamples too
        logger.debug("Selected resample: the last stage has weighted draws")
        runner.run_stage("resample", lambda _: build_resampled_stage(stage), SHORT_RUN_EVALUATIONS)


def thin_last_stage(runner: StageRunner) -> None:
    """Add a stage with the exact numbers of chains and draws, if the call requested those."""
    if (shape := runner.config.shape) is not None and runner.stages:
        logger.debug("Selected resample: the call requested %d chains of %d draws", *shape)
        compute_stage = partial(build_thinned_stage, source=runner.stages[-1], shape=shape)
        runner.run_stage("resample", compute_stage, SHORT_RUN_EVALUATIONS)


def _remove_optional_table(q: Mixture) -> Mixture | None:
    """Return the fit that q extends, if its table would cost HMC more Metropolis steps than it saves."""
    main = q.components[0]
    is_optional = any(isinstance(layer, QuantileMap) and layer.is_optional for layer in main.transport.layers)
    is_removed = is_optional and len(q.components) == 1 and main.size > POLICY.max_tabulated_tail_dimension
    base = main.base_distribution
    return q.with_main_component(base) if is_removed and isinstance(base, MixtureComponent) else None


def _select_refiners(
    runner: StageRunner, q: Mixture, method: Refiner | None, failed_fit_names: Sequence[str]
) -> Iterator[Refiner]:
    """Yield the refiners in order. The generator is resumed only after the previous one has failed."""
    evaluator = runner.evaluator
    is_smooth = evaluator.has_gradient and not evaluator.layout.discrete_size
    is_multimodal = len(q.components) > 1
    logger.debug(
        "Selecting refiners for dimension=%d, discrete_size=%d, has_gradient=%s and mode_count=%d",
        evaluator.layout.size,
        evaluator.layout.discrete_size,
        evaluator.has_gradient,
        len(q.components),
    )
    if method is not None:
        logger.debug("Selected %r: it was passed as method", method.name)
        yield _create_block_hmc(method) if type(method) is HMC and q.has_blocks else method
    else:
        is_hmc_next = is_smooth and not is_multimodal
        min_efficiency = POLICY.min_efficiency_before_hmc if is_hmc_next else POLICY.min_efficiency
        logger.debug("Selected importance: least_efficiency=%g", min_efficiency)
        yield Importance(least_efficiency=min_efficiency)
        if failed_fit_names:
            if evaluator.has_gradient:
                logger.debug("Selected a brief hmc, for its draws alone: the fit failed %s", failed_fit_names)
                yield BriefHMC()
            return
        if q.has_blocks:
            yield _create_block_hmc(HMC())
        yield from _select_fallbacks(runner, is_smooth, is_multimodal)
    hmc_stage = next((stage for stage in reversed(runner.stages) if stage.kind == "hmc"), None)
    has_stopped_early = any(
        stage.has_failed("gradient_cost") or _is_beyond_reach(stage) for stage in runner.stages
    )
    if hmc_stage is None or not is_smooth or has_stopped_early:
        return
    # NUTS cannot cross between the fit's modes, or integrate a tabulated marginal.
    is_tabulated = any(
        len(get_tabulated_indices(component.transport)) for component in hmc_stage.approximation.components
    )
    if is_tabulated:
        return
    if not is_multimodal or (hmc_stage is runner.stages[-1] and not hmc_stage.has_failed("rival_mode")):
        logger.debug("Selected nuts: hmc failed, and not because of one of the fit's secondary modes")
        yield NUTS(runner.stages[-1])


def _is_beyond_reach(stage: Stage) -> bool:
    """Return whether HMC needed too many steps for any sampler to finish, or to weigh its modes."""
    if stage.kind != "hmc" or not stage.has_failed("rival_mode"):
        return stage.has_failed("trajectory")
    step_count, points = float(np.mean(stage.stats.get("n_steps", 0))), stage.points
    if points.shape[-1] > MAX_GLOBAL_PROPOSAL_DIMENSION:  # SMC then has only HMC to separate its particles
        _, autocorrelation = find_slowest_coordinate(points - points.mean(axis=1, keepdims=True))
        step_count *= max((1 + autocorrelation) / (1 - autocorrelation + 1e-9), 1)
    logger.debug("hmc needs %.0f steps for an independent draw within one mode", step_count)
    return stage.has_failed("trajectory") or step_count > POLICY.max_step_count


def _create_block_hmc(hmc: HMC) -> HMC:
    """Return the sampler for a latent Gaussian approximation, with the options of `hmc`."""
    from vbrefine.refiners.block_hmc import BlockHMC  # imports SciPy's sparse modules

    logger.debug("Selected hmc within Gibbs: q is a latent Gaussian approximation")
    return BlockHMC(hmc.target_accept)


def _select_fallbacks(runner: StageRunner, is_smooth: bool, is_multimodal: bool) -> Iterator[Refiner]:
    """Yield the refiners that follow a failed importance stage.

    Args:
        runner: Holds the stages so far.
        is_smooth: Whether the target has a gradient and no discrete variables.
        is_multimodal: Whether the fit has more than one mixture component.
    """
    dimension = runner.evaluator.layout.size
    if (
        is_smooth
        and dimension <= POLICY.max_imis_dimension
        and not (is_multimodal or runner.config.is_family_fixed)
    ):
        logger.debug("Selected IMIS: dimension=%d is at most %d", dimension, POLICY.max_imis_dimension)
        yield IncrementalMixtureImportance(least_efficiency=POLICY.min_efficiency)
        is_multimodal = len(runner.stages[-1].approximation.components) > 1

    allows_global_proposals = dimension <= MAX_GLOBAL_PROPOSAL_DIMENSION
    samplers: list[Refiner]
    if not runner.evaluator.has_gradient:
        samplers, reason = [SMC()], "the target has no gradient"
    elif not is_multimodal:
        samplers, reason = [ProvisionalHMC()], "there is one mode"
    elif is_smooth and allows_global_proposals:
        samplers, reason = [SMC(), HMC()], "there are several modes, in few dimensions"
    else:  # In many dimensions a secondary mode is seldom metastable, so chains move between the modes.
        samplers, reason = (
            [ProvisionalHMC(), SMC()],
            "there are several modes, in many or discrete dimensions",
        )
    for sampler in samplers:
        logger.debug("Selected %s: %s", sampler.name, reason)
        yield sampler
        stage = runner.stages[-1]
        if stage.has_failed("gradient_cost"):
            logger.debug("Selected nuts: hmc was slow, and q's coordinates gain little")
            yield NUTS(stage)
            if stage.get_value("gradient_cost") < HMC.budget.evaluations_per_draw:
                logger.debug("Selected hmc again: it was expected to finish within its budget")
                yield HMC()
        if _is_beyond_reach(stage):
            logger.debug("No other sampler runs: each would need as many steps as hmc did")
            return

    if runner.stages[-1].has_failed("rival_mode") and not is_multimodal and runner.evaluator.has_gradient:
        logger.debug("Selected smc: the chains have shown a second region")
        yield SMC()

    if not is_smooth:
        logger.debug("Selected metropolis: the target has discrete variables or no gradient")
        yield Metropolis()
    elif allows_global_proposals and runner.stages[-1].has_failed("rival_mode"):
        logger.debug(
            "Selected metropolis: there is a secondary mode, and dimension=%d is at most %d",
            dimension,
            MAX_GLOBAL_PROPOSAL_DIMENSION,
        )
        yield Metropolis()
