"""A proof of concavity agrees with second differences of PyMC's own density."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import exact
from vbrefine_pymc.target import PyMCTarget

DESIGN = np.random.default_rng(0).normal(size=(30, 3))
OUTCOMES = np.random.default_rng(1).integers(2, size=30)
CONCAVE = {
    "logistic": lambda eta: pm.Bernoulli("y", logit_p=eta, observed=OUTCOMES),
    "binomial": lambda eta: pm.Binomial("y", 3, pm.math.sigmoid(eta), observed=OUTCOMES),
    "poisson": lambda eta: pm.Poisson("y", pt.exp(eta + 1), observed=OUTCOMES),
    "normal": lambda eta: pm.Normal("y", eta, 2, observed=OUTCOMES),
    "laplace": lambda eta: pm.Laplace("y", eta, 2, observed=OUTCOMES),
}
NOT_CONCAVE = {
    "student": lambda eta: pm.StudentT("y", nu=2, mu=eta, sigma=0.1, observed=OUTCOMES),
    "square": lambda eta: pm.Normal("y", eta**2, 0.1, observed=9 * OUTCOMES),
    "mixed weights": lambda eta: pm.Potential("y", (9 - 10 * OUTCOMES) * pt.softplus(5 * eta)),
    "subtracted": lambda eta: pm.Potential("y", 1 - (2 - pt.exp(eta))),
    "step": lambda eta: pm.Potential("y", pt.where(eta > 0, 0.0, -5.0)),
    "product": lambda eta: pm.Potential("y", 9 * eta[0] * eta[1]),
}


@pytest.mark.parametrize("name", CONCAVE | NOT_CONCAVE)
def test_proof_agrees_with_second_differences(name):
    with pm.Model() as model:
        (CONCAVE | NOT_CONCAVE)[name](DESIGN @ pm.Normal("slope", shape=3))
    target, (starts, ends) = PyMCTarget(model), np.random.default_rng(2).normal(size=(2, 500, 3))
    excesses = target.density((starts + ends) / 2) - (target.density(starts) + target.density(ends)) / 2
    assert target.is_log_concave() == (excesses.min() > -1e-9) == (name in CONCAVE)


@pytest.mark.parametrize(("name", "is_searched"), [("normal", False), ("student", True)])
def test_expensive_concave_model_needs_no_search(monkeypatch, name, is_searched):
    monkeypatch.setattr("vbrefine.fitting.stage.is_expensive", lambda target: True)
    with pm.Model() as model:
        (CONCAVE | NOT_CONCAVE)[name](DESIGN @ pm.Normal("slope", shape=3))
    assert (exact.refine_quietly(model)["stages/fit"].attrs["starts"] > 1) == is_searched
