"""`estimate_evidence`: bridge sampling between a result's posterior and its own approximation q."""

import logging
import warnings
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

import numpy as np
import xarray as xr

from vbrefine.arrays import Array, Rng, apply_in_chunks, compute_log_ratios
from vbrefine.distributions.mixture import GAUSSIAN_TAILS, Mixture
from vbrefine.errors import ModelError, UntrustedPosteriorWarning
from vbrefine.evaluation.evaluator import DensityEvaluator
from vbrefine.inference.environment import configure_environment
from vbrefine.inference.matching_target import create_matching_target
from vbrefine.refiners.evidence import convert_to_evidence, explain_missing_evidence
from vbrefine.results.stages import find_latest_fit_index, get_ordered_stages
from vbrefine.runtime.progress import Progress
from vbrefine.storage.objects import read_model_object
from vbrefine.storage.root_attrs import read_root_attrs
from vbrefine.target.base import Target
from vbrefine.target.capabilities import marginalize_discrete
from vbrefine.terminal import escape_controls
from vbrefine.validation import require_positive
from vbrefine.workflow.bridge import BridgeEstimate, estimate_relative_variance, solve_bridge
from vbrefine.workflow.flat_draws import matches_sampled_points, read_flat_draws

logger = logging.getLogger(__name__)

# These stages fit their approximation to the draws that they return, which would bias the bridge.
SELF_FITTED_KINDS = ("smc",)


class EvidenceConfig(NamedTuple):
    """The values are empirical."""

    min_draw_count: int = 4000  # from q, by default; they cost no gradient
    batch_size: int = 1024  # draws from q at a time, which bounds the memory
    min_overlap: float = 25.0  # effective draws; with fewer, the standard error is itself unreliable
    max_discrepancy: float = 4.0  # standard errors between the bridge and the truncated importance estimate
    min_discrepancy_se: float = 1e-3  # nats, so that rounding error cannot fail an exact q


EVIDENCE = EvidenceConfig()


def estimate_evidence(
    model: object,
    tree: xr.DataTree,
    *,
    draws: int | None = None,
    cores: int | None = None,
    random_seed: int | Rng | None = None,
    progressbar: bool = True,
) -> xr.Dataset:
    """Estimate the log marginal likelihood by bridge sampling, whichever method gave the posterior.

    Args:
        model: The model that `tree` was computed from.
        tree: A trusted result of `refine`.
        draws: The number of draws from q. By default as many as the posterior has, and at least 4,000.
        cores: The maximum number of threads.
        random_seed: The seed of the draws from q.
        progressbar: Whether to show progress on work that takes over a second.

    Returns:
        `log_evidence`, its standard error `log_evidence_se`, and the checked values `overlap` and
        `discrepancy`. The attributes `verdict` and `reason` say whether the estimate passed its checks.

    Raises:
        ModelError: `tree` is another model's, a prior is flat, or the density omits an unknown constant.
        ValueError: `tree` is not trusted.
    """
    require_positive(Integral, draws=draws)
    with configure_environment(cores, None), Progress(bool(progressbar)) as progress:
        full_target = create_matching_target(tree, model)
        if (attrs := read_root_attrs(tree))["verdict"] != "trusted":
            message = f"The evidence requires a trusted result. {attrs['reason']}"
            raise ValueError(escape_controls(message))
        if reason := explain_missing_evidence(full_target):
            raise ModelError(f"The model has no evidence: {reason}.")
        target, candidates = _read_approximations(tree, full_target)
        points = read_flat_draws(tree, full_target)
        points = points[:, np.concatenate([*map(full_target.layout.get_indices, target.layout.slices)])]
        draw_count = draws or max(len(points), EVIDENCE.min_draw_count)
        evaluator = DensityEvaluator(target).with_workload(len(points) + draw_count)

        progress.start_stage("evidence: evaluating the posterior draws")
        points = candidates[0].canonicalize_labels(points)
        (log_p,) = apply_in_chunks(lambda rows: [evaluator.density(rows)], points)
        if not matches_sampled_points(tree, log_p):
            raise ModelError(
                "The unconstrained draws cannot be recovered from the posterior: a variable is an angle, or "
                "was rounded to its bound, or the draws were edited. Use method='smc', whose result has "
                "attrs['log_evidence']."
            )
        # The candidate nearest to the posterior in KL divergence.
        q, log_q = max(((q, q.log_density(points)) for q in candidates), key=lambda pair: pair[1].mean())
        posterior_ratios = (log_p - log_q).reshape(tree["posterior"].sizes["chain"], -1)
        q_ratios = _sample_log_ratios(q, evaluator, draw_count, np.random.default_rng(random_seed), progress)
        estimate = solve_bridge(posterior_ratios, q_ratios)
        discrepancy = _compute_discrepancy(estimate, posterior_ratios, q_ratios)
        values = convert_to_evidence(target, q, estimate.log_ratio, estimate.standard_error)

    verdict = _build_verdict(estimate.overlap, discrepancy)
    logger.debug("Bridge sampling gave %r. %s", values, verdict["reason"])
    if verdict["verdict"] != "trusted":
        warnings.warn(verdict["reason"], UntrustedPosteriorWarning, stacklevel=2)
    return xr.Dataset(values | {"overlap": estimate.overlap, "discrepancy": discrepancy}, attrs=verdict)


