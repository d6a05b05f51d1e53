import numpy as np
import pytest

import vbrefine as vb
from vbrefine.distributions.mixture import Mixture
from vbrefine.distributions.moment_matching import make_gaussian_component
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.kernels.hamiltonian import INTEGRATOR, apply_hmc_transition
from vbrefine.kernels.whitened_target import WhitenedTarget


@pytest.mark.parametrize(("step_size", "rate", "expects_retries"), [(0.3, 1, False), (1.2, 6, True)])
def test_transition_preserves_log_gamma_distribution(step_size, rate, expects_retries):
    """The curvature is unbounded in the right tail, where large steps diverge and are retried."""
    rng, chain_count = np.random.default_rng(0), 60_000
    density = vb.LogDensity(
        lambda values: rate * values["x"] - np.exp(rate * values["x"]),
        {"x": 0.0},
        gradient=lambda values: {"x": rate * (1 - np.exp(rate * values["x"]))},
        vectorized=True,
    )
    q = Mixture.from_component(make_gaussian_component(np.zeros(1), np.array([0.6])))
    target = WhitenedTarget(DensityEvaluator(density), q, use_gradient=True)
    starts = np.log(rng.exponential(size=(chain_count, 1))) / rate
    with np.errstate(all="ignore"):
        state, max_step_count = target.whiten_points(starts, *target.evaluate(starts)), 0
        for _ in range(10):
            state, stats, _ = apply_hmc_transition(target, state, step_size, 1.6, rng)
            max_step_count = max(max_step_count, stats["n_steps"][0])
    levels = np.array([0.02, 0.2, 0.5, 0.8, 0.98])
    observed = np.mean(np.exp(rate * state.points) < -np.log1p(-levels), axis=0)
    assert np.all(np.abs(observed - levels) < 4 * np.sqrt(levels * (1 - levels) / chain_count))
    assert np.mean(state.points != starts) > 0.9
    if expects_retries:
        assert max_step_count >= 2 + INTEGRATOR.retry_substep_count
