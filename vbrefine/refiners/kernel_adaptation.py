"""Adapts an MCMC kernel to the draws of one phase: its transport, its archive and a random walk's length."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vbrefine.adaptation.archive import update_archive
from vbrefine.adaptation.jumps import extend_random_walk, find_slowest_coordinate
from vbrefine.adaptation.moment_matching import match_chain_moments
from vbrefine.adaptation.score_matching import ScoreSample, match_scores, match_without_tables
from vbrefine.arrays import Array
from vbrefine.distributions.mixture import MAX_GLOBAL_PROPOSAL_DIMENSION
from vbrefine.kernels.discrete import MAX_UNIFORM_PROPOSAL_VALUES
from vbrefine.kernels.metropolis import MAX_RANDOM_WALK_DIMENSION
from vbrefine.refiners.mcmc_state import MCMCState
from vbrefine.runtime.run import Run
from vbrefine.transforms.quantile_map import get_tabulated_indices
from vbrefine.transforms.transport import Transport

logger = logging.getLogger(__name__)


class KernelAdaptationConfig(NamedTuple):
    """The values are empirical. An improvement is the factor by which a change should speed up mixing."""

    # A pCN angle above this, in radians, shows that q is more accurate than the draws' moments would be.
    max_refit_pcn_angle: float = 0.5
    # The fraction of trajectories that leave the support, above which moments replace scores in a refit.
    max_boundary_fraction: float = 0.02
    # A walk is extended only if a refit leaves this fraction of the error. Otherwise the draws are outdated.
    min_remaining_fraction_to_extend: float = 0.6
    min_remaining_fraction: float = 1e-9  # keeps the improvement finite after an exact refit
    max_table_autocorrelation: float = 0.4  # at lag one; above this, HMC moves the tabulated coordinates too
    release_improvement: float = 2.0  # large enough to trigger another window


ADAPTATION = KernelAdaptationConfig()


def adapt_kernel(run: Run, state: MCMCState, use_gradient: bool) -> tuple[MCMCState, float]:
    """Return the adapted state and the largest improvement."""
    improvement, layout = 1.0, run.evaluator.layout
    if _should_update_archive(run, state):
        points = np.concatenate(state.concatenate_blocks("points"))
        archive, improvement = update_archive(state.archive, points)
        logger.debug("archive updated to %d draws: improvement %.2f", len(archive), improvement)
        state = replace(state, archive=archive)
    if not _should_refit_transport(run, state, use_gradient):
        return state, improvement

    recent_blocks = [block["points"] for block in state.blocks if "gradient" in block]
    chain_points = np.concatenate(recent_blocks, axis=1)[..., : layout.continuous_size]
    transport = state.q.components[0].transport
    if use_gradient and state.may_release_tables and _has_slow_table(transport, chain_points):
        q = state.q.with_transport(match_without_tables(transport, _get_score_sample(state, chain_points)))
        return replace(
            state, q=q, tabulated_q=state.q, may_release_tables=False
        ), ADAPTATION.release_improvement
    transport, remaining_fraction = _refit_transport(run, state, chain_points, use_gradient)
    improvement = max(improvement, 1 / max(remaining_fraction, ADAPTATION.min_remaining_fraction))
    length = state.trajectory_length
    # With discrete latents, their updates limit the mixing, and longer walks would not help.
    if (
        not (use_gradient or layout.discrete_size)
        and remaining_fraction > ADAPTATION.min_remaining_fraction_to_extend
    ):
        length = extend_random_walk(length, find_slowest_coordinate(chain_points)[1])
    improvement = max(improvement, length / state.trajectory_length)
    return replace(state, q=state.q.with_transport(transport), trajectory_length=length), improvement


def restore_tables(state: MCMCState) -> MCMCState:
    """Return the state in which HMC holds the tabulated coordinates fixed again."""
    assert state.tabulated_q is not None
    logger.debug("restoring the tables: HMC diverges without them")
    return replace(state, q=state.tabulated_q, tabulated_q=None)


def _has_slow_table(transport: Transport, chain_points: Array) -> bool:
    """Return whether the Metropolis moves of some tabulated coordinate mix slowly, as its table is wrong."""
    if not len(indices := get_tabulated_indices(transport)):
        return False
    normals = np.array([transport.inverse(chain)[0][:, indices] for chain in chain_points])
    autocorrelations = 1 - np.mean(np.diff(normals, axis=1) ** 2, axis=(0, 1)) / (
        2 * normals.var(axis=(0, 1))
    )
    is_slow = bool(autocorrelations.max() > ADAPTATION.max_table_autocorrelation)
    logger.debug("release the tables=%s: autocorrelation %.2f", is_slow, autocorrelations.max())
    return is_slow


def _get_score_sample(state: MCMCState, chain_points: Array) -> ScoreSample:
    shape = -1, chain_points.shape[-1]
    return ScoreSample.from_unweighted(
        chain_points.reshape(shape), state.concatenate_blocks("gradient").reshape(shape)
    )


def _should_refit_transport(run: Run, state: MCMCState, use_gradient: bool) -> bool:
    dimension, component_count = run.evaluator.layout.continuous_size, len(state.q.components)
    if use_gradient or not dimension:
        return dimension > 0
    # Gradient-free chains move between modes, so their moments describe no single component.
    is_q_accurate = dimension > MAX_RANDOM_WALK_DIMENSION and state.step_size > ADAPTATION.max_refit_pcn_angle
    should_refit = component_count == 1 and not is_q_accurate
    logger.debug(
        "refit transport=%s: %d components, dimension %d, step size %.3g (pCN limit %g)",
        should_refit,
        component_count,
        dimension,
        state.step_size,
        ADAPTATION.max_refit_pcn_angle,
    )
    return should_refit


def _refit_transport(
    run: Run, state: MCMCState, chain_points: Array, use_gradient: bool
) -> tuple[Transport, float]:
    """Return the new transport of the main component, and the fraction of its error that remains."""
    transport = state.q.components[0].transport
    if use_gradient:
        boundary_fraction = np.isnan(state.concatenate_blocks("acceptance_rate")).mean()
        if boundary_fraction < ADAPTATION.max_boundary_fraction:
            return match_scores(transport, _get_score_sample(state, chain_points), run.evaluator.target)
        logger.debug(
            "matching moments, as scores do not locate a boundary: %.3f of trajectories left the support, "
            "limit %g",
            boundary_fraction,
            ADAPTATION.max_boundary_fraction,
        )
    return match_chain_moments(transport, chain_points)


def _should_update_archive(run: Run, state: MCMCState) -> bool:
    """Return whether to use differential-evolution moves, which are effective only in low dimensions.

    A model with a count variable gets them during warm-up, and any other once sampling has proved slow.
    """
    layout = run.evaluator.layout
    has_count_variable = np.any(np.diff(layout.get_discrete_bounds(), axis=0) >= MAX_UNIFORM_PROPOSAL_VALUES)
    return layout.size <= MAX_GLOBAL_PROPOSAL_DIMENSION and bool(
        has_count_variable or state.phase == "sample"
    )
