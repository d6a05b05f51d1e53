"""`start=` on new data reuses the earlier q, and still finds what the new data change."""

import numpy as np
import pymc as pm
import pytest

import vbrefine as vb
from exact import TOLERANCE

OPTIONS = {"target_ess": 300, "cores": 1, "random_seed": 1}


def count_fit_evaluations(tree):
    attrs = tree["stages/fit"].attrs
    return attrs["gradient_evaluations"] + attrs["density_evaluations"]


@pytest.fixture(scope="module")
def regression():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(420, 6)) + 1
    y = design @ rng.normal(size=6) + rng.normal(size=420)
    with pm.Model() as model:
        mean = pm.Data("x", design[:400]) @ pm.Normal("beta", shape=6)
        pm.Normal("likelihood", mean, observed=pm.Data("y", y[:400]))
    return model, design, y, vb.refine(model, **OPTIONS)


def assert_exact_regression(tree, design, y):
    covariance = np.linalg.inv(design.T @ design + np.eye(6))
    sd, draws = np.sqrt(np.diag(covariance)), np.concatenate(tree["posterior"]["beta"].values)
    assert tree.attrs["verdict"] == "trusted"
    assert np.abs((draws.mean(axis=0) - covariance @ design.T @ y) / sd).max() < TOLERANCE / np.sqrt(300)
    assert np.abs(draws.std(axis=0) / sd - 1).max() < TOLERANCE / np.sqrt(2 * 300)


def test_refit_on_five_percent_more_rows_halves_fit_evaluations(regression):
    model, design, y, earlier = regression
    pm.set_data({"x": design, "y": y}, model=model)
    warm, cold = (vb.refine(model, start=start, **OPTIONS) for start in (earlier, None))
    assert_exact_regression(warm, design, y)
    assert count_fit_evaluations(warm) <= count_fit_evaluations(cold) / 2


def test_refit_on_unrelated_data_is_exact(regression):
    model, design, y, earlier = regression
    (tree,) = vb.refine_many(model, {0: {"x": design[:9], "y": -y[:9]}}, start=earlier, **OPTIONS).values()
    assert_exact_regression(tree, design[:9], -y[:9])


def test_refit_finds_mode_that_new_data_create():
    """The first data set fixes the sign of x. The second has the same mode, and its mirror image."""
    with pm.Model() as model:
        x = pm.Normal("x", 0, 3)
        pm.Normal("square", x**2, 0.2, observed=4.0)
        pm.Normal("sign", pm.Data("weight", 1.0) * x, 0.5, observed=2.0)
    earlier = vb.refine(model, **OPTIONS)
    assert (earlier["posterior"]["x"] > 0).all()
    pm.set_data({"weight": 0.0}, model=model)
    tree = vb.refine(model, start=earlier, **OPTIONS)
    assert (tree["posterior"]["x"] > 0).mean() == pytest.approx(0.5, abs=TOLERANCE * 0.5 / np.sqrt(300))


def test_short_search_finds_mode_that_one_new_row_creates_in_one_element():
    """The last group's two rows are mirror images, so its two modes have equal mass."""
    groups = np.append(np.arange(24).repeat(4), [24, 24])
    y = np.append(np.random.default_rng(0).normal(0, 0.2, 96), [3.0, -3.0])
    with pm.Model() as model:
        means = pm.Normal("means", 0, 5, shape=25)[pm.Data("groups", groups[:-1])]
        pm.StudentT("likelihood", nu=8, mu=means, sigma=0.2, observed=pm.Data("y", y[:-1]))
    earlier = vb.refine(model, **OPTIONS)
    assert (earlier["posterior"]["means"][..., -1] > 0).all()
    pm.set_data({"groups": groups, "y": y}, model=model)
    tree = vb.refine(model, start=earlier, **OPTIONS)
    fraction = (tree["posterior"]["means"][..., -1] > 0).mean()
    assert fraction == pytest.approx(0.5, abs=TOLERANCE * 0.5 / np.sqrt(300))


def test_refit_of_hierarchy_halves_fit_evaluations_despite_search():
    rng, groups = np.random.default_rng(0), np.arange(210) % 20
    y = rng.normal(rng.normal(size=20)[groups])
    with pm.Model() as model:
        means = pm.Normal("means", pm.Normal("mu"), pm.HalfNormal("tau"), shape=20)
        pm.Normal("likelihood", means[pm.Data("groups", groups[:200])], observed=pm.Data("y", y[:200]))
    earlier = vb.refine(model, **OPTIONS)
    pm.set_data({"groups": groups, "y": y}, model=model)
    warm, cold = (vb.refine(model, start=start, **OPTIONS) for start in (earlier, None))
    assert warm["stages/fit"].attrs["starts"] > 1
    assert count_fit_evaluations(warm) <= count_fit_evaluations(cold) / 2
