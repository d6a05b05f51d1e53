"""`vb.sample` runs calls written for `pm.sample`, on a model whose posterior has a closed form."""

import inspect

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import vbrefine as vb
from exact import TOLERANCE
from vbrefine.diagnostics.checks import check_at_most
from vbrefine.refiners.hmc import HMC

Y = np.random.default_rng(0).normal([1, -2], 1, (20, 2))
COUNTS = np.array([3, 5, 4])
POSTERIORS = {"mu": stats.norm(Y.sum(axis=0) / 21, 21**-0.5), "rate": stats.gamma(14, scale=1 / 4)}
# Positional arguments, keyword arguments, and the expected numbers of chains and draws.
CALLS = [
    ((), {}, (4, 1000)),
    ((2000,), {"tune": 1500, "target_accept": 0.95}, (4, 2000)),
    ((), {"draws": 500, "chains": 2, "cores": 1, "init": "adapt_diag"}, (2, 500)),
    ((1000,), {"cores": 3, "nuts_sampler": "nutpie", "quiet": True}, (3, 1000)),
    ((), {"chains": 1, "nuts": {"target_accept": 0.9, "max_treedepth": 12}}, (1, 1000)),
    ((), {"idata_kwargs": {"log_likelihood": True}, "return_inferencedata": True}, (4, 1000)),
    ((701,), {"chains": 2, "initvals": [{"rate": 1.0}, {"rate": 9.0}], "random_seed": [1, 2]}, (2, 701)),
    ((), {"random_seed": np.random.RandomState(3), "init": "advi", "n_init": 50_000}, (4, 1000)),
    ((300,), {"chains": 11, "backend": "numba", "compute_convergence_checks": False}, (11, 300)),
    ((), {"nuts_sampler": "numpyro", "nuts_sampler_kwargs": {"chain_method": "vectorized"}}, (4, 1000)),
]


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        mu, rate = pm.Normal("mu", dims="group"), pm.Gamma("rate", 2, 1)
        pm.Deterministic("scaled", mu * rate)
        pm.Normal("y", mu, observed=Y)
        pm.Poisson("counts", rate, observed=COUNTS)
    return model


def test_signature_is_that_of_pymc():
    def describe_parameters(function):
        return {name: (x.kind, x.default) for name, x in inspect.signature(function).parameters.items()}

    assert describe_parameters(vb.sample) == describe_parameters(pm.sample)


@pytest.mark.parametrize(("args", "kwargs", "shape"), CALLS)
def test_pymc_call_returns_exact_shape_and_posterior(model, args, kwargs, shape):
    with model:
        tree = vb.sample(*args, **{"random_seed": 0} | kwargs)
    assert tree["posterior"]["rate"].shape == tree["sample_stats"]["lp"].shape == shape
    assert shape[0] == 1 or not az.diagnose(tree, show_diagnostics=False)
    ess = float(tree["stages/resample/checks"]["value"].sel(check="ess"))
    expected_ess = min(az.ess(tree, method=name).dataset.to_dataarray().min() for name in ("bulk", "tail"))
    assert ess == pytest.approx(float(expected_ess), rel=0.02)
    for name, posterior in POSTERIORS.items():
        errors = np.abs(tree["posterior"][name].values.mean(axis=(0, 1)) - posterior.mean())
        np.testing.assert_array_less(errors, TOLERANCE * posterior.std() / np.sqrt(ess))


def test_arviz_and_pymc_accept_result(model):
    with model:
        tree = vb.sample(random_seed=0, idata_kwargs={"log_likelihood": ["y"], "log_prior": True})
        pm.sample_posterior_predictive(tree, var_names=["y"], extend_inferencedata=True, progressbar=False)
    assert tree["posterior_predictive"]["y"].shape == tree["log_likelihood"]["y"].shape == (4, 1000, 20, 2)
    assert "counts" not in tree["log_likelihood"]
    assert az.loo(tree).p == pytest.approx(Y.var(axis=0).sum(), abs=0.3)  # the sum of var(y) / sigma**2
    assert "rate" in az.psense_summary(tree).index
    assert az.extract(tree.sel(chain=[0, 1], draw=slice(100, None)), var_names="rate").size == 1800


