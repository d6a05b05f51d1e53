"""`DensityEvaluator`, the wrapper through which the inference algorithms evaluate a target.

It counts evaluations, enforces the deadline, replays cached results, distributes batches over an executor,
and replaces non-finite results.
"""

import logging
import math
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from vbrefine.arrays import Array
from vbrefine.errors import DeadlineExceededError
from vbrefine.evaluation.cache import EvaluationCache
from vbrefine.evaluation.finite_differences import compute_forward_differences
from vbrefine.target.base import Target
from vbrefine.target.capabilities import SupportsSeparation, SupportsWorkload, estimate_cost_nanoseconds
from vbrefine.target.layout import Layout
from vbrefine.target.separation import Separable
from vbrefine.terminal import escape_controls

logger = logging.getLogger(__name__)

# Tasks per batch. An Executor does not expose its worker count, so this is enough to occupy a large pool.
MAX_EXECUTOR_TASKS = 64
# The mode search alone causes overflow at up to about this fraction of a fit's points. Empirical.
MAX_NONFINITE_GRADIENT_FRACTION = 0.05


class SurrogateDensity(Protocol):
    """A faster implementation of the target's log density, which a family may supply to the fit stage.

    Attributes:
        reference_evaluations: The points at which it was validated and the target's `density_once` at those
            points, or None.
    """

    reference_evaluations: tuple[Array, Array] | None

    def density(self, points: Array) -> Array:
        """Return the target's log densities, up to rounding error."""

    def compute_approximate_log_density(self, points: Array) -> Array:
        """Return a much faster approximation that has the target's symmetries and support."""


@dataclass
class EvaluationCounts:
    """The numbers of points that one stage has evaluated.

    Attributes:
        gradients: Points evaluated with the target's gradient.
        densities: Points evaluated without it, including those of finite differences.
        nonfinite_gradients: Points with a finite log density but a non-finite gradient.
        nonfinite_index: The coordinate that was most often non-finite, in the latest batch with such a point.
    """

    gradients: int = 0
    densities: int = 0
    nonfinite_gradients: int = 0
    nonfinite_index: int = 0


