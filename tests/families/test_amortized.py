"""Amortised fits, on held-out rows, against closed forms and quadrature."""

import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import vbrefine as vb

QUIET = {"random_seed": 1, "progressbar": False}
LOADINGS = np.array([[1.5, 1.0, -0.5, 0.0, 0.8], [0.0, 1.2, -0.9, 0.6, 0.0]])
OFFSET, NOISE = np.array([10.0, -5.0, 0.0, 2.0, 1.0]), 0.7


def simulate_pca_rows(rows, seed):
    rng = np.random.default_rng(seed)
    return OFFSET + rng.standard_normal((rows, 2)) @ LOADINGS + NOISE * rng.standard_normal((rows, 5))


def compute_pca_posterior(x, loadings, offset, noise):
    covariance = np.linalg.inv(np.eye(2) + loadings @ loadings.T / noise**2)
    return (x - offset) @ loadings.T @ covariance / noise**2, covariance


def compute_kl_divergences(encoded, mean, covariance):
    """KL(q, exact) of each row."""
    precision, error = np.linalg.inv(covariance), encoded["z_mean"].values - mean
    ratio = precision @ encoded["covariance"].values
    return (
        np.trace(ratio, axis1=1, axis2=2)
        - 2
        - np.linalg.slogdet(ratio)[1]
        + np.sum(error @ precision * error, 1)
    ) / 2


def compute_posterior_means(tree, *names):
    return [tree["posterior"][name].mean(("chain", "draw")).values for name in names]


@pytest.fixture(scope="module")
def known_pca():
    with pm.Model() as model:
        z = pm.Normal("z", shape=(300, 2))
        pm.Normal("x", OFFSET + z @ LOADINGS, NOISE, observed=simulate_pca_rows(300, 0))
    return model, vb.fit(model, "amortized", draws=32, **QUIET)


def test_new_rows_match_exact_posterior_of_probabilistic_pca(known_pca):
    x = simulate_pca_rows(500, 1)
    encoded, (mean, covariance) = (
        vb.encode(known_pca[1], {"x": x}),
        compute_pca_posterior(x, LOADINGS, OFFSET, NOISE),
    )
    assert compute_kl_divergences(encoded, mean, covariance).max() < 1e-3
    np.testing.assert_allclose(encoded["z_sd"], np.tile(np.sqrt(np.diag(covariance)), (500, 1)), rtol=0.02)
    assert compute_kl_divergences(encoded, mean, np.diag(np.diag(covariance))).min() > 0.1


def test_importance_stage_recovers_evidence_from_amortized_fit(known_pca):
    model, fit = known_pca
    tree = vb.refine(model, start=fit, method="importance", **QUIET)
    marginal = stats.multivariate_normal(OFFSET, LOADINGS.T @ LOADINGS + NOISE**2 * np.eye(5))
    exact = marginal.logpdf(simulate_pca_rows(300, 0)).sum()
    assert abs(tree.attrs["log_evidence"] - exact) < 4 * tree.attrs["log_evidence_se"]
    assert vb.encode(tree, {"x": simulate_pca_rows(3, 1)}).identical(
        vb.encode(fit, {"x": simulate_pca_rows(3, 1)})
    )


def test_loadings_are_fitted_jointly_with_network():
    x, new_rows = simulate_pca_rows(1000, 0), simulate_pca_rows(500, 1)
    with pm.Model():
        # A triangle with a positive diagonal leaves the loadings no rotation or reflection.
        triangle = pt.diag(pm.HalfNormal("diagonal", 3, shape=2))[0, 1].set(pm.Normal("corner", 0, 3))
        loadings = pm.Deterministic("loadings", pt.join(1, triangle, pm.Normal("rest", 0, 3, shape=(2, 3))))
        offset = pm.Normal("offset", 0, 20, shape=5)
        pm.Normal(
            "x", offset + pm.Normal("z", shape=(1000, 2)) @ loadings, pm.HalfNormal("noise"), observed=x
        )
        tree = vb.fit(family="amortized", draws=128, **QUIET)
    loadings, offset, noise = compute_posterior_means(tree, "loadings", "offset", "noise")
    # Tipping and Bishop: the maximum-likelihood noise variance is the mean of the omitted eigenvalues.
    assert abs(noise - np.sqrt(np.linalg.eigvalsh(np.cov(x.T))[:3].mean())) < NOISE / np.sqrt(2 * 3 * 1000)
    assert (
        compute_kl_divergences(
            vb.encode(tree, {"x": new_rows}), *compute_pca_posterior(new_rows, loadings, offset, noise)
        ).mean()
        < 0.01
    )


def simulate_poisson_rows(rows, seed):
    rng = np.random.default_rng(seed)
    exposure = rng.uniform(0.5, 3, rows)
    return {"y": rng.poisson(exposure * np.exp(rng.normal(1, 0.7, rows))), "exposure": exposure}


