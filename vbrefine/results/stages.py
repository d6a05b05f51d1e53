"""The stages of a result tree: their order, their names, and the verdict that their checks give."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xarray as xr

from vbrefine.diagnostics.checks import Check
from vbrefine.results.schema import add_group_attrs
from vbrefine.storage.format import FORMAT_VERSION
from vbrefine.storage.groups import Group, build_tree
from vbrefine.storage.root_attrs import read_root_attrs

EVIDENCE_ATTRIBUTES = ("log_evidence", "log_evidence_se")
UNFINISHED_REASON_CODES = ("interrupted", "max_time", "unfinished")
MAX_FAILURES_IN_REASON = 3  # so that the reason stays a readable sentence; the `checks` group has them all
# The checks that the reason of a trusted result quotes.
PASSED_CHECK_MESSAGES = {
    "pareto_k": "Pareto k is {:.2f}",
    "rhat": "R-hat is at most {:.3f}",
    "autocorrelation": "the run is {:.0f} autocorrelation times long",
    "ess": "every ESS is at least {:.0f}",
}


@dataclass(frozen=True)
class StageNode:
    """A stage as the tree holds it: its attributes, and its groups by relative path."""

    attrs: dict[str, Any]
    groups: Mapping[str, Group | xr.Dataset]


def read_stage(stage: xr.DataTree) -> StageNode:
    """Read a stage with its groups at any depth."""
    groups = {
        path: node.to_dataset(inherit=False) for path, node in stage.subtree_with_keys if node is not stage
    }
    return StageNode(dict(stage.attrs), groups)  # type: ignore[arg-type]


def are_stages_removed(tree: xr.DataTree) -> bool:
    """Return whether `tree` has only its top-level groups, as Bambi's `fit` returns it.

    Raises:
        ValueError: `tree` is not a result.
    """
    has_stages_group = isinstance(tree, xr.DataTree) and "stages" in tree.children
    if not (has_stages_group and "format_version" in read_root_attrs(tree)):
        raise ValueError("This is not a vbrefine result. Pass the tree that refine, fit or load returned.")
    return not tree.children["stages"].children


def get_ordered_stages(tree: xr.DataTree) -> list[xr.DataTree]:
    """Return the stages in the order in which they ran. Raises ValueError unless `tree` has them."""
    if are_stages_removed(tree):
        raise ValueError(
            "The stages of this result have been removed, as Bambi's fit does. "
            "Pass the model to vbrefine.refine to keep them."
        )
    return sorted(tree["stages"].children.values(), key=lambda stage: stage.attrs["order"])


def build_verdict(kind: str, checks: Sequence[Check]) -> dict[str, str]:
    """Return the attributes `verdict`, `reason_code` and `reason` for a stage of `kind` with `checks`."""
    if failed_checks := [check for check in checks if not check.passed]:
        failures = dict.fromkeys(check.failure_message for check in failed_checks[:MAX_FAILURES_IN_REASON])
        reason = f"Not trusted after {kind}: {'; '.join(failures)}."
        return {"verdict": "untrusted", "reason_code": failed_checks[0].name, "reason": reason}
    messages = [
        PASSED_CHECK_MESSAGES[check.name].format(check.value)
        for check in checks
        if check.name in PASSED_CHECK_MESSAGES
    ]
    reason = f"Trusted after {kind}: {' and '.join(messages)}."
    for check in checks:
        if check.name == "divergences" and check.value > 0:  # only SMC tolerates any
            reason += (
                f" {check.value:.3%} of transitions diverged, within the limit of {check.threshold:.1%}."
            )
    return {"verdict": "trusted", "reason_code": "passed", "reason": reason}


def find_source_stage[S: (StageNode, xr.DataTree)](stages: Sequence[S]) -> S:
    """Return the last of `stages` or, if that is a resampling, the stage that it was resampled from."""
    stage = stages[-1]
    while stage.attrs["kind"] == "resample":
        stage = stages[stage.attrs["parent_order"]]
    return stage


def find_latest_fit[S: (StageNode, xr.DataTree)](stages: Sequence[S]) -> S:
    return stages[find_latest_fit_index(stages)]


def find_latest_fit_index(stages: Sequence[StageNode | xr.DataTree]) -> int:
    """Return the index of the last fit among `stages`. Every result begins with one."""
    return max(index for index, stage in enumerate(stages) if stage.attrs["kind"] == "fit")


def assemble_tree(
    nodes: Sequence[StageNode], root_groups: Mapping[str, Group | xr.Dataset], root_attrs: dict[str, Any]
) -> xr.DataTree:
    """Return the result tree. The root also gets the total costs, the last stage's name and the version."""
    names = _name_stages([node.attrs["kind"] for node in nodes])
    costs = {
        name: sum(int(node.attrs[name]) for node in nodes)
        for name in ("gradient_evaluations", "density_evaluations")
    }
    groups: dict[str, Group | xr.Dataset] = {
        "": Group(attrs=root_attrs | costs | {"stage": names[-1], "format_version": FORMAT_VERSION}),
        **{f"/{name}": group for name, group in root_groups.items()},
        "/stages": Group(),
    }
    for name, node in zip(names, nodes, strict=True):
        parent_order = node.attrs["parent_order"]
        parent_name = names[parent_order] if parent_order >= 0 else ""
        groups[f"/stages/{name}"] = Group(attrs=node.attrs | {"parent": parent_name})
        groups |= {f"/stages/{name}/{path}": group for path, group in node.groups.items()}
    tree = build_tree(groups)
    sampling_time = sum(float(node.attrs["seconds"]) for node in nodes)
    add_group_attrs(tree, sampling_time, int(find_source_stage(nodes).attrs.get("tuning_steps", 0)))
    return tree


def _name_stages(kinds: Sequence[str]) -> list[str]:
    """Name the latest stage of each kind by the kind alone, and number the others: fit_1, fit_2, fit."""
    total_counts, counts, names = Counter(kinds), Counter[str](), []
    for kind in kinds:
        counts[kind] += 1
        names.append(kind if counts[kind] == total_counts[kind] else f"{kind}_{counts[kind]}")
    return names
