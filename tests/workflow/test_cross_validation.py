"""`cross_validate` against the closed-form predictive densities of linear Gaussian models."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import vbrefine as vb
from exact import TOLERANCE

OPTIONS = {"cores": 1, "random_seed": 1}
# Nats. A row that passes its Pareto k has about 100 effective draws or more.
ROW_TOLERANCE = TOLERANCE / np.sqrt(100)


def compute_exact_elpd(y, covariance, folds):
    """Return the log density of each row given the other folds, where y is normal with mean 0."""
    elpd = np.empty(len(y))
    for fold in np.unique(folds):
        test, train = folds == fold, folds != fold
        weights = np.linalg.solve(covariance[np.ix_(train, train)], covariance[np.ix_(train, test)])
        variances = np.diag(covariance)[test] - np.sum(weights * covariance[np.ix_(train, test)], axis=0)
        elpd[test] = stats.norm.logpdf(y[test], y[train] @ weights, np.sqrt(variances))
    return elpd


@pytest.fixture(scope="module")
def regression():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(20), [*rng.normal(size=19), 9]])
    y = design @ [1, 0.5] + rng.normal(size=20) + 7 * (np.arange(20) == 19)
    with pm.Model(coords={"row": np.arange(100, 120)}) as model:
        pm.Normal("y", design @ pm.Normal("beta", 0, 3, shape=2, initval=[1, 0]), observed=y, dims="row")
    return model, vb.refine(model, log_likelihood=True, **OPTIONS), y, 9 * design @ design.T + np.eye(20)


@pytest.fixture(scope="module")
def hierarchy():
    """The last group has one row, which is an outlier."""
    groups = np.array([0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3])
    y = np.append(np.random.default_rng(1).normal(size=12) * 0.5, 3)
    with pm.Model() as model:
        effects = pm.Normal("effects", pm.Normal("mean"), 1, shape=4)
        pm.Normal("y", effects[groups], 0.5, observed=y)
    return model, vb.refine(model, **OPTIONS), y, 1 + np.equal.outer(groups, groups) + np.eye(13) / 4, groups


@pytest.mark.parametrize("moment_match", [True, False])
def test_loo_repairs_outlier(regression, moment_match):
    model, tree, y, covariance = regression
    result = vb.cross_validate(model, tree, moment_match=moment_match, **OPTIONS)
    expected = compute_exact_elpd(y, covariance, np.arange(20))
    np.testing.assert_allclose(result.elpd_i, expected, atol=ROW_TOLERANCE)
    assert result.elpd == pytest.approx(result.elpd_i.sum())
    assert not result.warning
    assert result.influence_pareto_k.sel(row=119) > result.good_k > result.pareto_k.max()
    assert list(model.named_vars) == ["beta", "y"]
    with pytest.warns(UserWarning, match="Pareto"):
        assert abs(az.loo(tree, pointwise=True).elpd_i[-1] - expected[-1]) > ROW_TOLERANCE


def test_loo_matches_closed_form_on_hierarchy(hierarchy):
    model, tree, y, covariance, _ = hierarchy
    result = vb.cross_validate(model, tree, **OPTIONS)
    np.testing.assert_allclose(
        result.elpd_i, compute_exact_elpd(y, covariance, np.arange(13)), atol=ROW_TOLERANCE
    )
    assert result.influence_pareto_k[-1] > result.good_k


def test_k_fold_by_groups_matches_closed_form(hierarchy):
    model, tree, y, covariance, groups = hierarchy
    result = vb.cross_validate(model, tree, groups=np.array(list("abcd"))[groups], **OPTIONS)
    np.testing.assert_allclose(result.elpd_i, compute_exact_elpd(y, covariance, groups), atol=ROW_TOLERANCE)
    assert np.abs(result.elpd_i - compute_exact_elpd(y, covariance, np.arange(13))).max() > ROW_TOLERANCE
    assert result.n_folds == 4


def test_dask_client_gives_same_folds(hierarchy):
    from distributed import Client

    local = vb.cross_validate(*hierarchy[:2], folds=2, **OPTIONS)
    with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        remote = vb.cross_validate(*hierarchy[:2], folds=2, client=client, **OPTIONS)
    np.testing.assert_allclose(remote.elpd_i, local.elpd_i)
    assert len(az.compare({"local": local, "remote": remote})) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"folds": 1}, "from 2 to the number of rows, 13"),
        ({"folds": 5, "groups": np.arange(13) % 4}, "number of groups, 4"),
        ({"groups": [0, 1]}, r"shape \(2,\)"),
        ({"groups": np.zeros(13)}, "at least 2 distinct"),
        ({"groups": [np.nan, *range(12)]}, "missing value at index 0"),
        ({"var_name": "z"}, "Unknown observed variable 'z'"),
    ],
)
def test_invalid_arguments_are_rejected(hierarchy, arguments, message):
    with pytest.raises(ValueError, match=message):
        vb.cross_validate(*hierarchy[:2], **arguments)


def test_untrusted_posterior_warns(regression):
    tree = vb.fit(regression[0], **OPTIONS)
    with pytest.warns(vb.UntrustedPosteriorWarning, match="the posterior: Not trusted"):
        assert vb.cross_validate(regression[0], tree, **OPTIONS).warning
