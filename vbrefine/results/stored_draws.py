"""Compares a target with the labels and the draws that a tree holds.

This identifies a model that has no comparable digest: the target must reproduce the stored log densities and
deterministics at a sample of the stored draws.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import xarray as xr

from vbrefine.arrays import Array
from vbrefine.errors import ModelError
from vbrefine.results.datasets import SAMPLE_DIMS, DatasetLabeller, escape_name
from vbrefine.results.schema import DATA_GROUPS
from vbrefine.results.stages import find_latest_fit, get_ordered_stages
from vbrefine.storage.objects import read_model_object
from vbrefine.target.base import Target
from vbrefine.target.capabilities import get_data, marginalize_discrete


class ComparisonConfig(NamedTuple):
    # Draws compared for each stage: 256 detect a change to 2% of the mass with probability 0.99.
    max_draws: int = 256
    # A transformed draw takes one `initial_point` call to unconstrain, which costs milliseconds.
    max_transformed_draws: int = 48
    # Deterministics can be large, and an edit to one changes nearly every draw.
    max_deterministic_draws: int = 16
    # Back ends and single-precision constants differ by less. The fingerprint detects small smooth changes.
    log_density_atol: float = 1e-3  # nats
    rtol: float = 1e-6
    # As a fraction of a variable's median absolute deviation. It covers the rounding of a float32 model.
    value_tolerance: float = 1e-5
    # In units in the last place: the rounding error that a stored constrained value may have.
    rounding_ulps: int = 4


COMPARISON = ComparisonConfig()

type Draws = Mapping[str, Array]  # constrained values by variable, draws first


def matches_stored_labels(tree: xr.DataTree, target: Target) -> bool:
    """Return whether `target` gives the dims and coords of the tree's posterior and data."""
    names = [*target.layout.slices, *target.deterministics]
    names += [name for arrays in get_data(target).values() for name in arrays]
    # The stage comes first, because a user may have relabelled the root's groups.
    groups = [get_ordered_stages(tree)[-1].children["posterior"]]
    groups += [tree.children[name] for name in ("posterior", *DATA_GROUPS) if name in tree.children]
    labeller, compared_dims = DatasetLabeller(target.labels), set(SAMPLE_DIMS)
    for name in names:
        group = next((group for group in groups if escape_name(name) in group.variables), None)
        if group is None:
            continue
        variable = group.variables[escape_name(name)]
        leading_dims = [dim for dim in SAMPLE_DIMS if dim in variable.dims]
        expected = labeller.build_group({name: variable.values}, leading_dims)
        dims = expected.variables[escape_name(name)][0]
        if dims != variable.dims:
            return False
        for dim in set(dims) - compared_dims:
            # As text, which is all that a file keeps of a user's own class.
            expected_labels = map(str, expected.coords[dim].index.to_pandas_index())
            if list(expected_labels) != list(map(str, group.dataset.get_index(dim))):
                return False
        compared_dims |= set(dims)
    return True


def matches_stored_draws(tree: xr.DataTree, target: Target) -> bool:
    """Return whether `target` gives the tree's deterministics and log densities."""
    stages = get_ordered_stages(tree)
    # The latest weighted draws reach beyond the posterior, and the latest chains cover all of it.
    latest_stages = {
        statistic: stage
        for stage in stages
        for statistic in ("log_p", "lp")
        if stage.attrs["kind"] != "resample" and statistic in stage.children.get("sample_stats", ())
    }
    # Only the root has the large deterministics, but a user may have removed variables from it.
    is_complete = all(
        escape_name(name) in tree.children.get("posterior", ()) for name in target.layout.slices
    )
    posterior = (tree if is_complete else stages[-1])["posterior"].to_dataset()
    return _matches_deterministics(posterior, target) and all(
        _matches_log_density(stage, name, stages, target) for name, stage in latest_stages.items()
    )