@dataclass(frozen=True, eq=False)
class DensityEvaluator:
    """Evaluates a target so that log densities are finite or -inf, and gradients are finite.

    Attributes:
        target: The model.
        executor: If set, every batch is split into tasks for it.
        deadline: The `time.monotonic()` value after which evaluating the target raises DeadlineExceededError.
        counts: Running totals. A copy made by `dataclasses.replace` shares them.
        cache: If set, evaluations are recorded in it and replayed from it.
        surrogate: If set, it replaces the target wherever no gradient is required.
        workload: The expected number of points, which selects the back end. It doubles when it is reached.
        substitute: If set, it is evaluated in place of `target`, which still supplies the model's structure.
        minimizes_evaluations: Whether to select the algorithms for an expensive density, whatever its cost.
    """

    target: Target
    executor: Executor | None = None
    deadline: float = math.inf
    counts: EvaluationCounts = field(default_factory=EvaluationCounts)
    cache: EvaluationCache | None = None
    surrogate: SurrogateDensity | None = None
    workload: float | None = None
    substitute: Target | None = None
    minimizes_evaluations: bool = False

    @cached_property
    def layout(self) -> Layout:
        return self.target.layout

    @cached_property
    def has_gradient(self) -> bool:
        return self.layout.continuous_size > 0 and self.target.has_gradient

    @property
    def cost_nanoseconds(self) -> float:
        """The cost of a point with its gradient, by which algorithms trade evaluations against calls."""
        return math.inf if self.minimizes_evaluations else estimate_cost_nanoseconds(self.target)

    @cached_property
    def separable_variables(self) -> list[Separable]:
        """The sets of discrete elements that are conditionally independent."""
        if not isinstance(self.target, SupportsSeparation):
            return []
        by_block = filter(None, map(self.target.separable, self.layout.blocks))
        return [each for sets in by_block for each in ([sets] if isinstance(sets, Separable) else sets)]

    def with_workload(self, evaluation_count: float) -> Self:
        """Return a copy that starts on the back end that is fastest for about `evaluation_count` points."""
        return replace(self, workload=evaluation_count) if isinstance(self.target, SupportsWorkload) else self

    def density(self, points: Array) -> Array:
        """Return the log densities, of shape (point_count,)."""
        if not len(points):
            return np.zeros(0)
        if self.cache is None:
            log_densities = self._compute_densities(points)
        else:
            log_densities = self.cache.get_or_compute(
                points, 1, lambda batch: self._compute_densities(batch)[:, None]
            )[:, 0]
        self.counts.densities += len(points)
        return _replace_nonfinite_densities(log_densities)

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        """Return the log densities, and their gradients of shape (point_count, continuous_size).

        Uses finite differences if the target has no gradient.
        """
        if not len(points):
            return np.zeros(0), np.zeros((0, self.layout.continuous_size))
        if self.has_gradient:
            log_densities, gradients = self._get_or_compute_gradients(points)
        else:
            log_densities, gradients = compute_forward_differences(
                self.density, points, self.layout.continuous_size
            )
        if not math.isfinite(np.add.reduce(gradients, None)):
            gradients = self._replace_nonfinite_gradients(log_densities, gradients)
        return _replace_nonfinite_densities(log_densities), gradients

    def compute_approximate_log_density(self, points: Array) -> Array:
        """Return the surrogate's approximate log densities, or the exact ones if there is no surrogate."""
        if self.surrogate is None:
            return self.density(points)
        return _replace_nonfinite_densities(self.surrogate.compute_approximate_log_density(points))

    def compute_element_log_densities(self, variable: Separable, points: Array) -> Array:
        """Call `variable.compute_element_log_densities`, and count one density evaluation per point."""
        self.counts.densities += len(points)
        return variable.compute_element_log_densities(points)

    @contextmanager
    def ignore_nonfinite_gradients(self) -> Iterator[None]:
        """For a scan far from the posterior, where an overflow is no reason to warn about the model."""
        nonfinite_count = self.counts.nonfinite_gradients
        yield
        self.counts.nonfinite_gradients = nonfinite_count

    def warn_of_nonfinite_gradients(self) -> None:
        """Warn if the gradient was non-finite at more points than overflow in the far tails explains."""
        if self.counts.nonfinite_gradients > MAX_NONFINITE_GRADIENT_FRACTION * self.counts.gradients:
            name = escape_controls(self.layout.get_label(self.counts.nonfinite_index))
            warnings.warn(
                f"The gradient with respect to {name} was NaN or "
                f"infinite at {self.counts.nonfinite_gradients:,} of {self.counts.gradients:,} points "
                "where the log density is finite. Zero was used, which slows the fit and HMC. Look for "
                "sqrt, log or a division at zero.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _replace_nonfinite_gradients(self, log_densities: Array, gradients: Array) -> Array:
        """Count non-finite entries and set them to zero. HMC remains exact under any deterministic force."""
        is_finite = np.isfinite(gradients)
        if self.has_gradient and (is_invalid := ~is_finite[np.isfinite(log_densities)]).any():
            self.counts.nonfinite_gradients += int(is_invalid.any(axis=1).sum())
            self.counts.nonfinite_index = int(is_invalid.sum(axis=0).argmax())
        return np.where(is_finite, gradients, 0.0)

    def _get_or_compute_gradients(self, points: Array) -> tuple[Array, Array]:
        if self.cache is None:
            log_densities, gradients = self._compute_gradients(points)
        else:
            column_count = 1 + self.layout.continuous_size
            columns = self.cache.get_or_compute(
                points, column_count, lambda batch: np.column_stack(self._compute_gradients(batch))
            )
            log_densities, gradients = columns[:, 0], np.ascontiguousarray(columns[:, 1:])
        self.counts.gradients += len(points)
        return log_densities, gradients

    def _compute_densities(self, points: Array) -> Array:
        if self.surrogate is not None:  # costs less than a round trip to an executor
            return self.surrogate.density(points)
        chunks = self._map_chunks(self._select_target().density, points)
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

    def _compute_gradients(self, points: Array) -> tuple[Array, Array]:
        chunks = self._map_chunks(self._select_target().evaluate, points)
        log_densities, gradients = (
            chunks[0] if len(chunks) == 1 else map(np.concatenate, zip(*chunks, strict=True))
        )
        # The rounding of a sum depends on memory order, which must be the same with and without the cache.
        return log_densities, np.ascontiguousarray(gradients)

    def _select_target(self) -> Target:
        if self.substitute is not None or self.workload is None:
            return self.substitute or self.target
        workload = extend_workload(self.workload, self.counts.gradients + self.counts.densities)
        if workload not in self._targets:
            assert isinstance(self.target, SupportsWorkload)
            logger.debug("Selecting a back end for about %.0f evaluations", workload)
            self._targets[workload] = self.target.expect(workload) or self.target
        return self._targets[workload]

    @cached_property
    def _targets(self) -> dict[float, Target]:
        return {}

    def _map_chunks(self, function: Callable[[Array], Any], points: Array) -> list[Any]:
        """Apply `function` to consecutive chunks of `points`. Without an executor there is one chunk."""
        if time.monotonic() > self.deadline:
            raise DeadlineExceededError
        if self.executor is None:
            return [function(points)]
        return list(self.executor.map(function, np.array_split(points, min(len(points), MAX_EXECUTOR_TASKS))))


def extend_workload(workload: float, evaluation_count: int) -> float:
    """Double `workload` until it exceeds `evaluation_count`, as a run tends to last about as long again."""
    return workload * 2 ** int(evaluation_count // workload).bit_length()


def _replace_nonfinite_densities(log_densities: Array) -> Array:
    return np.where(np.isfinite(log_densities), log_densities, -np.inf)
