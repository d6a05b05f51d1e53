"""The policy selects the expected refiner after each failure, and logs each decision."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest

import exact
from vbrefine.diagnostics.checks import make_failed_check
from vbrefine.distributions.mixture import MAX_GLOBAL_PROPOSAL_DIMENSION, Mixture, MixtureComponent
from vbrefine.inference import policy
from vbrefine.refiners.hmc import HMC
from vbrefine.refiners.importance import Importance
from vbrefine.refiners.smc import SMC
from vbrefine.runtime.stage import Stage
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.quantile_map import QuantileMap
from vbrefine.transforms.transport import Transport

IMIS = "IncrementalMixtureImportance"
HIGH_DIMENSION = MAX_GLOBAL_PROPOSAL_DIMENSION + 1


def build_approximation(mode_count, is_tabulated=False):
    layers = [Gaussian.diagonal(np.zeros(1), 1.0)]
    if is_tabulated:
        layers.append(QuantileMap(np.zeros(1, int), *[np.zeros(0)] * 6))
    return Mixture(
        (MixtureComponent(1, Transport(tuple(layers))),) * mode_count, np.full(mode_count, 1 / mode_count)
    )


class StubRunner:
    """Records each refiner instead of running it. Its stage fails `failed_check` unless it is `passing`."""

    def __init__(
        self,
        dimension=10,
        mode_count=1,
        has_gradient=True,
        discrete_size=0,
        is_family_fixed=False,
        passing=None,
        failed_check="ess",
        mode_count_after=None,
        is_tabulated=False,
    ):
        layout = SimpleNamespace(size=dimension, discrete_size=discrete_size)
        self.evaluator = SimpleNamespace(has_gradient=has_gradient, layout=layout)
        self.config = SimpleNamespace(is_family_fixed=is_family_fixed, shape=None, target_accept=None)
        self.q = build_approximation(mode_count, is_tabulated)
        self.passing, self.failed_check, self.is_tabulated = passing, failed_check, is_tabulated
        self.mode_count_after = mode_count_after or {}
        self.names, self.refiners, self.inputs, self.stages = [], [], [], []

    def run_stage(self, kind, compute, evaluation_count):
        if kind == "resample":
            self.names.append(kind)
            return None
        refiner, q = compute.args
        name = type(refiner).__name__.removeprefix("Provisional")
        checks = () if name == self.passing else (make_failed_check(self.failed_check),)
        approximation = build_approximation(
            self.mode_count_after.get(name, len(q.components)), self.is_tabulated
        )
        self.names.append(name)
        self.refiners.append(refiner)
        self.inputs.append(q)
        self.stages.append(Stage(kind, approximation, np.zeros((1, 1, 1)), checks))
        return self.stages[-1]


def run_policy(method=None, failed_fit_checks=(), **options):
    runner = StubRunner(**options)
    policy.run_refiners(runner, runner.q, [make_failed_check(name) for name in failed_fit_checks], method)
    return runner


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["HMC", "NUTS"]),
        ({"dimension": 4}, [IMIS, "HMC", "NUTS"]),
        ({"dimension": 5}, ["HMC", "NUTS"]),
        ({"dimension": 4, "is_family_fixed": True}, ["HMC", "NUTS"]),
        ({"dimension": 4, "mode_count": 2}, ["SMC", "HMC", "NUTS"]),
        ({"dimension": 4, "mode_count_after": {IMIS: 2}}, [IMIS, "SMC", "HMC", "NUTS"]),
        ({"dimension": HIGH_DIMENSION - 1, "mode_count": 2}, ["SMC", "HMC", "NUTS"]),
        ({"dimension": HIGH_DIMENSION, "mode_count": 2}, ["HMC", "SMC"]),
        ({"failed_check": "rival_mode"}, ["HMC", "SMC", "Metropolis", "NUTS"]),
        ({"failed_check": "rival_mode", "dimension": HIGH_DIMENSION}, ["HMC", "SMC", "NUTS"]),
        ({"is_tabulated": True}, ["HMC"]),
        ({"failed_check": "gradient_cost", "is_tabulated": True}, ["HMC", "NUTS", "HMC"]),
        ({"failed_check": "trajectory", "dimension": HIGH_DIMENSION, "mode_count": 2}, ["HMC"]),
        ({"has_gradient": False, "dimension": 2}, ["SMC", "Metropolis"]),
        ({"has_gradient": False, "mode_count": 2}, ["SMC", "Metropolis"]),
        ({"discrete_size": 1, "dimension": 2}, ["HMC", "Metropolis"]),
        ({"discrete_size": 1, "mode_count": 2}, ["HMC", "SMC", "Metropolis"]),
    ],
    ids=str,
)
def test_refiners_that_follow_failed_importance_sampling(options, expected):
    assert run_policy(**options).names == ["Importance", *expected]


@pytest.mark.parametrize(
    ("passing", "expected"),
    [
        ("Importance", ["Importance", "resample"]),
        (IMIS, ["Importance", IMIS, "resample"]),
        ("HMC", ["Importance", IMIS, "HMC"]),
    ],
)
def test_policy_stops_at_first_stage_that_passes(passing, expected):
    assert run_policy(dimension=2, passing=passing).names == expected


@pytest.mark.parametrize(
    ("method", "expected"),
    [(SMC(), ["SMC"]), (HMC(), ["HMC", "NUTS"]), (Importance(), ["Importance", "resample"])],
)
def test_named_method_has_no_fallback_except_nuts(method, expected):
    runner = run_policy(method)
    assert runner.names == expected
    assert runner.refiners[0] is method


@pytest.mark.parametrize(
    ("name", "expected"),
    [("improper", []), ("conditional", []), ("unexplored_modes", ["Importance", "BriefHMC"])],
)
def test_failed_fit_check_limits_sampling(name, expected):
    assert run_policy(failed_fit_checks=[name]).names == expected


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 0.4), ({"mode_count": 2}, 0.05), ({"has_gradient": False}, 0.05)]
)
def test_importance_sampling_is_abandoned_sooner_before_unimodal_hmc(options, expected):
    assert run_policy(**options).refiners[0].least_efficiency == expected


def test_adapted_approximation_is_passed_on_unless_from_multimodal_sampler():
    unimodal, multimodal = run_policy(), run_policy(mode_count=2)
    assert unimodal.inputs[2] is unimodal.stages[1].approximation
    assert multimodal.inputs[1] is multimodal.inputs[2] is multimodal.stages[0].approximation


def test_run_logs_each_decision_at_debug_level(caplog):
    model = exact.build_gaussian_density(np.zeros(6), 0.99 + 0.01 * np.eye(6))
    with caplog.at_level(logging.DEBUG, policy.__name__):
        tree = exact.refine_quietly(model, family="meanfield", target_ess=100)
    records = [record for record in caplog.records if record.name == policy.__name__]
    assert tree.attrs["stage"] == "hmc"
    assert {record.levelno for record in records} == {logging.DEBUG}
    expected_prefixes = [
        "Selecting refiners for dimension=6",
        "Selected importance: least_efficiency=0.4",
        "importance failed [Check(name=",
        "Keeping the approximation that importance adapted",
        "Selected hmc: there is one mode",
        "Stopping: hmc passed every check",
    ]
    for record, prefix in zip(records, expected_prefixes, strict=True):
        assert record.getMessage().startswith(prefix)
