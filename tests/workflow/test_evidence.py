"""`estimate_evidence` against closed forms."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import vbrefine as vb
from exact import TOLERANCE
from vbrefine.workflow.bridge import solve_bridge

OPTIONS = {"target_ess": 400, "cores": 1, "random_seed": 1}


def assert_evidence(model, tree, expected, max_se=0.05):
    result = vb.estimate_evidence(model, tree, cores=1, random_seed=2)
    assert result.attrs["verdict"] == "trusted"
    assert 0 <= result["log_evidence_se"] < max_se
    assert abs(result["log_evidence"] - expected) < TOLERANCE * result["log_evidence_se"] + 1e-6


def build_poisson_model(dimension):
    counts = np.random.default_rng(0).poisson(20, dimension)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 20, 1, shape=dimension), observed=counts)
    return model, stats.nbinom.logpmf(counts, 20, 0.5).sum()


@pytest.fixture(scope="module")
def poisson():
    model, expected = build_poisson_model(5)
    return model, vb.refine(model, method="hmc", **OPTIONS), expected


def test_bridge_standard_error_matches_spread_with_autocorrelated_draws():
    rng, z_scores = np.random.default_rng(0), []
    for _ in range(200):
        samples = np.repeat(rng.normal(2, 1, (4, 50)), 5, axis=1), rng.normal(size=(1, 1000))
        estimate = solve_bridge(*(2 * x for x in samples))  # the log ratio of the integrals is 2
        z_scores.append((estimate.log_ratio - 2) / estimate.standard_error)
    assert abs(np.mean(z_scores)) < TOLERANCE / np.sqrt(200)
    assert abs(np.std(z_scores) - 1) < TOLERANCE / np.sqrt(400)


def test_hmc_result_has_exact_evidence(poisson):
    assert "log_evidence" not in poisson[1].attrs
    assert_evidence(*poisson)


def test_evidence_in_1000_dimensions():
    model, expected = build_poisson_model(1000)
    assert_evidence(model, vb.refine(model, method="hmc", **OPTIONS), expected, max_se=0.3)


def test_evidence_includes_constant_of_ordered_prior():
    with pm.Model() as model:
        x = pm.Normal("x", shape=3, transform=pm.distributions.transforms.ordered, initval=[-1, 0, 1])
        pm.Normal("y", x.sum(), observed=1.0)
    assert_evidence(model, vb.refine(model, method="hmc", **OPTIONS), stats.norm.logpdf(1, 0, 2))


def test_evidence_counts_both_labellings_of_marginalized_mixture():
    y = np.array([-4.2, -3.9, -4.0, 4.1, 3.8, 4.0])
    with pm.Model() as model:
        means, labels = pm.Normal("means", 0, 5, shape=2), pm.Bernoulli("labels", 0.5, shape=6)
        pm.Normal("y", means[labels], 0.5, observed=y)
    log_terms = [
        stats.multivariate_normal.logpdf(y, cov=25 * np.equal.outer(z, z) + 0.25 * np.eye(6))
        for z in np.ndindex((2,) * 6)
    ]
    assert_evidence(model, vb.refine(model, **OPTIONS), special.logsumexp(log_terms) - 6 * np.log(2))


def test_draws_that_do_not_follow_posterior_fail_check():
    """The draws are replaced by those of a mean-field fit, which is far too narrow."""
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        pm.Normal("y", x.sum(), 0.2, observed=0.0)
    tree = vb.refine(model, "meanfield", "smc", **OPTIONS | {"target_ess": 1500})
    assert_evidence(model, tree, stats.norm.logpdf(0, 0, np.sqrt(2.04)))
    draws = tree["posterior"]["x"].values
    draws[:] = np.random.default_rng(0).normal(0, 26**-0.5, draws.shape)
    with pytest.raises(vb.ModelError, match="cannot be recovered"):
        vb.estimate_evidence(model, tree)
    del tree["sample_stats"]
    with pytest.warns(vb.UntrustedPosteriorWarning, match="two estimates differ"):
        assert vb.estimate_evidence(model, tree, random_seed=0).attrs["verdict"] == "untrusted"


def test_invalid_inputs_are_rejected(poisson):
    with pytest.raises(ValueError, match="requires a trusted result"):
        vb.estimate_evidence(poisson[0], vb.fit(poisson[0], draws=10))
    with pm.Model() as flat:
        pm.Normal("y", pm.Flat("x"), observed=[0.0, 1.0])
    with pytest.raises(vb.ModelError, match="another model"):
        vb.estimate_evidence(flat, poisson[1])
    with pytest.raises(vb.ModelError, match="prior of 'x' is flat"):
        vb.estimate_evidence(flat, vb.refine(flat, **OPTIONS))
