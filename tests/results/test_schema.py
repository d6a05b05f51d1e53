"""The top-level groups have the same statistics and attributes after every stage."""

import warnings

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from arviz_stats.base import array_stats
from scipy import stats

import vbrefine as vb
from vbrefine.diagnostics.mixing import compute_bfmi


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        pm.Poisson("counts", pm.Gamma("rate", 2, 1, shape=2), observed=[3, 5])
    return model


def assert_has_schema(tree):
    rate, sample_stats = tree["posterior"]["rate"].values, tree["sample_stats"]
    log_joint = stats.gamma(2).logpdf(rate) + stats.poisson(rate).logpmf([3, 5]) + np.log(rate)
    np.testing.assert_allclose(sample_stats["lp"], log_joint.sum(axis=-1))
    assert (sample_stats["diverging"].dtype, sample_stats["diverging"].shape) == (bool, rate.shape[:2])
    assert tree["posterior"].attrs["verdict"] == tree.attrs["verdict"]
    assert tree["posterior"].attrs["sampling_time"] > 0
    for group in ("posterior", "sample_stats", "observed_data"):
        assert {"created_at", "inference_library_version", "sample_dims"} <= set(tree[group].attrs)


@pytest.mark.parametrize("method", ["importance", "hmc", "smc", "emcee", "metropolis"])
def test_trusted_result_has_schema_and_passes_diagnose(model, method):
    tree = vb.refine(model, method=method, random_seed=0)
    assert_has_schema(tree)
    assert not az.diagnose(tree)


def test_fit_and_resampled_results_have_schema(model):
    assert_has_schema(vb.fit(model, random_seed=0))
    tree = vb.refine(model, random_seed=0)
    assert_has_schema(vb.resample(tree, 80, replace=False, random_seed=0))
    assert tree["posterior"].attrs["verdict"] == "trusted"


def test_importance_sample_of_many_variables_passes_diagnose():
    with pm.Model():
        pm.Normal("x", shape=150)
        tree = vb.refine(method="importance", target_ess=800, random_seed=0)
    assert not az.diagnose(tree)


def test_log_prior_is_that_of_constrained_values_and_is_not_user_content(model):
    tree = vb.refine(model, log_prior=True, random_seed=0)
    np.testing.assert_allclose(tree["log_prior"]["rate"], stats.gamma(2).logpdf(tree["posterior"]["rate"]))
    with warnings.catch_warnings(action="error"):
        assert "log_prior" not in vb.refine(model, start=tree, random_seed=0)
        vb.refine(model, start=vb.fit(model, random_seed=0), random_seed=0)
    with pytest.raises(vb.ModelError, match="log_prior=True requires"):
        vb.refine(vb.LogDensity(lambda x: -(x**2), {"x": 0.0}), log_prior=True)


def test_attributes_are_readable_without_vbrefine(model, tmp_path):
    tree = vb.refine(model, random_seed=0)
    vb.save(tree, tmp_path / "saved.nc")
    tree.to_netcdf(tmp_path / "plain.nc")
    for name in ("saved.nc", "plain.nc"):
        with xr.open_datatree(tmp_path / name) as opened:
            assert opened["posterior"].attrs == tree["posterior"].attrs


def test_bfmi_is_minimum_of_arviz_values():
    energy = np.random.default_rng(0).normal(size=(4, 200))
    energy[2] = energy[2].cumsum() / 20
    assert compute_bfmi(energy) == pytest.approx(array_stats.bfmi(energy).min())
    assert compute_bfmi(energy) < 0.3 < compute_bfmi(energy[:2])