def _read_approximations(tree: xr.DataTree, full_target: Target) -> tuple[Target, list[Mixture]]:
    """Return the target that was sampled, and each q since the latest fit, with and without heavy tails."""
    stages = [stage for stage in get_ordered_stages(tree) if "approximation" in stage.children]
    stages = stages[find_latest_fit_index(stages) :]
    if stages[-1].attrs["kind"] in SELF_FITTED_KINDS:
        stages.pop()
    target = full_target
    if stages[0]["parameters"].sizes["flat"] != full_target.layout.size:
        target = marginalize_discrete(full_target) or full_target
    approximations = [read_model_object(stage.children["approximation"], target) for stage in stages]
    symmetry = approximations[-1].label_symmetry
    return target, [
        replace(q, tails=tails, label_symmetry=symmetry)
        for q in approximations
        for tails in dict.fromkeys([GAUSSIAN_TAILS, q.tails])
    ]


def _sample_log_ratios(
    q: Mixture, evaluator: DensityEvaluator, draw_count: int, rng: Rng, progress: Progress
) -> Array:
    """Return `log p - log q` at new draws from q, of shape (1, draw_count)."""
    batches = []
    for start in range(0, draw_count, EVIDENCE.batch_size):
        progress.update_display("evidence: sampling q", start / draw_count)
        points = q.sample(min(EVIDENCE.batch_size, draw_count - start), rng)
        log_p = q.restrict_to_canonical_labels(points, evaluator.density(points))
        batches.append(compute_log_ratios(log_p, q.log_density(points)))
    return np.concatenate(batches)[None]


def _compute_discrepancy(estimate: BridgeEstimate, posterior_ratios: Array, q_ratios: Array) -> float:
    """Return the distance, in standard errors, to a second estimate that agrees only if the draws are right.

    The mass of the region where the log ratio is at most its posterior median has bounded importance
    weights. Dividing it by the fraction of the posterior draws in that region gives the whole mass.
    """
    threshold = np.median(posterior_ratios) + EVIDENCE.min_discrepancy_se  # so that ties are inside
    is_inside = (posterior_ratios <= threshold).astype(float)
    weights = np.where(q_ratios <= threshold, np.exp(q_ratios - threshold), 0)
    difference = threshold + np.log(weights.mean() / is_inside.mean()) - estimate.log_ratio
    variance = estimate_relative_variance(weights) + estimate_relative_variance(is_inside)
    return float(
        abs(difference) / np.sqrt(variance + estimate.standard_error**2 + EVIDENCE.min_discrepancy_se**2)
    )


def _build_verdict(overlap: float, discrepancy: float) -> dict[str, str]:
    if not overlap >= EVIDENCE.min_overlap:
        reason = (
            f"The evidence is not trusted: q and the posterior share {overlap:.1f} effective draws, below "
            f"{EVIDENCE.min_overlap:g}. Increase draws=, or use a higher target_ess or another family."
        )
    elif not discrepancy <= EVIDENCE.max_discrepancy:
        reason = (
            f"The evidence is not trusted: two estimates differ by {discrepancy:.1f} standard errors, above "
            f"{EVIDENCE.max_discrepancy:g}, so the draws may not follow the posterior. Try method='smc'."
        )
    else:
        reason = f"Trusted: q and the posterior share {overlap:.0f} effective draws, and two estimates agree."
        return {"verdict": "trusted", "reason": reason}
    return {"verdict": "untrusted", "reason": reason}
