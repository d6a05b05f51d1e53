import arviz as az
import numpy as np
import pymc as pm
import pytest

import exact
import vbrefine as vb
from vbrefine.refiners.checks import check_divergences
from vbrefine.refiners.kernel_adaptation import ADAPTATION
from vbrefine.refiners.mcmc import SCHEDULE
from vbrefine.refiners.stopping import SamplingStatus


def test_warm_up_corrects_mean_field_fit_of_correlated_gaussian():
    covariance = 0.999 + 0.001 * np.eye(6)
    density = exact.build_gaussian_density(np.zeros(6), covariance)
    tree = exact.refine_quietly(density, family="meanfield", method="hmc")
    reference = np.random.default_rng(0).multivariate_normal(np.zeros(6), covariance, 100_000)
    exact.assert_trusted_and_matches_reference(tree, exact.Case(None, {"x": reference}, 0.0))
    assert tree["sample_stats"]["n_steps"].mean() < 4


def test_target_ess_is_reached_according_to_arviz():
    model = exact.build_schools_case().model
    tree = exact.refine_quietly(model, method="hmc", target_ess=2500, draws=300, chains=10)
    assert tree["posterior"].sizes["chain"] == 10
    assert tree["posterior"].sizes["draw"] >= 300
    for ess in (az.ess(tree, method="bulk"), az.ess(tree, method="tail", prob=(0.05, 0.95))):
        assert min(float(values.min()) for values in ess.values()) >= 2490
    assert {"lp", "diverging", "energy", "acceptance_rate"} <= set(tree["sample_stats"].data_vars)


def test_trajectory_grows_to_span_widest_direction(monkeypatch):
    """With the transport fixed, one whitened direction has an sd of 6, whose best length is 1.17 sd."""
    monkeypatch.setattr(vb.HMC, "_adapt_kernel", lambda self, run, state: (state, 1.0))
    density = exact.build_gaussian_density(np.zeros(30), np.eye(30) + 35 / 30)
    tree = exact.refine_quietly(density, family="meanfield", method="hmc", target_ess=100)
    assert 4 < tree["stages/hmc"].attrs["length"] < 12


@pytest.mark.parametrize(("improvement", "is_kept"), [(1.5, True), (3.0, False)])
def test_slow_draws_are_kept_unless_adaptation_doubles_mixing(monkeypatch, improvement, is_kept):
    monkeypatch.setattr(SamplingStatus, "should_readapt", lambda self, restart_count: restart_count == 0)
    monkeypatch.setattr(
        vb.HMC,
        "_adapt_kernel",
        lambda self, run, state: (state, improvement if state.phase == "sample" else 1.0),
    )
    case = exact.build_rates_case()
    tree = exact.refine_quietly(case.model, method="hmc")
    exact.assert_trusted_and_matches_reference(tree, case)
    assert (tree["stages/hmc"].attrs["tuning_steps"] < SCHEDULE.min_first_check) == is_kept


def test_bimodal_element_keeps_its_mass_after_tables_are_released(monkeypatch, caplog):
    monkeypatch.setattr(
        "vbrefine.refiners.kernel_adaptation.ADAPTATION", ADAPTATION._replace(max_table_autocorrelation=-1)
    )
    with pm.Model() as model:
        pm.Normal("others", shape=30)
        pm.NormalMixture("x", [0.25, 0.75], [-4, 4], 0.7)
    with caplog.at_level("DEBUG", "vbrefine.refiners"):
        tree = exact.refine_quietly(model, method="hmc")
    assert "release the tables=True" in caplog.text
    assert tree.attrs["verdict"] == "trusted"
    assert abs((tree.posterior["x"] < 0).mean() - 0.25) < exact.TOLERANCE * np.sqrt(0.25 * 0.75 / 1000) < 0.25


@pytest.mark.parametrize("divergence_count", [0, 1])
def test_divergence_check_agrees_with_arviz(divergence_count):
    is_divergent = (np.arange(8000) < divergence_count).reshape(8, -1)
    draws = np.random.default_rng(0).normal(size=is_divergent.shape)
    tree = az.from_dict({"posterior": {"x": draws}, "sample_stats": {"diverging": is_divergent}})
    assert check_divergences(is_divergent).passed != az.diagnose(tree, show_diagnostics=False)
