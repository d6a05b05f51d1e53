"""A component's defensive tails, against numerical integration."""

import numpy as np
import pytest
from scipy import integrate, stats

from vbrefine.adaptation.population import make_component
from vbrefine.distributions.mixture import Mixture, StudentTMixing
from vbrefine.distributions.moment_matching import make_gaussian_component


@pytest.mark.parametrize("tails", [StudentTMixing(0.3), StudentTMixing(1.0, 1.5)])
def test_density_is_normalized_and_matches_tail_frequency(tails):
    component, draw_count = make_gaussian_component(np.ones(1), np.full(1, 2.0)), 50_000

    def compute_density(x):
        return np.exp(component.log_density(np.array([[x]]), tails))[0]

    with np.errstate(divide="ignore"):
        tail_mass, total_mass = (integrate.quad(compute_density, -np.inf, upper)[0] for upper in (-3, np.inf))
    assert total_mass == pytest.approx(1)
    tail_frequency = np.mean(component.sample(draw_count, np.random.default_rng(0), tails) < -3)
    assert tail_frequency == pytest.approx(tail_mass, abs=4 * np.sqrt(tail_mass / draw_count))


@pytest.mark.parametrize("component_count", [2, 5])
def test_gaussian_mixture_matches_scipy(component_count):
    rng = np.random.default_rng(component_count)
    means, factors = rng.normal(size=(component_count, 3)), rng.normal(size=(component_count, 3, 3))
    weights, points = rng.dirichlet(np.ones(component_count)), rng.normal(size=(20, 3))
    q = Mixture(tuple(map(make_component, means, factors, strict=True)), weights, StudentTMixing(0.3))
    densities = [
        0.7 * stats.multivariate_normal(mean, covariance).pdf(points)
        + 0.3 * stats.multivariate_t(mean, covariance, df=4).pdf(points)
        for mean, covariance in zip(means, factors @ factors.mT, strict=True)
    ]
    np.testing.assert_allclose(q.log_density(points), np.log(weights @ densities))
    with np.errstate(all="ignore"):
        assert q.log_density(np.array([[np.inf, -np.inf, 0.0]])) == -np.inf
