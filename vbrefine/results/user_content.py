"""What a user has added to a tree, and where it belongs once the posterior is replaced."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Self

import numpy as np
import xarray as xr

from vbrefine.results.datasets import SAMPLE_DIMS, escape_name
from vbrefine.results.schema import DATA_GROUPS, DENSITY_GROUPS, DRAW_GROUPS, REQUIRED_STATISTICS, RUN_ATTRS
from vbrefine.results.stages import EVIDENCE_ATTRIBUTES, get_ordered_stages
from vbrefine.storage.root_attrs import BACKUP_ATTRIBUTE

LIBRARY_ATTRS = (
    *("verdict", "reason", "reason_code", "stage", "request", "format_version"),
    *("gradient_evaluations", "density_evaluations", "kl_gap", "has_store", *EVIDENCE_ATTRIBUTES),
)
LIBRARY_GROUPS = (*DRAW_GROUPS, *DATA_GROUPS, *DENSITY_GROUPS, "fingerprint")


@dataclass(frozen=True)
class Addition:
    """Content for the group at `path`, relative to the stage with `stage_order`, or to the root if None."""

    stage_order: int | None
    path: str
    dataset: xr.Dataset
    # The names to report if it is discarded. Set only for what the user derived from the root's posterior.
    derived_names: tuple[str, ...] = ()
    is_metadata: bool = False  # only its attributes and coordinates are carried over


@dataclass(frozen=True)
class UserContent:
    """Everything that a user added to a tree. The first addition holds the root's own content."""

    additions: tuple[Addition, ...] = ()

    @classmethod
    def read(
        cls,
        tree: xr.DataTree,
        deterministics: Collection[str],
        density_groups: Collection[str],
        copied_stage_count: int,
    ) -> Self:
        """Collect everything in `tree` that a new result would lack.

        Args:
            tree: An earlier result.
            deterministics: The deterministics that vbrefine put in its posterior.
            density_groups: Those of `DENSITY_GROUPS` that vbrefine computed.
            copied_stage_count: The number of stages that `read_stage` copies. The others are rebuilt.
        """
        stages, stages_dataset = get_ordered_stages(tree), _get_local_dataset(tree.children["stages"])
        stages_dataset.attrs.pop(BACKUP_ATTRIBUTE, None)  # it holds the verdict of `tree`, not the new one
        return cls(
            (
                *_read_root(tree, stages[-1].attrs["order"]),
                *_read_groups(
                    tree, stages[-1], {escape_name(name) for name in deterministics}, density_groups
                ),
                Addition(None, "stages", stages_dataset),
                *(
                    Addition(stage.attrs["order"], path, _get_local_dataset(node))
                    for index, stage in enumerate(stages)
                    for path, node in stage.subtree_with_keys
                    if index >= copied_stage_count or (node is stage and node.variables)
                ),
            )
        )

    def list_derived_names(self) -> list[str]:
        return [name for addition in self.additions for name in addition.derived_names]

    def list_root_groups(self) -> list[str]:
        """Return the names of the user's top-level groups that do not depend on the draws."""
        paths = (addition.path for addition in self.select_root().additions)
        return [path for path in paths if "/" not in path and path not in (".", "stages", *LIBRARY_GROUPS)]

    def select_root(self) -> Self:
        """Keep what is valid for any draws from the same posterior."""
        return self.select_stages(0)

    def select_root_attrs(self) -> Self:
        """Keep only the root's attributes, which is all that carries over to another model."""
        root_attrs = self.additions[0].dataset.attrs
        return replace(self, additions=(Addition(None, ".", xr.Dataset(attrs=root_attrs)),))

    def select_stages(self, stage_count: int) -> Self:
        """Keep the root's content, and that of the first `stage_count` stages."""
        additions = tuple(
            addition
            for addition in self.additions
            if addition.stage_order is None or addition.stage_order < stage_count
        )
        return replace(self, additions=additions)

    def add_to(self, tree: xr.DataTree) -> xr.DataTree:
        """Add the content to `tree`, in place. Whatever `tree` already has takes precedence."""
        stages = get_ordered_stages(tree) if self.additions else []
        for addition in self.additions:
            parent = tree if addition.stage_order is None else stages[addition.stage_order]
            _add_dataset(parent, addition)
        return tree


def _get_local_dataset(node: xr.DataTree) -> xr.Dataset:
    return node.to_dataset(inherit=False)


