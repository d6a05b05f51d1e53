"""Runs a call's stages in order, skips those that a checkpoint holds, and records their cost."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from vbrefine.diagnostics.checks import Check, check_at_least, make_failed_check
from vbrefine.diagnostics.mixing import MIN_DRAWS_PER_CHAIN
from vbrefine.evaluation.evaluator import DensityEvaluator, EvaluationCounts, extend_workload
from vbrefine.runtime.checkpoint import Checkpoint
from vbrefine.runtime.config import SamplingConfig
from vbrefine.runtime.progress import Progress
from vbrefine.runtime.run import Run, Snapshot
from vbrefine.runtime.stage import Stage, build_resampled_stage

logger = logging.getLogger(__name__)

COST_ATTRIBUTES = ("seconds", "gradient_evaluations", "density_evaluations")

# Takes a function that returns a snapshot, and whether a stage has just finished.
type SnapshotListener = Callable[[Callable[[], Snapshot], bool], None]


class StageRunner:
    """Holds the checkpoint of a call, and replaces it as each stage finishes."""

    def __init__(
        self,
        evaluator: DensityEvaluator,
        config: SamplingConfig,
        progress: Progress,
        checkpoint: Checkpoint,
        listener: SnapshotListener | None = None,
    ) -> None:
        self.evaluator, self.config, self._progress, self._listener = evaluator, config, progress, listener
        self.checkpoint = checkpoint
        self._requested_count = 0
        self._workload = 0.0  # never decreases, so that a later stage keeps a compiled back end
        self._current: tuple[str, Run] | None = None  # the stage in progress: its kind and its context

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The finished stages."""
        return self.checkpoint.stages

    def run_stage(self, kind: str, compute: Callable[[Run], Stage], evaluation_count: float) -> Stage:
        """Return the next stage: from the checkpoint if it is there, and otherwise from `compute`.

        `evaluation_count` estimates the number of points that it evaluates, which selects the back end.
        """
        self._requested_count += 1
        workload = max(evaluation_count, self._workload)
        if self._requested_count <= len(self.stages):
            logger.debug("%s: restored from the checkpoint", kind)
            stage = self.stages[self._requested_count - 1]
        else:
            stage = self._compute_stage(kind, compute, workload)
        self._workload = extend_workload(workload, sum(stage.attrs[name] for name in COST_ATTRIBUTES[1:]))
        return stage

    def _compute_stage(self, kind: str, compute: Callable[[Run], Stage], workload: float) -> Stage:
        self._progress.start_stage(kind)
        listener, (seconds, gradient_count, density_count) = self._listener, self.checkpoint.cost
        evaluator = replace(self.evaluator, counts=EvaluationCounts(gradient_count, density_count))
        run = Run(
            evaluator.with_workload(workload),
            self.config,
            self._progress,
            self.checkpoint,
            time.perf_counter() - seconds,
            None if listener is None else lambda take_snapshot: listener(take_snapshot, False),
        )
        self._current = kind, run
        stage = self._add_cost(compute(run))
        self.checkpoint = Checkpoint(
            self.checkpoint.entropy, self.checkpoint.first_order, (*self.stages, stage)
        )
        self._current = None
        logger.debug("%s: finished with attributes %s and checks %s", kind, stage.attrs, stage.checks)
        evaluator.warn_of_nonfinite_gradients()
        if listener is not None:
            listener(lambda: Snapshot(self.checkpoint), True)
        return stage

    def collect_partial_stages(self, partial_stage: Stage | None, reason_code: str) -> tuple[Stage, ...]:
        """Return the finished stages, then the one in progress, which fails the check `reason_code`.

        The last stage always has equally weighted draws. Its checks name the slowest variable, if known.
        """
        if partial_stage is None and self.stages and (self._current or self.stages[-1].kind == "importance"):
            # The stage has no draws yet, so its cost is recorded with the draws of the previous stage.
            previous = self.stages[-1]
            if previous.is_weighted:
                previous = build_resampled_stage(previous)
            kind = "resample" if self._current is None else self._current[0]
            stats = {name: values for name, values in previous.stats.items() if name == "lp"}
            partial_stage = Stage(kind, previous.approximation, previous.points, previous.checks, stats)
        elif partial_stage is not None and reason_code != "unfinished":  # a checkpoint must cost little
            partial_stage = replace(partial_stage, checks=self._check_partial_stage(partial_stage))
        if partial_stage is None:
            return self.stages
        ess_checks = [check for check in partial_stage.failed_checks if check.name == "ess"]
        last = self._add_cost(replace(partial_stage, checks=(make_failed_check(reason_code), *ess_checks)))
        if not last.is_weighted:
            return (*self.stages, last)
        return (*self.stages, last, _add_zero_cost(build_resampled_stage(last)))

    def _check_partial_stage(self, stage: Stage) -> tuple[Check, ...]:
        """Return the checks of the stage in progress, with that of the ESS if its draws are Markov chains."""
        if self._current is None or not stage.has_chains or stage.points.shape[1] < MIN_DRAWS_PER_CHAIN:
            return stage.checks
        mixing = self._current[1].compute_mixing(stage.approximation, stage.points, with_rhat=False)
        return (check_at_least("ess", mixing.ess, self.config.target_ess, mixing.ess_variable),)

    def _add_cost(self, stage: Stage) -> Stage:
        if self._current is None:
            return _add_zero_cost(stage)
        run = self._current[1]
        cost = dict(zip(COST_ATTRIBUTES, run.get_cost(), strict=True))
        if nonfinite_count := run.evaluator.counts.nonfinite_gradients:
            cost["nonfinite_gradients"] = nonfinite_count
        return replace(stage, attrs=stage.attrs | cost)


def _add_zero_cost(stage: Stage) -> Stage:
    return replace(stage, attrs=stage.attrs | dict.fromkeys(COST_ATTRIBUTES, 0))
