"""The fingerprint of a model, which tells whether a tree came from this model and these data.

It holds the layout of the free variables, a checksum of the data, the model's values at a few points, and the
adapter's digest of the model if there is one. Where the digest cannot decide, `stored_draws.py` does.
"""

import json
import logging
import sys
import zlib
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np
import xarray as xr

from vbrefine.arrays import Array
from vbrefine.errors import ModelError
from vbrefine.results.schema import get_vbrefine_version
from vbrefine.results.stored_draws import matches_stored_draws, matches_stored_labels
from vbrefine.storage.groups import Group
from vbrefine.target.base import Target
from vbrefine.target.capabilities import compute_model_digest, compute_uncompiled_density, get_data
from vbrefine.target.layout import Layout
from vbrefine.validation import format_unknown_name

logger = logging.getLogger(__name__)

# An upgrade of any of these may change the digest of an unchanged model.
DIGEST_LIBRARIES = ("bambi", "jax", "numpy", "numpyro", "pymc", "pytensor")


class FingerprintConfig(NamedTuple):
    # Draws at which the log density is stored. A smooth change to the model shows at any point.
    reference_point_count: int = 4
    # Points whose constrained values are stored, to detect a moved bound. Stored files depend on this count.
    constrained_point_count: int = 2
    # Further points for a model without a digest, which reach past a constraint that the posterior obeys.
    dispersed_point_count: int = 32
    # Their distances from the median, in multiples of a draw's distance. Empirical.
    dispersion_scales: tuple[float, ...] = (1.5, 3.0, 6.0, 12.0)
    # Stored and recomputed values may differ by float64 rounding in sums of many terms.
    rtol: float = 1e-11
    atol: float = 1e-9


FINGERPRINT = FingerprintConfig()


def build_fingerprint_group(
    target: Target,
    digest: str | None,
    data: dict[str, dict[str, Array]],
    points: Array,
    log_p: Array,
    deterministics: Sequence[str],
) -> Group:
    """Return the tree's `fingerprint` group.

    Args:
        target: The model, with no variable marginalised.
        digest: The adapter's digest of the model, if any.
        data: The model's data, by group and then by name.
        points: Of shape (point, flat).
        log_p: The log density at `points`, of shape (point,).
        deterministics: The deterministics whose values to store.
    """
    attrs = {
        "layout": json.dumps(_get_block_shapes(target)),
        "data": _compute_data_checksum(data),
        "deterministics": json.dumps(list(deterministics)),
    }
    if digest is not None:
        attrs |= {"digest": digest, "versions": json.dumps(get_library_versions())}
    values, constrained = _evaluate_values(target, points, log_p, deterministics)
    variables = {
        "points": (("point", "flat"), points),
        "values": (("value",), values),
        "constrained": (("constrained_value",), constrained),
    }
    return Group(variables, attrs=attrs)