def _read_root(tree: xr.DataTree, last_order: int) -> Iterator[Addition]:
    """Yield the root's attributes and variables. Variables over the draws move under the last stage."""
    root = _get_local_dataset(tree)
    root.attrs = {name: value for name, value in tree.attrs.items() if name not in LIBRARY_ATTRS}
    sampled = [name for name, variable in root.variables.items() if set(variable.dims) & set(SAMPLE_DIMS)]
    yield Addition(None, ".", root.drop_vars(sampled))
    if sampled:
        yield Addition(last_order, "root", root[sampled].drop_attrs(deep=False), tuple(map(str, sampled)))


def _read_groups(
    tree: xr.DataTree, last_stage: xr.DataTree, deterministics: set[str], density_groups: Collection[str]
) -> Iterator[Addition]:
    """Yield the top-level groups. Those that depend on the posterior move under the stage that gave it."""
    for name, group in tree.children.items():
        if name in ("stages", "checkpoint", "fingerprint"):
            continue
        datasets = {node.relative_to(tree): _get_local_dataset(node) for node in group.subtree}
        if name not in DRAW_GROUPS and not _depends_on_posterior(name, group):
            yield from (Addition(None, path, dataset) for path, dataset in datasets.items())
            continue
        if name in DRAW_GROUPS:
            datasets[name].attrs = {key: value for key, value in group.attrs.items() if key not in RUN_ATTRS}
            yield Addition(None, name, datasets[name], is_metadata=True)
        if name == "sample_stats":  # the root has the required statistics even if its stage does not
            stage_names = last_stage.children.get(name, ())
            completed_names = [key for key in REQUIRED_STATISTICS if key not in stage_names]
            datasets[name] = datasets[name].drop_vars(completed_names, errors="ignore")
            if not (datasets[name].data_vars or group.children):
                continue
        destination = name
        derived_names: tuple[str, ...] = () if name in density_groups else (name,)
        if name in last_stage.children:
            original = _get_local_dataset(last_stage.children[name])
            if not _has_same_values(datasets[name], original):  # the user has edited or subset it
                destination = _find_unused_name(last_stage, name)
            elif name in DRAW_GROUPS:
                datasets[name] = datasets[name].drop_vars(deterministics - set(original), errors="ignore")
                added_variables = [variable for variable in datasets[name] if variable not in original]
                derived_names = tuple(f"{name}/{added}" for added in (*added_variables, *group.children))
        for path, dataset in datasets.items():
            new_path = destination + path.removeprefix(name)
            yield Addition(
                last_stage.attrs["order"], new_path, dataset, derived_names if path == name else ()
            )


def _depends_on_posterior(name: str, group: xr.DataTree) -> bool:
    """Assume that any group of draws does, unless its ArviZ name marks it as the prior's."""
    if name in DATA_GROUPS or ("prior" in name.split("_") and name != "log_prior"):
        return False
    is_sampled = any(set(node.dims) & {*SAMPLE_DIMS, "sample"} for node in group.subtree)
    return is_sampled or name == "predictions_constant_data"


def _has_same_values(left: xr.Dataset, right: xr.Dataset) -> bool:
    """Compare the variables that both have."""

    def is_same_variable(first: xr.Variable, second: xr.Variable) -> bool:
        if first.sizes != second.sizes or first.dims != second.dims:
            return False
        if first.dtype.kind == second.dtype.kind == "f":  # the root's deterministics are computed separately
            return np.allclose(first, second, atol=0, equal_nan=True)
        return first.equals(second)

    shared = left.variables.keys() & right.variables.keys()
    return all(is_same_variable(left.variables[name], right.variables[name]) for name in shared)


def _find_unused_name(parent: xr.DataTree, name: str) -> str:
    return next(candidate for index in count(1) if (candidate := f"{name}_{index}") not in parent)


def _add_dataset(parent: xr.DataTree, addition: Addition) -> None:
    """Merge `addition` into its group under `parent`, or add it under a new name if their sizes conflict."""
    path, dataset = addition.path, addition.dataset
    node = parent if path == "." else dict(parent.subtree_with_keys).get(path)
    if node is None:
        if not addition.is_metadata:
            parent[path] = xr.DataTree(dataset)
        return
    missing = dataset.drop_vars(node.variables, errors="ignore")
    if addition.is_metadata:
        missing = missing.drop_vars(list(missing.data_vars)).drop_dims(SAMPLE_DIMS, errors="ignore")
    if any(node.sizes.get(dim, size) != size for dim, size in missing.sizes.items()):
        parent[_find_unused_name(parent, path)] = xr.DataTree(dataset)
        return
    if missing.variables:
        node.dataset = _get_local_dataset(node).merge(missing, combine_attrs="override")
    node.attrs = node.attrs | {name: value for name, value in dataset.attrs.items() if name not in node.attrs}
    for name in dataset.variables.keys() & node.variables.keys():
        if attrs := dataset.variables[name].attrs:
            node.variables[name].attrs = attrs | node.variables[name].attrs