@pytest.mark.parametrize("draws", [2, 50])
def test_verdict_is_about_returned_draws(model, draws):
    with pytest.warns(vb.UntrustedPosteriorWarning, match="Raise draws=") as records:
        tree = vb.sample(draws, model=model, random_seed=0)
    assert records[0].filename == __file__
    assert tree["posterior"].attrs["reason_code"] == tree.attrs["reason_code"] == "too_few_draws"
    assert tree["stages/importance"].attrs["verdict"] == "trusted"
    assert "log_evidence" not in tree.attrs


def test_failed_run_stays_untrusted_after_thinning(model, monkeypatch):
    monkeypatch.setattr(
        "vbrefine.refiners.importance.check_moment_tails", lambda *_: check_at_most("moment_k", 2, 1)
    )
    with pytest.warns(vb.UntrustedPosteriorWarning):
        tree = vb.sample(model=model, method="importance", random_seed=0)
    assert tree.attrs["reason"] == tree["stages/importance"].attrs["reason"]
    assert tree["posterior"]["rate"].shape == (4, 1000)


def test_improper_posterior_has_exact_shape_and_is_untrusted():
    with pm.Model(), pytest.warns(vb.UntrustedPosteriorWarning):
        pm.Flat("x")
        tree = vb.sample(100, chains=2, random_seed=0)
    assert (tree.attrs["reason_code"], tree["sample_stats"]["diverging"].shape) == ("improper", (2, 100))


def test_target_accept_reaches_hmc_without_selecting_it(model):
    assert "hmc" not in vb.sample(model=model, target_accept=0.99, random_seed=0)["stages"]
    low, high = (
        vb.sample(500, chains=2, model=model, method="hmc", target_accept=value, random_seed=0)
        for value in (0.7, 0.99)
    )
    assert low["sample_stats"]["step_size"].mean() > 1.5 * high["sample_stats"]["step_size"].mean()
    assert high["sample_stats"]["acceptance_rate"].mean() == pytest.approx(0.99, abs=0.01)
    assert high.attrs["reason"].startswith("Trusted after hmc")


def test_var_names_and_idata_kwargs_select_and_label_variables(model):
    options = {"coords": {"side": ["l", "r"]}, "dims": {"scaled": ["side"]}, "include_transformed": True}
    tree = vb.sample(model=model, var_names=["scaled", "rate"], idata_kwargs=options, random_seed=0)
    posterior = tree["posterior"]
    assert set(posterior.data_vars) == {"scaled", "rate", "rate_log__"}
    assert posterior["scaled"].sel(side="r").mean() < -5
    assert posterior.attrs["verdict"] == "trusted"
    np.testing.assert_allclose(np.exp(posterior["rate_log__"]), posterior["rate"])


def test_seed_and_store_reproduce_draws(model, tmp_path):
    options = {"model": model, "chains": 2, "random_seed": 1, "store": tmp_path / "run.nc"}
    first = vb.sample(**options)
    assert vb.sample(**options).identical(first)
    assert vb.sample(**options | {"store": None})["posterior"].equals(first["posterior"])
    assert not vb.sample(**options | {"store": None, "random_seed": 2})["posterior"].equals(
        first["posterior"]
    )


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"step": object()}, TypeError, "step="),
        ({"callback": print}, TypeError, "callback="),
        ({"trace": []}, TypeError, "trace="),
        ({"discard_tuned_samples": False}, TypeError, "discard_tuned_samples=False"),
        ({"return_inferencedata": False}, TypeError, "return_inferencedata=False"),
        ({"idata_kwargs": {"save_warmup": True}}, TypeError, "save_warmup"),
        ({"target_acept": 0.9}, TypeError, "Did you mean 'target_accept'"),
        ({"target_accept": 95}, ValueError, "between 0 and 1"),
        ({"target_accept": 0.9, "nuts": {"target_accept": 0.8}}, ValueError, "more than once"),
        ({"target_accept": 0.9, "method": HMC(0.8)}, ValueError, "contradicts"),
        ({"draws": 0}, ValueError, "draws must be"),
        ({"chains": 1.5}, ValueError, "chains must be"),
        ({"var_names": ["rte"]}, vb.ModelError, "Did you mean 'rate'"),
        ({"idata_kwargs": {"log_likelihood": ["count"]}}, vb.ModelError, "Did you mean 'counts'"),
    ],
)
def test_bad_argument_is_refused_by_name(model, kwargs, error, message):
    with pytest.raises(error, match=message):
        vb.sample(model=model, **kwargs)
