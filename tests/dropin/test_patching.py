import inspect

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import vbrefine as vb
from exact import TOLERANCE


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_pymc_sample_is_restored_after_error(error):
    original = pm.sample
    with pytest.raises(error), vb.patch_pymc():
        assert pm.sample is not original
        assert inspect.signature(pm.sample) == inspect.signature(original)
        raise error
    assert pm.sample is original


def test_overlapping_contexts_restore_after_last_exit():
    original, first, second = pm.sample, vb.patch_pymc(), vb.patch_pymc()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    is_still_patched = pm.sample is not original
    second.__exit__(None, None, None)
    assert is_still_patched
    assert pm.sample is original


def test_refused_model_or_argument_goes_to_pymc_with_warning(monkeypatch):
    monkeypatch.setattr(pm, "sample", lambda *args, **kwargs: (args, kwargs))
    with vb.patch_pymc(), vb.patch_pymc(), pm.Model():
        x = pm.Normal("x")
        assert pm.sample(random_seed=0).attrs["verdict"] == "trusted"
        with pytest.warns(vb.SamplerFallbackWarning, match="callback=") as records:
            assert pm.sample(5, callback=print) == ((5,), {"callback": print})
        assert [record.filename for record in records] == [__file__]
        pm.Simulator("y", lambda rng, x, size: rng.normal(x, 1, size), x, observed=np.zeros(3))
        with pytest.warns(vb.SamplerFallbackWarning, match="y is a pm.Simulator"):
            assert pm.sample(method="hmc", log_prior=True) == ((), {"idata_kwargs": {"log_prior": True}})
        with pytest.raises(vb.ModelError):
            pm.sample(max_time=5)


def test_result_is_usable_after_host_replaces_root_attributes():
    """pymc-marketing does so. The marginal distribution of y is normal, with variance 2."""
    with vb.patch_pymc(), pm.Model() as model:
        pm.Normal("y", pm.Normal("x"), observed=1.0)
        tree = pm.sample(500, chains=2, method="hmc", random_seed=0)
    reason, tree.attrs = tree.attrs["reason"], {"host": "pymc-marketing"}
    assert reason in vb.report(tree, model=model).html
    assert list(vb.summary(tree).index) == ["fit", "hmc", "resample"]
    assert vb.expectation(tree, lambda draws: draws["x"])["mcse"] > 0
    evidence = vb.estimate_evidence(model, tree, random_seed=0)
    standard_error = max(evidence["log_evidence_se"].item(), 1e-9)  # q may be exact
    assert evidence["log_evidence"].item() == pytest.approx(
        stats.norm(0, np.sqrt(2)).logpdf(1), abs=TOLERANCE * standard_error
    )
    assert vb.refine(model, start=tree, random_seed=0).attrs["host"] == "pymc-marketing"
    assert tree.attrs == {"host": "pymc-marketing"}
    with model, pytest.raises(vb.ModelError, match="modified copy"):
        pm.Normal("z")
        vb.report(tree, model=model)


def test_bambi_fit_and_predict_work_unchanged():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(10, 1, 60)})
    data["y"] = 2 * data["x"] - 14 + rng.normal(size=60)
    model = bmb.Model("y ~ x", data)
    with vb.patch_pymc():
        tree = model.fit(draws=600, chains=2, random_seed=0)
        with pytest.warns(vb.UntrustedPosteriorWarning):
            short = model.fit(draws=20, random_seed=0)
    assert short["posterior"].attrs["verdict"] == "untrusted"
    html = vb.report(short, model=model).html
    assert all(text in html for text in ("Not trusted", "draws=", "<td>Intercept</td>", "removed-stages"))
    assert tree["posterior"].attrs["verdict"] == tree.attrs["verdict"] == "trusted"
    model.predict(tree, data=pd.DataFrame({"x": [9.0, 11.0]}))
    mu = tree["posterior"]["mu"].values
    assert mu.shape == (2, 600, 2)
    errors = mu.mean(axis=(0, 1)) - np.polyval(np.polyfit(data["x"], data["y"], 1), [9, 11])
    np.testing.assert_array_less(np.abs(errors), TOLERANCE * mu.std(axis=(0, 1)) / np.sqrt(500))
    with pytest.raises(ValueError, match="stages of this result have been removed"):
        vb.summary(tree)

    refined = vb.refine(model, log_prior=True, random_seed=0)
    for group in ("posterior", "sample_stats", "observed_data", "log_prior"):
        assert refined[group].attrs["modeling_interface"] == "bambi"
        assert refined[group].attrs["modeling_interface_version"] == bmb.__version__
