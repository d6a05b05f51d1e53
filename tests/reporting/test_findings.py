import re

import numpy as np
import pytest

import vbrefine as vb
from vbrefine.diagnostics.checks import FAILURE_MESSAGES, check_at_most, make_failed_check
from vbrefine.errors import DeadlineExceededError
from vbrefine.reporting.advice import DEFAULT_ADVICE, UsedOptions, get_advice
from vbrefine.reporting.findings import collect_findings, format_warning
from vbrefine.results.datasets import build_checks_group
from vbrefine.results.stages import build_verdict


def replace_hmc_checks(tree, *checks):
    tree["stages/hmc/checks"] = build_checks_group(checks).to_dataset()
    tree.attrs |= build_verdict("hmc", checks)
    return tree


def test_trusted_result_has_no_findings(get_result):
    assert collect_findings(get_result("hmc")) == []


@pytest.mark.parametrize("code", FAILURE_MESSAGES)
def test_every_reason_code_has_advice_and_names_its_variable(get_result, code):
    (finding,) = collect_findings(replace_hmc_checks(get_result("hmc"), make_failed_check(code, "sigma")))
    assert finding.advice not in ("", DEFAULT_ADVICE)
    assert finding.variables == ("sigma",)


def test_advice_omits_options_that_were_used(get_result):
    named = UsedOptions.from_tree(get_result("hmc"))
    assert 'method="auto"' in get_advice("ess", named)
    assert 'family="auto"' in get_advice("ess", named)
    assert "auto" not in get_advice("ess", UsedOptions.from_tree(get_result("importance")))
    assert "smc" in get_advice("rival_mode", named)
    assert "smc" not in get_advice("rival_mode", UsedOptions.from_tree(get_result("smc")))


@pytest.mark.parametrize(
    ("centres", "log_density_offset", "expected"),
    [
        ([[2, 5], [-2, -5]], 0, "mainly in signs"),
        ([[2, 5], [5, 2]], 0, "label switching"),
        ([[2, 5], [-5, 2]], 0, "order and the signs"),
        ([[2, 5], [9, 20]], 0, "weakly identified"),
        ([[2, 5], [9, 20]], 50, None),  # one region is improbable, so the chains have not converged
        ([[2, 5], [2, 5]], 0, None),
    ],
)
def test_disagreement_of_chains_is_explained(get_result, centres, log_density_offset, expected):
    tree = replace_hmc_checks(get_result("hmc"), check_at_most("rhat", 1.5, 1.01))
    beta, log_p = tree["stages/hmc/posterior/beta"].values, tree["stages/hmc/sample_stats/lp"].values
    beta[:] = np.resize(centres, (len(beta), 1, 2)) + np.random.default_rng(0).normal(0, 0.3, beta.shape)
    log_p[::2] += log_density_offset
    explanations = collect_findings(tree)[1:]
    assert [finding.variables for finding in explanations] == ([("beta",)] if expected else [])
    assert all(expected in finding.problem and expected in format_warning(tree) for finding in explanations)


@pytest.mark.parametrize("has_store", [False, True])
def test_timeout_names_slowest_variable(regression, monkeypatch, tmp_path, has_store):
    run_transitions, descriptions = vb.HMC.run_transitions, []

    def expire_during_sampling(self, run, state, *arguments):
        if "slowest" in descriptions[-1] and state.blocks:
            raise DeadlineExceededError
        return run_transitions(self, run, state, *arguments)

    monkeypatch.setattr(vb.HMC, "run_transitions", expire_during_sampling)
    monkeypatch.setattr(
        "rich.progress.Progress.update", lambda *_, description, **__: descriptions.append(description)
    )
    store = tmp_path / "run.nc" if has_store else None
    with pytest.warns(vb.UntrustedPosteriorWarning, match=r"max_time.*the ESS of (beta|sigma)") as records:
        vb.refine(regression, method="hmc", target_ess=5000, store=store, random_seed=1)
    assert ("Repeat the call" in str(records[0].message)) == has_store
    assert re.fullmatch(r"hmc: sampling, ESS [\d,]+ of 5,000, slowest (beta\[\d\]|sigma)", descriptions[-1])


def test_divergences_are_attributed_to_correlated_variable(get_result):
    tree = replace_hmc_checks(get_result("hmc"), check_at_most("divergences", 0.02, 0.001))
    sigma, diverging = tree["posterior/sigma"].values, tree["stages/hmc/sample_stats/diverging"].values
    diverging[:] = sigma < np.quantile(sigma, 0.02)
    assert collect_findings(tree)[0].variables == ("sigma",)
    diverging[:] = np.random.default_rng(0).random(sigma.shape) < 0.02
    assert collect_findings(tree)[0].variables == ()


def test_low_efficiency_is_attributed_to_poorly_approximated_variable(get_result):
    assert collect_findings(get_result("low_efficiency"))[0].variables[0] == "beta"
