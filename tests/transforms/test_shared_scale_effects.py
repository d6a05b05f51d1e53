"""`SharedScaleEffects` has the distribution that `CrossedEffects` gets by a factorisation at each point."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest

from hierarchies import GROUP, Y
from vbrefine.target.adapters import create_target
from vbrefine.transforms.crossed_effects import CrossedEffects
from vbrefine.transforms.hierarchy import find_global_indices, fit_hierarchical_layers
from vbrefine.transforms.shared_scale_effects import SharedScaleEffects

EFFECTS = {
    "centred": lambda: pm.Normal("a", 0, pm.HalfNormal("scale"), shape=6),
    "non_centred": lambda: pm.HalfNormal("scale") * pm.Normal("a", shape=6),
    "signed": lambda: pm.Flat("scale") * pm.Normal("a", 1, np.arange(1, 7)),
}
SCALES = {"centred": [-20, -3, 0, 8], "non_centred": [-800, -60, -3, 0, 8], "signed": [-2, -1e-9, 0, 3]}


def fit_layer(model, rng):
    target = create_target(model)
    points = 0.5 * rng.normal(size=(80, target.layout.size))
    gradients = target.evaluate(points)[1]
    (layer,), (site,) = fit_hierarchical_layers(target, points, gradients).layers, target.sites()
    return target, layer, CrossedEffects.fit(site, find_global_indices(target), points, gradients)


def compute_log_density(layer, points):
    inputs, log_jacobian = layer.inverse(points)
    return -np.sum(inputs**2, axis=1) / 2 - log_jacobian


@pytest.mark.parametrize("kind", EFFECTS)
def test_density_equals_that_of_crossed_effects_at_any_scale(kind):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        mean = pm.Normal("mu", 1, 10) + pm.Normal("slope", 0, 1e-4) * 1e4 * Y[::-1] + EFFECTS[kind]()[GROUP]
        pm.Normal("y", mean, 1, observed=Y)
    target, layer, crossed = fit_layer(model, rng)
    assert isinstance(layer, SharedScaleEffects)
    inputs = rng.normal(size=(len(SCALES[kind]), target.layout.size))
    inputs[:, target.layout.slices["scale"]] = np.array(SCALES[kind])[:, None]
    points, log_jacobian, pullback = layer.forward(inputs)

    expected = compute_log_density(crossed, points)
    np.testing.assert_allclose(-np.sum(inputs**2, axis=1) / 2 - log_jacobian, expected, atol=1e-5)
    np.testing.assert_allclose(layer.inverse(points)[0], inputs, atol=1e-5)
    assert np.isfinite(pullback(np.ones_like(points))).all()
    control = replace(layer, precision=2 * layer.precision)
    assert np.abs(compute_log_density(control, points) - expected).max() > 0.1


def test_two_scales_keep_the_factorisation():
    with pm.Model() as model:
        other = pm.Normal("b", 0, pm.HalfNormal("other"), shape=4)
        pm.Normal("y", EFFECTS["centred"]()[GROUP] + other.repeat(6), 1, observed=Y)
    _, layer, _ = fit_layer(model, np.random.default_rng(0))
    assert type(layer) is CrossedEffects
