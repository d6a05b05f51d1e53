import numpy as np
import pymc as pm
import pytest
from scipy import stats

import exact
from vbrefine.families.selection import SUBSAMPLE


@pytest.mark.parametrize(("is_expensive", "is_subsampled"), [(True, True), (False, False)])
def test_expensive_regression_is_fitted_on_subsample(monkeypatch, caplog, is_expensive, is_subsampled):
    monkeypatch.setattr("vbrefine.families.selection.SUBSAMPLE", SUBSAMPLE._replace(min_size=100))
    for module in ("families.selection", "fitting.stage", "refiners.importance"):
        monkeypatch.setattr(f"vbrefine.{module}.is_expensive", lambda target: is_expensive)
    rng = np.random.default_rng(0)
    design = rng.normal(size=(2500, 2))
    y = rng.normal(design @ [1, -2])
    with pm.Model() as model:
        pm.Normal("y", design @ pm.Normal("slope", shape=2), 1, observed=y)
    covariance = np.linalg.inv(np.eye(2) + design.T @ design)
    reference = {"slope": rng.multivariate_normal(covariance @ design.T @ y, covariance, 40_000)}
    # The evidence is the likelihood times the prior over the posterior, at any point.
    mean = covariance @ design.T @ y
    log_evidence = stats.norm.logpdf(y, design @ mean).sum() + stats.norm.logpdf(mean).sum()
    log_evidence -= stats.multivariate_normal.logpdf(mean, mean, covariance)
    with caplog.at_level("DEBUG", "vbrefine.fitting"):
        tree = exact.refine_quietly(model)
    exact.assert_trusted_and_matches_reference(tree, exact.Case(model, reference, log_evidence))
    assert ("fitting on minibatches" in caplog.text) == is_subsampled
    assert (tree.attrs["gradient_evaluations"] < 50) == is_subsampled
