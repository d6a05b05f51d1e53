"""Runs the stages of one call, writes checkpoints, and builds a result even after an early stop."""

import logging
import math
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import xarray as xr

from vbrefine.arrays import Array
from vbrefine.deadline import enforce_deadline
from vbrefine.errors import DeadlineExceededError
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.families.base import Family
from vbrefine.fitting.stage import FitStage
from vbrefine.inference.environment import limit_blas_threads
from vbrefine.inference.policy import run_refiners, thin_last_stage
from vbrefine.inference.request import Request, describe_options, encode_json
from vbrefine.inference.warm_start import WarmStart
from vbrefine.refiners.base import Refiner
from vbrefine.results.builder import TreeBuilder
from vbrefine.runtime.checkpoint import Checkpoint
from vbrefine.runtime.config import SamplingConfig
from vbrefine.runtime.progress import Progress
from vbrefine.runtime.run import Run, Snapshot, StageInterruptedError
from vbrefine.runtime.runner import StageRunner
from vbrefine.runtime.stage import Stage
from vbrefine.storage.files import StrPath, save
from vbrefine.storage.objects import build_object_group
from vbrefine.terminal import escape_controls

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 20.0  # between checkpoints within a stage: the work that a killed process can lose
# A slower write lengthens the interval in proportion, so that writing takes at most a tenth of the run.
SLOW_WRITE_SECONDS = 2.0


@dataclass
class Session:
    """One call of `refine` or `fit`, with its arguments resolved."""

    evaluator: DensityEvaluator
    config: SamplingConfig
    progress: Progress
    checkpoint: Checkpoint
    warm_start: WarmStart
    family: Family
    starts: Array  # (start, flat): the fit begins at the first, and the mode search tries the others
    request: Request
    store: StrPath | None = None

    def __post_init__(self) -> None:
        warm_start = self.warm_start
        # A later call reuses this fit only if it asks for the same family and initial values.
        fit_attrs = {"options": encode_json(self.request.family or describe_options(self.family))}
        if warm_start.initial_digest is not None:
            fit_attrs["initial_digest"] = warm_start.initial_digest
        self._builder = TreeBuilder(
            target=self.evaluator.target,
            deterministics=self.config.deterministics,
            has_log_likelihood=self.request.log_likelihood,
            has_log_prior=self.request.log_prior,
            has_transformed=self.request.include_transformed,
            earlier_stages=warm_start.earlier_stages,
            earlier_root_groups=warm_start.root_groups,
            earlier_fit_checks=warm_start.fit_checks,
            root_attrs={"request": self.request.to_json()},
            fit_attrs=fit_attrs,
            user_content=warm_start.user_content,
            is_stored=self.store is not None,
        )
        self._next_checkpoint_time = time.monotonic() + CHECKPOINT_SECONDS
        listener = None if self.store is None else self._write_checkpoint
        self._runner = StageRunner(self.evaluator, self.config, self.progress, self.checkpoint, listener)

    def refine(self, method: Refiner | None) -> xr.DataTree:
        """Fit q unless the warm start supplies it, then run `method`, or else the policy's refiners."""

        def run_stages() -> None:
            q, checks = self.warm_start.q, self.warm_start.fit_checks
            if q is None:
                fit = self._run_fit(weighted_draw_count=0)
                q, checks = fit.approximation, fit.checks
            run_refiners(self._runner, q, [check for check in checks if not check.passed], method)
            thin_last_stage(self._runner)

        return self._run_to_result(run_stages)

    def fit(self, weighted_draw_count: int) -> xr.DataTree:
        """Run the fit stage alone, with importance weights for that many of its draws."""
        return self._run_to_result(partial(self._run_fit, weighted_draw_count))

    def _run_fit(self, weighted_draw_count: int) -> Stage:
        def compute_stage(run: Run) -> Stage:
            previous = self.warm_start.get_previous_fit(self.family)
            return FitStage(run, self.family, self.starts, previous).compute(weighted_draw_count)

        return self._runner.run_stage("fit", compute_stage, self.family.expected_evaluation_count)

    def _run_to_result(self, run_stages: Callable[[], object]) -> xr.DataTree:
        # The latent Gaussian family has loaded SciPy's BLAS since the call began.
        uses_scipy = self.family.has_own_search or (self.warm_start.q and self.warm_start.q.has_blocks)
        try:
            with (
                enforce_deadline(self.evaluator.deadline),
                limit_blas_threads() if uses_scipy else nullcontext(),
            ):
                run_stages()
        except StageInterruptedError as error:
            assert error.__cause__ is not None
            return self._handle_early_stop(error.__cause__, error.take_snapshot())
        except (KeyboardInterrupt, DeadlineExceededError) as cause:
            return self._handle_early_stop(cause, Snapshot(self._runner.checkpoint))
        self.progress.start_stage("collecting the result")
        tree = self._builder.build_tree(self._runner.stages)
        logger.debug("Verdict: %s, with reason_code=%s", tree.attrs["verdict"], tree.attrs["reason_code"])
        self._write_store(tree)
        return tree

    def _handle_early_stop(self, cause: BaseException, snapshot: Snapshot) -> xr.DataTree:
        """Return the stages so far as an untrusted result, or raise `cause` if there are none."""
        reason_code = "max_time" if isinstance(cause, DeadlineExceededError) else "interrupted"
        logger.debug("Stopped early (%s) after %d finished stages", reason_code, len(self._runner.stages))
        stages = self._runner.collect_partial_stages(snapshot.partial_stage, reason_code)
        if not (stages or self.warm_start.earlier_stages):
            raise cause
        tree = self._builder.build_tree(stages, reason_code)
        self._write_store(tree, snapshot.checkpoint)
        return tree

    def _write_checkpoint(self, take_snapshot: Callable[[], Snapshot], is_stage_finished: bool) -> None:
        """Write the store after every stage, and within a stage if a checkpoint is due."""
        start_time = time.monotonic()
        if not is_stage_finished and start_time < self._next_checkpoint_time:
            return
        with enforce_deadline(math.inf):  # or the file would miss the stage that has just finished
            checkpoint, partial_stage = take_snapshot()
            stages = self._runner.stages
            if partial_stage is not None:
                stages = self._runner.collect_partial_stages(partial_stage, "unfinished")
            self._write_store(self._builder.build_tree(stages, "unfinished", is_final=False), checkpoint)
        end_time = time.monotonic()
        write_seconds = end_time - start_time
        logger.debug("Wrote a checkpoint in %.2f s", write_seconds)
        self._next_checkpoint_time = end_time + CHECKPOINT_SECONDS * max(
            1, write_seconds / SLOW_WRITE_SECONDS
        )

    def _write_store(self, tree: xr.DataTree, checkpoint: Checkpoint | None = None) -> None:
        if self.store is None:
            return
        if checkpoint is not None:
            tree = tree.copy()
            tree["checkpoint"] = xr.DataTree(build_object_group(checkpoint).to_dataset())
        try:
            save(tree, self.store)
        except OSError as error:  # raising would discard the draws in memory too
            warnings.warn(
                escape_controls(f"Could not write {self.store}, which is left as it was: {error}"),
                RuntimeWarning,
                stacklevel=2,
            )
