"""`expectation`, `resample` and `initvals`, against a posterior that is known in closed form."""

import numpy as np
import pytest
from scipy import stats

import exact
import vbrefine as vb


@pytest.fixture(scope="module", params=["importance", "hmc"])
def tree(request):
    return exact.refine_quietly(exact.build_rates_case().model, method=request.param)


def test_expectation_is_within_monte_carlo_error(tree):
    result = vb.expectation(tree, lambda draws: draws["rate"] > 2)
    expected = stats.gamma.sf(2, [2, 4, 9], scale=1 / 2)
    assert np.all(np.abs(result["estimate"] - expected) < 4.5 * result["mcse"])
    assert np.all(result["mcse"] < 0.02)
    assert np.all(result["pareto_k"] < 0.7)


def test_infinite_expectation_has_high_pareto_k(tree):
    assert vb.expectation(tree, lambda draws: np.exp(4 * draws["rate"][..., 0]))["pareto_k"] > 0.7


def test_overflowing_expectation_has_infinite_pareto_k(tree):
    assert vb.expectation(tree, lambda draws: 1e200 * draws["rate"][..., 0])["pareto_k"] == np.inf


def test_expectation_uses_importance_weights():
    class ShiftedNormal:
        def sample(self, count, rng):
            return rng.normal(1, 1.5, (count, 1))

        def log_density(self, points):
            return stats.norm.logpdf(points[:, 0], 1, 1.5)

    fit = vb.fit(exact.build_gaussian_density(np.zeros(1), np.eye(1)), ShiftedNormal(), random_seed=1)
    result = vb.expectation(fit, lambda draws: draws["x"])
    assert abs(result["estimate"]) < 4.5 * result["mcse"] < 0.5 < fit["posterior"]["x"].mean()


def test_resampling_with_replacement_keeps_the_verdict(tree):
    resampled = vb.resample(tree, draws=4000, random_seed=1)
    assert resampled["posterior"]["rate"].shape == (8, 500, 3)
    exact.assert_trusted_and_matches_reference(resampled, exact.build_rates_case())
    assert vb.summary(resampled).index[-1] == resampled.attrs["stage"] == "resample"
    assert resampled["observed_data"].equals(tree["observed_data"])


def test_resampling_ignores_thinning_of_root_posterior(tree):
    thinned = tree.copy()
    thinned["posterior"] = tree["posterior"].to_dataset().isel(draw=slice(None, None, 2))
    actual, expected = (vb.resample(source, 80, random_seed=1) for source in (thinned, tree))
    assert actual["posterior"].equals(expected["posterior"])


def test_resampling_without_replacement_is_untrusted(tree):
    resampled = vb.resample(tree, draws=201, replace=False, random_seed=1)
    assert len(np.unique(resampled["sample_stats"]["source"])) == 201
    assert (resampled.attrs["verdict"], resampled.attrs["reason_code"]) == (
        "untrusted",
        "without_replacement",
    )
    assert "log_evidence" not in resampled.attrs
    assert tree.attrs["verdict"] == "trusted"


def test_initvals_are_distinct_draws_of_the_free_variables(tree):
    points = vb.initvals(tree, 50, random_seed=1)
    assert {name for point in points for name in point} == {"rate"}
    assert len({point["rate"].tobytes() for point in points}) == 50
    with pytest.raises(ValueError, match="Cannot resample 1000000 distinct draws"):
        vb.initvals(tree, 10**6)
