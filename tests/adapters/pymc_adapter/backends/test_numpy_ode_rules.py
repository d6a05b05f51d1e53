import numpy as np
import pymc as pm
import pytest
from scipy.integrate import ODEintWarning

from vbrefine import ModelError
from vbrefine_pymc.target import PyMCTarget

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

TIMES = np.array([0.5, 1.0, 2.0])


def build_decay_target(settings):
    """The log density is the sum of the solution, which is start * exp(-settings["factor"] * rate * time)."""
    equation = pm.ode.DifferentialEquation(
        lambda state, _, rates: [-settings["factor"] * rates[0] * state[0]], TIMES, n_states=1, n_theta=1
    )
    with pm.Model() as model:
        pm.Potential("total", equation([pm.Flat("start")], [pm.Flat("rate")]).sum())
    return PyMCTarget(model, "numpy")


def test_ode_density_and_gradient_match_closed_form():
    points = np.array([[1.0, 0.3], [2.5, -0.4], [1.0, np.nan]])
    density, gradient = build_decay_target({"factor": 2.0}).evaluate(points)
    start, decay = points[:, 0], np.exp(-2 * points[:, 1:] * TIMES)
    np.testing.assert_allclose(density, start * decay.sum(axis=1), rtol=1e-6)
    np.testing.assert_allclose(gradient.T, [decay.sum(axis=1), -2 * start * (decay @ TIMES)], rtol=1e-6)


def test_failed_solve_gives_nan_without_warning(recwarn):
    density = build_decay_target({"factor": 2.0}).density(np.array([[1.0, -1e4], [1.0, 0.3]]))
    assert np.isnan(density).tolist() == [True, False]
    assert not [warning for warning in recwarn if warning.category is ODEintWarning]


def test_ode_rule_declines_closure_that_changed_after_tracing():
    settings = {"factor": 2.0}
    target = build_decay_target(settings)
    settings["factor"] = 3.0
    with pytest.raises(ModelError, match="differs from the one that PyMC traced"):
        target.evaluate(np.ones((1, 2)))
