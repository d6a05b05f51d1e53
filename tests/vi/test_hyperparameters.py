"""The mixture over hyperparameters, on a density that is known in closed form."""

import numpy as np
import pytest

from vbrefine.adaptation.population import make_component
from vbrefine.distributions.mixture import Mixture
from vbrefine.optimize.difference_newton import apply_newton_step, create_newton_state
from vbrefine.vi.hyperparameters import ADAPTATION, collect_nodes, fit_mixture

MEANS, SD = np.array([1.0, 1.5, 2.0]), 0.3


def compute_log_density(log_increments):
    """Of the log increments of three ordered scales, whose tails are long and curved. Not normalised."""
    scales = np.cumsum(np.exp(log_increments), axis=1)
    return log_increments.sum(axis=1) - np.sum((scales - MEANS) ** 2, axis=1) / (2 * SD**2)


@pytest.mark.parametrize("seed", range(3))
@np.errstate(all="ignore")
def test_mixture_covers_curved_tails(seed):
    rng, mode = np.random.default_rng(seed), create_newton_state(compute_log_density, np.zeros(3))
    for _ in range(10):
        mode = apply_newton_step(compute_log_density, mode)
    increments = np.diff(rng.normal(MEANS, SD, (20_000, 3)), prepend=0)
    draws = np.log(increments[is_ordered := np.all(increments > 0, axis=1)])
    log_p = compute_log_density(draws) - np.log(is_ordered.mean() * (2 * np.pi * SD**2) ** 1.5)

    def compute_uncovered_mass(q):
        return np.mean(log_p - q.log_density(draws) > np.log(2 * ADAPTATION.max_weight_ratio))

    q = fit_mixture(compute_log_density, collect_nodes(compute_log_density, mode), rng)
    assert compute_uncovered_mass(q) < 0.01
    laplace = Mixture((make_component(mode.point, mode.factor),), np.ones(1), ADAPTATION.tails)
    assert compute_uncovered_mass(laplace) > 0.05
