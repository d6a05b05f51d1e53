"""Every layer is invertible, and its log Jacobian and pullback agree with finite differences."""

import numpy as np
import pytest

from hierarchies import EFFECTS, build_hierarchical_model
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.families.structured import Structured
from vbrefine.optimize.trace import OptimizationTrace
from vbrefine.target.adapters import create_target
from vbrefine.transforms.cholesky_rows import CholeskyRows
from vbrefine.transforms.conditional_scale import ConditionalScale
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.log_ratios import LogRatios
from vbrefine.transforms.monotone_spline import MonotoneSpline
from vbrefine.transforms.sinh_arcsinh import SinhArcsinh
from vbrefine.transforms.transport import Transport

STEP = 1e-5


def assert_layer_is_consistent(layer, dimension, rng):
    point, output_gradient = 0.5 * rng.normal(size=(2, 1, dimension))
    output, log_jacobian, pullback = layer.forward(point)
    recovered_point, recovered_log_jacobian = layer.inverse(output)
    np.testing.assert_allclose(recovered_point, point, atol=1e-7)
    np.testing.assert_allclose(recovered_log_jacobian, log_jacobian, atol=1e-7)

    upper_output, upper_log_jacobian, _ = layer.forward(point + STEP * np.eye(dimension))
    lower_output, lower_log_jacobian, _ = layer.forward(point - STEP * np.eye(dimension))
    jacobian = (upper_output - lower_output) / (2 * STEP)
    np.testing.assert_allclose(np.linalg.slogdet(jacobian)[1], log_jacobian, atol=1e-5)
    expected = jacobian @ output_gradient[0] + (upper_log_jacobian - lower_log_jacobian) / (2 * STEP)
    np.testing.assert_allclose(pullback(output_gradient)[0], expected, atol=1e-5)


@pytest.mark.parametrize("rank", range(5))
def test_sinh_arcsinh_conditional_scale_and_gaussian_are_consistent(rank):
    rng = np.random.default_rng(rank)
    sinh_arcsinh = SinhArcsinh(
        axes=np.array([0, 3]),
        offset=rng.normal(size=2),
        slope=rng.uniform(0.5, 2, 2),
        skew=rng.uniform(-1, 1, 2),
        tail=rng.uniform(0.5, 1, 2),
    )
    conditional_scale = ConditionalScale(3, *rng.normal(0, 0.4, (2, 6)) * (np.arange(6) != 3))
    directions = np.linalg.qr(rng.normal(size=(6, rank)))[0].T
    gaussian = Gaussian(
        rng.normal(size=6), rng.lognormal(size=6), directions, rng.lognormal(0.3, 0.3, rank) + 0.2
    )
    assert_layer_is_consistent(Transport((sinh_arcsinh, conditional_scale, gaussian)), 6, rng)


def test_cholesky_rows_is_consistent():
    assert_layer_is_consistent(CholeskyRows.from_packed_indices(np.arange(1, 7)), 8, np.random.default_rng(0))


@pytest.mark.parametrize("kind", EFFECTS)
def test_fitted_hierarchical_layers_are_consistent(kind):
    target, rng = create_target(build_hierarchical_model(kind)), np.random.default_rng(0)
    assert "a" in " & ".join(site.name for site in target.sites()).split(" & ")
    with np.errstate(all="ignore"):
        result = Structured().fit(
            DensityEvaluator(target), target.initial_point({}), rng, OptimizationTrace()
        )
    component = result.value
    assert len(component.transport.layers) > 1
    assert_layer_is_consistent(component.transport, component.size, rng)


@pytest.mark.parametrize("bound", [0.2, 3.0])  # with the smaller, most inputs are in the linear tails
def test_monotone_spline_is_consistent(bound):
    rng = np.random.default_rng(0)
    weights = np.exp(rng.normal(0, 0.4, (3, 21)).cumsum(axis=1))
    assert_layer_is_consistent(
        MonotoneSpline(np.array([4, 0, 2]), bound, weights, rng.normal(size=3)), 5, rng
    )


def test_log_ratios_are_consistent():
    layer = LogRatios(np.arange(1, 7).reshape(3, 2), np.array([0, 1, 2]))
    assert_layer_is_consistent(layer, 8, np.random.default_rng(0))
