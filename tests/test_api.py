"""What a PyMC user does with `refine` and its result."""

import io
import subprocess
import sys
import time

import arviz as az
import matplotlib
import numpy as np
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from rich.console import Console
from threadpoolctl import ThreadpoolController

import exact
import vbrefine as vb
from vbrefine.runtime import progress

matplotlib.use("Agg")


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    with pm.Model(coords={"feature": ["a", "b"], "row": range(400)}) as model:
        x = pm.Data("x", rng.normal(size=(400, 2)), dims=("row", "feature"))
        mu = pm.Deterministic("mu", x @ pm.Normal("beta", dims="feature"), dims="row")
        pm.Deterministic("variance", (sigma := pm.HalfNormal("sigma")) ** 2)
        pm.Normal("y", mu, sigma, observed=rng.normal(size=400), dims="row")
    return model


@pytest.fixture(scope="module")
def tree(model):
    with model:
        return vb.refine(log_likelihood=True, random_seed=1)


def test_tree_has_every_stage_and_decision(tree):
    table = vb.summary(tree)
    assert list(table.index) == ["fit", "importance", "resample"]
    assert list(table["parent"]) == ["", "fit", "importance"]
    assert table["decision"].iloc[0].startswith("continued: ")
    assert list(table["decision"].iloc[1:]) == ["continued to resample", "stopped: every check passed"]
    assert table["density_evaluations"].sum() == tree.attrs["density_evaluations"]
    assert {"log_p", "log_q", "log_weight"} <= set(tree["stages/importance/sample_stats"].data_vars)
    assert tree["posterior"]["mu"].dims == ("chain", "draw", "row")
    assert list(tree["posterior"]["feature"].values) == ["a", "b"]
    assert tree["constant_data"]["x"].dims == ("row", "feature")
    np.testing.assert_allclose(tree["posterior"]["variance"], tree["posterior"]["sigma"] ** 2)


def test_large_deterministics_are_only_in_the_final_posterior(tree):
    assert set(tree["stages/importance/posterior"].data_vars) == {"beta", "sigma", "variance"}
    assert vb.expectation(tree, lambda draws: draws["mu"])["estimate"].dims == ("row",)


def test_resample_keeps_large_deterministics(tree):
    resampled = vb.resample(tree, 80, random_seed=1)
    posterior = resampled["posterior"]
    np.testing.assert_allclose(
        posterior["mu"], posterior["beta"].values @ tree["constant_data"]["x"].values.T
    )
    source_indices = resampled["sample_stats"]["source"].values
    assert resampled["stages/resample"].attrs["parent"] == "resample_1"
    np.testing.assert_array_equal(
        resampled["sample_stats"]["lp"], tree["sample_stats"]["lp"].values.ravel()[source_indices]
    )
    assert resampled.attrs["verdict"] == "trusted"


def test_arviz_reads_the_tree_and_each_stage(tree):
    assert (
        az.summary(tree, var_names=["beta", "sigma"])[["ess_bulk", "ess_tail"]].astype(float).min(axis=None)
        >= 990
    )
    assert len(az.summary(tree["stages/fit"])) == 4
    assert az.loo(tree).p == pytest.approx(3, abs=1)
    assert az.plot_trace_dist(tree, var_names=["beta"]).viz["figure"].item().axes
    assert tree.sel(chain=[0, 1])["stages/importance/posterior"].sizes["chain"] == 2


