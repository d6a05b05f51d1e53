"""Fits on one ridge or funnel are one mode."""

import numpy as np
import pymc as pm
import pytest

import vbrefine as vb
from analytic_densities import AnalyticDensity
from vbrefine.modes.connectivity import are_connected


def build_arc(barrier):
    """A narrow parabolic ridge, with a dip of `barrier` nats at its vertex."""

    def evaluate(points):
        x, y = points.T
        residual, dip = (y - x**2) / 0.3, barrier * np.exp(-4 * x**2)
        gradient = np.c_[2 * x * residual / 0.3 + 8 * x * dip, -residual / 0.3]
        return -(residual**2) / 2 - dip, gradient

    return AnalyticDensity(lambda points: evaluate(points)[0], lambda points: evaluate(points)[1])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("barrier", "expected"), [(0, True), (0.3, True), (4, False), (40, False)])
def test_path_is_found_only_without_barrier(barrier, expected, seed):
    x = np.random.default_rng(seed).uniform(1.5, 3, 2) * [-1, 1]
    assert are_connected(build_arc(barrier), *np.c_[x, x**2]) == expected


@pytest.mark.parametrize(("barrier", "mode_count"), [(0, 1), (20, 2)])
def test_curved_ridge_is_reported_as_one_mode(barrier, mode_count):
    with pm.Model() as model:
        x = pm.Normal("x", 0.1, 2)
        pm.Potential("ridge", -(((pm.Normal("y", 0, 10) - x**2) / 0.1) ** 2) / 2)
        pm.Potential("dip", -barrier * pm.math.exp(-4 * x**2))
    tree = vb.fit(model, "fullrank", initvals=[{"x": -2, "y": 4}, {"x": 2, "y": 4}], random_seed=1)
    assert tree["stages/fit"].attrs["modes"] == mode_count