def _matches_deterministics(posterior: xr.Dataset, target: Target) -> bool:
    deterministics = [name for name in target.deterministics if escape_name(name) in posterior]
    draws = _read_draws(posterior, [*target.layout.slices, *deterministics])
    draw_count = posterior.sizes["chain"] * posterior.sizes["draw"]
    rows = np.unique(np.linspace(0, draw_count - 1, COMPARISON.max_deterministic_draws).astype(int))
    free_draws = {name: draws[name][rows] for name in target.layout.slices}
    points, is_supported = _unconstrain_draws(target, free_draws)
    is_known = np.isfinite(points).all(axis=1)
    if not is_known.any():
        return bool(is_supported.any())
    values = target.constrain(points[is_known], deterministics)
    is_equal = np.ones(is_known.sum(), bool)
    if any(values[name].shape[1:] != draws[name].shape[1:] for name in deterministics):
        return False
    for name in deterministics:
        is_equal &= _compare_values(values[name], draws[name][rows[is_known]])
    return not any(
        _has_stable_deterministics(target, free_draws, row, deterministics)
        for row in np.flatnonzero(is_known)[~is_equal]
    )


def _matches_log_density(
    stage: xr.DataTree, statistic: str, stages: list[xr.DataTree], unmarginalized_target: Target
) -> bool:
    """Return whether the target reproduces `statistic`, a log density in the stage's `sample_stats`."""
    fit = find_latest_fit(stages[: stage.attrs["order"] + 1])
    target = (
        unmarginalized_target
        if fit["parameters"].sizes["flat"] == unmarginalized_target.layout.size
        else marginalize_discrete(unmarginalized_target)
    )
    if target is None:
        return False
    draws = _read_draws(stage["posterior"].to_dataset(), list(target.layout.slices))
    stored = stage.children["sample_stats"].variables[statistic].values.ravel()
    # Under a label symmetry, -inf also marks a draw that lies in another labelling.
    has_label_symmetry = (
        np.isneginf(stored).any()
        and read_model_object(stage.children["approximation"], target).label_symmetry
    )
    rows = np.flatnonzero(np.isfinite(stored) | (not has_label_symmetry))
    if not len(rows):
        return True
    rows = rows[_select_rows(np.column_stack([stored, *map(_flatten_draws, draws.values())])[rows])]
    draws = {name: values[rows] for name, values in draws.items()}
    points, _ = _unconstrain_draws(target, draws)
    is_known = np.isfinite(points).all(axis=1)
    if not is_known.any():
        return True
    # Back ends overflow at different points, so all densities below the minimum finite one count as equal.
    floor = np.min(stored, where=np.isfinite(stored), initial=np.finfo(float).max) - 1
    actual = np.fmax(np.nan_to_num(target.density(points[is_known]), nan=floor, posinf=floor), floor)
    is_equal = np.isclose(
        actual, np.fmax(stored[rows[is_known]], floor), COMPARISON.rtol, COMPARISON.log_density_atol
    )
    return not any(_has_stable_density(target, draws, row) for row in np.flatnonzero(is_known)[~is_equal])


def _read_draws(posterior: xr.Dataset, names: list[str]) -> Draws:
    present_names = (name for name in names if escape_name(name) in posterior)
    return {
        name: np.concatenate(posterior[escape_name(name)].transpose(*SAMPLE_DIMS, ...).values)
        for name in present_names
    }


def _flatten_draws(values: Array) -> Array:
    return values.reshape(len(values), values[0].size)


def _select_rows(columns: Array) -> Array:
    """Return row indices, alternating the columns' extremes, where constraints bind, with random rows."""
    rng = np.random.default_rng(0)
    extremes = np.column_stack([columns.argmin(axis=0), columns.argmax(axis=0)])
    extremes = np.vstack([extremes[:1], rng.permutation(extremes[1:])]).ravel()
    pairs = np.column_stack([np.resize(extremes, len(columns)), rng.permutation(len(columns))])
    return np.array(list(dict.fromkeys(pairs.ravel().tolist()))[: COMPARISON.max_draws])


