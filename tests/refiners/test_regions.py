"""What chains have shown is not forgotten by later stages."""

from types import SimpleNamespace

import numpy as np
import pytest

import exact
import vbrefine as vb
from vbrefine.diagnostics.checks import check_at_most
from vbrefine.distributions.mixture import Mixture
from vbrefine.distributions.moment_matching import make_gaussian_component
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.inference.policy import PolicyConfig
from vbrefine.refiners.regions import add_chain_regions, check_coverage
from vbrefine.runtime.stage import Stage


@pytest.mark.parametrize(("offset", "component_count"), [(0.0, 1), (3.0, 1), (30.0, 2)])
def test_separate_chains_become_components(offset, component_count):
    points = np.random.default_rng(0).normal(size=(8, 200, 3))
    points[:2, :, 1] += offset
    q = add_chain_regions(Mixture.from_component(make_gaussian_component(np.zeros(3), 5.0)), points)
    assert len(q.components) == component_count
    if component_count == 2:
        centres = sorted(component.get_centre()[1] for component in q.components)
        np.testing.assert_allclose(centres, [0, offset], atol=0.5)


def replace_search(monkeypatch, component):
    result = Mixture.from_component(component), check_at_most("unexplored_modes", 0, 0), 1
    monkeypatch.setattr("vbrefine.modes.search.ModeSearch.run", lambda *_: result)


def test_modes_that_only_chains_found_get_their_mass(monkeypatch):
    replace_search(monkeypatch, make_gaussian_component(np.zeros(2), 5.0))
    monkeypatch.setattr("vbrefine.inference.policy.POLICY", PolicyConfig(0.99, 0.99, 0))
    case = exact.build_two_modes_case()
    exact.assert_trusted_and_matches_reference(exact.refine_quietly(case.model), case)


@pytest.mark.parametrize(("log_weight", "verdict"), [(-12.0, "untrusted"), (12.0, "trusted")])
def test_chains_that_left_heavier_region_fail(monkeypatch, log_weight, verdict):
    def compute_terms(values):
        return -(values["x"] ** 2) / 2, log_weight - (values["x"] - 40) ** 2 / 2

    def compute_gradient(values):
        main, distant = compute_terms(values)
        return {"x": 40 * np.exp(distant - np.logaddexp(main, distant)) - values["x"]}

    model = vb.LogDensity(
        lambda values: np.logaddexp(*compute_terms(values)),
        {"x": 0.0},
        gradient=compute_gradient,
        vectorized=True,
    )
    replace_search(monkeypatch, make_gaussian_component(np.zeros(1), 1.0))
    for module in ("mcmc", "nuts"):
        monkeypatch.setattr(
            f"vbrefine.refiners.{module}.sample_chain_starts",
            lambda run, q, count, rng: rng.normal(40, 1, (count, 1)),
        )
    tree = exact.refine_quietly(model, method="hmc")
    assert float(tree.posterior["x"].min()) > 30
    assert tree.attrs["verdict"] == verdict


@pytest.mark.parametrize(("outlier_count", "is_passed"), [(0, True), (2, True), (20, False)])
def test_coverage_fails_if_earlier_chains_reached_further(outlier_count, is_passed):
    rng, model = (
        np.random.default_rng(0),
        vb.LogDensity(lambda values: -np.sum(values["x"] ** 2) / 2, {"x": np.zeros(3)}),
    )
    earlier = rng.normal(size=(8, 100, 3))
    earlier[0, 100 - outlier_count :, 1] = -9
    stage = Stage("hmc", Mixture.from_component(make_gaussian_component(np.zeros(3), 1.0)), earlier)
    run = SimpleNamespace(evaluator=DensityEvaluator(model))
    check = check_coverage(run, stage, rng.normal(size=(8, 300, 3)), rng)
    assert check.passed == is_passed
    assert is_passed or check.variable == "x[1]"