def disperse_points(draws: Array, layout: Layout) -> Array:
    """Select rows of `draws`, of shape (draw, flat), and scale their continuous values about the median."""
    point_count, continuous = FINGERPRINT.dispersed_point_count, slice(layout.continuous_size)
    points = draws[np.linspace(0, len(draws) - 1, point_count).astype(int)]
    median = np.median(points[:, continuous], axis=0)
    scales = np.resize(FINGERPRINT.dispersion_scales, (point_count, 1))
    points[:, continuous] = median + scales * (points[:, continuous] - median)
    return points


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python, vbrefine, and those of `DIGEST_LIBRARIES` that have been imported."""
    modules = {name: sys.modules.get(name) for name in DIGEST_LIBRARIES}
    # A lazy module has another type, and reading its version would load it.
    versions = {name: module.__version__ for name, module in modules.items() if type(module) is ModuleType}
    return versions | {"python": "{}.{}".format(*sys.version_info), "vbrefine": get_vbrefine_version()}


def require_same_layout(tree: xr.DataTree, target: Target, description: str) -> None:
    """Raise ModelError, beginning with `description`, unless `tree` has the free variables of `target`."""
    stored, expected = json.loads(tree["fingerprint"].attrs["layout"]), _get_block_shapes(target)
    if list(stored.items()) == list(expected.items()):
        return
    if extra := [name for name in stored if name not in expected]:
        reason = format_unknown_name("free variable", extra[0], expected)
    elif missing := [name for name in expected if name not in stored]:
        reason = f"It has no variable {missing[0]!r}."
    elif resized := [name for name in expected if expected[name] != stored[name]]:
        name = resized[0]
        reason = f"Its {name!r} has shape {tuple(stored[name])}, not {tuple(expected[name])}."
    else:
        reason = f"Its variables are in another order: {', '.join(map(repr, stored))}."
    raise ModelError(f"{description} comes from another model. {reason}")


@np.errstate(all="ignore")
def is_same_model(tree: xr.DataTree, target: Target) -> bool:
    """Return whether `target` is in every respect the model that gave `tree`, which has the same layout."""
    if not is_same_posterior(tree, target):
        logger.debug("Another model: the data, or the values at the fingerprint's points, differ")
        return False
    if not matches_stored_labels(tree, target):
        logger.debug("Another model: the dims or coords differ")
        return False
    attrs = tree["fingerprint"].attrs
    digest = compute_model_digest(target) if "digest" in attrs else None
    if digest is not None:
        if digest == attrs["digest"]:
            logger.debug("The same model: the digests are equal")
            return True
        if _has_same_versions(json.loads(attrs["versions"])):
            logger.debug("Another model: the digests differ, under the same library versions")
            return False
    is_same = matches_stored_draws(tree, target)
    logger.debug("No comparable digest; the model reproduces the stored draws' values: %s", is_same)
    return is_same


@np.errstate(all="ignore")
def is_same_posterior(tree: xr.DataTree, target: Target) -> bool:
    """Return whether `target` has the data and fingerprint values of `tree`, which has the same layout."""
    stored = tree["fingerprint"]
    deterministics = json.loads(stored.attrs["deterministics"])
    if stored.attrs["data"] != _compute_data_checksum(get_data(target)):
        return False
    if not set(deterministics) <= set(target.deterministics):
        return False
    points = stored.dataset["points"].values
    # Early files lack the constrained values.
    expected = np.hstack(
        [stored.dataset[name].values for name in ("values", "constrained") if name in stored]
    )
    # Either density may have been stored, and constants in single precision can make the two differ.
    for density in (target.density, partial(compute_uncompiled_density, target)):
        values, constrained = _evaluate_values(target, points, density(points), deterministics)
        actual = np.append(values, constrained) if "constrained" in stored else values
        if actual.shape == expected.shape and np.allclose(
            actual, expected, FINGERPRINT.rtol, FINGERPRINT.atol, equal_nan=True
        ):
            return True
    return False


def _has_same_versions(stored_versions: dict[str, str]) -> bool:
    """Compare the libraries that are imported both now and in the process that stored the tree."""
    versions = get_library_versions()
    return all(versions.get(name, stored) == stored for name, stored in stored_versions.items())


def _get_block_shapes(target: Target) -> dict[str, list[int]]:
    return {block.name: list(block.shape) for block in target.layout.blocks}


def _evaluate_values(
    target: Target, points: Array, log_p: Array, deterministics: Sequence[str]
) -> tuple[Array, Array]:
    """Return the log densities followed by the first point's deterministics, and the constrained values."""
    values = target.constrain(points, deterministics)
    point_count = FINGERPRINT.constrained_point_count
    return (
        np.hstack([log_p, *(np.ravel(values[name][0]) for name in deterministics)]).astype(float),
        np.hstack([np.ravel(values[name][:point_count]) for name in target.layout.slices]).astype(float),
    )


def _compute_data_checksum(data: dict[str, dict[str, Array]]) -> str:
    arrays = (np.ascontiguousarray(array) for group in data.values() for array in group.values())
    return ",".join(f"{zlib.crc32(array.reshape(-1).view(np.uint8)):08x}" for array in arrays)
