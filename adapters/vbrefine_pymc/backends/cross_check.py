"""Checks a compiled back end, on the first points that it sees, against the back end that it replaces."""

import logging
import threading
from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array
from vbrefine_pymc.backends.specification import BatchFunction

logger = logging.getLogger(__name__)


class CrossCheckConfig(NamedTuple):
    # Points per batch. Few, because the reference is the slower back end.
    max_point_count: int = 4
    # Relative to 1 + a point's largest output. Far above the rounding error of a sum over millions of rows.
    tolerance: float = 1e-7
    # Cancellation amplifies rounding error. Perturbing a point by a few hundred ulps measures by how much.
    relative_perturbation: float = 1e-13
    perturbation_count: int = 3
    # So few perturbations can underestimate that amplification, so it is multiplied by this; empirical.
    rounding_margin: float = 100
    # Near the limit of float64, the order of operations decides which intermediate values overflow.
    max_magnitude: float = 1e150


CONFIG = CrossCheckConfig()


class CrossCheckedFunction:
    """Runs `candidate`, or `reference` from the first mismatch on. Checking ends at a finite result."""

    def __init__(self, candidate: BatchFunction, reference: BatchFunction) -> None:
        self._candidate, self._reference = candidate, reference
        self._selected: BatchFunction | None = None
        self._lock = threading.Lock()

    def __call__(self, points: Array) -> list[Array]:
        with self._lock:
            if self._selected is None:
                return self._run_checked(points)
        return self._selected(points)

    def _run_checked(self, points: Array) -> list[Array]:
        results = self._candidate(points)
        is_finite = np.isfinite(_flatten_rows(results[0])).all(axis=1)
        # Half of the rows are finite ones if there are any, since only those have a gradient to compare.
        rows = np.union1d(
            np.arange(min(len(points), CONFIG.max_point_count // 2)),
            np.flatnonzero(is_finite)[-CONFIG.max_point_count // 2 :],
        )
        if not self._matches_reference(points[rows], [result[rows] for result in results]):
            logger.warning("The JAX back end disagrees with the NumPy back end, so NumPy is used.")
            self._selected = self._reference
            return self._reference(points)
        if is_finite.any():
            logger.debug("JAX matches NumPy at %d points, with tolerance %g", len(rows), CONFIG.tolerance)
            self._selected = self._candidate
        return results

    def _matches_reference(self, points: Array, results: list[Array]) -> bool:
        with np.errstate(all="ignore"):
            expected = self._reference(points)
            errors = _compute_errors(results, expected)
            if np.all(errors <= CONFIG.tolerance):
                return True
            # Away from zero, so that discrete values are truncated to their original values.
            perturbed = (
                self._reference(points * (1 + multiple * CONFIG.relative_perturbation))
                for multiple in range(1, CONFIG.perturbation_count + 1)
            )
            rounding = np.max([_compute_errors(outputs, expected) for outputs in perturbed], axis=0)
            return bool(np.all(errors <= CONFIG.tolerance + CONFIG.rounding_margin * rounding))


def _flatten_rows(output: Array) -> Array:
    """Return a row for each point, in which a value above `max_magnitude` counts as an overflow."""
    rows = output.reshape(len(output), -1).astype(float)
    return np.where(np.abs(rows) > CONFIG.max_magnitude, np.inf, rows)


def _compute_errors(results: list[Array], expected: list[Array]) -> Array:
    """Return each output's relative error at each point. All non-finite values count as equal."""
    errors = []
    # The gradient is arbitrary where the density is -inf.
    has_finite_density = np.isfinite(_flatten_rows(expected[0])).all(axis=1, keepdims=True)
    for index, pair in enumerate(zip(results, expected, strict=True)):
        actual, reference = map(_flatten_rows, pair)
        is_finite = np.isfinite(reference)
        difference = np.where(np.isfinite(actual), np.abs(actual - reference), np.inf)
        if index == 0:
            difference = np.where(is_finite, difference, np.where(np.isfinite(actual), np.inf, 0))
        else:
            difference = np.where(is_finite & has_finite_density, difference, 0)
        scale = 1 + np.abs(reference).max(axis=1, where=is_finite, initial=0)
        errors.append(difference.max(axis=1, initial=0) / scale)
    return np.array(errors)
