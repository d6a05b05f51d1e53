"""Plateaus and bimodal elements, against quadrature."""

import runpy
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import exact
import vbrefine as vb
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.modes.probes import probe_coordinates
from vbrefine.modes.profiles import Profiler
from vbrefine.target.adapters import create_target
from vbrefine.transforms.gaussian import Gaussian

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "omitted_mass.py"))
SEED = 1


@pytest.mark.parametrize("index", range(20))
def test_random_model_is_trusted_and_matches_quadrature(index):
    _, outcome, _, description = BENCHMARK["run_case"](index, SEED)
    assert outcome == "right", description


@pytest.mark.parametrize(
    ("index", "seed"),
    [(923, 61), (456, 61), (74, 163)],
    ids=[
        "tail of a curved ridge",
        "mode between probes",
        "wide plateau near the fit",
    ],
)
def test_hard_random_model_matches_quadrature(index, seed):
    _, outcome, _, description = BENCHMARK["run_case"](index, seed)
    assert outcome == "right", description


def build_plateau_case():
    """A success rate of 70% is 4 sd above chance, but half the prior's mass is at the chance rate."""
    with pm.Model() as model:
        pm.Binomial("y", 100, 0.5 + 0.4 * pm.math.sigmoid(pm.Normal("x", 0, 200)), observed=70)
    grid, step = np.linspace(-1200, 1200, 480_001, retstep=True)
    log_masses = stats.norm.logpdf(grid, 0, 200) + stats.binom.logpmf(70, 100, 0.7 + 0.2 * np.tanh(grid / 2))
    draws = grid[exact.sample_grid_indices(log_masses, np.random.default_rng(0))]
    return exact.Case(model, {"x": draws}, np.logaddexp.reduce(log_masses) + np.log(step))


@pytest.mark.parametrize("method", ["auto", "hmc", "smc", "metropolis"])
@pytest.mark.parametrize("family", ["auto", "meanfield"])
def test_plateau_is_sampled(family, method):
    case = build_plateau_case()
    exact.assert_trusted_and_matches_reference(
        exact.refine_quietly(case.model, family=family, method=method), case
    )


def test_plateau_survives_storage(tmp_path):
    case = build_plateau_case()
    vb.save(vb.fit(case.model, random_seed=1), tmp_path / "fit.nc")
    exact.assert_trusted_and_matches_reference(
        exact.refine_quietly(case.model, start=tmp_path / "fit.nc"), case
    )


def build_bimodal_elements(count, bimodal_count):
    """Symmetric replicates and a symmetric prior make each sign of the first elements equally probable."""
    y = np.random.default_rng(0).normal(0, 3, count) + np.array([[-0.1], [0.0], [0.05], [0.1]])
    y[:, :bimodal_count] = [[-2.1], [-2.0], [2.0], [2.1]]
    with pm.Model() as model:
        pm.StudentT("y", nu=3, mu=pm.Normal("x", 0, 4, shape=count), sigma=0.1, observed=y)
    return model


def compute_sign_z_score(tree, bimodal_count):
    """Return the largest miss of the signs' means and of their products', which are all zero."""
    signs = np.sign(np.concatenate(tree.posterior["x"].values)[:, :bimodal_count])
    products = (signs.T @ signs / len(signs))[np.triu_indices(bimodal_count, 1)]
    return np.abs(np.append(signs.mean(axis=0), products)).max() * np.sqrt(1000)


@pytest.mark.parametrize(("count", "bimodal_count"), [(300, 1), (40, 12)])
def test_bimodal_elements_take_every_combination(count, bimodal_count):
    tree = exact.refine_quietly(build_bimodal_elements(count, bimodal_count))
    assert tree.attrs["verdict"] == "trusted", tree.attrs["reason"]
    assert compute_sign_z_score(tree, bimodal_count) < exact.TOLERANCE


def test_elements_move_to_far_heavier_modes():
    signs = np.resize([1, -1, -1], 24)
    with pm.Model() as model:
        x = pm.NormalMixture("x", [0.3, 0.7], [-3.5, 3.5], 0.15, shape=len(signs))
        pm.Normal("y", x, 0.6, observed=3.5 * signs)
    tree = exact.refine_quietly(model)
    assert tree.attrs["verdict"] == "trusted", tree.attrs["reason"]
    assert np.all(np.sign(tree.posterior["x"].values) == signs)  # each other mode is over 60 nats lower


@pytest.mark.filterwarnings("error:The gradient with respect to")
def test_distant_probes_cause_no_gradient_warning():
    for seed in range(8):
        with pm.Model() as model:
            theta = pm.Normal("theta", pm.Normal("mu", 0, 2), pm.HalfNormal("tau"), shape=10)
            pm.Normal("y", theta, 1, observed=np.random.default_rng(seed).normal(size=10))
        assert vb.refine(model, random_seed=seed, progressbar=False).attrs["verdict"] == "trusted"


def test_results_are_wrong_without_scan(monkeypatch):
    monkeypatch.setattr("vbrefine.modes.search.ModeSearch._scan_new_fits", lambda _: None)
    assert compute_sign_z_score(exact.refine_quietly(build_bimodal_elements(40, 12)), 12) > exact.TOLERANCE
    case = build_plateau_case()
    assert (
        exact.compute_max_z_score(exact.refine_quietly(case.model).posterior, case.reference)
        > exact.TOLERANCE
    )


@pytest.mark.parametrize(("name", "is_one_labelling"), [("total", True), ("doubled", True), ("first", False)])
def test_one_labelling_is_returned_only_if_deterministics_allow(name, is_one_labelling):
    with pm.Model() as model:
        means = pm.Normal("means", 0, 5, shape=2)
        pm.Deterministic(name, {"total": means.sum(), "doubled": 2 * means, "first": means[0]}[name])
        pm.NormalMixture("y", [0.5, 0.5], means, 1, observed=np.repeat([-3.0, 3.0], 15))
    tree = exact.refine_quietly(model)
    assert tree.attrs["verdict"] == "trusted"
    fraction = float((tree.posterior["means"][..., 0] > 0).mean())
    assert (
        fraction in (0, 1)
        if is_one_labelling
        else abs(fraction - 0.5) < exact.TOLERANCE * 0.5 / np.sqrt(1000)
    )


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("distance", np.linspace(20, 40, 6))
def test_second_mode_is_found_at_any_distance_from_probes(distance):
    with pm.Model() as model:
        pm.NormalMixture("x", [0.7, 0.3], [0, distance], [1, 0.5], initval=0)
        pm.Normal("padding", shape=3)
    evaluator, rng = DensityEvaluator(create_target(model)), np.random.default_rng(0)
    profiler = Profiler(evaluator, Gaussian.diagonal(np.zeros(4), 1.0), rng)
    assert [nodes.indices[0] for nodes in probe_coordinates(profiler, np.arange(4))] == [0]
