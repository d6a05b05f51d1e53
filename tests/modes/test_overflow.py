"""A region where the log density overflows must not displace a mode, and a heavier mode must."""

import numpy as np
import pytest

import exact
import vbrefine as vb


def build_model(compute_excess, boundary, value_beyond_boundary):
    """A standard normal in x and y, plus `compute_excess(y)` nats while y is below `boundary`."""

    def compute_log_density(values):
        x, y = values["x"], values["y"]
        return np.where(y < boundary, compute_excess(y) - (x**2 + y**2) / 2, value_beyond_boundary)

    def compute_gradient(values):
        x, y = values["x"], values["y"]
        return {"x": -x, "y": (compute_excess(y + 1e-6) - compute_excess(y - 1e-6)) / 2e-6 - y}

    initial = {"x": 0.0, "y": 0.0}
    return vb.LogDensity(compute_log_density, initial, gradient=compute_gradient, vectorized=True)


def compute_ramp(y):
    return 1000 * np.maximum(y - 50, 0)


def compute_heavier_mode(y):
    """Adds a mode of e^200 times the mass, with mean 9 and sd 0.2."""
    return np.logaddexp(0, 200 + y**2 / 2 - ((y - 9) / 0.2) ** 2 / 2 - np.log(0.2))


def build_case(model, y_mean, y_sd, log_evidence=np.nan):
    x, y = np.random.default_rng(0).normal(size=(2, 100_000))
    return exact.Case(model, {"x": x, "y": y_mean + y_sd * y}, log_evidence)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("is_search_disabled", [False, True])
def test_overflow_is_untrusted_with_draws_of_regular_mode(is_search_disabled, seed, monkeypatch):
    if is_search_disabled:  # the scan for omitted mass must find the overflow
        monkeypatch.setattr("vbrefine.modes.search.ModeSearch._select_candidates", lambda self, points: [])
    case = build_case(build_model(compute_ramp, 400, np.inf), 0, 1)
    with pytest.warns(vb.UntrustedPosteriorWarning, match="along y"):
        tree = vb.refine(case.model, random_seed=seed)
    assert tree.attrs["reason_code"] == "overflow"
    assert exact.compute_max_z_score(tree["posterior"], case.reference) < exact.TOLERANCE


@pytest.mark.parametrize("value_beyond_boundary", [np.inf, np.nan, -np.inf])
def test_heavier_mode_displaces_first_mode(value_beyond_boundary):
    case = build_case(
        build_model(compute_heavier_mode, 12, value_beyond_boundary), 9, 0.2, 200 + np.log(2 * np.pi)
    )
    exact.assert_trusted_and_matches_reference(exact.refine_quietly(case.model), case)


@pytest.mark.parametrize("value_beyond_boundary", [np.nan, -np.inf])
def test_heavier_mode_at_boundary_of_support_displaces_first_mode(value_beyond_boundary):
    tree = exact.refine_quietly(build_model(compute_ramp, 400, value_beyond_boundary))
    assert tree.attrs["verdict"] == "trusted"
    assert tree["posterior"]["y"].median() > 399
