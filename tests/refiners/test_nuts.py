from dataclasses import replace

import numpy as np
import pytest

import exact
import vbrefine as vb
from vbrefine.diagnostics.checks import make_failed_check
from vbrefine.refiners import limited_hmc, nuts
from vbrefine.refiners.nuts import NUTS, NUTS_CONFIG


@pytest.fixture
def failing_hmc(monkeypatch):
    """HMC fails, and NUTS follows it in q's coordinates."""
    monkeypatch.setattr(vb.HMC, "compute_kernel_checks", lambda self, state: (make_failed_check("energy"),))
    monkeypatch.setattr(nuts, "prefers_compiled_nuts", lambda *_: False)


@pytest.fixture
def slow_hmc(monkeypatch):
    """HMC finds its cost too high at its first check, after importance sampling has failed."""
    monkeypatch.setattr("vbrefine.inference.policy.Importance.refine", fail_importance)
    monkeypatch.setattr(limited_hmc, "HANDOVER", limited_hmc.HandoverConfig(0, 1))
    monkeypatch.setattr(limited_hmc, "NUTS_CONFIG", NUTS_CONFIG._replace(min_transport_gain=np.inf))


def fail_importance(self, run, q):
    return nuts.Stage("fit", q, q.sample(32, run.create_rng()).reshape(8, 4, -1), (make_failed_check("ess"),))


def test_nuts_runs_after_hmc_fails(failing_hmc):
    tree = exact.refine_quietly(exact.build_rates_case().model, method="hmc")
    exact.assert_trusted_and_matches_reference(tree, exact.build_rates_case())
    assert tree["stages/hmc_1"].attrs["verdict"] == "untrusted"
    assert (tree["stages/hmc"].attrs["sampler"], tree["stages/hmc"].attrs["compiled"]) == ("nuts", 0)


def test_exhausted_budget_stops_nuts_without_output(failing_hmc, monkeypatch, capfd):
    monkeypatch.setattr(NUTS, "budget", replace(NUTS.budget, evaluations_per_draw=1))
    tree = exact.refine_quietly(exact.build_rates_case().model, method="hmc")
    assert tree.attrs["reason_code"] == "energy"
    assert tree["stages/hmc"].attrs["gradient_evaluations"] < 1100
    assert capfd.readouterr().err == ""


def test_slow_hmc_gives_way_to_compiled_nuts_that_resumes(slow_hmc, monkeypatch, tmp_path):
    case, options = exact.build_rates_case(), {"target_ess": 2000}
    monkeypatch.setattr(nuts, "NUTS_CONFIG", NUTS_CONFIG._replace(draws_per_ess=0, thinned_draws_per_ess=0.4))
    tree = exact.refine_quietly(case.model, cores=2, **options)
    exact.assert_trusted_and_matches_reference(tree, case)
    attrs = tree["stages/hmc"].attrs
    assert attrs["compiled"] == 1
    assert attrs["thinning"] > 1

    sample_compiled, calls = NUTS._sample_compiled, []

    def interrupt_second_round(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return sample_compiled(*arguments)

    monkeypatch.setattr(NUTS, "_sample_compiled", interrupt_second_round)
    options |= {"store": tmp_path / "run.nc", "cores": 1}
    assert exact.refine_quietly(case.model, **options).attrs["reason_code"] == "interrupted"
    assert exact.refine_quietly(case.model, **options).posterior.equals(tree.posterior)


def test_thinning_keeps_divergence_of_dropped_draw():
    draws = {"lp": np.arange(14).reshape(2, 7), "diverging": np.arange(14).reshape(2, 7) == 4}
    thinned = nuts._thin_draws(draws, 3)
    np.testing.assert_array_equal(thinned["lp"], [[0, 3, 6], [7, 10, 13]])
    np.testing.assert_array_equal(thinned["diverging"], [[False, False, True], [False] * 3])
