"""What the top-level groups of every result have, whichever stage gave the draws."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from vbrefine.arrays import Array
from vbrefine.results.datasets import SAMPLE_DIMS

DRAW_GROUPS = ("posterior", "sample_stats")
DENSITY_GROUPS = ("log_likelihood", "log_prior")
DATA_GROUPS = ("observed_data", "constant_data")

REQUIRED_STATISTICS = ("lp", "diverging")
VERDICT_ATTRS = ("verdict", "reason_code", "reason")
# The attributes that describe one run, and so must not be carried over to the groups of another.
RUN_ATTRS = (
    *("created_at", "creation_library", "creation_library_version", "creation_library_language"),
    *("inference_library", "inference_library_version", "sample_dims", "sampling_time", "tuning_steps"),
    *VERDICT_ATTRS,
)


def build_required_statistics(stats: Mapping[str, Array], shape: tuple[int, ...]) -> dict[str, Array]:
    """Return `lp` and `diverging`, of `shape` (chain, draw), for a stage with the statistics `stats`.

    `lp` is NaN if the stage did not evaluate its draws. A sampler without trajectories has no divergences.
    """
    return {
        "lp": stats.get("lp", stats.get("log_p", np.full(shape, np.nan))),
        "diverging": stats.get("diverging", np.zeros(shape, bool)),
    }


def add_group_attrs(tree: xr.DataTree, sampling_time: float, tuning_steps: int) -> None:
    """Give the top-level groups ArviZ's attributes, in place.

    The posterior also gets the verdict, because some libraries replace the attributes of the root.
    """
    library_version = get_vbrefine_version()
    common_attrs: dict[str, Any] = {
        "created_at": datetime.now(UTC).isoformat(),
        "creation_library": "vbrefine",
        "creation_library_version": library_version,
        "creation_library_language": "Python",
        "inference_library": "vbrefine",
        "inference_library_version": library_version,
    }
    for name, group in tree.children.items():
        if name not in (*DRAW_GROUPS, *DENSITY_GROUPS, *DATA_GROUPS):
            continue
        attrs = common_attrs | {"sample_dims": [] if name in DATA_GROUPS else list(SAMPLE_DIMS)}
        if name in DRAW_GROUPS:
            attrs |= {"sampling_time": sampling_time, "tuning_steps": tuning_steps}
        if name == "posterior":
            attrs |= {key: tree.attrs[key] for key in VERDICT_ATTRS}
        group.attrs = group.attrs | attrs


@cache
def get_vbrefine_version() -> str:
    return version("vbrefine")
