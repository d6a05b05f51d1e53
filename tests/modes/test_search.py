import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import exact
import vbrefine as vb
from vbrefine.diagnostics.checks import check_at_most
from vbrefine.distributions.mixture import Mixture, MixtureComponent
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.transport import Transport


@pytest.mark.parametrize("seed", range(5))
def test_each_mode_gets_its_mass(seed):
    tree = exact.refine_quietly(exact.build_two_modes_case().model, random_seed=seed)
    exact.assert_trusted_and_matches_reference(tree, exact.build_two_modes_case())
    assert tree["stages/fit"].attrs["modes"] == 2
    assert "log_evidence" in tree.attrs


def test_pareto_k_misses_second_mode_without_search(monkeypatch):
    monkeypatch.setattr("vbrefine.modes.search.ModeSearch._select_candidates", lambda self, points: [])
    tree = exact.refine_quietly(exact.build_two_modes_case().model)
    assert tree["stages/importance"].attrs["pareto_k"] < 0.7
    assert (
        exact.compute_max_z_score(tree["posterior"], exact.build_two_modes_case().reference) > exact.TOLERANCE
    )


def test_component_that_every_chain_leaves_does_not_fail_check(monkeypatch):
    def search(self, first, initial):
        distant = MixtureComponent(1, Transport((Gaussian.diagonal(np.array([7.0]), 0.3),)))
        return (
            Mixture((first.component, distant), np.array([0.8, 0.2])),
            check_at_most("unexplored_modes", 0, 0),
            2,
        )

    monkeypatch.setattr("vbrefine.modes.search.ModeSearch.run", search)
    model = vb.LogDensity(
        lambda v: -(v["x"] ** 2) / 2, {"x": 0.0}, gradient=lambda v: {"x": -v["x"]}, vectorized=True
    )
    tree = exact.refine_quietly(model, method="hmc")
    assert tree["stages/fit"].attrs["modes"] == 2
    reference = {"x": np.random.default_rng(0).normal(size=100_000)}
    exact.assert_trusted_and_matches_reference(tree, exact.Case(model, reference, np.nan))


def test_unvisited_mode_fails_named_method():
    with pytest.warns(vb.UntrustedPosteriorWarning, match="mode"):
        tree = vb.refine(exact.build_two_modes_case().model, method="hmc", random_seed=1)
    assert tree.attrs["reason_code"] == "rival_mode"


def build_mixture_model(indicators, count):
    """Two components with known weights and noise, so the means' posterior is a 2-D quadrature."""
    rng = np.random.default_rng(5)
    y = rng.normal(rng.choice([-2.0, 2.0], count))
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 5, shape=2)
        if indicators:
            pm.Normal("y", mu[pm.Categorical("z", [0.5, 0.5], shape=count)], 1, observed=y)
        else:
            pm.NormalMixture("y", [0.5, 0.5], mu, sigma=1, observed=y)
    grid = np.stack(np.meshgrid(np.arange(-4, 0, 0.01), np.arange(0, 4, 0.01))).reshape(2, -1)
    log_mass = stats.norm.logpdf(grid, 0, 5).sum(0) + np.log(2 * 0.01**2)
    for value in y:
        log_mass += np.logaddexp(*(-((value - grid) ** 2) / 2)) - np.log(2 * np.sqrt(2 * np.pi))
    return (
        model,
        grid.T[exact.sample_grid_indices(log_mass, rng)] + rng.uniform(-0.005, 0.005, (100_000, 2)),
        special.logsumexp(log_mass),
    )


@pytest.mark.parametrize(("indicators", "count"), [(False, 60), (True, 200)])
def test_one_labelling_is_delivered_and_the_evidence_counts_both(indicators, count):
    model, ordered, evidence = build_mixture_model(indicators, count)
    tree = exact.refine_quietly(model)
    means = tree["posterior"]["mu"]
    ascending = (means[..., 0] < means[..., 1]).values
    assert ascending.all() or not ascending.any()
    exact.assert_trusted_and_matches_reference(
        tree, exact.Case(model, {"mu": ordered if ascending.all() else ordered[:, ::-1]}, evidence)
    )
    assert "one labelling" in tree.attrs["reason"]
    assert indicators or "log_evidence" in tree.attrs


def test_exchangeable_variables_are_not_sorted():
    with pm.Model() as model:
        pm.Normal("x", shape=3)
    case = exact.Case(model, {"x": np.random.default_rng(0).normal(size=(100_000, 3))}, 0.0)
    exact.assert_trusted_and_matches_reference(exact.refine_quietly(model), case)
