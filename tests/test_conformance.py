"""Every family with every method, on exactly known posteriors: each result is correct or untrusted."""

from itertools import product

import numpy as np
import pytest

import exact
import vbrefine as vb
from vbrefine.inference.options import FAMILIES, METHODS

TARGET_ESS = 400
CASES = {
    "regression": exact.build_regression_case,
    "rates": exact.build_rates_case,
    "schools": exact.build_schools_case,
    "two_modes": exact.build_two_modes_case,
}
ALL_METHODS = ["auto", *METHODS]
GENERAL_FAMILIES = ["auto", "meanfield", "fullrank", "lowrank", "structured"]
# These need a particular model structure, or compile slowly, so they run only on the listed cases.
SPECIALIZED_FAMILIES = {
    "conjugate": ["regression", "rates"],
    "flow": ["rates"],
    "amortized": ["rates"],
    "latentgaussian": ["schools"],
}

MUST_BE_TRUSTED = {
    *product(["regression"], [*GENERAL_FAMILIES, "conjugate"], ALL_METHODS),
    *product(
        ["rates"],
        [*GENERAL_FAMILIES, "conjugate", "flow", "amortized"],
        ["auto", "hmc", "smc", "emcee", "metropolis"],
    ),
    *product(["rates"], ["auto", "conjugate"], ["importance"]),
    *product(["schools"], GENERAL_FAMILIES, ["auto", "hmc", "smc", "emcee", "metropolis"]),
    *product(["schools"], ["latentgaussian"], ["auto", "hmc"]),
    *product(["two_modes"], GENERAL_FAMILIES, ["auto", "importance", "smc", "metropolis"]),
} - {("regression", "meanfield", "importance")}
# Chains that stay in one mode cannot estimate the mass of the other.
MUST_BE_UNTRUSTED = set(product(["two_modes"], GENERAL_FAMILIES, ["emcee"]))

COMBINATIONS = [*product(CASES, GENERAL_FAMILIES, ALL_METHODS)]
COMBINATIONS += [
    (case, family, method)
    for family, cases in SPECIALIZED_FAMILIES.items()
    for case in cases
    for method in ALL_METHODS
]


def test_every_family_is_covered():
    assert {family for _, family, _ in COMBINATIONS} == {"auto", *FAMILIES}


@pytest.mark.parametrize(("name", "family", "method"), COMBINATIONS)
def test_result_is_correct_or_untrusted(name, family, method):
    case = CASES[name]()
    tree = exact.refine_quietly(case.model, family=family, method=method, target_ess=TARGET_ESS)
    is_trusted = tree.attrs["verdict"] == "trusted"
    if is_trusted:
        exact.assert_matches_reference(tree, case, TARGET_ESS)
    else:
        exact.assert_evidence_matches_reference(tree, case)
    assert is_trusted or (name, family, method) not in MUST_BE_TRUSTED, tree.attrs["reason"]
    assert not is_trusted or (name, family, method) not in MUST_BE_UNTRUSTED
    if family != "auto":
        assert tree["stages/fit"].attrs["family"] == family
    if method != "auto":
        assert set(vb.summary(tree).index) <= {"fit", method, f"{method}_1", "resample"}


def test_oracle_rejects_correct_marginals_without_correlations():
    case = exact.build_regression_case()
    posterior = exact.refine_quietly(case.model)["posterior"].to_dataset().copy(deep=True)
    assert exact.compute_max_z_score(posterior, case.reference, TARGET_ESS) < exact.TOLERANCE
    flat = posterior["beta"].values.reshape(-1, 3)
    posterior["beta"].values = (
        np.random.default_rng(0).permuted(flat, axis=0).reshape(posterior["beta"].shape)
    )
    assert exact.compute_max_z_score(posterior, case.reference, TARGET_ESS) > exact.TOLERANCE


@pytest.mark.parametrize(
    ("method", "corrupt"),
    [
        ("importance", lambda attrs: attrs.pop("log_evidence")),
        ("importance", lambda attrs: attrs.update(log_evidence=attrs["log_evidence"] + 0.2)),
        ("importance", lambda attrs: attrs.update(verdict="untrusted")),
        ("hmc", lambda attrs: attrs.update(log_evidence=0.0)),
    ],
    ids=["missing", "incorrect", "untrusted", "from_mcmc"],
)
def test_oracle_rejects_invalid_evidence(method, corrupt):
    case = exact.build_regression_case()
    tree = exact.refine_quietly(case.model, method=method, target_ess=TARGET_ESS)
    exact.assert_matches_reference(tree, case, TARGET_ESS)
    corrupt(tree.attrs)
    with pytest.raises(AssertionError, match="evidence"):
        exact.assert_matches_reference(tree, case, TARGET_ESS)


def test_oracle_rejects_sampler_that_omits_jacobian(monkeypatch):
    from vbrefine_pymc.target import PyMCTarget

    density = PyMCTarget.density
    monkeypatch.setattr(
        PyMCTarget, "density", lambda self, points: density(self, points) - points.sum(axis=1)
    )
    tree = exact.refine_quietly(exact.build_rates_case().model, method="metropolis", target_ess=TARGET_ESS)
    assert (
        exact.compute_max_z_score(tree["posterior"], exact.build_rates_case().reference, TARGET_ESS)
        > exact.TOLERANCE
    )
