"""What a user adds to a result survives `store=`, and `start=` where it still holds."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import exact
import vbrefine as vb


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), 1, observed=pm.Data("data", [1.0, 2.0]))
    return model


def add_user_content(tree):
    draws = tree["posterior"].to_dataset()
    tree.attrs["note"] = {"author": None}
    tree["prior"] = xr.Dataset({"mu": (("chain", "draw"), np.zeros((1, 5)))})
    tree["notes/nested"] = xr.Dataset({"score": 1.5})
    tree["posterior_predictive"] = draws.rename(mu="y") + 1
    tree["posterior"]["double"] = 2 * draws["mu"]
    tree["posterior"].attrs["source"] = "survey"
    tree["posterior"]["mu"].attrs["units"] = "kg"
    tree["observed_data"]["weight"] = tree["observed_data"]["y"] / 3
    tree["stages/fit/review/nested"] = xr.Dataset({"score": 2.5})
    return tree


def assert_keeps_valid_content(tree, has_added_variables=False):
    assert tree.attrs["note"] == {"author": None}
    assert tree["prior"]["mu"].shape == (1, 5)
    assert tree["notes/nested"]["score"] == 1.5
    assert tree["stages/fit/review/nested"]["score"] == 2.5
    assert tree["posterior"].attrs["source"] == "survey"
    assert tree["posterior"]["mu"].attrs["units"] == "kg"
    assert "weight" in tree["observed_data"]
    assert "posterior_predictive" not in tree.children
    assert ("double" in tree["posterior"]) == has_added_variables


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_store_keeps_user_content_and_moves_derived_groups(model, tmp_path, is_interrupted):
    first = add_user_content(exact.refine_quietly(model, log_likelihood=True))
    vb.save(first, store := tmp_path / "run.nc")
    if is_interrupted:
        assert (
            exact.refine_quietly(model, store=store, method="hmc", max_time=1e-9).attrs["reason_code"]
            == "max_time"
        )
    exact.refine_quietly(model, store=store, method="hmc")
    stored = vb.load(store)
    assert_keeps_valid_content(stored)
    assert "log_likelihood" not in stored.children
    assert set(stored["stages/resample"]) == {
        *first["stages/resample"],
        "posterior_predictive",
        "log_likelihood",
    }
    for name in ("posterior_predictive", "log_likelihood", "posterior"):
        assert stored["stages/resample"][name].to_dataset().equals(first[name].to_dataset())
    assert [path.name for path in tmp_path.iterdir()] == ["run.nc"]


def test_store_keeps_an_edited_posterior(model, tmp_path):
    first = exact.refine_quietly(model)
    first["posterior"] = first["posterior"].to_dataset().isel(draw=slice(0, None, 2))
    vb.save(first, store := tmp_path / "run.nc")
    second = exact.refine_quietly(model, store=store, method="hmc")
    assert second["stages/resample/posterior_1"].to_dataset().equals(first["posterior"].to_dataset())


def test_store_keeps_groups_derived_from_a_partial_stage(model, tmp_path):
    exact.refine_quietly(model, store=(store := tmp_path / "run.nc"), max_time=1e-9)
    vb.save(partial := add_user_content(vb.load(store)), store)
    second = exact.refine_quietly(model, store=store)
    assert second.attrs["verdict"] == "trusted"
    assert second["stages/fit_1/posterior_predictive"]["y"].equals(partial["posterior_predictive"]["y"])


def test_start_keeps_valid_content_and_names_the_rest(model):
    first = add_user_content(exact.refine_quietly(model))
    with pytest.warns(UserWarning, match="omits 'posterior/double', 'posterior_predictive' of start="):
        assert_keeps_valid_content(exact.refine_quietly(model, start=first, method="hmc"))
    assert_keeps_valid_content(vb.resample(first, 16), has_added_variables=True)
    with pm.Model() as other:
        pm.Normal("y", pm.Normal("mu", 5), 1, observed=[0.0])
    with pytest.warns(UserWarning, match="'prior', 'notes'"):
        second = exact.refine_quietly(other, start=first)
    assert "prior" not in second.children
    assert "note" in second.attrs
    assert not exact.refine_quietly(model)["posterior"]["mu"].attrs  # nothing leaks through a cache
