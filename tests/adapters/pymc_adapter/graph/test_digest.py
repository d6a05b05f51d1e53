"""The graph cache and the model digest follow every edit to a model."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.xtensor import as_xtensor
from scipy import stats

from vbrefine_pymc.target import PyMCTarget


def build_model(upper=2.0, offset=1.0, data=(1.0, 2.0), has_potential=False, reduce=pm.math.max):
    with pm.Model() as model:
        mean = pm.Uniform("mean", 0, upper)
        pm.Normal("y", mean * pm.Data("x", np.array(data)), observed=[0.0, 1.0])
        pm.Deterministic("prediction", reduce(mean + offset * np.arange(500)))
        if has_potential:
            pm.Potential("constraint", pm.math.switch(mean < 1.999, 0, -np.inf))
    return model


@pytest.mark.parametrize(
    "edit",
    [{"upper": 3.0}, {"offset": 2.0}, {"data": (1.0, 3.0)}, {"has_potential": True}, {"reduce": pm.math.min}],
)
def test_digest_changes_with_model(edit):
    digest = PyMCTarget(build_model()).compute_digest()
    assert PyMCTarget(build_model()).compute_digest() == digest
    assert PyMCTarget(build_model(**edit)).compute_digest() != digest


def reduce_by_dim(x, name, dim):
    return getattr(as_xtensor(x[:4].reshape((2, 2)), dims=("row", "column")), name)(dim).values


def run_recurrence(x, lag):
    initial = {"initial": x[:3], "taps": [-3, -lag]}
    return pytensor.scan(pt.add, outputs_info=[initial], n_steps=5, return_updates=False)


@pytest.mark.parametrize(
    ("function", "arguments", "edited"),
    [
        (reduce_by_dim, ("sum", "row"), ("max", "row")),
        (reduce_by_dim, ("sum", "row"), ("sum", "column")),
        (run_recurrence, (1,), (2,)),
    ],
)
def test_digest_changes_with_op_that_has_no_props(function, arguments, edited):
    def compute_digest(arguments):
        return PyMCTarget(build_model(reduce=lambda x: function(x, *arguments))).compute_digest()

    assert compute_digest(arguments) == compute_digest(arguments) != compute_digest(edited)


@pytest.mark.parametrize("is_closure", [False, True])
def test_density_follows_array_changed_in_place(is_closure):
    x, y = np.array([1.0, 2.0, 3.0]), np.array([0.5, 1.0, 2.0])
    with pm.Model() as model:
        slope = pm.Flat("slope")
        if is_closure:
            pm.CustomDist(
                "y",
                slope,
                logp=lambda value, slope: pm.logp(pm.Normal.dist(slope * (x + 0)), value),
                observed=y,
            )
        else:
            pm.Normal("y", slope * x, 1.0, observed=y)
    before = PyMCTarget(model).evaluate(np.ones((1, 1)))[0]
    x *= 2
    expected = model.compile_logp(mode="FAST_COMPILE")({"slope": 1.0})
    np.testing.assert_allclose(before, stats.norm.logpdf(y, x / 2).sum())
    np.testing.assert_allclose(PyMCTarget(model).evaluate(np.ones((1, 1)))[0], expected)
    assert not is_closure or abs(expected - before) > 1


def test_model_with_python_op_has_no_digest():
    with pm.Model() as model:
        pm.Potential("term", pytensor.wrap_py([pt.dscalar], [pt.dscalar])(np.negative)(pm.Normal("x")))
    assert PyMCTarget(model).compute_digest() is None


def test_model_with_ode_has_no_digest():
    """The right-hand side is a Python function, so an edit to it would not change a digest."""
    solve = pm.ode.DifferentialEquation(lambda y, t, p: -p[0] * y, [1.0], n_states=1, n_theta=1)
    model = build_model(reduce=lambda x: solve(y0=[1.0], theta=[x[0]]))
    assert PyMCTarget(model).compute_digest() is None
