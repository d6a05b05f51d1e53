"""The failed checks of an untrusted result, with the variables involved and the recommended actions."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from vbrefine.diagnostics.checks import FAILURE_MESSAGES, Check, check_at_most, make_failed_check
from vbrefine.reporting.advice import UsedOptions, get_advice
from vbrefine.reporting.attribution import find_correlated_variables
from vbrefine.reporting.identifiability import find_unidentified_variables
from vbrefine.reporting.stages import has_statistic
from vbrefine.results.datasets import read_checks
from vbrefine.results.stages import are_stages_removed, find_latest_fit, find_source_stage, get_ordered_stages
from vbrefine.runtime.stage import CHAINLESS_KINDS
from vbrefine.storage.root_attrs import read_root_attrs

# For each check that names no variable: the sample statistic to correlate with, and the `Finding.prefix`.
ATTRIBUTION_STATISTICS = {
    "pareto_k": ("log_weight", "The weights depend most on"),
    "efficiency": ("log_weight", "The weights depend most on"),
    "divergences": ("diverging", "Divergences are most associated with"),
    "energy": ("energy", "The energy is most correlated with"),
}
DISAGREEMENT_CHECKS = ("rival_mode", "rhat", "ess")
# The problem for each cause that `find_unidentified_variables` reports.
IDENTIFIABILITY_PROBLEMS = {
    "sign": "The chains differ mainly in signs, which the data do not identify.",
    "permutation": "The chains differ mainly in the order of interchangeable components (label switching).",
    "signed_permutation": "The chains differ mainly in the order and the signs of similar components.",
    "weak": "The chains are in different regions of equal density, so the posterior is weakly identified.",
}


@dataclass(frozen=True)
class Finding:
    """One failed check.

    Attributes:
        problem: A sentence that describes the failure.
        advice: The recommended action, with code between backticks.
        variables: The variables involved, if any are known.
        prefix: The text that introduces `variables`.
    """

    problem: str
    advice: str
    variables: tuple[str, ...] = ()
    prefix: str = "At fault:"

    def format_text(self) -> str:
        """Return the finding as plain text. The caller must escape it for its medium."""
        variables = f" {self.prefix} {', '.join(self.variables)}." if self.variables else ""
        return f"{self.problem}{variables} {self.advice.replace('`', '')}"


def collect_findings(tree: xr.DataTree) -> list[Finding]:
    """Return one finding per failed check of the fit and the source stage, that of `reason_code` first.

    Those of `explain_disagreement` follow.
    """
    attrs = read_root_attrs(tree)
    if attrs["verdict"] == "trusted":
        return []
    reason_code, used = attrs["reason_code"], UsedOptions.from_tree(tree)
    if are_stages_removed(tree):
        return [Finding(f"The {reason_code} check failed.", get_advice(reason_code, used))]
    stages = get_ordered_stages(tree)
    fit, stage = find_latest_fit(stages), find_source_stage(stages)
    checks = [*read_checks(fit.children["checks"]), *read_checks(stage.children["checks"])]
    if "pareto_k_threshold" in stage.attrs:  # an unrefined fit records Pareto k as an attribute, not a check
        checks.append(check_at_most("pareto_k", stage.attrs["pareto_k"], stage.attrs["pareto_k_threshold"]))
    failed_checks = {check.name: check for check in checks if not check.passed}
    failed_checks = {reason_code: make_failed_check(reason_code)} | failed_checks
    with np.errstate(all="ignore"):
        findings = [_build_finding(check, stage, used) for check in failed_checks.values()]
    return [*findings, *explain_disagreement(tree)]


def explain_disagreement(tree: xr.DataTree) -> list[Finding]:
    """Return a finding for each symmetry or lack of identification that kept the latest chains apart.

    They may be those of a stage before the last, since the latest fit.
    """
    stages = get_ordered_stages(tree)
    stage = next(filter(_has_chains, reversed(stages[find_latest_fit(stages).attrs["order"] :])), None)
    if stage is None:
        return []
    with np.errstate(all="ignore"):
        causes = find_unidentified_variables(stage)
    return [
        Finding(IDENTIFIABILITY_PROBLEMS[cause], get_advice(cause, UsedOptions()), names, "This affects")
        for cause, names in causes.items()
    ]


def format_warning(tree: xr.DataTree) -> str:
    """Return the reason of an untrusted result and the advice. A known cause replaces the general advice."""
    attrs = read_root_attrs(tree)
    reason_code, explanations = attrs["reason_code"], explain_disagreement(tree)
    sentences = [attrs["reason"], *(finding.format_text() for finding in explanations)]
    if not explanations or reason_code not in DISAGREEMENT_CHECKS:
        sentences.append(get_advice(reason_code, UsedOptions.from_tree(tree)).replace("`", ""))
    return " ".join(sentences)


def _has_chains(stage: xr.DataTree) -> bool:
    return stage.attrs["kind"] not in CHAINLESS_KINDS and has_statistic(stage, "lp")


def _build_finding(check: Check, stage: xr.DataTree, used: UsedOptions) -> Finding:
    problem, advice = _format_problem(check), get_advice(check.name, used)
    if check.variable:
        return Finding(problem, advice, (check.variable,))
    if check.name in ATTRIBUTION_STATISTICS:
        statistic_name, prefix = ATTRIBUTION_STATISTICS[check.name]
        if has_statistic(stage, statistic_name):
            return Finding(problem, advice, find_correlated_variables(stage, statistic_name), prefix)
    return Finding(problem, advice)


def _format_problem(check: Check) -> str:
    clause = check.failure_message if check.name in FAILURE_MESSAGES else f"the {check.name} check failed"
    if clause.split()[0] in (check.variable, check.name):  # an identifier must not be capitalised
        return f"{clause}."
    return f"{clause[0].upper()}{clause[1:]}."
