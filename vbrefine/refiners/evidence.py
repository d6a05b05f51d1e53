"""The log marginal likelihood, from importance ratios or from the estimates of SMC populations."""

import logging

import numpy as np

from vbrefine.arrays import Array
from vbrefine.distributions.mixture import BlockApproximation, Mixture
from vbrefine.runtime.run import Run
from vbrefine.target.base import Target
from vbrefine.target.capabilities import compute_log_normalizer

logger = logging.getLogger(__name__)


def estimate_evidence(run: Run, q: Mixture, log_estimates: Array) -> dict[str, float]:
    """Average independent unbiased estimates of the normalising constant, given as `log_estimates`.

    Returns:
        The stage attributes "log_evidence" and "log_evidence_se", its delta-method standard error. Empty if
        a prior is flat, or if the density omits an unknown constant.
    """
    if reason := explain_missing_evidence(run.evaluator.target):
        logger.debug("no evidence estimate: %s", reason)
        return {}
    estimates = np.exp(log_estimates - log_estimates.max())
    log_mean = log_estimates.max() + np.log(estimates.mean())
    sampling_se = estimates.std(ddof=1) / estimates.mean() / np.sqrt(len(estimates))
    return convert_to_evidence(run.evaluator.target, q, log_mean, sampling_se)


def explain_missing_evidence(target: Target) -> str:
    """Return a clause that says why the evidence of `target` is undefined or unknown, or else ""."""
    if flat_names := [block.name for block in target.layout.blocks if block.prior == "flat"]:
        return f"the prior of {flat_names[0]!r} is flat"
    if compute_log_normalizer(target) is None:
        return "its density omits a normalising constant that has no known value"
    return ""


def convert_to_evidence(target: Target, q: Mixture, log_mass: float, sampling_se: float) -> dict[str, float]:
    """Return "log_evidence" and "log_evidence_se", given the `log_mass` of the density relative to q."""
    log_normalizer = compute_log_normalizer(target)
    assert log_normalizer is not None
    # q covers only one of the equivalent labellings.
    log_permutation_count = 0.0 if q.label_symmetry is None else q.label_symmetry.log_permutation_count
    base = q.components[0].base_distribution
    log_density_se = base.log_density_se if isinstance(base, BlockApproximation) else 0.0
    return {
        "log_evidence": float(log_mass + log_permutation_count - log_normalizer),
        "log_evidence_se": float(np.hypot(sampling_se, log_density_se)),
    }
