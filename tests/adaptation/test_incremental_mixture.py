"""An unknown frequency gives a dozen narrow modes, and others too small for the mode search to find."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import exact
from vbrefine.adaptation.incremental_mixture import add_defensive_component_if_multimodal
from vbrefine.diagnostics.checks import check_at_most
from vbrefine.distributions.mixture import Mixture
from vbrefine.distributions.moment_matching import make_gaussian_component
from vbrefine.target.adapters import create_target


def build_sinusoid_case(seed, infer_phase_and_amplitude=False):
    """Return a regression on a sinusoid of unknown frequency, with its posterior by quadrature."""
    rng, noise_sd = np.random.default_rng(seed), 0.8
    times = np.sort(rng.uniform(0, 10, 12))
    y = rng.normal(np.sin(3 * times), noise_sd)
    phase, amplitude, phase_grid, amplitude_grid = 0, 1, [0], np.ones(1)
    with pm.Model() as model:
        if infer_phase_and_amplitude:
            phase, amplitude = pm.Uniform("phase", -np.pi, np.pi), pm.HalfNormal("a")
            levels = (np.arange(40) + 0.5) / 40
            phase_grid, amplitude_grid = 2 * np.pi * levels, stats.halfnorm.ppf(levels)
        pm.Normal("y", amplitude * pt.sin(pm.Uniform("f", 0, 10) * times + phase), noise_sd, observed=y)

    frequency_grid = np.arange(0.001, 10, 0.002)
    signals = np.sin(frequency_grid[:, None, None] * times + np.reshape(phase_grid, (-1, 1)))
    linear_terms = (signals @ y)[..., None] * amplitude_grid
    quadratic_terms = np.sum(signals**2, -1)[..., None] * amplitude_grid**2 / 2
    log_likelihood_ratios = (linear_terms - quadratic_terms) / noise_sd**2  # against a zero signal
    log_masses = special.logsumexp(log_likelihood_ratios, axis=(1, 2)) - np.log(log_likelihood_ratios.size)
    log_evidence = special.logsumexp(log_masses) + stats.norm.logpdf(y, 0, noise_sd).sum()
    return exact.Case(model, {"f": frequency_grid[exact.sample_grid_indices(log_masses, rng)]}, log_evidence)


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 7])
def test_posterior_with_many_narrow_modes_matches_quadrature(seed):
    case = build_sinusoid_case(seed)
    exact.assert_trusted_and_matches_reference(exact.refine_quietly(case.model, random_seed=seed), case)


def test_modes_inside_one_wide_component_match_quadrature():
    case = build_sinusoid_case(13, infer_phase_and_amplitude=True)
    exact.assert_trusted_and_matches_reference(exact.refine_quietly(case.model, random_seed=4), case)


@pytest.fixture
def missed_mode_case(monkeypatch):
    """A posterior with three modes, of which the mode search is patched to find two."""
    centres, sd, masses = np.array([-6.0, 6, 11]), 0.2, np.array([0.45, 0.4, 0.15])
    with pm.Model() as model:
        pm.NormalMixture("x", masses, centres, sigma=sd)
    components = tuple(make_gaussian_component(centres[[index]], np.array([sd])) for index in (0, 1))
    search_result = Mixture(components, np.full(2, 0.5)), check_at_most("unexplored_modes", 0, 0), 2
    monkeypatch.setattr("vbrefine.modes.search.ModeSearch.run", lambda *_: search_result)
    rng = np.random.default_rng(0)
    return exact.Case(model, {"x": rng.normal(rng.choice(centres, 100_000, p=masses), sd)}, 0.0)


def test_defensive_component_recovers_missed_mode(missed_mode_case):
    exact.assert_trusted_and_matches_reference(exact.refine_quietly(missed_mode_case.model), missed_mode_case)


def test_missed_mode_is_omitted_without_defensive_component(missed_mode_case, monkeypatch):
    monkeypatch.setattr("vbrefine.refiners.importance.add_defensive_component_if_multimodal", lambda q, *_: q)
    tree = exact.refine_quietly(missed_mode_case.model, method="importance")
    assert exact.compute_max_z_score(tree["posterior"], missed_mode_case.reference) > exact.TOLERANCE


def test_defensive_mixture_draws_follow_its_density():
    rng = np.random.default_rng(1)
    components = tuple(make_gaussian_component(np.array([mean]), np.array([0.3])) for mean in (-2.0, 3))
    layout = create_target(build_sinusoid_case(0).model, "auto").layout
    q = add_defensive_component_if_multimodal(Mixture(components, np.array([0.3, 0.7])), layout, rng)
    assert q.defensive_component is not None
    grid = np.arange(-300, 300, 0.005)
    with np.errstate(divide="ignore"):
        cdf = np.cumsum(np.exp(q.log_density(grid[:, None]))) * 0.005
    assert cdf[-1] == pytest.approx(1, abs=1e-4)
    assert stats.kstest(q.sample(20_000, rng)[:, 0], lambda x: np.interp(x, grid, cdf)).pvalue > 1e-3
