"""Reduces a stage's draws to an exact number of chains and draws, and checks those that remain.

Refiners run many chains as one batch, for as long as their checks require. Here those chains are joined end
to end, thinned evenly, and split into the requested chains. Duplicates from resampling stay adjacent.
"""

import math
from dataclasses import replace

import numpy as np

from vbrefine.diagnostics.checks import Check, make_failed_check
from vbrefine.diagnostics.mixing import MIN_DRAWS_PER_CHAIN, MIN_ESS_PER_CHAIN
from vbrefine.refiners.checks import check_bfmi, check_mixing
from vbrefine.runtime.run import Run
from vbrefine.runtime.stage import Stage, build_resampled_stage


def select_draws(stage: Stage, shape: tuple[int, int]) -> Stage:
    """Return evenly spaced draws of `stage`, with their statistics, as `shape` (chain, draw)."""
    source_count, count = math.prod(stage.points.shape[:2]), math.prod(shape)
    indices = np.divmod((np.arange(count) * source_count // count).reshape(shape), stage.points.shape[1])
    stats = {name: values[indices] for name, values in stage.stats.items()}
    return replace(stage, points=stage.points[indices], stats=stats)


def build_thinned_stage(run: Run, source: Stage, shape: tuple[int, int]) -> Stage:
    """Return `shape` (chain, draw) equally weighted draws, which pass only if `source` and they both do."""
    unweighted = build_resampled_stage(source) if source.is_weighted else source
    selected = select_draws(unweighted, shape)
    attrs = {"thinning": unweighted.points[..., 0].size / math.prod(shape)}
    if source.is_weighted:
        attrs |= unweighted.attrs
    checks = source.checks
    if source.kind == "fit":
        checks = (*checks, make_failed_check("unweighted"))
    elif not source.failed_checks:
        checks = _check_selected_draws(run, selected)
    return Stage("resample", source.approximation, selected.points, checks, selected.stats, attrs)


def _check_selected_draws(run: Run, stage: Stage) -> tuple[Check, ...]:
    """Return the checks of `stage`, with those of mixing repeated on its draws at ArviZ's thresholds."""
    chain_count, draw_count = stage.points.shape[:2]
    if draw_count < MIN_DRAWS_PER_CHAIN:
        return (make_failed_check("too_few_draws"),)
    run = replace(run, config=run.config._replace(target_ess=MIN_ESS_PER_CHAIN * chain_count))
    repeated = check_mixing(run, run.compute_mixing(stage.approximation, stage.points))
    if any(check.name == "energy" for check in stage.checks):
        repeated = (check_bfmi(stage.stats["energy"]), *repeated)
    checks = tuple({check.name: check for check in (*stage.checks, *repeated)}.values())
    return checks if all(check.passed for check in checks) else (make_failed_check("too_few_draws"), *checks)
