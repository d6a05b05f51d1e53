"""What a call does with the file at `store=`: return its result, resume its checkpoint, or append stages."""

import logging
from dataclasses import replace
from pathlib import Path

import xarray as xr

from vbrefine.errors import ModelError
from vbrefine.inference.request import Request
from vbrefine.inference.request_migration import read_request
from vbrefine.inference.warm_start import WarmStart, read_user_content, reuse_stages
from vbrefine.results.fingerprint import is_same_model, require_same_layout
from vbrefine.results.stages import (
    UNFINISHED_REASON_CODES,
    StageNode,
    find_latest_fit_index,
    get_ordered_stages,
    read_stage,
)
from vbrefine.results.user_content import UserContent
from vbrefine.runtime.checkpoint import Checkpoint
from vbrefine.storage.files import StrPath, load
from vbrefine.storage.objects import read_model_object
from vbrefine.target.base import Target
from vbrefine.terminal import escape_controls

logger = logging.getLogger(__name__)


def read_store(path: StrPath, target: Target) -> xr.DataTree | None:
    """Return the result at `path`, or None if the file is missing or empty.

    Raises:
        ModelError: The result is for another model or other data.
        ValueError: The file is not a vbrefine result.
    """
    path = Path(path).expanduser()
    if not path.exists() or not path.stat().st_size:
        return None
    stored = load(path)
    description = f"{escape_controls(path)} is left as it is: its result"
    require_same_layout(stored, target, description)
    if not is_same_model(stored, target):
        raise ModelError(f"{description} is for other data or another model. Use another path for store=.")
    return stored


def is_finished(stored: xr.DataTree) -> bool:
    return "checkpoint" not in stored.children and stored.attrs["reason_code"] not in UNFINISHED_REASON_CODES


def is_same_request(stored: xr.DataTree, request: Request, warm_start: WarmStart) -> bool:
    """Return whether `request` is the one that gave `stored`.

    A `start` that comes from the store's own latest fit supplies nothing new, so it is not compared.
    """
    stored_request = read_request(stored)
    if stored_request is not None and (request.start is None or _contains_start(stored, warm_start)):
        request = replace(request, start=stored_request.start)
    return request == stored_request


def resume_from_store(
    stored: xr.DataTree, request: Request, target: Target, warm_start: WarmStart, entropy: int
) -> tuple[WarmStart, Checkpoint]:
    """Resume the stored run if `request` began it. Otherwise begin a run after all the stored stages.

    Returns:
        `warm_start` with the store's content, and the stored checkpoint or else a new one with `entropy`.
    """
    stage_count = len(get_ordered_stages(stored))
    if "checkpoint" in stored.children and is_same_request(stored, request, warm_start):
        checkpoint = read_model_object(stored.children["checkpoint"], target)
        finished_count = checkpoint.first_order + len(checkpoint.stages)
        content = read_user_content(stored, target, checkpoint.first_order)
        # Resuming replaces the partial stage, which would orphan whatever the user derived from its draws.
        if finished_count == stage_count or not content.list_derived_names():
            logger.debug("Resuming the store's checkpoint, after %d finished stages", finished_count)
            warm_start = _add_stored_content(warm_start, content.select_stages(finished_count))
            return reuse_stages(stored, checkpoint.first_order, target, warm_start), checkpoint
        logger.debug("Not resuming: %r derive from the partial stage", content.list_derived_names())
    logger.debug("Beginning a new run after the store's %d stages", stage_count)
    warm_start = _add_stored_content(warm_start, read_user_content(stored, target, stage_count))
    if warm_start.earlier_stages and not _contains_start(stored, warm_start):
        warm_start = _prepend_stored_stages(stored, warm_start)
    else:
        warm_start = reuse_stages(stored, stage_count, target, warm_start)
    return warm_start, Checkpoint(entropy, len(warm_start.earlier_stages))


def _add_stored_content(warm_start: WarmStart, content: UserContent) -> WarmStart:
    moved_names = content.list_derived_names()
    return replace(
        warm_start,
        user_content=UserContent((*content.additions, *warm_start.user_content.additions)),
        dropped_names=tuple(name for name in warm_start.dropped_names if name not in moved_names),
    )


def _identify_stage(stage: StageNode | xr.DataTree) -> tuple[str, float]:
    """Return a key that copies of a stage share. No two stages take the same time to the nanosecond."""
    return stage.attrs["kind"], stage.attrs["seconds"]


def _contains_start(stored: xr.DataTree, warm_start: WarmStart) -> bool:
    """Return whether the last stage of `start` is the store's latest fit, or one of the stages after it."""
    if not warm_start.earlier_stages:
        return False
    stages = get_ordered_stages(stored)
    latest_stages = stages[find_latest_fit_index(stages) :]
    return _identify_stage(warm_start.earlier_stages[-1]) in map(_identify_stage, latest_stages)


def _prepend_stored_stages(stored: xr.DataTree, warm_start: WarmStart) -> WarmStart:
    """Put the store's stages before those of `start`.

    The stages that both begin with are not repeated, except that where the two diverge, `start` is copied
    from its latest fit, so that its stages still follow the fit that they refined.
    """
    nodes, start_nodes = (
        [read_stage(stage) for stage in get_ordered_stages(stored)],
        warm_start.earlier_stages,
    )
    shared_count = 0
    for stored_node, start_node in zip(nodes, start_nodes, strict=False):
        if _identify_stage(stored_node) != _identify_stage(start_node):
            break
        shared_count += 1
    is_prefix = shared_count == len(nodes)
    first_index = shared_count if is_prefix else min(shared_count, find_latest_fit_index(start_nodes))
    offset = len(nodes) - first_index
    for node in start_nodes[first_index:]:
        orders = {name: node.attrs[name] + offset for name in ("order", "parent_order")}
        nodes.append(replace(node, attrs=node.attrs | orders))
    return replace(warm_start, earlier_stages=tuple(nodes))
