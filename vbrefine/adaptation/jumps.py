"""Estimates how far chains move in an iteration, from the squared jumps of their slowest coordinate."""

from typing import NamedTuple

import numpy as np

from vbrefine.arrays import Array


class JumpConfig(NamedTuple):
    """The values are empirical."""

    min_accepted_count: int = 20  # transitions needed to estimate an autocorrelation
    min_variance: float = 1e-300  # prevents division by zero for a constant coordinate
    long_lag: int = 4  # iterations
    min_long_autocorrelation: float = 0.25  # below this it is too noisy to take a root of
    hmc_target_angle: float = 1.3  # radians, for an autocorrelation of cos(1.3) = 0.27
    max_autocorrelation: float = 0.999  # keeps the estimated angle positive
    random_walk_autocorrelation_threshold: float = 0.6  # below this the step count is unchanged
    random_walk_growth_factor: float = 2.0  # for each adaptation
    max_random_walk_step_count: int = 200  # bounds the cost of one iteration


JUMPS = JumpConfig()


def find_slowest_coordinate(points: Array) -> tuple[int, float]:
    """Return its index, and its autocorrelation for one iteration. `points` is (chain, draw, dimension).

    Each autocorrelation is reduced by the expected maximum of the estimation noise over all coordinates. It
    is 0 if too few transitions were accepted.
    """
    increments, dimension, lag = np.diff(points, axis=1), points.shape[-1], JUMPS.long_lag
    is_accepted = np.any(increments != 0, axis=-1)
    if (
        is_accepted.sum() < JUMPS.min_accepted_count
        or points.shape[1] <= lag
        or not np.isfinite(points).all()
    ):
        return 0, 0.0
    independent_jumps = np.maximum(2 * points.var(axis=(0, 1)), JUMPS.min_variance)
    noise_factor = np.exp(np.sqrt(2 * np.log(1 + dimension) / is_accepted.sum()))
    short = 1 - noise_factor * np.mean(increments[is_accepted] ** 2, axis=0) / independent_jumps
    # A coordinate on a ridge has a fast part too, which hides the slow one at lag one.
    long_jumps = np.mean((points[:, lag:] - points[:, :-lag]) ** 2, axis=(0, 1))
    long = 1 - noise_factor * long_jumps / independent_jumps
    autocorrelations = np.where(long > JUMPS.min_long_autocorrelation, np.abs(long) ** (1 / lag), short)
    return int(autocorrelations.argmax()), float(autocorrelations.max())


def estimate_required_steps(step_count: float, autocorrelation: float) -> float:
    """Return HMC's steps for a nearly independent draw, if no trajectory would turn before that.

    On a Gaussian, HMC rotates by an angle of arccos(autocorrelation).
    """
    angle = np.arccos(np.clip(autocorrelation, 0, JUMPS.max_autocorrelation))
    return step_count * JUMPS.hmc_target_angle / angle


def extend_random_walk(step_count: float, autocorrelation: float) -> float:
    """Return the new number of random-walk steps per iteration."""
    if autocorrelation < JUMPS.random_walk_autocorrelation_threshold:
        return step_count
    return min(
        JUMPS.random_walk_growth_factor * step_count, max(step_count, JUMPS.max_random_walk_step_count)
    )