def test_pymc_reads_the_tree(model, tree):
    subset, options = (
        tree.isel(draw=slice(5)),
        {"model": model, "progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}},
    )
    assert pm.sample_posterior_predictive(subset, **options)["posterior_predictive"]["y"].shape == (8, 5, 400)
    expected = pm.compute_log_likelihood(subset, extend_inferencedata=False, **options)
    np.testing.assert_allclose(expected["y"], subset["log_likelihood"]["y"])


def test_var_names_chooses_among_deterministics(model):
    assert set(exact.refine_quietly(model, var_names=["variance"])["posterior"].data_vars) == {
        "beta",
        "sigma",
        "variance",
    }


def test_fit_is_untrusted_without_warning(model):
    fit = vb.fit(model, "meanfield", random_seed=1)
    assert (fit.attrs["verdict"], fit.attrs["reason_code"], fit.attrs["stage"]) == (
        "untrusted",
        "unweighted",
        "fit",
    )
    stats = fit["stages/fit/sample_stats"]
    _, k = array_stats.psislw((stats["log_q"] - stats["log_p"]).values.ravel())
    assert fit["stages/fit"].attrs["pareto_k"] == pytest.approx(k, abs=0.02)


def test_warm_start_keeps_earlier_stages(tmp_path):
    case = exact.build_regression_case()
    vb.save(vb.fit(case.model, "meanfield", random_seed=1), tmp_path / "fit.nc")
    tree = exact.refine_quietly(case.model, start=tmp_path / "fit.nc", method="emcee")
    exact.assert_trusted_and_matches_reference(tree, case)
    tree = exact.refine_quietly(case.model, start=tree, family="fullrank")
    assert list(vb.summary(tree).index) == ["fit_1", "emcee", "fit", "importance", "resample"]
    exact.assert_trusted_and_matches_reference(tree, case)


def test_start_from_other_data_supplies_only_initial_point():
    def build_shifted_model(mean):  # the data are closed over, so no checksum covers them
        return vb.LogDensity(lambda v: -((v["x"] - mean) ** 2) / 2, {"x": 0.0}, vectorized=True)

    tree = exact.refine_quietly(build_shifted_model(3), start=exact.refine_quietly(build_shifted_model(0)))
    assert list(vb.summary(tree).index) == ["fit", "importance", "resample"]
    assert tree["posterior"]["x"].mean() == pytest.approx(3, abs=4.5 / np.sqrt(1000))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"family": "meanfeild"}, ValueError, "Did you mean 'meanfield'"),
        ({"method": "emce"}, ValueError, "Did you mean 'emcee'"),
        ({"method": "advi"}, ValueError, "family='meanfield'"),
        ({"backend": "jaxx"}, ValueError, "Did you mean 'jax'"),
        ({"initvals": {"sigm": 1}}, vb.ModelError, "Did you mean 'sigma'"),
        ({"initvals": {"sigma": -1}}, vb.ModelError, "sigma in initvals is outside"),
        ({"initvals": {"beta": np.ones(3)}}, vb.ModelError, r"beta the shape \(3,\)"),
        ({"var_names": ["varience"]}, vb.ModelError, "Did you mean 'variance'"),
        ({"tune": 100}, TypeError, "target_ess"),
        ({"target_accept": 0.9}, TypeError, r"HMC\(target_accept"),
        ({"target_ess": -1}, ValueError, "target_ess must be a positive"),
        ({"draws": 1.5}, ValueError, "draws must be a positive whole"),
        ({"draws": 10**9}, vb.ModelError, "Reduce target_ess, draws or chains"),
        ({"chains": 10**9}, vb.ModelError, "chains=1000000000 require"),
        ({"chains": 20_000}, ValueError, "chains must be at most"),
        ({"target_ess": 1}, ValueError, "target_ess must be a positive number, at least 10"),
        ({"target_ess": None}, ValueError, "target_ess must be"),
        ({"method": ["hmc"]}, ValueError, "Unknown method"),
        ({"start": {"sigma": 1}}, TypeError, "initvals"),
    ],
)
def test_invalid_argument_error_names_cause(model, options, error, message):
    with pytest.raises(error, match=message):
        vb.refine(model, **options)


def test_invalid_model_error_names_cause(tree):
    with pytest.raises(TypeError, match="For 1000 draws"):
        vb.refine(1000)
    with pytest.raises(TypeError, match="No model"):
        vb.refine()
    with pytest.raises(vb.ModelError, match="LogDensity"):
        vb.refine("model.py")
    with pytest.raises(vb.ModelError, match=r"another model.*sigma.*Did you mean 'beta'"):
        vb.refine(exact.build_regression_case().model, start=tree)


@pytest.mark.parametrize("console_options", [{"force_terminal": True}, {"force_terminal": False}])
def test_progress_is_displayed_only_in_terminal(monkeypatch, console_options):
    output = io.StringIO()
    monkeypatch.setattr("rich.console.Console", lambda stderr: Console(file=output, **console_options))
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    with progress.Progress(True) as display:
        display.update_display("[red]hmc", 0.5)
        time.sleep(0.3)
    assert ("[red]hmc" in output.getvalue()) == console_options["force_terminal"]


def test_the_core_imports_no_ppl():
    script = """
import sys, vbrefine as vb
vb.refine(vb.LogDensity(lambda v: -v["x"] ** 2, {"x": 0.0}, vectorized=True), random_seed=1)
print(sorted({"pymc", "pytensor", "jax", "arviz"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_blas_is_limited_to_one_thread_only_during_call():
    thread_pools, thread_counts = ThreadpoolController().select(user_api="blas"), set()

    def compute_log_density(values):
        thread_counts.update(pool["num_threads"] for pool in thread_pools.info())
        return -(values["x"] ** 2)

    with thread_pools.limit(limits=2):
        exact.refine_quietly(vb.LogDensity(compute_log_density, {"x": 0.0}, vectorized=True))
        assert {pool["num_threads"] for pool in thread_pools.info()} == {2}
    assert thread_counts == {1}
