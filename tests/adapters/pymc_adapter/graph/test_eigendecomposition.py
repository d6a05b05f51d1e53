import numpy as np
import pymc as pm
import pytest

from vbrefine_pymc.target import PyMCTarget


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize("is_stabilized", [True, False])
def test_gradient_of_low_rank_kernel_matches_differences(monkeypatch, is_stabilized):
    if not is_stabilized:
        monkeypatch.setattr(
            "vbrefine_pymc.graph.gradients.is_symmetric_eigendecomposition", lambda node: False
        )
    rng, grids = np.random.default_rng(0), [np.linspace(0, 3, size)[:, None] for size in (6, 20)]
    with pm.Model() as model:
        first = pm.gp.cov.Matern52(1, pm.LogNormal("length"))
        second = pm.LogNormal("amplitude") * pm.gp.cov.Cosine(1, pm.LogNormal("period"))  # of rank two
        pm.gp.MarginalKron(cov_funcs=[first, second]).marginal_likelihood(
            "y", grids, rng.normal(size=120), sigma=0.3
        )
    target, points = PyMCTarget(model, "numpy"), rng.normal(0, 0.3, (4, 3))
    expected = [
        (target.density(points + step) - target.density(points - step)) / 2e-5 for step in 1e-5 * np.eye(3)
    ]
    assert np.allclose(target.evaluate(points)[1].T, expected, rtol=1e-3, atol=1e-3) == is_stabilized
