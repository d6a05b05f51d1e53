"""The context of one stage: its evaluator, its random streams and a resumable loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.diagnostics.mixing import MixingSummary, summarize_mixing
from vbrefine.distributions.mixture import Mixture
from vbrefine.errors import DeadlineExceededError
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.runtime.checkpoint import Checkpoint
from vbrefine.runtime.config import SamplingConfig
from vbrefine.runtime.draws import constrain_draws, select_small_deterministics, split_resampling
from vbrefine.runtime.progress import Progress
from vbrefine.runtime.stage import Stage


class Snapshot(NamedTuple):
    """A stage in progress: the state to resume from, and the draws that it has so far, if any."""

    checkpoint: Checkpoint
    partial_stage: Stage | None = None


class StageInterruptedError(Exception):
    """A stage stopped early. `__cause__` is the KeyboardInterrupt or the deadline's error."""

    def __init__(self, take_snapshot: Callable[[], Snapshot]) -> None:
        self.take_snapshot = take_snapshot  # lazy, as building the stage must not be subject to the deadline


@contextmanager
def snapshot_on_interrupt(take_snapshot: Callable[[], Snapshot]) -> Iterator[None]:
    """Convert Ctrl-C or an expired deadline into a `StageInterruptedError` that carries `take_snapshot`."""
    try:
        yield
    except (KeyboardInterrupt, DeadlineExceededError) as cause:
        raise StageInterruptedError(take_snapshot) from cause


@dataclass(frozen=True)
class Run:
    """The context of one stage."""

    evaluator: DensityEvaluator
    config: SamplingConfig
    progress: Progress
    checkpoint: Checkpoint  # as it was when the stage began or resumed
    start_time: float  # by `time.perf_counter`, minus the seconds spent before a resumption
    # Receives a function that takes a snapshot, and calls it if one is due. None if the run is not stored.
    request_snapshot: Callable[[Callable[[], Snapshot]], None] | None = None

    def create_rng(self, stream: int = 0) -> Rng:
        """Return a generator that depends only on the seed, the stage's order and `stream`."""
        checkpoint = self.checkpoint
        return np.random.default_rng(
            [checkpoint.entropy, checkpoint.first_order + len(checkpoint.stages), stream]
        )

    def iterate[S](
        self,
        begin: Callable[[Rng], S],
        advance: Callable[[S, Rng], S | Stage],
        build_partial_stage: Callable[[S], Stage | None],
    ) -> Stage:
        """Advance a state a round at a time, until a round returns the stage.

        Args:
            begin: Returns the first state. It is not called on resumption.
            advance: Returns the next state, or the finished stage. It must not modify its argument.
            build_partial_stage: Returns a state's draws, if it has any, when the stage is interrupted.
        """

        def take_snapshot(checkpoint: Checkpoint) -> Snapshot:
            return Snapshot(checkpoint, build_partial_stage(checkpoint.state))

        checkpoint = self.checkpoint
        state = checkpoint.state if checkpoint.round_count else begin(self.create_rng())
        while not isinstance(state, Stage):
            # A resumed state repeats its round, with the same random stream.
            round_count = checkpoint.round_count + (state is not checkpoint.state)
            checkpoint = replace(checkpoint, state=state, round_count=round_count, cost=self.get_cost())
            with snapshot_on_interrupt(partial(take_snapshot, checkpoint)):
                if self.request_snapshot is not None:
                    self.request_snapshot(partial(Snapshot, checkpoint))
                state = advance(state, self.create_rng(round_count))
        return state

    def get_cost(self) -> tuple[float, int, int]:
        """Return the stage's seconds, gradient evaluations and density evaluations so far."""
        counts = self.evaluator.counts
        return time.perf_counter() - self.start_time, counts.gradients, counts.densities

    def compute_mixing(self, q: Mixture, points: Array, with_rhat: bool = True) -> MixingSummary:
        """Return the worst ESS and R-hat of the constrained variables. `points` is (chain, draw, flat)."""
        target = self.evaluator.target
        names = select_small_deterministics(target, self.config.deterministics)
        points, indices = split_resampling(target, points)
        draws = constrain_draws(target, q.canonicalize_labels, points, names)
        # Without R-hat the worst element is decided by the noise of the tail ESS, which no screen predicts.
        mixing = summarize_mixing(draws, with_rhat, self.config.target_ess if with_rhat else None, indices)
        self.progress.update_ess(mixing.ess, self.config.target_ess, mixing.ess_variable)
        return mixing
