"""Sampling importance resampling (Rubin 1987) from a result: equally weighted draws and initial values."""

import json
import time
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from vbrefine.arrays import Array, Rng
from vbrefine.diagnostics.checks import Check, make_failed_check
from vbrefine.diagnostics.resampling import resample_systematic, resample_without_replacement
from vbrefine.results.datasets import (
    SAMPLE_DIMS,
    DatasetLabeller,
    build_checks_group,
    escape_name,
    select_draws,
)
from vbrefine.results.queries import get_log_weights
from vbrefine.results.schema import DATA_GROUPS, VERDICT_ATTRS, build_required_statistics
from vbrefine.results.stages import (
    EVIDENCE_ATTRIBUTES,
    UNFINISHED_REASON_CODES,
    StageNode,
    assemble_tree,
    build_verdict,
    find_source_stage,
    get_ordered_stages,
    read_stage,
)
from vbrefine.results.user_content import UserContent
from vbrefine.storage.root_attrs import read_root_attrs
from vbrefine.target.base import Labels
from vbrefine.validation import require_positive

# Source draws for each one resampled without replacement, by default. The bias grows as this ratio falls.
DRAW_RATIO_WITHOUT_REPLACEMENT = 10


def resample(
    tree: xr.DataTree, draws: int | None = None, replace: bool = True, random_seed: int | Rng | None = None
) -> xr.DataTree:
    """Return a new tree whose posterior holds equally weighted draws.

    They come from the weighted draws behind the posterior, or from the chains if MCMC or SMC gave it. If the
    posterior has variables that those lack, such as large deterministics, they come from the posterior.

    Args:
        tree: A result.
        draws: The total over all chains. By default the source's count, or a tenth of it without replacement.
        replace: With replacement, resampling is systematic and keeps the tree's verdict. Without, it is
            biased, so the result is never trusted.
        random_seed: The same seed gives the same draws.
    """
    start_time, rng = time.perf_counter(), np.random.default_rng(random_seed)
    source, posterior = _select_source(tree)
    log_weights = _get_log_weights_or_zeros(source)
    if draws is None:
        draws = len(log_weights) if replace else len(log_weights) // DRAW_RATIO_WITHOUT_REPLACEMENT
    require_positive(Integral, draws=draws)
    indices = (resample_systematic if replace else resample_without_replacement)(log_weights, draws, rng)
    max_chain_count = source["posterior"].sizes["chain"]
    chain_count = max(count for count in range(1, max_chain_count + 1) if draws % count == 0)
    draw_groups = _build_draw_groups(posterior, source, indices.reshape(chain_count, -1))

    checks = () if replace else (make_failed_check("without_replacement"),)
    verdict = _select_verdict(tree, source, checks)
    nodes = [read_stage(stage) for stage in get_ordered_stages(tree)]
    stage_attrs = verdict | {
        "kind": "resample",
        "order": len(nodes),
        "parent_order": source.attrs["order"],
        "replace": int(replace),
        "decision": "stopped: resampled on request",
        "seconds": time.perf_counter() - start_time,
        "gradient_evaluations": 0,
        "density_evaluations": 0,
    }
    nodes.append(StageNode(stage_attrs, {**draw_groups, "checks": build_checks_group(checks)}))

    model_groups = {
        name: group.to_dataset(inherit=False)
        for name, group in tree.children.items()
        if name in (*DATA_GROUPS, "fingerprint")
    }
    evidence_names = (*EVIDENCE_ATTRIBUTES, "kl_gap") if replace else ()
    evidence = {name: value for name, value in read_root_attrs(tree).items() if name in evidence_names}
    user_content = UserContent.read(tree, (), (), len(nodes)).select_root()
    return user_content.add_to(assemble_tree(nodes, draw_groups | model_groups, verdict | evidence))


def initvals(tree: xr.DataTree, count: int, random_seed: int | Rng | None = None) -> list[dict[str, Array]]:
    """Return `count` distinct draws of the free variables, as `pm.sample(initvals=...)` takes them."""
    if count is None:
        raise ValueError("Give count, the number of starting points.")
    require_positive(Integral, count=count)
    source = find_source_stage(get_ordered_stages(tree))
    log_weights, posterior = _get_log_weights_or_zeros(source), source.children["posterior"].dataset
    free_names = json.loads(tree["fingerprint"].attrs["layout"])
    draws = {name: np.concatenate(posterior[escape_name(name)].values) for name in free_names}
    # Every draw is put in order, because a chain that rejects a move repeats its draw.
    candidate_count = max(count, int(np.isfinite(log_weights).sum()))
    indices = resample_without_replacement(log_weights, candidate_count, np.random.default_rng(random_seed))
    points: dict[bytes, dict[str, Array]] = {}
    for index in indices:
        point = {name: np.array(values[index]) for name, values in draws.items()}
        points[b"".join(value.tobytes() for value in point.values())] = point
        if len(points) == count:
            return list(points.values())
    raise ValueError(f"The tree has only {len(points)} distinct draws, but count={count}. Ask for fewer.")


def _get_log_weights_or_zeros(stage: xr.DataTree) -> Array:
    log_weights, sizes = get_log_weights(stage), stage["posterior"].sizes
    return np.zeros(sizes["chain"] * sizes["draw"]) if log_weights is None else log_weights


def _select_source(tree: xr.DataTree) -> tuple[xr.DataTree, xr.Dataset]:
    """Return the stage to resample, and its draws with every variable that is available for them."""
    stages, posterior = get_ordered_stages(tree), tree["posterior"].to_dataset()
    source, last = find_source_stage(stages), stages[-1]
    # The root's posterior holds the draws of the last stage, unless the user has subset it.
    is_complete = all(posterior.sizes.get(dim) == last["posterior"].sizes[dim] for dim in SAMPLE_DIMS)
    if is_complete and (source is last or any(name not in source["posterior"] for name in posterior)):
        return last, posterior
    return source, source["posterior"].to_dataset()


def _build_draw_groups(draws: xr.Dataset, source: xr.DataTree, indices: Array) -> dict[str, xr.Dataset]:
    """Return `posterior` and `sample_stats`. `indices`, of shape (chain, draw), index the flat draws."""
    source_stats = source.children.get("sample_stats", xr.DataTree()).data_vars
    required = build_required_statistics(
        {str(name): variable.values for name, variable in source_stats.items()},
        tuple(draws.sizes[dim] for dim in SAMPLE_DIMS),
    )
    stats = {name: values.ravel()[indices] for name, values in required.items()} | {"source": indices}
    return {
        "posterior": select_draws(draws, indices),
        "sample_stats": DatasetLabeller(Labels({}, {})).build_group(stats).to_dataset(),
    }


def _select_verdict(tree: xr.DataTree, source: xr.DataTree, failed_checks: Sequence[Check]) -> dict[str, Any]:
    """Return the verdict of the source stage, unless resampling fails a check or the run is unfinished."""
    if failed_checks:
        return build_verdict("resample", failed_checks)
    root_attrs = read_root_attrs(tree)
    attrs = root_attrs if root_attrs["reason_code"] in UNFINISHED_REASON_CODES else source.attrs
    return {name: attrs[name] for name in VERDICT_ATTRS}