def build_poisson_model(data):
    with pm.Model() as model:
        rate = pm.LogNormal("rate", pm.Normal("mu", 0, 3), pm.HalfNormal("tau"), shape=len(data["y"]))
        pm.Poisson("y", pm.Data("exposure", data["exposure"]) * rate, observed=data["y"])
    return model


def compute_quadrature_moments(data, mu, tau):
    grid = np.linspace(-5, 6, 1101)
    weights = stats.poisson.pmf(data["y"][:, None], data["exposure"][:, None] * np.exp(grid))
    weights *= stats.norm.pdf(grid, mu, tau)
    weights /= weights.sum(axis=1, keepdims=True)
    return weights @ grid, np.sqrt(weights @ grid**2 - (weights @ grid) ** 2)


@pytest.mark.parametrize(("rows", "batch_size"), [(1500, 4096), (10_000, 1500)])
def test_new_rows_of_poisson_latent_model_match_quadrature(rows, batch_size):
    data, new_rows = simulate_poisson_rows(rows, 0), simulate_poisson_rows(400, 1)
    tree = vb.fit(build_poisson_model(data), vb.Amortized(batch_size=batch_size), draws=32, **QUIET)
    mu, tau = compute_posterior_means(tree, "mu", "tau")
    # The maximum-likelihood mu is the mean of all rows' posterior means, which a subset would not give.
    assert abs(compute_quadrature_moments(data, mu, tau)[0].mean() - mu) < 0.5 * tau / np.sqrt(rows)

    encoded, (mean, sd) = vb.encode(tree, new_rows), compute_quadrature_moments(new_rows, mu, tau)
    assert np.quantile(np.abs(encoded["rate_log___mean"] - mean) / sd, 0.99) < 0.1
    assert np.quantile(np.abs(encoded["rate_log___sd"] / sd - 1), 0.99) < 0.1
    unexposed = vb.encode(tree, new_rows | {"exposure": np.ones(400)})
    assert np.median(np.abs(unexposed["rate_log___mean"] - mean) / sd) > 0.5


def test_hmc_in_encoder_coordinates_matches_closed_form():
    y = np.random.default_rng(0).normal(2, np.sqrt(2), 30)
    with pm.Model():
        pm.Normal("y", pm.Normal("z", pm.Normal("mu", 0, 10), shape=30), observed=y)
        tree = vb.refine(family="amortized", method="hmc", **QUIET)
    variance = 1 / (30 / 2 + 1 / 100)
    mu = tree["posterior"]["mu"].values
    assert abs(mu.mean() - variance * y.sum() / 2) < 4 * np.sqrt(variance / 1000)
    assert abs(mu.std() / np.sqrt(variance) - 1) < 4 / np.sqrt(2 * 1000)


def test_saved_tree_encodes_without_model_or_pymc(known_pca, tmp_path):
    vb.save(known_pca[1], tmp_path / "fit.nc")
    script = (
        "import sys, vbrefine as vb\n"
        "print(vb.encode(vb.load('fit.nc'), {'x': [[9, -4, 1, 2, 0]]})['z_mean'].values[0, 1])\n"
        "assert 'pymc' not in sys.modules"
    )
    stdout = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True
    ).stdout
    assert float(stdout) == pytest.approx(vb.encode(known_pca[1], {"x": [[9, -4, 1, 2, 0]]})["z_mean"][0, 1])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "also reads x"),
        ({"X": np.ones((2, 5))}, "Did you mean 'x'"),
        ({"x": np.ones(5)}, r"rows of shape \(5,\)"),
        ({"x": np.full((2, 5), np.nan)}, "x has missing"),
    ],
)
def test_invalid_new_rows_are_rejected(known_pca, data, message):
    with pytest.raises(vb.ModelError, match=message):
        vb.encode(known_pca[1], data)


def test_encode_rejects_tree_of_another_family():
    tree = vb.fit(vb.LogDensity(lambda values: -(values["x"] ** 2), {"x": 0.0}), draws=16, **QUIET)
    with pytest.raises(vb.ModelError, match="no finished amortised fit"):
        vb.encode(tree, {"x": [1.0]})


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda x: pm.Normal("mu"), "nothing to amortise"),
        (lambda x: pm.Normal("z", shape=40) * x, "Wrap it in pm.Data"),
        (lambda x: pt.cumsum(pm.Normal("z", shape=40)), "y couples the 40 rows"),
        (lambda x: pm.GaussianRandomWalk("z", init_dist=pm.Normal.dist(), shape=40), "couples the 40 rows"),
    ],
)
def test_models_without_independent_local_latents_are_rejected(mean, message):
    x = np.linspace(0, 1, 40)
    with pm.Model(), pytest.raises(vb.ModelError, match=message):
        pm.Normal("y", mean(x), observed=x**2)
        vb.fit(family="amortized", **QUIET)
