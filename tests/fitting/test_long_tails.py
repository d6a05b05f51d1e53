"""Vague Gamma, Beta and Dirichlet priors with zero counts, against conjugate posteriors and quadrature."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import exact
import vbrefine as vb
from vbrefine.fitting import long_tails

COUNTS = np.array([0, 0, 1, 0, 2] * 4)
LEVELS = np.array([[0.1], [0.5], [0.9], [0.98]])


def add_gamma_rates(shape=0.01):
    pm.Poisson("y", pm.Gamma("x", shape, 0.01, shape=20), observed=COUNTS)
    return stats.gamma(shape + COUNTS, scale=1 / 1.01)


def add_beta_probabilities():
    """There are left tails, right tails, and both for an element with no trials."""
    successes, trials = np.array([0, 9, 3, 0, 0]), np.array([9, 9, 9, 2, 0])
    pm.Binomial("y", trials, pm.Beta("x", 0.05, 0.05, shape=5), observed=successes)
    return stats.beta(0.05 + successes, 0.05 + trials - successes)


def add_dirichlet_probabilities():
    counts = np.array([[0, 7, 3, 0], [0, 0, 0, 10]])
    pm.Multinomial("y", 10, pm.Dirichlet("x", np.full((2, 4), 0.02)), observed=counts)
    return stats.beta(0.02 + counts.ravel(), 10.06 - counts.ravel())


def compute_max_quantile_z_score(tree, reference):
    """Quantiles that round to a bound are skipped."""
    quantiles = reference.ppf(LEVELS)
    draws = tree.posterior["x"].values.reshape(-1, 1, quantiles.shape[1])
    errors = np.abs(np.mean(draws < quantiles, axis=0) - LEVELS) / np.sqrt(LEVELS * (1 - LEVELS) / 1000)
    return errors[(quantiles > 1e-300) & (np.abs(quantiles - 1) > 1e-14)].max()


@pytest.mark.parametrize(
    ("add_variables", "method"),
    [
        (add_gamma_rates, "auto"),
        (lambda: add_gamma_rates(0.001), "hmc"),
        (add_beta_probabilities, "auto"),
        (add_dirichlet_probabilities, "auto"),
    ],
)
def test_long_tails_match_conjugate_posterior(add_variables, method):
    with pm.Model() as model:
        reference = add_variables()
    tree = exact.refine_quietly(model, method=method)
    assert tree.attrs["verdict"] == "trusted"
    assert compute_max_quantile_z_score(tree, reference) < exact.TOLERANCE
    assert tree.attrs["gradient_evaluations"] < 15_000


def test_fit_misses_long_tails_without_the_map(monkeypatch):
    monkeypatch.setattr(long_tails, "fit_long_tail_map", lambda *arguments: None)
    with pm.Model() as model:
        reference = add_gamma_rates()
    assert compute_max_quantile_z_score(vb.fit(model, random_seed=1), reference) > exact.TOLERANCE


def build_cox_model(shape, is_potential=False):
    """Return the model, and the mean and sd of its slope with the baseline hazards integrated out."""
    rng = np.random.default_rng(0)
    covariate = rng.normal(1, 0.7, 30)
    times = rng.exponential(np.exp(-covariate))
    edges = np.linspace(0, times.max(), 16)
    is_at_risk = times[:, None] > edges[:-1]
    events = 1 * (is_at_risk & (times[:, None] <= edges[1:]))
    with pm.Model() as model:
        hazards = pt.exp(pm.Normal("slope", 0, 1000) * covariate)[:, None] * pm.Gamma(
            "x", shape, shape, shape=15
        )
        if is_potential:  # 0 * log(0) is NaN once a hazard underflows
            pm.Potential("y", events * pt.log(is_at_risk * hazards + ~is_at_risk) - is_at_risk * hazards)
        else:
            pm.Poisson("y", is_at_risk * hazards, observed=events)
    slopes = np.linspace(-2, 4, 1001)
    exposures = np.exp(slopes[:, None] * covariate) @ is_at_risk + shape
    masses = special.softmax(slopes * covariate.sum() - np.log(exposures) @ (shape + events.sum(axis=0)))
    return model, masses @ slopes, np.sqrt(masses @ slopes**2 - (masses @ slopes) ** 2)


def test_cox_model_matches_quadrature_and_resumes_from_file(tmp_path):
    model, mean, sd = build_cox_model(0.01)
    stored = exact.refine_quietly(model, store=tmp_path / "cox.nc")
    for tree in (stored, exact.refine_quietly(model, start=tmp_path / "cox.nc", method="hmc")):
        assert tree.attrs["verdict"] == "trusted"
        assert abs(tree.posterior["slope"].mean() - mean) < exact.TOLERANCE * sd / np.sqrt(1000)


def test_density_that_underflows_in_the_tail_is_untrusted():
    tree = exact.refine_quietly(build_cox_model(0.001, is_potential=True)[0])
    assert tree.attrs["reason_code"] == "underflow"
    assert "tail of x[" in tree.attrs["reason"]


def test_hierarchy_with_small_shape_matches_quadrature():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(0.1, 100, 40))
    with pm.Model() as model:
        rates = pm.Gamma("x", pm.Exponential("shape", 1), pm.Exponential("rate", 1), shape=40)
        pm.Poisson("y", rates, observed=counts)
    tree = exact.refine_quietly(model)
    assert tree.attrs["verdict"] == "trusted"

    shape, rate = np.exp(np.meshgrid(np.linspace(-5, 1, 100), np.linspace(-9, 1, 100)))
    log_likelihoods = stats.nbinom.logpmf(counts[:, None, None], shape, rate / (1 + rate)).sum(axis=0)
    masses = special.softmax(log_likelihoods + np.log(shape * rate) - shape - rate)
    mean = np.sum(masses * shape)
    standard_error = np.sqrt(np.sum(masses * (shape - mean) ** 2) / 1000)
    assert abs(tree.posterior["shape"].mean() - mean) < exact.TOLERANCE * standard_error
    assert abs(tree["stages/fit/posterior/x"].min()) < 1e-20  # far beyond a Gaussian fit's range
