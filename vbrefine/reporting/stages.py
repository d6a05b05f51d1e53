"""Look-ups of the stages of a result that the report's sections describe."""

from collections.abc import Callable

import xarray as xr

from vbrefine.reporting.section import SectionUnavailableError
from vbrefine.results.stages import get_ordered_stages


def find_latest_stage(
    tree: xr.DataTree, predicate: Callable[[xr.DataTree], bool], error_message: str
) -> xr.DataTree:
    """Return the last stage that satisfies `predicate`, or raise SectionUnavailableError(error_message)."""
    for stage in reversed(get_ordered_stages(tree)):
        if predicate(stage):
            return stage
    raise SectionUnavailableError(error_message)


def has_statistic(stage: xr.DataTree, name: str) -> bool:
    return "sample_stats" in stage.children and name in stage["sample_stats"]


def is_refined(tree: xr.DataTree) -> bool:
    """Return whether any stage follows the latest fit."""
    return get_ordered_stages(tree)[-1].attrs["kind"] != "fit"