def _unconstrain_draws(target: Target, draws: Draws) -> tuple[Array, Array]:
    """Return the flat points of `draws`, NaN where unknown, and which draws are inside the support."""
    blocks = target.layout.blocks
    draw_count = len(draws[blocks[0].name])
    is_supported = np.ones(draw_count, bool)
    points = np.hstack([_flatten_draws(draws[block.name]) for block in blocks], dtype=float)
    if points.shape[1] == target.layout.size:
        values = target.constrain(points, ())
        if all(np.array_equal(values[block.name], draws[block.name], equal_nan=True) for block in blocks):
            return points, is_supported  # no variable is transformed
    points = np.full((draw_count, target.layout.size), np.nan)
    for row in range(min(draw_count, COMPARISON.max_transformed_draws)):
        with suppress(ModelError):
            points[row] = target.initial_point({block.name: draws[block.name][row] for block in blocks})
        # It is not finite if a bound has moved past the draw, or the draw was rounded on to a bound.
        is_supported[row] = np.isfinite(points[row]).all()
    rows = np.flatnonzero(np.isfinite(points).all(axis=1))
    if len(rows):  # a user's Target may not invert its own transforms
        values = target.constrain(points[rows], ())
        for block in blocks:
            points[rows[~_compare_values(values[block.name], draws[block.name][rows])]] = np.nan
    return points, is_supported


def _compare_values(actual: Array, expected: Array) -> Array:
    """Return whether each draw of one variable is equal to within rounding."""
    actual, expected = _flatten_draws(actual), _flatten_draws(expected)
    if expected.dtype.kind != "f":
        return np.all(actual == expected, axis=1)
    # The deviation is the scale, or a small change to a variable with a large offset would pass for rounding.
    magnitudes = np.where(np.isfinite(expected), np.abs(expected), 0)
    atol = COMPARISON.value_tolerance * np.median(np.abs(magnitudes - np.median(magnitudes, axis=0)), axis=0)
    return np.isclose(actual, expected, COMPARISON.rtol, atol, equal_nan=True).all(axis=1)


def _perturb_draw(target: Target, draws: Draws, row: int) -> Array:
    """Return the flat points of a draw and of two copies that differ from it by rounding error."""
    rng, perturbed = np.random.default_rng(0), {}
    for block in target.layout.blocks:
        value = np.asarray(draws[block.name][row])
        step = (
            0
            if block.is_discrete
            else COMPARISON.rounding_ulps * np.spacing(value) * rng.choice([-1, 1], value.shape)
        )
        perturbed[block.name] = np.stack([value, value + step, value - step])
    return _unconstrain_draws(target, perturbed)[0]


def _has_stable_density(target: Target, draws: Draws, row: int) -> bool:
    """Return whether rounding error in the draw leaves its log density unchanged.

    Near a bound, a constrained value loses the digits of its flat point, and a mismatch proves nothing.
    """
    points = _perturb_draw(target, draws, row)
    if not np.isfinite(points).all():
        return False
    densities = target.density(points)
    return np.allclose(densities, densities[0], COMPARISON.rtol, COMPARISON.log_density_atol, equal_nan=True)


def _has_stable_deterministics(target: Target, draws: Draws, row: int, deterministics: list[str]) -> bool:
    """As `_has_stable_density`, for the deterministics."""
    points = _perturb_draw(target, draws, row)
    if not np.isfinite(points).all():
        return False
    values = target.constrain(points, deterministics)
    scales = {name: np.max(np.nan_to_num(np.abs(values[name] * 1.0)), initial=0) for name in deterministics}
    return all(
        np.allclose(
            values[name],
            values[name][:1],
            COMPARISON.rtol,
            np.finfo(float).eps ** 0.5 * scale,
            equal_nan=True,
        )
        for name, scale in scales.items()
    )
