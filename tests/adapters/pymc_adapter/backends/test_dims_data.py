"""A model written as pymc-marketing's are: `pymc.dims.Data`, and a convolution for each channel."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest

from vbrefine_pymc.target import PyMCTarget


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_convolution_of_dims_data_matches_numpy_after_data_change(backend):
    rng = np.random.default_rng(0)
    with pm.Model(coords={"channel": range(2), "date": range(9)}) as model:
        spend = pmd.Data("spend", np.ones((2, 9)), dims=("channel", "date"))
        adstock = pt.signal.convolve1d(spend.values, pm.Flat("kernel", shape=(2, 3)), mode="valid")
        pm.Potential("fit", -(adstock**2).sum() / 2)
    target, kernels = PyMCTarget(model, backend), rng.normal(size=(5, 2, 3))
    for data in rng.normal(size=(2, 2, 9)):
        with target.with_data({"spend": data}) as bound:
            log_densities, gradients = bound.evaluate(kernels.reshape(5, -1))
        windows = np.lib.stride_tricks.sliding_window_view(data, 3, axis=1)[..., ::-1]
        expected = np.einsum("cdk,pck->pcd", windows, kernels)
        np.testing.assert_allclose(log_densities, -np.sum(expected**2, axis=(1, 2)) / 2)
        np.testing.assert_allclose(gradients, -np.einsum("cdk,pcd->pck", windows, expected).reshape(5, -1))
