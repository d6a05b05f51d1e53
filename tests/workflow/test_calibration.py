"""`run_calibration` accepts a correct sampler, and rejects a wrong one."""

from dataclasses import dataclass, replace

import arviz as az
import numpy as np
import pymc as pm
import pytest
from matplotlib import pyplot

import vbrefine as vb

OPTIONS = {"target_ess": 100, "cores": 1, "random_seed": 1}


@dataclass(frozen=True)
class OverconfidentImportance(vb.Importance):
    """Moves every draw two thirds of the way to the mean, after the checks have passed."""

    def refine(self, run, q):
        stage = super().refine(run, q)
        mean = stage.points.mean(axis=(0, 1))
        return replace(stage, points=mean + (stage.points - mean) / 3)


@dataclass(frozen=True)
class FailingImportance(vb.Importance):
    """Raises for about half of the data sets."""

    def refine(self, run, q):
        if run.create_rng().random() < 0.5:
            raise ArithmeticError("overflow in the sampler")
        return super().refine(run, q)


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        rates = pm.Gamma("rates", 8, 2, dims="group")
        pm.Poisson("y", rates, observed=np.ones((4, 2), int))
    return model


def test_correct_sampler_is_calibrated(model):
    result = vb.run_calibration(model, 40, **OPTIONS)
    assert result.attrs["verdict"] == "calibrated"
    assert result["prior_sbc"]["rates"].sel(group="b").shape == (1, 40)
    assert result["p_values"]["rates"].dims == ("group",)
    assert list(model.named_vars) == ["rates", "y"]
    az.plot_ecdf_pit(result, backend="matplotlib")
    pyplot.close("all")


def test_overconfident_sampler_is_rejected(model):
    with pytest.warns(vb.UntrustedPosteriorWarning, match="are not uniform"):
        result = vb.run_calibration(model, 40, method=OverconfidentImportance(), **OPTIONS)
    assert result.attrs["verdict"] == "miscalibrated"
    assert result["sample_stats"]["trusted"].mean() > 0.9


def test_failed_fits_make_calibration_inconclusive(model):
    with pytest.warns(vb.UntrustedPosteriorWarning, match="have no result.*overflow in the sampler"):
        result = vb.run_calibration(model, 12, method=FailingImportance(), **OPTIONS)
    assert result.attrs["verdict"] == "inconclusive"
    assert 0 < result["prior_sbc"].sizes["draw"] == result["prior"].sizes["draw"] < 12


@pytest.mark.parametrize(
    ("create_prior", "message"),
    [
        (lambda: pm.Flat("x"), "'x', whose prior is flat"),
        (lambda: pm.Potential("penalty", -(pm.Normal("x") ** 2)), "potential 'penalty'"),
        (
            lambda: pm.Normal("x", shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1]),
            r"x\[1\] is outside the range",
        ),
    ],
)
def test_model_that_cannot_be_simulated_is_rejected(create_prior, message):
    with pm.Model() as model:
        pm.Normal("y", create_prior(), observed=[0.0, 1.0])
    with pytest.raises(vb.ModelError, match=message):
        vb.run_calibration(model, **OPTIONS)
