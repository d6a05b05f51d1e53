"""The state of adaptive MCMC between rounds. `mcmc.py` defines its phases."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from vbrefine.adaptation.snaper import SnaperState
from vbrefine.arrays import Array
from vbrefine.distributions.mixture import Mixture

logger = logging.getLogger(__name__)

INITIAL_ITERATION_COUNT = 12  # to reach the typical set; empirical

type IterationRecord = dict[str, Array]  # "points", "gradient", "lp" and statistics, each (chain, ...)
type DrawBlock = dict[str, Array]  # the same for several iterations, each (chain, iteration, ...)


@dataclass(frozen=True, eq=False)
class MCMCState:
    """The state of all chains between rounds. It is stored in checkpoints."""

    q: Mixture
    points: Array  # (chain, flat)
    log_p: Array  # (chain,)
    gradient: Array  # (chain, continuous), or (chain, 0) for a gradient-free kernel
    step_size: float
    trajectory_length: float  # HMC's integration time, or the number of random-walk steps
    target_accept: float
    phase: str = "initial"
    planned_iteration_count: int = INITIAL_ITERATION_COUNT  # of this phase
    blocks: tuple[DrawBlock, ...] = ()  # the draws of this phase
    window_count: int = 0
    restart_count: int = 0
    warm_up_count: int = 0  # iterations in all earlier phases
    archive: Array | None = None  # (draw, flat): earlier draws, for differential-evolution moves
    hyper_move_count: float = 1  # of a latent Gaussian model's hyperparameters: the mean in an iteration
    hyper_proposal: Mixture | None = None  # for those moves, once it differs from q's
    transition_count: int = 1  # of its latents, in each iteration
    # If set, `q` no longer has this one's tables, which serve only for additional Metropolis moves.
    tabulated_q: Mixture | None = None
    may_release_tables: bool = True
    snaper: SnaperState | None = None

    @property
    def iteration_count(self) -> int:
        return sum(block["lp"].shape[1] for block in self.blocks)

    def concatenate_blocks(self, name: str) -> Array:
        """Return the values of `name` in this phase, of shape (chain, iteration, ...)."""
        return np.concatenate([block[name] for block in self.blocks if name in block], axis=1)

    def enter_phase(self, phase: str, planned_iteration_count: int) -> MCMCState:
        """Return the state at the start of `phase`. The draws so far are counted as warm-up and discarded."""
        logger.debug(
            "entering phase %r for %d iterations: step size %.3g, trajectory length %.3g",
            phase,
            planned_iteration_count,
            self.step_size,
            self.trajectory_length,
        )
        return replace(
            self,
            phase=phase,
            planned_iteration_count=planned_iteration_count,
            blocks=(),
            warm_up_count=self.warm_up_count + self.iteration_count,
        )
